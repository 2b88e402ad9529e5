"""Recognise tables that have a transaction log. Only the log says which of their Parquet files and rows are current."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from shardrun.errors import ShardrunError
from shardrun.storage import Storage, is_url, join, open_input, split


class _LogFormat(NamedTuple):
    name: str
    folder: str
    files: str
    """A pattern for a file in that folder."""
    export: str


_FORMATS = (
    _LogFormat(
        "Delta Lake",
        "_delta_log",
        r"\d{20}\..+",
        "pyarrow.dataset.write_dataset(deltalake.DeltaTable({table!r}).scan(), 'plain', format='parquet')",
    ),
    _LogFormat(
        "Apache Iceberg",
        "metadata",
        r".+\.metadata\.json(\.gz)?",
        "pyarrow.dataset.write_dataset(catalog.load_table(NAME).scan().to_arrow_batch_reader(), 'plain', "
        "format='parquet')  # PyIceberg",
    ),
    _LogFormat(
        "Apache Hudi",
        ".hoodie",
        r"hoodie\.properties",
        "spark.read.format('hudi').load({table!r}).write.parquet('plain')",
    ),
)
_BELOW_THE_TOP = re.compile(r"[^:]+://[^/:]*(:\d+)?/[^/:?]")  # a URL that goes on after its bucket or host


class LoggedTable(NamedTuple):
    location: str
    format: _LogFormat
    folder: str
    """Its folder in IN; empty if it holds IN."""

    @property
    def problem(self) -> str:
        return (
            f"{self.location} is a table in the {self.format.name} format. Its Parquet files also hold rows that were "
            "deleted or replaced, and shardrun does not read the log that tells which."
        )

    @property
    def advice(self) -> str:
        exclude = f"\nOr leave it out with --exclude {shlex.quote('/' + self.folder)}." if self.folder else ""
        export = self.format.export.format(table=self.location)
        return f"Export it to a folder of plain Parquet, and give that as IN. In Python:\n  {export}{exclude}"


class TransactionLogs:
    """Finds the tables with a log in, at and above IN. It looks in each folder once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._found: dict[str, LoggedTable | None] = {}

    def table_of(self, folder: str) -> LoggedTable | None:
        """Return the table that this folder of IN is, or is part of."""
        if folder not in self._found:
            if folder:
                found = self.table_of(split(folder)[0]) or _table_at(self._storage, folder)
            else:
                found = next(filter(None, (_table_at(above, "") for above in _upwards(self._storage))), None)
            self._found[folder] = found
        return self._found[folder]


def _upwards(storage: Storage) -> Iterator[Storage]:
    if not is_url(storage.location):
        storage = open_input(os.path.realpath(storage.location))
    yield storage
    while _BELOW_THE_TOP.match(storage.location) if is_url(storage.location) else storage.location != "/":
        storage = storage.parent()[0]
        yield storage


def _table_at(storage: Storage, folder: str) -> LoggedTable | None:
    for kind in _FORMATS:
        try:
            names = storage.list(join(folder, kind.folder)).files
        except (OSError, ShardrunError):  # access often ends at IN
            continue
        if any(re.fullmatch(kind.files, name) for name in names):
            return LoggedTable(join(storage.location, folder).rstrip("/"), kind, folder)
    return None
