"""`retry` for pieces: their errors are forgotten, and their results are kept in checkpoints."""

import contextlib
import math
from collections.abc import Callable, Iterable

from shardrun.errors import ItemError
from shardrun.formats.piece_file import Line
from shardrun.inputs.globs import Globs
from shardrun.inputs.split.splitter import Splitter, describe_part
from shardrun.inputs.version import Version
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Survey
from shardrun.job.sinks.checkpoint_file import encode_line, encode_retry
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.notes import FORMATS, ErrorNote
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.piece import Piece
from shardrun.storage import RetryingStorage, join
from shardrun.util.disk_dict import MOST_HELD, Spool


class RowRetry:
    """Finds the pieces that hold errors. Nothing changes until `forget_errors` is called."""

    def __init__(
        self,
        storage: RetryingStorage,
        outputs: PieceOutputs,
        piece_of: Callable[[str], Piece | None],
        folders: Iterable[tuple[str, Survey]],
        match: Globs,
        is_chosen: Callable[[Line], bool] = lambda error: True,
    ) -> None:
        self._storage = storage
        self._outputs = outputs
        self._piece_of = piece_of
        self._match, self._is_chosen = match, is_chosen
        self._key_files = KeyFiles(storage)
        self._checkpoints: dict[str, list[int]] = {}
        self.unfinished: list[str] = []
        for folder, survey in folders:
            for name, numbers in survey.checkpoints.items():
                self._checkpoints[piece := join(folder, name)] = numbers
                if (
                    name not in survey.names
                    and self._piece_of(piece)
                    and outputs.checkpoints.tally(piece, max(numbers)).failed
                ):
                    self.unfinished.append(piece)
        self.notes = [note for note in outputs.notes.errors(fresh=True) if self._may_match(note)]

    def forget_errors(self) -> int:
        """Return how many."""
        return sum(map(self._reopen, self.unfinished)) + sum(map(self._take_back, self.notes))

    def _may_match(self, note: ErrorNote) -> bool:
        """Whether any of a piece's errors may be chosen. If its note omits some, any of its inputs may have failed."""
        entry = self._piece_of(note.output)
        unlisted = entry.inputs if entry and note.count > len(note.lines) else []
        listed = (name for line in note.lines for name in (line["item"], describe_part(line | {"keep": {}})))
        return any(map(self._is_chosen, note.lines)) and self._matches(note.output, *listed, *unlisted)

    def _retries(self, piece: str, splitter: Splitter, error: Line) -> bool:
        return self._is_chosen(error) and self._matches(piece, splitter.name_of(error))

    def _matches(self, piece: str, *parts: str) -> bool:
        """Whether the piece, its table or archive, or one of these parts is chosen."""
        entry = self._piece_of(piece)
        names = (
            *(piece + ending for ending in FORMATS),
            *(entry.inputs if entry and entry.splitter.is_one_input else ()),
            *parts,
        )
        return not self._match or any(map(self._match.match_with_folders, names))

    def _take_back(self, note: ErrorNote) -> int:
        """Copy a published piece to a checkpoint, and only then remove it."""
        entry, earlier = self._piece_of(note.output), self._checkpoints.get(note.output, [])
        published, forgotten = self._storage.info(note.file), note.count
        names = self._key_files.in_place(layout.digest(note.output))
        if published and entry:
            # The piece that is published next is newer, so a line without a key needs this to show a change.
            version = None if names or entry.splitter.is_one_input else Version.before(published.modified)
            splitter, records, done, left = entry.splitter, Spool[bytes](), 0, list[Line]()
            bases = self._key_files.bases(names, note.file)
            with contextlib.suppress(ItemError):  # of a damaged piece, what can be read
                for part, line in enumerate(self._outputs.lines(note.file)):
                    if "error" in line and self._retries(note.output, splitter, line):
                        records.add(encode_retry(part))
                        next(bases, None)
                        continue
                    records.add(encode_line(part, line, version, next(bases, None))[0])
                    done += "error" not in line
                    left += [entry.describe_error(line)] if "error" in line else []
            if (forgotten := note.count - len(left)) <= 0:
                return 0
            self._outputs.checkpoints.remove(note.output, set(earlier) - {1} if done or left else earlier)
            if done or left:
                tally, plan = Tally().plus(done, tuple(left)), entry.plan or note.made_from
                groups = map(b"".join, records.groups(MOST_HELD, math.inf))
                self._outputs.checkpoints.start_from(published, note.output, plan, tally, next(groups))
                for after, group in enumerate(groups, 1):
                    self._outputs.checkpoints.add(note.output, plan, tally, group, after)
        self._storage.remove(note.file)
        self._storage.remove(note.key)
        self._key_files.remove(names)
        return forgotten

    def _reopen(self, output: str) -> int:
        """Forget the errors in an unfinished piece's checkpoints."""
        entry = self._piece_of(output)
        assert entry
        plan = entry.plan or self._outputs.checkpoints.plan_of(output, max(self._checkpoints[output]))
        saved, splitter = self._outputs.checkpoints.read(output, plan), entry.splitter
        errors = {part: line for part, line in saved.lines.items() if "error" in line}
        again = {part for part, line in errors.items() if self._retries(output, splitter, line)}
        if again:
            left = tuple(entry.describe_error(line) for part, line in errors.items() if part not in again)
            tally, records = Tally().plus(len(saved.lines) - len(errors), left), map(encode_retry, sorted(again))
            self._outputs.checkpoints.add(output, plan, tally, b"".join(records), saved.checkpoints)
        return len(again)
