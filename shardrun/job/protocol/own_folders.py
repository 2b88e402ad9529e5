"""Which of OUT's folders are this job's."""

from collections.abc import Iterator

from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Survey, Surveyor
from shardrun.job.protocol.selection import Selection
from shardrun.storage import split


class OwnFolders:
    """OUT may also hold a later stage's OUT, and hidden folders such as `.git` or `.ipynb_checkpoints`."""

    def __init__(self, selection: Selection | None) -> None:
        self._selected = {""}
        for folder in selection.folders if selection else ():
            while folder not in self._selected:
                self._selected.add(folder)
                folder = split(folder)[0]

    def has(self, folder: str, survey: Survey) -> bool:
        return folder in self._selected or not (split(folder)[1].startswith(".") or layout.HOME in survey.folders)

    def walk(self, outputs: Surveyor) -> Iterator[tuple[str, Survey]]:
        return outputs.walk(self.has)
