"""Choose how a job's outputs are told from its placeholders."""

from shardrun.job.inplace import InPlaceOutputs
from shardrun.job.outputs import Outputs
from shardrun.job.pieces import PieceOutputs
from shardrun.job.record import Record
from shardrun.storage import PatientStorage


def open_outputs(
    storage: PatientStorage, runner: str, placeholder: str, pieces: bool, stale_after: float | None = None
) -> Outputs:
    if pieces:
        return PieceOutputs(storage, runner)
    return InPlaceOutputs(storage, runner, stale_after) if placeholder == "empty" else Outputs(storage, runner)


def outputs_of(storage: PatientStorage, record: Record, runner: str = "") -> Outputs:
    return open_outputs(storage, runner, record.shape["placeholder"], record.has_pieces)
