"""The outputs of a job in which each input file is a piece: `a.mp4` becomes `a.mp4.jsonl`."""

from shardrun.job.protocol.outputs import Survey
from shardrun.job.sinks.notes import FORMATS
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.storage import RetryingStorage
from shardrun.util.disk_dict import MOST_HELD


class PerFileOutputs(PieceOutputs):
    """There is no plan. A checkpoint has the size and time of its input in place of a plan's id."""

    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        super().__init__(storage, runner)
        self.writer.most_unsaved = MOST_HELD  # no one has chosen these pieces' size

    def _pieces_in(self, survey: Survey) -> set[str]:
        files = survey.names.difference(survey.folders)
        return {name.rpartition(".")[0] for name in files if name.endswith(FORMATS)}
