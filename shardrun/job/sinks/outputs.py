"""The claim protocol for pieces, which are outputs that each hold many results."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import IO

from shardrun.errors import ShardrunError
from shardrun.formats import piece_file
from shardrun.formats.column_types import decode_types
from shardrun.formats.piece_file import Line
from shardrun.job.content.aside import digest_of_result, set_aside, stored_digest
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.content.keys import Basis
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
from shardrun.job.sinks.checkpoints import Checkpoints
from shardrun.job.sinks.notes import ERRORS_NOTED, FORMATS, ErrorNote, Notes, agreed_format
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sources.piece import Piece
from shardrun.storage import Listing, RetryingStorage, join, split

PLANNED_PIECE = re.compile(r"((?:part|pack)-[0-9]{5,})\.(?:jsonl|parquet)")


class PieceOutputs(Outputs):
    """Looks at pieces, and publishes them.

    A piece is claimed under a name without an extension, since its format depends on its results. The first piece to be
    finished fixes the format for the whole job, so a piece can only ever have one name.
    """

    def __init__(self, storage: RetryingStorage, runner: str, name: re.Pattern[str] = PLANNED_PIECE) -> None:
        """`name` matches the file of a piece, and its first group is the piece's name."""
        super().__init__(storage, runner)
        self.notes = Notes(storage, runner)
        self.checkpoints = Checkpoints(storage, runner)
        self.writer = CheckpointWriter(storage, self.checkpoints, self._exists_by_now)
        self._key_files = KeyFiles(storage, runner)
        self._name = name
        self._format: str | None = None

    def survey_of(self, folder: str, listing: Listing) -> Survey:
        survey = super().survey_of(folder, listing)
        for each in filter(None, map(layout.CHECKPOINT.fullmatch, survey.names)):
            survey.checkpoints.setdefault(each["stem"], []).append(int(each["number"]))
        survey.names = {found[1] for found in map(self._name.fullmatch, survey.names - set(survey.folders)) if found}
        return survey

    def sweep(self, folder: str, survey: Survey) -> None:
        super().sweep(folder, survey)
        for name in sorted(survey.names.intersection(survey.checkpoints)):
            output = join(folder, name)
            if (file := self.file_of(output)) and self.checkpoints.are_void(output, file):
                self.checkpoints.remove(output, survey.checkpoints.pop(name))

    def exists(self, output: str) -> bool:
        return self.file_of(output) is not None

    def _exists_by_now(self, output: str) -> bool:
        self._storage.raw.refresh(split(output)[0])  # NFS remembers, from the claim, that the name was free
        return self.exists(output)

    def file_of(self, output: str) -> str | None:
        names = (output + extension for extension in ((self._format,) if self._format else FORMATS))
        return next((name for name in names if self._storage.exists(name)), None)

    def lines(self, file: str) -> Iterator[Line]:
        with self._storage.retry(self._storage.raw.open, file) as opened:
            yield from piece_file.read_piece_file(opened, file)

    def vacate(self, output: str) -> None:
        """Leave the finished lines for the piece's next owner. If OUT takes no more, the claim must still go."""
        with contextlib.suppress(ShardrunError):
            self.writer.close(output)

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
        storage, file = self._storage, claim.output + self._format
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
            if numbers := survey.checkpoints.get(layout.checkpoint_stem(name)):
                self.checkpoints.set_aside(output, numbers)
            if name in survey.names and (file := self.file_of(output)):
                set_aside(self._storage, output, file)
            for stems, key in ((survey.cut_marks, layout.cut_mark), (survey.failures, layout.failure_record)):
                if layout.stem(name) in stems:
                    self._storage.remove(key(output))

        self._storage.map(move, self.look_at(outputs))
        self.notes.forget(outputs)

    def remove_checkpoints(self, outputs: list[str]) -> None:
        looks = self.look_at(outputs)
        found = [(output, survey.checkpoints.get(layout.checkpoint_stem(name), ())) for output, name, survey in looks]
        self._storage.map(lambda pair: self.checkpoints.remove(*pair), found)

    def remove_placeholders(self, outputs: list[str]) -> None:
        """Remove every placeholder of these pieces. The caller must know that no runner is at work."""
        found = ((output, survey.claims.get(name, ())) for output, name, survey in self.look_at(outputs))
        self._storage.map(self._storage.remove, [layout.placeholder(each, at) for each, some in found for at in some])

    def look_at(self, outputs: Collection[str], fresh: bool = True) -> Iterator[tuple[str, str, Survey]]:
        """Yield each piece, its name in its folder, and a survey of that."""
        surveys = dict(self.survey_each(sorted({split(output)[0] for output in outputs}), fresh))
        return ((output, split(output)[1], surveys[split(output)[0]]) for output in outputs)

    def _install(self, draft: str, output: str) -> bool:
        assert self._format
        return super()._install(draft, output + self._format)
