"""Which of OUT's folders are this job's."""

from collections.abc import Iterator

from shardrun.job import layout
from shardrun.job.outputs import Outputs, Survey
from shardrun.job.selection import Selection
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

    def walk(self, outputs: Outputs) -> Iterator[tuple[str, Survey]]:
        for folder, survey in outputs.walk():
            if self.has(folder, survey):
                yield folder, survey
            else:
                survey.folders.clear()
