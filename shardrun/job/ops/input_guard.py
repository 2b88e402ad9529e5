"""Keep `collect` and `report` from writing their file over one of the job's inputs."""

import os
from pathlib import Path

from shardrun.errors import UsageError, printable
from shardrun.inputs.globs import Globs
from shardrun.inputs.split.tables import TABLE_GLOBS
from shardrun.job.output_kinds import outputs_of
from shardrun.job.pieces.notes import FORMATS
from shardrun.job.pieces.plans import Plans
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Filter, Selection
from shardrun.storage import RetryingStorage


def refuse_if_input(file: Path, storage: RetryingStorage, manifest: Manifest) -> None:
    if (
        manifest.claimed_unit == "file"
        and file.suffix in FORMATS
        and file.resolve().is_relative_to(Path(storage.location).resolve())
    ):
        raise UsageError(
            f"{printable(str(file))} would be taken for one of the job's outputs. Name a file outside OUT."
        )
    if not (os.path.isabs(manifest.input) and os.path.isfile(file)):
        return
    inputs, outputs = Path(manifest.input).resolve(), Path(storage.location).resolve()
    for place in (file.resolve(), file.parent.resolve() / file.name):  # an input may be a link to somewhere else
        if place.is_relative_to(inputs) and not place.is_relative_to(outputs):  # OUT may lie inside IN
            name = place.relative_to(inputs).as_posix()
            if _would_take(name, storage, manifest) or _has_taken(name, storage, manifest):
                raise UsageError(
                    f"{printable(str(file))} is in the job's input, and would be replaced. Name another file."
                )


def _would_take(name: str, storage: RetryingStorage, manifest: Manifest) -> bool:
    """Whether the latest run's arguments select it. Files that they exclude are still the user's data."""
    chosen = selection.filter if (selection := Selection.read(storage)) else Filter()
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
