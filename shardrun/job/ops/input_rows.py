"""`collect --with-input`: put the row that it was made from before each record.

A record has only its row's number. So each table must still be what its pieces were planned from, and stay so while it
is read.
"""

import bisect
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from operator import attrgetter, itemgetter
from shlex import quote
from typing import Any, BinaryIO

from shardrun.errors import ItemError, UsageError
from shardrun.formats.column_types import ArrowType, arrow
from shardrun.formats.export import Beside, InputTypes
from shardrun.formats.piece_file import Line
from shardrun.inputs import tables
from shardrun.inputs.split.unchanged import open_unchanged
from shardrun.inputs.tables import columnar
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.kind import Job
from shardrun.job.protocol import layout
from shardrun.job.sources.input_changes import InputChanges, Likeness, reading
from shardrun.job.sources.listings import input_locations
from shardrun.job.sources.plans import Planned, Plans
from shardrun.storage import open_input, scrub

_AGAIN = "Run the job again, which computes only the difference, and then collect."


class InputRows:
    def __init__(self, job: Job, prefix: str, as_json: bool) -> None:
        """The cells are as a handler gets them, or `as_json` as --keep copies them."""
        if job.source.unit != "row":
            raise UsageError("--with-input is for a job that ran the rows of a table, and this one ran files.")
        self.beside = Beside((), prefix)
        """It is complete once `check` has been called."""
        self._job, self._as_json = job, as_json
        self._root = open_input(input_locations(job.storage, job.manifest)[0])
        self._changes = InputChanges(job.storage, self._root, is_thorough=True)
        self._tables: dict[str, tables.Table] = {}
        self._types: dict[str, dict[str, ArrowType | None]] = {}

    def check(self, flat: bool, is_whole: bool) -> None:
        """Find the columns of the tables that have results, and raise unless those are unchanged."""
        job, notes = self._job, []
        entries = {entry.name: entry for entry in Plans(job.storage).read_new()}
        key_files = KeyFiles(job.storage)
        for each in job.source.listed(job.sink):
            entry, piece = entries[each.item], job.source.piece(each.output)
            plans = {name.plan for name in key_files.in_place(layout.digest(each.output))}
            is_outdated = plans and entry.id not in plans and job.sink.file_of(each.output) != each.output
            if is_outdated or (piece and piece.plan != entry.id):
                raise UsageError(f"{each.output} was made before {entry.name} changed.\n{_AGAIN}")
            if entry.table and entry.name not in self._tables:
                self._require_unchanged(entry)
                with reading(entry.name), self._open(entry.name) as file:
                    self._tables[entry.name] = entry.table
                    self._types[entry.name] = tables.columns_of(file, entry.name, entry.table)
                    notes.append(columnar.metadata_of(file, entry.name, entry.table, is_whole))
        columns = dict.fromkeys(itertools.chain(*self._types.values()))
        metadata = notes[0] if notes and notes.count(notes[0]) == len(notes) else None
        self.beside = self.beside._replace(columns=columns, metadata=metadata)
        self._renamed(dict.fromkeys(("item", "row", "error", *(() if flat else ("result",)))))

    def types(self) -> InputTypes:
        """Return the types that each column has in the tables, each once."""
        found: dict[str, list[ArrowType | None]] = {}
        for name, types in self._types.items():
            for column, kind in types.items():
                kind = arrow().string() if self._tables[name].format in ("csv", "lines") else kind
                if not any(type(one) is type(kind) and one == kind for one in found.setdefault(column, [])):
                    found[column].append(kind)
        return found

    def before(self, records: Iterator[Line]) -> Iterator[Line]:
        nulls = dict.fromkeys(self.beside.columns)
        for name, its_records in itertools.groupby(records, itemgetter("item")):
            if name not in self._tables:
                raise UsageError(f"{name} got its first results while they were being collected. Collect them again.")
            with self._open(name) as file:
                rows = _Rows(file, name, self._tables[name], self._as_json)
                for record in its_records:
                    yield nulls | rows.cells(record["row"]) | self._renamed(record)

    def _renamed(self, record: Line) -> Line:
        named = {self.beside.prefix + name: value for name, value in record.items()}
        if clash := [name for name in named if name in self.beside.columns]:
            fix = "another --prefix" if self.beside.prefix else "--prefix new_ (in Python, prefix='new_')"
            raise UsageError(f"The input and the results both have a column {clash[0]!r}.\nTell them apart with {fix}.")
        return named

    def _open(self, name: str) -> AbstractContextManager[BinaryIO]:
        return open_unchanged(self._root, name, self._changes.versions[name], stamp=self._changes.stamps[name])

    def _require_unchanged(self, entry: Planned) -> None:
        with reading(entry.name):
            if not self._root.info(entry.name):
                raise UsageError(
                    f"--with-input needs {entry.name}, which is no longer in {self._root.location}.\n"
                    "If it has moved, run the job again with its new place as IN. To set its results aside, run: "
                    f"shardrun redo --orphans {quote(scrub(self._job.storage.location))}"
                )
        if (likeness := self._changes.compare(entry)) not in (Likeness.SAME, Likeness.GROWN):
            change = "changed" if likeness is Likeness.OTHER else "been touched"
            raise UsageError(f"{entry.name} has {change} since the job ran, so its rows may have moved.\n{_AGAIN}")


class _Rows:
    """Gives a table's rows by their numbers. A piece is read once if those never fall, whatever gaps they leave."""

    def __init__(self, file: BinaryIO, name: str, table: tables.Table, as_json: bool) -> None:
        self._file, self._name, self._table = file, name, table
        self._keep = (table.columns or ()) if as_json and not table.is_text else ()
        self._rest: Iterator[tuple[int, tuple[Line, Any]]] = iter(())
        self._at, self._end, self._cells = 0, 0, Line()

    def cells(self, row: int) -> Line:
        if not 0 <= row < self._table.rows:
            raise UsageError(f"A result is for row {row} of {self._name}, which has no such row.")
        try:
            if not self._at <= row < self._end:
                table, index = self._table, bisect.bisect(self._table.pieces, row, key=attrgetter("first_row")) - 1
                piece = table.pieces[index]
                self._rest = tables.read_rows(self._file, self._name, table, index, self._keep, row - piece.first_row)
                self._at, self._end = -1, piece.first_row + piece.rows
            while self._at < row:
                self._at, (kept, value) = next(self._rest)
                self._cells = kept or tables.as_cells(value)
        except ItemError as error:
            raise UsageError(str(error)) from None
        return self._cells
