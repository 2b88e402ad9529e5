"""The pieces of a file that is split on its parts: its stretches, and the join that follows them."""

from collections.abc import Iterator
from typing import Any, cast

from shardrun.errors import ItemError, UsageError
from shardrun.formats.piece_file import DIGEST_FIELD, Line
from shardrun.inputs.split.splitter import Part
from shardrun.inputs.split.stretch import FileStretch, Joining
from shardrun.inputs.version import Version
from shardrun.job.content.keys import Basis
from shardrun.job.protocol.failures import Failure, read_failures
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.job.sinks.part_files import file_in
from shardrun.job.sources.piece import piece_name
from shardrun.storage import join
from shardrun.worker.messages import Done, Failed, Outcome, Ticket
from shardrun.worker.work.base import Context, Entry, InputItem
from shardrun.worker.work.file import name_is_too_long
from shardrun.worker.work.joined import failure_of_parts, fields_of, write_joined
from shardrun.worker.work.part_drafts import NO_FOLDERS
from shardrun.worker.work.piece import PieceWork


class StretchWork(PieceWork):
    def __init__(self, context: Context, ticket: Ticket) -> None:
        assert context.cutting and ticket.piece
        self._stretch = cast(FileStretch, ticket.piece.splitter)
        self._file, cursors = context.cutting.shared_file(self._stretch, lambda name: SharedFile(name, context))
        super().__init__(context, ticket, cursors)

    def _saved(self) -> SavedLines:
        self._require_unchanged()
        return super()._saved()

    def _stored(self, name: str) -> InputItem:
        return cast(InputItem, self._file)

    def _starts_late(self, saved: SavedLines) -> bool:
        return bool(saved.lines or self._stretch.first)

    def load(self, entry: Entry) -> Any:
        try:
            return super().load(entry)
        finally:  # a result may be in a checkpoint long before the piece ends
            if not self.context.root.storage.whole_files:
                self._require_unchanged()

    def _conclude(self) -> Outcome:
        self._require_unchanged()
        return super()._conclude()

    def _require_unchanged(self) -> None:
        self.context.root.require_present()
        if Version.of(self.context.root.storage, name := self._stretch.name) != self._stretch.version:
            raise UsageError(f"{name} has changed, or was touched, while in use.\nRun the same command again.")


class SharedFile(InputItem):
    """A worker's pieces of one file share it, and so any local copy, which goes with the last of them."""

    def forget(self) -> None:
        pass

    def __del__(self) -> None:
        super().forget()


class JoinPiecesWork(StretchWork):
    """It has no part to predict. Its one line names the joined file."""

    _stretch: Joining

    def _parts_left(self, saved: SavedLines) -> Iterator[tuple[int, Part]]:
        return iter(())

    def _one_that_passed(self) -> Iterator[tuple[int, Part]]:
        return iter(())

    def _publish(self) -> Outcome:
        context, claim, name = self.context, self.ticket.claim, self._stretch.name
        self._require_current()
        context.storage.raw.refresh(folder := self._piece.folder)
        files = {
            (piece := join(folder, piece_name(at))): self._outputs.file_of(piece) for at in range(self._stretch.pieces)
        }
        if missing := [piece for piece, file in files.items() if not file]:
            error = (
                f"{missing[0]} failed, so nothing was joined: {read_failures(context.storage, missing[:1])[0].error}"
            )
            return Failed(self.ticket.id, Failure(name, error, "load"), 0.0)

        def lines() -> Iterator[Line]:
            return (line for file in filter(None, files.values()) for line in self._outputs.lines(file))

        has_errors = self._outputs.notes.errors(files, fresh=True)
        failure = failure_of_parts(self._piece, [line for line in lines() if "error" in line] if has_errors else [])
        draft = failure or write_joined(context, claim.output, self._stored(name), lambda: map(self._as_pair, lines()))
        if isinstance(draft, Failure):
            return Failed(self.ticket.id, draft, 0.0)
        self._require_unchanged()
        line = {DIGEST_FIELD: draft.digest(), "result": self._stretch.joined}
        try:
            self._outputs.files.publish(draft.key, line["result"], line[DIGEST_FIELD], self._may_replace)
        except OSError:
            draft.discard()
            return Failed(self.ticket.id, Failure(name, name_is_too_long(name), "save"), 0.0)
        self._lines.add_result(0, line, None, Basis(""))
        self._outputs.agree_on_format(".jsonl")
        self._outputs.publish_lines(claim, self._piece, self._lines, line, marks_cuts=False)
        return Done(self.ticket.id, 0.0, draft.size)

    def _as_pair(self, line: Line) -> tuple[Line, Any]:
        if not (path := file_in(line)):
            return fields_of(line), line["result"]
        if (found := self.context.storage.info(path)) is None or found.is_folder:
            raise ItemError(NO_FOLDERS if found else f"{path} is no longer in OUT. Use `shardrun redo` on its input.")
        return fields_of(line), self.context.storage.read(path)
