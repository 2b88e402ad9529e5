"""The claim protocol for pieces, which are outputs that each hold many results."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from shardrun.errors import ItemError
from shardrun.formats import piece_file
from shardrun.formats.column_types import decode_types
from shardrun.formats.piece_file import Line
from shardrun.job.content.aside import digest_of_result, set_aside, stored_digest
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.content.keys import Basis
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.job.protocol.outputs import Survey
from shardrun.job.sinks.notes import ERRORS_NOTED, FORMATS, ErrorNote, Notes, agreed_format
from shardrun.job.sinks.part_files import NUMBERED, PartFiles
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sinks.resumable import ResumableOutputs
from shardrun.job.sources.piece import Piece, piece_name
from shardrun.storage import Listing, RetryingStorage, join, split

PLANNED_PIECE = re.compile(r"(?:\.(?=join))?((?:part|pack|join)-[0-9]{5,})\.(?:jsonl|parquet)")
_JOIN = re.compile(r"join-([0-9]+)")
"""The piece that joins so many others. Its one line names the joined file, and its own file is hidden."""


class PieceOutputs(ResumableOutputs):
    """Looks at pieces, and publishes them.

    A piece is claimed under a name without an extension, since its format depends on its results. The first piece to be
    finished fixes the format for the whole job, so a piece can only ever have one name.
    """

    def __init__(self, storage: RetryingStorage, runner: str, name: re.Pattern[str] = PLANNED_PIECE) -> None:
        """`name` matches the file of a piece, and its first group is the piece's name."""
        super().__init__(storage, runner)
        self.notes = Notes(storage, runner)
        self.files = PartFiles(storage, runner)
        self._key_files = KeyFiles(storage, runner)
        self._name = name
        self._format: str | None = None

    def survey_of(self, folder: str, listing: Listing) -> Survey:
        survey = super().survey_of(folder, listing)
        survey.numbered = list(filter(NUMBERED.match, survey.names)) if self._name is PLANNED_PIECE else []
        survey.names = {found[1] for found in map(self._name.fullmatch, survey.names - set(survey.folders)) if found}
        if survey.folders and (own := survey.names.union(survey.checkpoints, survey.claims, survey.failures)):
            # These hold results, or are results, and mirror no folder of IN.
            own.update(survey.numbered)
            survey.folders = [name for name in survey.folders if name not in own]
        return survey

    def must_wait(self, name: str, survey: Survey) -> bool:
        count = _JOIN.fullmatch(name) if self._name is PLANNED_PIECE else None
        pieces = map(piece_name, range(int(count[1]) if count else 0))
        return any(piece not in survey.names and piece not in survey.failures for piece in pieces)

    def exists(self, output: str) -> bool:
        return self.file_of(output) is not None

    def file_of(self, output: str) -> str | None:
        names = (self._file(output, extension) for extension in ((self._format,) if self._format else FORMATS))
        return next((name for name in names if self._storage.exists(name)), None)

    def lines(self, file: str) -> Iterator[Line]:
        with self._storage.retry(self._storage.raw.open, file) as opened:
            yield from piece_file.read_piece_file(opened, file)

    def agree_on_format(self, suits: str) -> str:
        if self._format is None:
            first = self._storage.put(
                layout.draft(self._runner, layout.PIECE_FORMAT), layout.PIECE_FORMAT, suits.encode()
            )
            self._format = (None if first else agreed_format(self._storage)) or suits
        return self._format

    def publish_lines(
        self, claim: Claim, piece: Piece, lines: PieceLines, like: Line, marks_cuts: bool, made_from: str = ""
    ) -> tuple[int, str | None]:
        """Publish a piece in the agreed format, as `publish_piece` does. `like` is any good line of the job."""
        assert self._format
        data = lines.encode(self._format, like, decode_types(piece.splitter.kept_types))
        if piece.size is None:
            self.notes.write_size(claim.output, len(lines))
        if lines.wholes and lines.wholes != list(piece.splitter.outline()):
            self.notes.write_wholes(claim.output, lines.wholes)
        errors = [line for _, line in sorted(lines.errors.items())]
        cut_off = [piece.splitter.name_of(line) for _, line in sorted(lines.cut_off.items())] if marks_cuts else None
        keyed = (piece.plan, bases, lines.partless) if not made_from and (bases := lines.bases()) is not None else None
        return self.publish_piece(claim, data, errors, piece.describe_error, made_from, cut_off, keyed)

    def publish_piece(
        self,
        claim: Claim,
        data: bytes | IO[bytes],
        errors: list[Line],
        describe: Callable[[Line], Line],
        made_from: str = "",
        cut_off: list[str] | None = None,
        keyed: tuple[str, list[Basis], list[tuple[str, str, str]]] | None = None,
    ) -> tuple[int, str | None]:
        """Note the piece's error lines, as `describe` gives them, write its keys under its plan's id, and publish it.

        Return its size, and its digest unless another runner's piece was there first.
        """
        assert self._format
        storage, file = self._storage, self._file(claim.output, self._format)
        size = len(data) if isinstance(data, bytes) else data.seek(0, os.SEEK_END)

        def note(errors: list[Line]) -> ErrorNote:
            return ErrorNote(
                claim.output, file, size, len(errors), list(map(describe, errors[:ERRORS_NOTED])), made_from
            )

        has_noted = self.notes.write(note(errors))
        draft = layout.draft(self._runner, claim.output)
        storage.retry(self._write_draft, draft, data)
        result = digest_of_result(data, partial(storage.raw.draft_path, draft))
        keys = keyed and self._key_files.write(claim.output, result, *keyed)
        publish = partial(self.publish, draft, claim.output, claim.number)
        is_first = publish_marked(storage, self._runner, claim.output, cut_off, publish)
        if has_noted and not is_first:  # we may have replaced the winner's note
            lines = self.lines(file) if (theirs := storage.info(file)) and theirs.size == size else ()
            self.notes.write(note([line for line in lines if "error" in line]))
        if keys and not is_first and stored_digest(storage, file) != result:
            self._key_files.remove([keys])
        return size, result if is_first else None

    def _write_draft(self, draft: str, data: bytes | IO[bytes]) -> None:
        raw = self._storage.raw
        if isinstance(data, bytes):
            raw.write_draft(draft, data)
            return
        data.seek(0)
        with raw.draft_path(draft).open("wb") as file:
            shutil.copyfileobj(data, file)
        raw.flush_draft(draft)

    def set_aside(self, outputs: Sequence[str]) -> None:
        """Move these pieces and their checkpoints aside, and forget their notes and failures."""

        def move(look: tuple[str, str, Survey]) -> None:
            output, name, survey = look
            self.files.set_aside(self.lines_with_files(output) if has_files else ())
            if numbers := survey.checkpoints.get(layout.checkpoint_stem(name)):
                self.checkpoints.set_aside(output, numbers)
            if name in survey.names and (file := self.file_of(output)):
                set_aside(self._storage, output, file)
            for stems, key in ((survey.cut_marks, layout.cut_mark), (survey.failures, layout.failure_record)):
                if layout.stem(name) in stems:
                    self._storage.remove(key(output))

        has_files = self.files.are_used
        self._storage.map(move, self.look_at(outputs))
        self.notes.forget(outputs)

    def lines_with_files(self, output: str) -> Iterator[Line]:
        """Yield all that can be read of a piece and its checkpoints."""
        yield from self.checkpoints.lines_of(output, self.checkpoints.numbers(output))
        with contextlib.suppress(ItemError):
            yield from self.lines(file) if (file := self.file_of(output)) else ()

    def remove_placeholders(self, outputs: list[str]) -> None:
        """Remove every placeholder of these pieces. The caller must know that no runner is at work."""
        found = ((output, survey.claims.get(name, ())) for output, name, survey in self.look_at(outputs))
        self._storage.map(self._storage.remove, [layout.placeholder(each, at) for each, some in found for at in some])

    def _install(self, draft: str, output: str) -> bool:
        assert self._format
        return super()._install(draft, self._file(output, self._format))

    def _file(self, output: str, extension: str) -> str:
        folder, name = split(output)
        return (
            join(folder, f".{name}") if self._name is PLANNED_PIECE and _JOIN.fullmatch(name) else output
        ) + extension
