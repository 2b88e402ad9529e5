"""Whether a table has the columns that the options and the model need, checked before any piece is claimed."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.config.settings import Settings
from shardrun.cutters.cells import holds_urls, likely_column, web_hosts
from shardrun.errors import ItemError, UsageError
from shardrun.inputs import tables
from shardrun.job.sources.input_changes import unreadable
from shardrun.models.llm.columns import check_columns
from shardrun.models.llm.options import LlmOptions
from shardrun.models.spec import ModelSpec
from shardrun.storage import Storage

_OWN_KEYS = ("item", "row", "result", "error")


class ColumnChecks:
    def __init__(self, source: Storage, settings: Settings, model: ModelSpec) -> None:
        self._source, self._settings, self._model = source, settings, model
        column = model.options.get("column") if model.is_built_in else None
        self._in_every_row = (*settings.keep, *filter(None, [settings.from_]))
        self._columns = (*self._in_every_row, *(() if column is None else [str(column)]))
        self._llm = LlmOptions(model.target, model.options) if model.is_served else None
        own = [*_OWN_KEYS, *("time", "frame") * bool(settings.frames), *("page",) * settings.pages]
        own += ("start", "end", "text") * (model.is_built_in and "chunk" in model.options)
        own += ("cut_off",) * model.is_built_in
        if clash := [name for name in settings.keep if name in own]:
            raise UsageError(
                f"--keep {clash[0]} would clash with the output's own {clash[0]!r}. Spell it {clash[0].upper()}."
            )

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        try:
            with self._source.open(name) as file:
                yield file
        except ItemError as error:
            raise UsageError(f"{name}: {error}") from None
        except OSError as error:
            raise unreadable(name, error) from None

    def check_new(self, file: BinaryIO, name: str, table: tables.Table) -> bool:
        """As it is planned. Return whether the column of `--from` holds URLs."""
        if table.format == "jsonl":
            tables.require_keys(file, name, table, self._settings.keep)
            tables.require_keys(file, name, table, filter(None, [self._settings.from_]), of_plain_values="text")
        self._check_names(name, table)
        return bool(self._settings.from_) and holds_urls(_rows(file, name, table), self._settings.from_ or "")

    def hosts(self, file: BinaryIO, name: str, table: tables.Table) -> tuple[str, ...]:
        return web_hosts(_rows(file, name, table), self._settings.from_ or "")

    def check(self, name: str, table: tables.Table, file_types: list[str]) -> None:
        """At every start, since the model may differ from that of the run which made the plan."""
        self._check_names(name, table)
        if self._llm:
            with self.reading(name) as file:
                check_columns(self._llm, file, name, table, has_files=bool(self._settings.from_))
        elif self._model.is_built_in and "*.txt" not in file_types and not self._settings.from_ and table.rows:
            with self.reading(name) as file:
                columns = (likely_column(row, file_types) for row in itertools.islice(_rows(file, name, table), 20))
                column = next(filter(None, columns), None)
            fix = f"Add --from {shlex.quote(column)}" if column else "Name the column that gives them with --from"
            raise UsageError(
                f"This model reads files, and --split gives it the rows of {name}.\n"
                f"{fix}, for the path, URL or bytes of each row's file."
            )

    def _check_names(self, name: str, table: tables.Table) -> None:
        if table.format == "lines" and table.rows and self._settings.keep:
            raise UsageError(
                f"{name} is read as plain lines, so it has no column for --keep.\n"
                "If it has columns, pass --delimiter; if it is not a table, leave it out with --exclude."
            )
        try:
            for column in self._columns if table.columns is not None and table.rows else ():
                tables.find_column(table.columns or (), column)
        except ItemError as error:
            raise UsageError(f"{name}: {error}") from None


def _rows(file: BinaryIO, name: str, table: tables.Table) -> Iterator[Any]:
    rows = (row for at in range(len(table.pieces)) for _, row in tables.read_piece(file, name, table, at))
    return (row for row in rows if not isinstance(row, ItemError))
