"""The outputs of a job in which each input file is a piece: `a.mp4` becomes `a.mp4.jsonl`."""

from shardrun.job.pieces.notes import FORMATS
from shardrun.job.pieces.outputs import PieceOutputs
from shardrun.job.protocol.outputs import Survey


class PerFileOutputs(PieceOutputs):
    """There is no plan. A checkpoint has the size and time of its input in place of a plan's id."""

    def _pieces_in(self, survey: Survey) -> set[str]:
        files = survey.names.difference(survey.folders)
        return {name.rpartition(".")[0] for name in files if name.endswith(FORMATS)}
