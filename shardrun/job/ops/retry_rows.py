"""`retry` for pieces: their errors are forgotten, and their results are kept in checkpoints."""

import contextlib
from collections.abc import Callable

from shardrun.errors import ItemError
from shardrun.formats.checkpoint_file import encode_line, encode_retry
from shardrun.formats.piece_file import Line
from shardrun.job.pieces.checkpoints import Tally
from shardrun.job.pieces.notes import ErrorNote
from shardrun.job.pieces.outputs import PieceOutputs
from shardrun.job.pieces.plans import Planned
from shardrun.storage import RetryingStorage

Chosen = Callable[[str, str], bool]
"""Given a piece and the name of a part that failed, whether to try that again."""


class RowRetry:
    """Each method returns how many errors it forgot."""

    def __init__(self, storage: RetryingStorage, outputs: PieceOutputs, chosen: Chosen) -> None:
        self._storage = storage
        self._outputs = outputs
        self._chosen = chosen

    def take_back(self, note: ErrorNote, entry: Planned | None, earlier: list[int]) -> int:
        """Copy a published piece to a checkpoint, and only then remove it. `earlier` are checkpoints left beside it."""
        published, forgotten = self._storage.info(note.file), note.count
        if published and entry:
            seen = None if entry.stamp else (None, published.modified)  # else `redo --changed` would miss a change
            splitter, records, done, left = entry.splitter(note.output), list[bytes](), 0, list[Line]()
            with contextlib.suppress(ItemError):  # of a damaged piece, what can be read
                for part, line in enumerate(self._outputs.lines(note.file)):
                    if "error" in line and self._chosen(note.output, splitter.name_of(line)):
                        records.append(encode_retry(part))
                        continue
                    records.append(encode_line(part, line, seen)[0])
                    done += "error" not in line
                    left += [splitter.describe_error(line)] if "error" in line else []
            if (forgotten := note.count - len(left)) <= 0:
                return 0
            self._outputs.checkpoints.remove(note.output, set(earlier) - {1} if done or left else earlier)
            if done or left:
                tally = Tally().plus(done, tuple(left))
                self._outputs.checkpoints.start_from(published, note.output, entry.id, tally, b"".join(records))
        self._storage.remove(note.file)
        self._storage.remove(note.key)
        return forgotten

    def reopen(self, output: str, entry: Planned) -> int:
        """Forget the errors in an unfinished piece's checkpoints."""
        saved, splitter = self._outputs.checkpoints.read(output, entry.id), entry.splitter(output)
        errors = {part: line for part, line in sorted(saved.lines.items()) if "error" in line}
        again = {part for part, line in errors.items() if self._chosen(output, splitter.name_of(line))}
        if again:
            left = tuple(splitter.describe_error(line) for part, line in errors.items() if part not in again)
            tally, records = Tally().plus(len(saved.lines) - len(errors), left), map(encode_retry, sorted(again))
            self._outputs.checkpoints.add(output, entry.id, tally, b"".join(records), saved.checkpoints)
        return len(again)
