"""Keep `collect` and `report` from writing their file over one of the job's inputs, outputs or records."""

import os
from pathlib import Path

from shardrun.errors import UsageError, printable
from shardrun.inputs.globs import Globs
from shardrun.inputs.tables import TABLE_GLOBS
from shardrun.job.output_kinds import outputs_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Filter, Selection
from shardrun.job.sinks.notes import FORMATS
from shardrun.job.sinks.outputs import PIECE_FILE
from shardrun.job.sources.plans import Plans
from shardrun.storage import RetryingStorage, is_url


def refuse_if_taken(file: Path, storage: RetryingStorage, manifest: Manifest) -> None:
    selection, shown = Selection.read(storage) or Selection(), printable(str(file))
    places = (file.resolve(), file.parent.resolve() / file.name)  # the file may be a link to somewhere else
    if not is_url(storage.location):
        # Any of OUT's folders may be a link too.
        folders = {Path(storage.location, each).resolve(): each for each in (layout.HOME, *selection.folders, "")}
        names = (Path(folders[at], each.relative_to(at)) for each in places for at in each.parents if at in folders)
        if any(_is_reserved(name, selection, manifest) for name in names):
            raise UsageError(f"{shown} would pass for one of the job's outputs or records. Name a file outside OUT.")
    if not (os.path.isabs(manifest.input) and os.path.isfile(file)):
        return
    inputs, outputs = Path(manifest.input).resolve(), Path(storage.location).resolve()
    for place in places:
        if place.is_relative_to(inputs) and not place.is_relative_to(outputs):  # OUT may lie inside IN
            name = place.relative_to(inputs).as_posix()
            if _would_take(name, selection.filter, manifest) or _has_taken(name, storage, manifest):
                raise UsageError(f"{shown} is in the job's input, and would be replaced. Name another file.")


def _is_reserved(name: Path, selection: Selection, manifest: Manifest) -> bool:
    """Whether the job has, or may come to have, a record, an output or a folder of outputs at this path below OUT."""
    source, parts = Path(manifest.input, name), str(name).lower().split("/")
    if layout.HOME in parts or str(name) in selection.folders or os.path.isdir(source):
        return True
    if manifest.has_plans:
        is_input = os.path.exists(source) and _would_take(str(name), selection.filter, manifest)
        return bool(is_input and manifest.shape["split"]) or any(map(PIECE_FILE.fullmatch, parts))
    endings = FORMATS if manifest.cut_into else manifest.naming.suffix.lower()
    return "{out_dir}" in manifest.title or any(part.endswith(endings) for part in parts)  # a program names its own


def _would_take(name: str, chosen: Filter, manifest: Manifest) -> bool:
    """Whether the latest run's arguments select it. Files that they exclude are still the user's data."""
    if chosen.only:
        return name == chosen.only
    if depth := manifest.shape["folders"]:
        return bool(name.count("/") >= depth)
    types = Globs(chosen.include or (TABLE_GLOBS if manifest.shape["split"] else manifest.include))
    return not types or types.match(name)


def _has_taken(name: str, storage: RetryingStorage, manifest: Manifest) -> bool:
    if manifest.has_plans:
        return any(name in entry.inputs for entry in Plans(storage).read_new())
    output = manifest.naming.output(name)
    return outputs_of(storage, manifest).exists(output) or storage.exists(layout.failure_record(output))
