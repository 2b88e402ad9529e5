"""Which of a table's columns a model reads. Only those are written, so the others may hold anything, and change."""

from collections.abc import Collection

from shardrun.config.settings import Settings
from shardrun.cutters.registry import Cutters
from shardrun.errors import ItemError
from shardrun.inputs.tables.columns import normalised
from shardrun.job.kind import shape_of
from shardrun.models.llm.options import LlmOptions
from shardrun.models.spec import ModelSpec


def file_column_of(settings: Settings) -> str | None:
    return Cutters(shape_of(settings, "", None)).file_column


def names_read(settings: Settings, spec: ModelSpec, columns: Collection[str] = ()) -> list[str]:
    """Return the names by which the options point into a row."""
    names, file_column = list[str](), file_column_of(settings)
    if spec.is_served:
        options = LlmOptions(spec.target, spec.options)
        for template in filter(None, (options.prompt, options.system) if options.prompt or file_column else ()):
            names += [*template.names, *template.also_named(columns)]
        if file_column and "text" not in map(normalised, columns):
            names = [name for name in names if name != "text"]  # it is the file's
    elif spec.is_built_in and (column := spec.options.get("column")) is not None:
        names = list(map(str, column)) if isinstance(column, list) else [str(column)]
        names = names[0].split(",") if len(names) == 1 and names[0] not in columns else names
    return list(dict.fromkeys([*names, *filter(None, [file_column])]))


def columns_read(settings: Settings, spec: ModelSpec, columns: list[str]) -> list[str]:
    """The user's code gets them all. So does a job in which a name fits none, so that it can say which was meant."""
    try:
        names = names_read(settings, spec, columns)
    except ItemError:
        return columns
    found = [[each for each in columns if _leads_into(name, each)] for name in (*names, *settings.keep)]
    if spec.knows_names or not (names and all(found)):
        return columns
    return [each for each in columns if any(each in some for some in found)]


def _leads_into(name: str, column: str) -> bool:
    """Whether the name is the column's, or that of a field in its cells."""
    return f"{normalised(name)}.".startswith(f"{normalised(column)}.")
