"""Read some of a job's results, from all over it, each with what it takes to find its input again."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from shardrun.errors import ItemError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.formats.export import decode_output
from shardrun.formats.piece_file import Line
from shardrun.job.output_index import OwnFolders
from shardrun.job.output_kinds import outputs_of, piece_outputs_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Selection
from shardrun.job.sources.plans import Planned, Plans
from shardrun.report.spread import spread
from shardrun.storage import RetryingStorage, join, split

MOST_FILES, MOST_LINES = 10_000, 100_000
_MOST_PIECES, _MOST_FOLDERS = 1000, 2000
_MOST_BYTES = 2 << 20
_SAMPLES, _SAMPLED_PIECES, _SAMPLED_PARTS = 12, 4, 600


class Found(NamedTuple):
    output: str
    line: Line | None = None
    """None for an output that is one result, and has not been read."""
    at: int = 0
    """The line's place in its piece."""
    entry: Planned | None = None


class ResultReader:
    """The same outputs always give the same choice."""

    def __init__(self, storage: RetryingStorage, manifest: Manifest) -> None:
        self._storage = storage
        self._manifest = manifest
        self._pieces = piece_outputs_of(storage, manifest)
        self._by_folder = [self._planned()] if manifest.has_plans else self._listed()

    def samples(self) -> list[Found]:
        """A dozen. Neighbouring frames look alike, so parts are taken from further apart than rows are."""
        in_turn = (found for turn in itertools.zip_longest(*self._by_folder) for found in turn if found)
        chosen = self._by_folder[0] if self._manifest.has_plans else sorted(itertools.islice(in_turn, _SAMPLES))
        if not self._manifest.has_pieces:
            return chosen
        pieces = spread(chosen, _SAMPLES if self._manifest.cut_into else _SAMPLED_PIECES)
        each = math.ceil(_SAMPLES / max(1, len(pieces)))
        among = _SAMPLED_PARTS * each // _SAMPLES if self._manifest.cut_into else each
        return [found for piece in pieces for found in spread(list(self._read(piece, among)), each)][:_SAMPLES]

    def many(self) -> Iterator[Found]:
        """All of a small job's results, and of a large one's an even sample. Only JSON and text are read."""
        outputs = [found for folder in self._by_folder for found in folder]
        if self._manifest.has_pieces:
            left, pieces = MOST_LINES, spread(outputs, _MOST_PIECES)
            for at, piece in enumerate(pieces):
                for found in self._read(piece, left // (len(pieces) - at)):
                    left -= 1
                    yield found
        elif extension_of(self._manifest.naming.suffix) in ("json", "txt"):
            chosen = iter(spread(outputs, MOST_FILES))
            while some := list(itertools.islice(chosen, 4 * self._storage.raw.parallel)):
                yield from filter(None, self._storage.map(self._whole, some))

    def _listed(self) -> list[list[Found]]:
        """The outputs of each folder that has any, shuffled. Only their names are held."""
        outputs, selection = outputs_of(self._storage, self._manifest), Selection.read(self._storage)
        if selection:
            surveys = outputs.survey_each(spread(list(filter(layout.is_inside, selection.folders)), _MOST_FOLDERS))
        else:
            surveys = OwnFolders(None).walk(outputs)
        listed, suffix, rng = [], self._manifest.naming.suffix, random.Random(0)
        for folder, survey in surveys:
            mirrors = (
                [name for at, name in map(split, selection.mirrors) if at == folder] if selection else survey.folders
            )
            if names := [name for name in survey.names.difference(mirrors) if name.endswith(suffix) and name[0] != "."]:
                listed.append((folder, sorted(names)))
        rng.shuffle(listed)
        share = min(1.0, MOST_FILES / max(1, sum(len(names) for _, names in listed)))
        return [
            [Found(join(folder, name)) for name in rng.sample(names, math.ceil(share * len(names)))]
            for folder, names in listed
        ]

    def _planned(self) -> list[Found]:
        entries = Plans(self._storage).read_new()
        surveys = dict(self._pieces.survey_each(list({entry.folder for entry in entries})))
        return [
            Found(name, entry=entry)
            for entry in entries
            for name in entry.pieces
            if split(name)[1] in surveys[entry.folder].names
        ]

    def _read(self, piece: Found, most: int) -> Iterator[Found]:
        file = self._pieces.file_of(piece.output) or piece.output
        try:
            for at, line in enumerate(itertools.islice(self._pieces.lines(file), most)):
                yield Found(piece.output, line, at, piece.entry)
        except (OSError, ItemError, UsageError) as error:
            yield Found(piece.output, {"item": file, "error": str(error)})

    def _whole(self, found: Found) -> Found | None:
        try:
            with self._storage.raw.open(found.output) as file:
                data = file.read(_MOST_BYTES)
            return Found(found.output, {"result": decode_output(data, self._manifest.naming.suffix)})
        except (OSError, ItemError):
            return None
