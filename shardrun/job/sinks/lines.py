"""The sink in which each output is a piece: a file with a line for each row, file or part."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

from shardrun.errors import ItemError, UsageError
from shardrun.formats.piece_file import Line, read_piece_file
from shardrun.inputs.globs import Globs
from shardrun.job import migrate
from shardrun.job.content.aside import copy_to_draft, remove_shelved, stored_digest
from shardrun.job.content.key_files import VOID, KeyFiles
from shardrun.job.content.keys import Basis
from shardrun.job.content.wholes import whole_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.sinks.counting import Census, count_rows
from shardrun.job.sinks.notes import FORMATS, agreed_format
from shardrun.job.sinks.outputs import PLANNED_PIECE, PieceOutputs
from shardrun.job.sinks.piece_lines import MOST_HELD_IF_BOUNDED, PieceLines
from shardrun.job.sinks.retry import RowRetry
from shardrun.job.sinks.sink import Changing, Found, Sink
from shardrun.job.sources.piece import Listed, Piece
from shardrun.storage import RetryingStorage
from shardrun.util.disk_dict import MOST_HELD, DiskDict
from shardrun.util.humanize import counted
from shardrun.util.spread import spread

MOST_SAMPLED, _MOST_SAMPLED_PIECES = 100_000, 1000
_NAMED_AFTER_ITS_FILE = re.compile(r"(.+)\.(?:jsonl|parquet)", re.DOTALL)


def _with_partless(lines: Iterator[Line], wholes: list[Line]) -> Iterator[Line]:
    """Add, each in its place, the start of every whole that has no line. It has neither a result nor an error."""
    places, passed = {whole_of(start): at for at, start in enumerate(wholes)}, 0
    for whole, its_lines in itertools.groupby(lines, whole_of):
        yield from wholes[passed : places.get(whole, 0)]
        passed = max(passed, places.get(whole, len(wholes)) + 1)  # earlier releases did not note an archive's files
        yield from its_lines
    yield from wholes[passed:]


class LineSink(Sink):
    outputs: PieceOutputs
    endings = FORMATS

    def __init__(
        self,
        storage: RetryingStorage,
        runner: str,
        piece_of: Callable[[str], Piece | None],
        are_planned: bool,
        levels: int,
    ) -> None:
        """Unless the pieces `are_planned`, each is one input file, of any size: `a.mp4` becomes `a.mp4.jsonl`.

        `levels` is the number of cutters that make many parts of one whole.
        """
        super().__init__(storage, runner)
        self._name = PLANNED_PIECE if are_planned else _NAMED_AFTER_ITS_FILE
        # The names of pieces are all in the job's selection, so listing them in flat memory would save nothing.
        self.outputs = self.surveyor = PieceOutputs(storage, runner, self._name)
        self.writer = self.outputs.writer
        self.writer.most_unsaved = MOST_HELD_IF_BOUNDED if are_planned else MOST_HELD
        self._piece_of, self._are_planned, self._levels = piece_of, are_planned, levels

    def names(self, survey: Survey) -> set[str]:
        names = itertools.chain(survey.names, survey.checkpoints, survey.claims)
        return {name for name in names if name[0] != "."} - set(survey.folders)

    def has_results(self) -> bool:
        surveys = self.own_folders.walk(Outputs(self._storage, ""))
        files = (name for _, survey in surveys for name in survey.names.difference(survey.folders))
        return any(name[0] != "." or layout.CHECKPOINT.fullmatch(name) for name in files)

    def could_write(self, name: str) -> bool:
        return bool(self._name.fullmatch(name))

    def file_of(self, output: str) -> str:
        return self.outputs.file_of(output) or output

    def records(self, listed: Iterator[Listed]) -> Iterator[Line]:
        noted = self.outputs.notes.sizes()
        for each in listed:
            piece, start = self._piece_of(each.output), {"item": each.item}
            assert piece
            if each.failure:
                yield from (start | line | {"error": each.failure.error} for line in piece.splitter.outline())
            elif file := self.outputs.file_of(each.output):
                lines: Iterator[Line]
                lines = (start | line for line in self._checked_lines(file, self._sizes_of(each.output, noted)))
                if piece.place_fields and piece.splitter.is_all:
                    wholes = self._are_planned and self.outputs.notes.wholes(each.output)
                    lines = _with_partless(lines, [start | whole for whole in wholes or piece.splitter.outline()])
                yield from lines
            else:
                yield from (start | line for line in self._saved(piece, each.checkpoint).scan())

    def _sizes_of(self, output: str, noted: Mapping[str, list[int]]) -> list[int] | None:
        piece = self._piece_of(output)
        return [piece.size] if piece and piece.size is not None else noted.get(layout.digest(output))

    def _checked_lines(self, file: str, sizes: list[int] | None) -> Iterator[Line]:
        """Yield a published piece's lines, whose number must be one of `sizes`."""
        count = 0
        try:
            for line in self.outputs.lines(file):
                count += 1
                yield line
        except ItemError as error:
            raise self._damaged(file, str(error)) from None
        if sizes and count not in sizes:
            raise self._damaged(file, f"The piece has {counted(count, 'line')}, but was written with {max(sizes):,}.")

    def sample(self, outputs: list[str]) -> Iterator[Found]:
        left, pieces = MOST_SAMPLED, spread(outputs, _MOST_SAMPLED_PIECES)
        for at, output in enumerate(pieces):
            for found in self._first_lines(output, left // (len(pieces) - at)):
                left -= 1
                yield found

    def with_results(self, survey: Survey) -> set[str]:
        return survey.names.union(survey.checkpoints)

    def examples(self, outputs: list[str], count: int, apart: int) -> list[Found]:
        noted = self.outputs.notes.sizes()
        pieces = sorted(itertools.islice((one for one in outputs if noted.get(layout.digest(one)) != [0]), count))
        each, chosen = math.ceil(count / max(1, len(pieces))), list[Found]()
        for output in pieces:
            size = min(self._sizes_of(output, noted) or [each])
            places = spread(range(min(size, each * apart)), each) or [0]
            chosen += (each for at, each in enumerate(self._first_lines(output, places[-1] + 1)) if at in places)
        return spread(chosen, count)

    def _first_lines(self, output: str, most: int) -> Iterator[Found]:
        file, piece = self.outputs.file_of(output), self._piece_of(output)
        try:
            lines = enumerate(self.outputs.lines(file)) if file else self._saved(piece).items() if piece else ()
            yield from (Found(output, line, at) for at, line in itertools.islice(lines, most))
        except (OSError, ItemError, UsageError) as error:
            yield Found(output, {"item": file or output, "error": str(error)})

    def _saved(self, piece: Piece, latest: int = 0) -> DiskDict[int, Line]:
        """Return the lines of an unfinished piece. A file's are those of the content that its latest checkpoint has."""
        checkpoints, output = self.outputs.checkpoints, piece.output
        plan = piece.plan or checkpoints.plan_of(output, latest or len(checkpoints.numbers(output)))
        return checkpoints.read(output, plan).lines

    def count(self, sizes: Mapping[str, int | None], fresh: bool = False, sweep: bool = False) -> Census:
        return count_rows(self._storage, self.outputs, sizes, fresh, sweep)

    def retry_parts(self, match: Globs, changing: Changing) -> int:
        retry = RowRetry(self._storage, self.outputs, cache(self._piece_of), self.walk(), match)
        if not (retry.notes or retry.unfinished):
            return 0
        with changing([note.output for note in retry.notes]):
            migrate.raise_format(self._storage, self._runner)
            return retry.forget_errors()

    def set_aside(self, outputs: list[str]) -> None:
        self.outputs.set_aside(outputs)

    def restore(self, output: str, source: RetryingStorage, key: str, result: str, is_cut_off: bool) -> str:
        """It is for a file that is a piece by itself. One with errors is made again."""
        extension, piece, lines = agreed_format(source), self._piece_of(output), PieceLines(is_bounded=False)
        if not (piece and extension and stored_digest(source, key) == result):
            return ""
        with contextlib.suppress(ItemError, OSError), source.raw.open(key) as file:
            has_moved = False
            for part, line in enumerate(read_piece_file(file, extension)):
                if "error" in line or not (now := self.outputs.files.bring(line, output, self._levels, [source])):
                    return ""
                has_moved |= now is not line and now != line
                lines.restore(part, now)
            if self.outputs.agree_on_format(extension) != extension:
                return ""
            if has_moved:  # its lines name files
                return self.outputs.publish_lines(Claim(output, output, 0), piece, lines, {}, True)[1] or ""
            self.outputs.notes.write_size(output, len(lines))
            if copy_to_draft(source, key, result, self._storage, draft := layout.draft(self._runner, output)):
                publish, names = partial(self.outputs.publish, draft, output, 0), [output] * len(lines.cut_off)
                return result if publish_marked(self._storage, self._runner, output, names or None, publish) else ""
        return ""

    def files_named(self, output: str) -> list[str]:
        return [output + extension for extension in FORMATS]

    def models(self) -> set[str]:
        key_files = KeyFiles(self._storage)
        headers = self._storage.map(key_files.header, key_files.latest())
        return super().models().union(*(each["models"] for each in headers))

    def remove(self, outputs: list[str]) -> None:
        key_files = KeyFiles(self._storage, self._runner)
        for output in outputs if self._are_planned else ():
            piece, names = self._piece_of(output), key_files.in_place(layout.digest(output))
            saved = self.outputs.checkpoints.read(output, piece.plan if piece else "").bases.values()
            if bases := [*(Basis(key) for name in names for key in key_files.keys(name)), *saved]:
                key_files.write(output, VOID, "", (Basis(basis.key) for basis in bases))
            key_files.remove(names)
        remove_shelved(self._storage, [] if self._are_planned else outputs)
        for output in outputs if self.outputs.files.are_used else ():
            self.outputs.files.remove(self.outputs.lines_with_files(output))
        self.outputs.remove_checkpoints(outputs)  # first, or an interruption would leave lines to start from
        self._storage.map(self._storage.remove, filter(None, self._storage.map(self.outputs.file_of, outputs)))
        self._storage.map(self._storage.remove, map(layout.cut_mark, outputs))
        self.outputs.notes.forget(outputs)
        self.outputs.remove_placeholders(outputs)
