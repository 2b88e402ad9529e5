"""Keep `collect` and `report` from writing their file over one of the job's inputs, outputs or records."""

import os
from pathlib import Path

from shardrun.errors import UsageError, printable
from shardrun.job.kind import Job
from shardrun.job.protocol import layout
from shardrun.job.protocol.selection import Selection
from shardrun.storage import is_url


def refuse_if_taken(file: Path, job: Job) -> None:
    selection, shown, out = Selection.read(job.storage) or Selection(), printable(str(file)), job.storage.location
    places = (file.resolve(), file.parent.resolve() / file.name)  # the file may be a link to somewhere else
    if not is_url(out):
        # Any of OUT's folders may be a link too.
        folders = {Path(out, each).resolve(): each for each in (layout.HOME, *selection.folders, "")}
        names = (Path(folders[at], each.relative_to(at)) for each in places for at in each.parents if at in folders)
        if any(_is_reserved(str(name), selection, job) for name in names):
            raise UsageError(f"{shown} would pass for one of the job's outputs or records. Name a file outside OUT.")
    if not (os.path.isabs(job.manifest.input) and os.path.isfile(file)):
        return
    inputs, outputs = Path(job.manifest.input).resolve(), Path(out).resolve()
    for place in places:
        if place.is_relative_to(inputs) and not place.is_relative_to(outputs):  # OUT may lie inside IN
            name = place.relative_to(inputs).as_posix()
            if job.source.would_take(name, selection.filter) or job.source.has_taken(name, job.sink):
                raise UsageError(f"{shown} is in the job's input, and would be replaced. Name another file.")


def _is_reserved(name: str, selection: Selection, job: Job) -> bool:
    """Whether the job has, or may come to have, a record, an output or a folder of outputs at this path below OUT."""
    namesake, parts = Path(job.manifest.input, name), name.lower().split("/")
    if layout.HOME in parts or name in selection.folders or os.path.isdir(namesake):
        return True
    if os.path.exists(namesake) and job.source.needs_folder(name, selection.filter):
        return True
    return any(map(job.sink.could_write, parts))
