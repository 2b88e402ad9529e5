"""Give open pieces the earlier results that have their keys: as a checkpoint, or as the piece if none is missing.

The new rows and the earlier lines are joined on disk, a bucket of keys at a time, so memory stays flat.
"""

import itertools
import pickle
from collections.abc import Iterator, Sequence

from shardrun.cutters.registry import Cutters
from shardrun.formats.piece_file import Line
from shardrun.inputs.content import Content, size_of, stamps
from shardrun.job.content.checks import Checks
from shardrun.job.content.earlier_lines import EarlierLines, KnownFiles, Lot
from shardrun.job.content.keys import GIVEN, MODEL, SAMPLE, Basis, Given
from shardrun.job.content.wholes import Whole, read_files, whole_of, wholes_of
from shardrun.job.protocol.claims import Claim
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.source import RunContext
from shardrun.storage import split
from shardrun.util.disk_dict import Buckets, Spool

_FILTERED_BELOW = 100_000
"""Up to so many wanted keys are held in memory, so that pieces which have none of them need not be read."""
_ENTRY_BYTES = 200

_Earlier = tuple[str, bytes, bool]
"""The key of a row or a file; its lines without its own fields, pickled; and whether those are all of its lines."""


class Seeding:
    def __init__(self, run: RunContext, cutters: Cutters, outputs: PieceOutputs, checks: Checks) -> None:
        self._run, self._cutters, self._outputs, self._checks = run, cutters, outputs, checks
        self._given, self._root, own = Given(run.model, cutters, run.root.storage), run.root.storage, run.manifest
        jobs = [(run.session.storage, own), *run.reuse]
        sources = (EarlierLines(storage, each, own.usable(each), each is own) for storage, each in jobs)
        self._sources = list(filter(None, sources))
        self._wanted = Buckets[tuple[str, int, int]]()
        self._offered = Buckets[_Earlier]()
        self._taken = Buckets[tuple[str, str | None]]()
        """The results that a table has already, or with None for its name, that no table may have."""
        self._sought: set[str] | None = set()
        self._known = KnownFiles()

    def seed(self, pieces: Sequence[Piece], gone_sizes: set[int]) -> int:
        """Return how many lines were reused. `gone_sizes` are those of files that have results and are not in IN."""
        if not (pieces and self._sources):
            return 0
        self._known.spare_sizes |= gone_sizes
        for source in self._sources if any(map(self._reads_files, pieces)) else ():
            source.add_files(self._known, self._root.location)
        wholes, tables = Spool[list[Whole]](), list[str]()
        for number, piece in enumerate(pieces):
            self._checks.pause(0)
            tables.append(split(piece.output)[0])
            wholes.add(self._want(number, piece))
        for source in self._sources:
            for key in source.void_keys():
                self._taken.add(key[:2], (key, None), _ENTRY_BYTES)
            for lot in source.lots():
                self._checks.pause(0)
                self._offer(source, lot)
        hits = self._join(tables)
        return sum(self._give(piece, wholes[at], dict(hits.take(at))) for at, piece in enumerate(pieces) if at in hits)

    def _reads_files(self, piece: Piece) -> bool:
        return bool(self._cutters.file_column) or not piece.splitter.is_one_input

    def _want(self, number: int, piece: Piece) -> list[Whole]:
        saved = self._outputs.checkpoints.read(piece.output, piece.plan)
        for key, _ in saved.bases.values():
            self._taken.add(key[:2], (key, split(piece.output)[0]), _ENTRY_BYTES)
        if saved.lines and self._cutters.splitting:
            return []
        wholes = read_files(self._run, wholes_of(self._run, self._given, piece, self._cutters), self._digests)
        for at, (_, given, _) in enumerate(wholes):
            if given and not (saved.lines and at in saved.lines):
                self._wanted.add(given[:2], (given, number, at), _ENTRY_BYTES)
        if self._sought is not None:
            self._sought.update(given for _, given, _ in wholes)
            self._sought = self._sought if len(self._sought) < _FILTERED_BELOW else None
        return wholes

    def _digests(self, paths: list[str]) -> Iterator[Content | None]:
        """Yield the content of each file as far as it is known, or None if the file is worth reading."""
        for path, stamp in zip(paths, stamps(self._root, paths), strict=True):
            versions, size = self._known.of(path, only_ours=not stamp), size_of(stamp)
            # The result of a file that is gone may be all that is left of it.
            if same := next((each for each in reversed(versions) if each.stamp == stamp or not stamp), None):
                yield same
            else:
                may_have_moved = not self._run.model.knows_names and size in self._known.spare_sizes
                is_likely = may_have_moved or any(size_of(each.stamp) == size for each in versions)
                yield None if is_likely else Content(stamp, "")

    def _offer(self, source: EarlierLines, lot: Lot) -> None:
        sought, own_fields, table = self._sought, source.own_fields, split(lot.output)[0]
        if sought is not None and sought.isdisjoint(key[GIVEN] for key in lot.keys if key):
            return
        pairs = zip(lot.keys, lot.lines(), strict=False)
        is_cut = bool(self._cutters.splitting)
        groups = (
            (list(some) for _, some in itertools.groupby(pairs, lambda pair: whole_of(pair[1]))) if is_cut else None
        )
        for group in groups or ([pair] for pair in pairs):
            first, lines = next((key for key, _ in group if key), ""), list[Line]()
            for key, line in group:
                is_cut_off = line.get("cut_off") is True and "cut_off" not in own_fields
                if key and key[GIVEN] == first[GIVEN] and (model := source.usable(key[MODEL], is_cut_off)):
                    if "cut_off" in line and not is_cut_off:  # Parquet gives every line every column
                        del line["cut_off"]
                    lines.append({name: value for name, value in line.items() if name not in own_fields})
                    first = first[GIVEN] + model + first[SAMPLE]
            if lines and (sought is None or first[GIVEN] in sought):
                data = pickle.dumps(lines)
                self._offered.add(
                    first[:2], (first, data, lot.is_whole and len(lines) == len(group)), len(data) + _ENTRY_BYTES
                )
                if lot.output:
                    self._taken.add(first[:2], (first, table), _ENTRY_BYTES)

    def _join(self, tables: list[str]) -> Buckets[tuple[int, _Earlier]]:
        """Return the hits by piece. Unless the answer is fixed, no two rows of a table get the same sample."""
        hits, is_fixed = Buckets[tuple[int, _Earlier]](), self._given.is_fixed
        for bucket in self._wanted.names():
            taken = {(key[GIVEN], key[SAMPLE], table) for key, table in self._taken.take(bucket)}
            samples: dict[str, dict[str, _Earlier]] = {}
            for earlier in sorted(self._offered.take(bucket), key=lambda earlier: not earlier[2]):
                if not (taken and (earlier[0][GIVEN], earlier[0][SAMPLE], None) in taken):
                    samples.setdefault(earlier[0][GIVEN], {}).setdefault(earlier[0][SAMPLE], earlier)
            left: dict[tuple[str, str], Iterator[tuple[str, _Earlier]]] = {}
            for given, number, at in self._wanted.take(bucket):
                if found := samples.get(given):
                    table = tables[number]
                    some = iter(found.items())
                    for sample, earlier in some if is_fixed else left.setdefault((given, table), some):
                        if is_fixed or (given, sample, table) not in taken:
                            hits.add(number, (at, earlier), len(earlier[1]) + _ENTRY_BYTES)
                            break
        return hits

    def _lines_of(self, piece: Piece, start: Line, data: bytes) -> list[Line]:
        """Return the earlier lines of a row or a file, with any files that they name in place; or none."""
        levels, others = len(self._cutters.splitting), [storage for storage, _ in self._run.reuse]
        lines = [self._outputs.files.bring(start | line, piece.folder, levels, others) for line in pickle.loads(data)]
        return [] if None in lines else list(filter(None, lines))

    def _give(self, piece: Piece, wholes: list[Whole], hits: dict[int, _Earlier]) -> int:
        self._checks.require_turn()
        lines, records, is_cut = PieceLines(piece.size is not None), list[bytes](), bool(self._cutters.splitting)
        found = {at: self._lines_of(piece, wholes[at][0], data) for at, (_, data, _) in hits.items()}
        hits = {at: hit for at, hit in hits.items() if found[at]}
        is_complete = len(hits) == len(wholes) and (not is_cut or all(is_whole for *_, is_whole in hits.values()))
        # Until some piece has been published, only the model can tell which format suits.
        extension = next(filter(None, (each.format for each in self._sources)), "")
        is_complete &= bool(extension)
        for at, (key, _, _) in sorted(hits.items()):
            for line in found[at]:
                record = lines.add_result(len(lines) if is_cut else at, line, None, Basis(key, wholes[at][2]))
                records += [] if is_complete else [record]
        if is_complete:
            self._outputs.agree_on_format(extension)
            lines.wholes = [start for start, _, _ in wholes] if is_cut else []
            claim = Claim(piece.output, piece.output, 0)
            self._outputs.publish_lines(claim, piece, lines, lines.first_result(), self._run.model.is_built_in)
        else:
            checkpoints = self._outputs.checkpoints
            saved = checkpoints.read(piece.output, piece.plan)
            tally = checkpoints.tally(piece.output, saved.checkpoints) if saved.lines else Tally()
            checkpoints.add(piece.output, piece.plan, tally.plus(len(lines), ()), b"".join(records), saved.checkpoints)
        return len(lines)
