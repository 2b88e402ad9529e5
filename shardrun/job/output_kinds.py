"""Choose the `Outputs` class that a job's settings need."""

from shardrun.errors import UsageError
from shardrun.job.protocol.in_place import InPlaceOutputs
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Outputs, Surveyor
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sinks.per_file import PerFileOutputs
from shardrun.job.sorted_listing import BatchedSurveyor
from shardrun.storage import RetryingStorage


def open_outputs(
    storage: RetryingStorage,
    runner: str,
    placeholder: str,
    pieces: bool,
    stale_after: float | None = None,
    has_plans: bool = True,
) -> Outputs:
    if placeholder == "empty" and not storage.raw.holds_empty_placeholders:
        raise UsageError(f"--placeholder empty needs a filesystem, and {storage.location} is an object store.")
    if pieces:
        return (PieceOutputs if has_plans else PerFileOutputs)(storage, runner)
    return InPlaceOutputs(storage, runner, stale_after) if placeholder == "empty" else Outputs(storage, runner)


def outputs_of(
    storage: RetryingStorage, manifest: Manifest, runner: str = "", stale_after: float | None = None
) -> Outputs:
    placeholder = manifest.shape["placeholder"]
    return open_outputs(storage, runner, placeholder, manifest.has_pieces, stale_after, manifest.has_plans)


def surveyor_of(storage: RetryingStorage, manifest: Manifest) -> Surveyor:
    """For reading a job in flat memory. The names of pieces are all in the job's selection, so are held anyway."""
    outputs = outputs_of(storage, manifest)
    return outputs if manifest.has_pieces else BatchedSurveyor(storage, outputs)


def piece_outputs_of(storage: RetryingStorage, manifest: Manifest) -> PieceOutputs:
    return (PieceOutputs if manifest.has_plans else PerFileOutputs)(storage, "")
