"""Put an exception into words, with the user's frames and none of shardrun's."""

import os
import traceback

import shardrun
from shardrun.errors import BadAnswerError, ShardrunError, message_of
from shardrun.job.protocol.failures import Failure
from shardrun.models.user.command import CommandError

_OURS = (os.path.dirname(shardrun.__file__) + os.sep, "<frozen ")
_LONGEST_ERROR, _LONGEST_TRACE = 2000, 20000


def failure_of(error: BaseException, item: str, stage: str, attempts: int = 1) -> Failure:
    answer = f"\nThe answer was: {error.answer}" if isinstance(error, BadAnswerError) else ""
    return Failure(item, summary(error) + answer, stage, frames(error), attempts=attempts)


def summary(error: BaseException) -> str:
    kind = "" if isinstance(error, ShardrunError) else type(error).__name__
    return ": ".join(filter(None, (kind, message_of(error))))[:_LONGEST_ERROR] or type(error).__name__


def frames(error: BaseException) -> str:
    if isinstance(error, CommandError):
        return error.stderr
    if isinstance(error, ShardrunError):
        return ""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_OURS)]
    return "".join(trace.format()).rstrip()[-_LONGEST_TRACE:] if trace.stack or trace.__cause__ else ""
