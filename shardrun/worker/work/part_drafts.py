"""The results of one piece's rows or parts that are files, from their drafts to their lines."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError, UsageError
from shardrun.formats.piece_file import DIGEST_FIELD, Line
from shardrun.inputs.split.rows import Rows
from shardrun.job.sinks.notes import FORMATS
from shardrun.job.sinks.part_files import PartFiles, path_of
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sources.piece import Piece
from shardrun.worker.work.base import Context, Entry
from shardrun.worker.work.draft import Draft

NO_FOLDERS = "A part's result must be a file to be joined, and this is a folder."


class PartDrafts:
    """Each entry is handled by one thread at a time."""

    def __init__(
        self, context: Context, piece: Piece, files: PartFiles | None, may_replace: Callable[[], bool]
    ) -> None:
        """Without `files`, the results are only to be joined, and a line holds its file's bytes."""
        assert context.cutting
        self.size = 0
        self._context, self._piece, self._files, self._may_replace = context, piece, files, may_replace
        self._are_all_files, self._suffix = context.cutting.writes_files, context.cutting.file_suffix
        self._is_joined, self._cutters = context.cutting.join is not None, context.cutting.job.cutters
        self._drafts: dict[int, Draft] = {}

    def path(self, part: int) -> Path:
        return self._of(part).path()

    def is_file(self, entry: Entry) -> bool:
        """Whether the entry's result, which `predict` has given, is a file."""
        is_bytes = self._is_joined and isinstance(entry.value, bytes)
        return self._are_all_files or is_bytes or (entry.part in self._drafts and self._drafts[entry.part].is_written)

    def fill(self, entry: Entry) -> float:
        return self._of(entry.part).fill(entry.value, entry.subject)

    def flush(self, entry: Entry) -> None:
        if self._files and (draft := self._drafts.get(entry.part)):
            draft.flush()

    def publish(self, entry: Entry, start: Line, is_canary: bool) -> Line:
        """Return the end of the entry's line."""
        draft = self._drafts[entry.part]
        digest, result = draft.digest(), self._content(draft) if self._files is None else None
        if self._files and not is_canary:
            self._require_a_free_name()
            numbers = getattr(entry.subject, "numbers", ())
            result = path_of(
                self._piece.folder, start, numbers if numbers or "row" in start else [entry.part], self._suffix
            )
            if not self._files.publish(draft.key, result, digest, self._may_replace) and self._may_replace():
                raise ItemError(f"Another runner wrote {result} at the same moment.")
            self.size += draft.size
            self._context.measure(entry.name, bytes=draft.size)
        self._drafts.pop(entry.part).discard(is_published=bool(self._files) and not is_canary)
        return {DIGEST_FIELD: digest, "result": result}

    def set_aside_others(self, lines: PieceLines) -> None:
        """Set aside the files in the piece's share of its folder that these, all of its lines, do not name."""
        cutters, splitter = self._cutters, self._piece.splitter
        if self._files and not cutters.join and self._files.are_used and self._may_replace():
            levels = len(cutters.splitting) + isinstance(splitter, Rows)
            self._files.set_aside_others(self._piece.folder, levels, self._suffix, lines.scan(), splitter.numbers)

    def discard(self, entry: Entry, error: BaseException | None = None) -> None:
        """Raise if a fault of OUT is behind the error."""
        if draft := self._drafts.pop(entry.part, None):
            fault = draft.storage_fault(error) if error else None
            draft.discard()
            if fault:
                raise self._context.storage.explain(fault)

    def _require_a_free_name(self) -> None:
        other, _, extension = (name := self._piece.output).rpartition(".")
        if f".{extension}" in FORMATS and name == self._piece.folder and self._context.root.storage.info(other):
            raise UsageError(f"{other} and {name} both need the name {name} in OUT. Leave one out with --exclude.")

    def _content(self, draft: Draft) -> Any:
        import numpy as np

        if (data := draft.read()) is None:
            raise ItemError(NO_FOLDERS)
        return np.frombuffer(data, np.uint8)

    def _of(self, part: int) -> Draft:
        if part not in self._drafts:
            self._drafts[part] = Draft(self._context, self._piece.output, self._suffix)
        return self._drafts[part]
