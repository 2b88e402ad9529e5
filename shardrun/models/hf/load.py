"""`hf:NAME`: a Transformers model from the hub or from a folder."""

from typing import Any

from shardrun.errors import ShardrunError, UsageError
from shardrun.models import faults
from shardrun.models.base import BuiltIn, Placement
from shardrun.models.hf import files
from shardrun.models.speech.load import build_whisper, is_whisper


def build(name: str, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    files.require_transformers(name)
    folder = files.locate(name)
    try:
        if is_whisper(folder, task):
            return build_whisper(f"hf:{name}", folder, options, placement)
        from shardrun.models.hf.assemble import assemble  # it imports torch, which Whisper on a CPU does without

        return assemble(f"hf:{name}", folder, task, options, placement)
    except Exception as error:
        # Device faults, such as out of memory, are for the worker to handle.
        if isinstance(error, ShardrunError) or faults.is_device_fault(error) or "CUDA" in str(error):
            raise
        raise _explain(name, error) from error


def _explain(name: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(
            f"hf:{name} needs Python code of its own, which would run with your rights.\n"
            "If you trust its authors, add -o trust_remote_code=true."
        )
    return UsageError(
        f"hf:{name} does not load: {type(error).__name__}: {faults.first_line(error)[:300]}\n"
        "Check that its files are complete. A new kind of model may need a newer transformers."
    )
