"""Tell a job's outputs from whatever else lies in OUT, before any is removed."""

from collections.abc import Iterator
from itertools import chain

from shardrun.job.output_index import OwnFolders
from shardrun.job.output_kinds import outputs_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Survey, Surveyor
from shardrun.job.protocol.selection import Selection
from shardrun.storage import RetryingStorage, join, open_input


class OwnOutputs:
    def __init__(self, storage: RetryingStorage, manifest: Manifest, runner: str = "") -> None:
        self.outputs = outputs_of(storage, manifest, runner)
        self._storage = storage
        self._manifest = manifest
        self._suffix = manifest.naming.suffix
        selection = Selection.read(storage)
        self._folders = OwnFolders(selection)
        self._mirrors = set(selection.mirrors if selection else ())

    def walk(self, surveyor: Surveyor | None = None) -> Iterator[tuple[str, Survey]]:
        """Survey OUT's folders. In each, `folders` is cut down to those that are not outputs."""
        for folder, survey in self._folders.walk(surveyor or self.outputs):
            if not self._manifest.has_pieces:
                survey.folders[:] = [
                    name
                    for name in survey.folders
                    if not (name.endswith(self._suffix) and self._is_output(join(folder, name)))
                ]
            yield folder, survey

    def names(self, survey: Survey) -> set[str]:
        """The outputs in a folder of `walk`. A piece counts once it is begun."""
        begun = (*survey.checkpoints, *survey.claims) if self._manifest.has_pieces else ()
        names = {name for name in chain(survey.names, begun) if name[0] != "." and name.endswith(self._suffix)}
        names.difference_update(survey.folders)
        return names

    def _is_output(self, folder: str) -> bool:
        if self._is_mirror(folder):
            return False
        # Another job's OUT, unless this job's command made it from an input of that name.
        is_a_job = self._storage.exists(join(folder, layout.JOB))
        return not is_a_job or open_input(self._manifest.input).info(folder.removesuffix(self._suffix)) is not None

    def _is_mirror(self, folder: str) -> bool:
        if folder in self._mirrors:
            return True
        if self._suffix:
            return False
        # Without a suffix, only IN can tell. Taking an output for a mirror would let half of it be removed.
        if depth := self._manifest.shape["folders"]:
            return bool(folder.count("/") + 1 < depth)
        return bool((info := open_input(self._manifest.input).info(folder)) and info.is_folder)
