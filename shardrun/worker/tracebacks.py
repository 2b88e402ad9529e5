"""Put an exception into words, with the user's frames and none of shardrun's."""

import os
import traceback

import shardrun
from shardrun.errors import BadAnswerError, ShardrunError, message_of
from shardrun.job.protocol.failures import Failure
from shardrun.models.faults import DoesNotFitError, says_out_of_gpu_memory
from shardrun.models.user.command import CommandError
from shardrun.storage import redact

_OURS = (os.path.dirname(shardrun.__file__) + os.sep, "<frozen ")
_LONGEST_ERROR, _LONGEST_TRACE = 2000, 20000
given_words: list[str] = []
"""This worker's options, as KEY=VALUE. An error may quote the secrets among them."""


def failure_of(error: BaseException, item: str, stage: str, attempts: int = 1, gpu_gib: int = 0) -> Failure:
    opening = f"Out of memory with {gpu_gib} GiB: " if gpu_gib and isinstance(error, CommandError) else ""
    answer = f"\nThe answer was: {error.answer}" if isinstance(error, BadAnswerError) and error.answer else ""
    return Failure(item, opening + summary(error) + answer, stage, frames(error), attempts=attempts, gpu_gib=gpu_gib)


def lacked_gpu_memory(error: BaseException) -> bool:
    return (
        says_out_of_gpu_memory(error.stderr) if isinstance(error, CommandError) else isinstance(error, DoesNotFitError)
    )


def summary(error: BaseException) -> str:
    kind = "" if isinstance(error, ShardrunError) else type(error).__name__
    message = redact(message_of(error), *given_words)
    return ": ".join(filter(None, (kind, message)))[:_LONGEST_ERROR] or type(error).__name__


def frames(error: BaseException) -> str:
    if isinstance(error, CommandError):
        return error.stderr
    if isinstance(error, ShardrunError):
        return ""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_OURS)]
    text = redact("".join(trace.format()), *given_words)
    return text.rstrip()[-_LONGEST_TRACE:] if trace.stack or trace.__cause__ else ""
