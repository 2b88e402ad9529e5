"""An input whose parts are joined into its one output. If a part fails, so does the input, and the others are kept."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardrun.errors import StorageError, UnavailableError, UsageError
from shardrun.formats.joined_text import Parts
from shardrun.formats.piece_file import DIGEST_FIELD, Line
from shardrun.inputs.split.splitter import Part, describe_part
from shardrun.job.protocol.failures import Failure
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.job.sources.piece import Piece
from shardrun.util.humanize import counted
from shardrun.worker.messages import Done, Failed, Outcome
from shardrun.worker.tracebacks import failure_of
from shardrun.worker.work.base import Context, InputItem
from shardrun.worker.work.cut_file import CutFileWork
from shardrun.worker.work.draft import Draft
from shardrun.worker.work.file import name_is_too_long


class JoinWork(CutFileWork):
    def _saved(self) -> SavedLines:
        """Errors are tried again, so that removing the input's failure record is all that `retry` has to do."""
        saved = super()._saved()
        for part in [part for part, line in saved.lines.items() if "error" in line]:
            del saved.lines[part]
            saved.retried.add(part)
        return saved

    def _one_that_passed(self) -> Iterator[tuple[int, Part]]:
        if not self._outputs.exists(self._piece.output):
            return super()._one_that_passed()
        return zip([0], self._source.read(), strict=False)

    def _publish(self) -> Outcome:
        context, ticket, lines, claim = self.context, self.ticket, self._lines, self.ticket.claim
        if failure := failure_of_parts(self._piece, [line for _, line in sorted(lines.errors.items())]):
            return Failed(ticket.id, replace(failure, gpu_gib=context.config.gpu_gib if self._too_large else 0), 0.0)
        draft = write_joined(context, claim.output, self._stored(claim.item), lambda: map(_as_pair, lines.scan()))
        if isinstance(draft, Failure):
            return Failed(ticket.id, draft, 0.0)
        result, marks = draft.digest(), [claim.item] * bool(lines.cut_off) if context.traits.is_built_in else None
        try:
            is_first = draft.publish(claim, marks)
        except OSError:
            draft.discard()
            return Failed(ticket.id, Failure(claim.item, name_is_too_long(claim.item), "save"), 0.0)
        made = (*content, result, bool(marks)) if is_first and (content := self._content()) else None
        return Done(ticket.id, self._began, draft.size, 0, made)


def failure_of_parts(piece: Piece, errors: list[Line]) -> Failure | None:
    if not errors:
        return None
    first = piece.describe_error(errors[0])
    others = f" and {counted(len(errors) - 1, 'other part')}" if errors[1:] else ""
    error = f"{describe_part(first)}{others} failed, so nothing was joined: {first['error']}"
    return Failure(first["item"], error, "predict")


def write_joined(context: Context, output: str, item: InputItem, parts: Callable[[], Parts]) -> Draft | Failure:
    """Return a flushed draft of the joined result. `output` is what was claimed."""
    assert context.cutting and context.cutting.join
    join = context.cutting.join
    draft = Draft(context, output, context.cutting.job.manifest.shape["suffix"])
    try:
        draft.write_with(lambda path: join(item, parts(), path), "join()")
    except Exception as error:
        draft.discard()
        if isinstance(error, UsageError | StorageError | UnavailableError):
            raise
        return failure_of(error, item.name, "save")
    finally:
        item.forget()
    draft.flush()
    return draft


def fields_of(line: Line) -> Line:
    return {name: value for name, value in line.items() if name not in ("result", DIGEST_FIELD)}


def _as_pair(line: Line) -> tuple[Line, Any]:
    return fields_of(line), line["result"].tobytes() if DIGEST_FIELD in line else line["result"]
