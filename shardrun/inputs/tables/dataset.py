"""A folder of Parquet or Arrow files as one dataset, as pyarrow reads it.

Every row has the columns of the first file, and one for each folder named `key=value`. Both are taken from all of IN,
whichever files a run has chosen, so that runs agree on them.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from urllib.parse import unquote_to_bytes

from shardrun.errors import ItemError, UsageError, printable
from shardrun.formats.column_types import ArrowType, arrow
from shardrun.inputs.scan import Group
from shardrun.inputs.tables import arrow_ipc, columnar
from shardrun.inputs.tables.table import AddedColumn, Table
from shardrun.inputs.tables.transaction_logs import TransactionLogs
from shardrun.storage import Storage, join, split
from shardrun.util.logs import log

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_ignored(name: str) -> bool:
    """Whether pyarrow and Spark pass over this path, as they do `_temporary/0/part.parquet` and `_metadata`."""
    return "/_" in f"/{name}"


def partition_folders(name: str) -> str:
    """The `key=value/` parts of a file's path."""
    return "".join(f"{part}/" for part in name.split("/")[:-1] if "=" in part)


class Dataset:
    """The Parquet and Arrow files of IN, and the columns that they share. Nothing is read until it is needed."""

    def __init__(self, storage: Storage, everything: Iterable[Group], planned: Callable[[], Iterable[Table]]) -> None:
        """`everything` lists IN without any filter. `planned` gives the tables that the job already has."""
        self.logs = TransactionLogs(storage)
        self.chosen: Iterable[str] = ()
        """This run's files. They are part of the dataset whatever their names."""
        self._storage = storage
        self._everything = everything
        self._planned = planned
        self._is_columnar: dict[str, bool] = {}
        self._saved: dict[str, set[str] | None] = {}

    def is_columnar(self, name: str) -> bool:
        if name not in self._is_columnar:
            self._is_columnar[name] = columnar.is_named(name)
            if not self._is_columnar[name]:
                with contextlib.suppress(OSError), self._storage.open(name) as file:
                    self._is_columnar[name] = bool(columnar.format_of(file, name))
        return self._is_columnar[name]

    def has(self, name: str) -> bool:
        """Whether a file counts as a part of it without --include. Hive and Trino give theirs no extension."""
        return columnar.is_named(name) or ("." not in split(name)[1] and self.is_columnar(name))

    def is_leftover(self, name: str) -> bool:
        """Whether a file in a folder from `save_to_disk` is a note, a cache, or a shard of an earlier save."""
        folder, file = split(name)
        if not (file.endswith(arrow_ipc.SUFFIXES) or file in ("state.json", "dataset_info.json")):
            return file == "dataset_dict.json"
        if folder not in self._saved:
            self._saved[folder] = self._saved_shards(folder)
        return (shards := self._saved[folder]) is not None and file not in shards

    def _saved_shards(self, folder: str) -> set[str] | None:
        try:
            with self._storage.open(state := join(folder, "state.json")) as file:
                shards = {each["filename"] for each in json.loads(file.read())["_data_files"]}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None
        if missing := shards.difference(self._storage.list(folder).files):
            raise UsageError(f"{state} lists {printable(min(missing))}, which is not there.\nCopy the folder again.")
        return shards

    def added_to(self, name: str, own: Mapping[str, ArrowType]) -> dict[str, AddedColumn]:
        """Return the dataset's columns that a file with these columns lacks."""
        first, columns = self._first
        keys = self._keys_of(name)
        lacking = {key: AddedColumn(kind, None) for key, kind in columns.items() if key not in own and key not in keys}
        differences = {
            "%s lacks the column %r of %s. Its rows have null there.": list(lacking),
            "%s has the column %r, which %s lacks. Only the rows of such files have it.": [
                key for key in own if key not in columns
            ],
            "%s has another type for the column %r than %s. Its values stay as they are.": [
                key for key in own if columns.get(key, own[key]) != own[key]
            ],
        }
        for message, found in differences.items():
            if found and first:
                log.warning(message, name, found[0], first, extra={"once": True})
        for key in keys.keys() & own.keys():
            message = "%s has a column %r, and so do the names of the folders. The file's own is used."
            log.warning(message, name, key, extra={"once": True})
        return lacking | {key: column for key, column in keys.items() if key not in own}

    @cached_property
    def _files(self) -> list[str]:
        names = (join(group.folder, name) for group in self._everything for name in group.names)
        found = {name for name in names if not is_ignored(name) and self.has(name)}
        return sorted(found.union(self.chosen))

    @cached_property
    def _first(self) -> tuple[str, dict[str, ArrowType]]:
        """The name and columns of the first readable file. An unreadable one may have been excluded from the run."""
        for name in self._files:
            if not self.logs.table_of(split(name)[0]):
                with contextlib.suppress(OSError, ItemError, UsageError), self._storage.open(name) as file:
                    if not self.is_leftover(name):
                        return name, columnar.columns_of(file, printable(name))
        return "", {}

    def _keys_of(self, name: str) -> dict[str, AddedColumn]:
        try:
            texts = dict(reversed(_parse(partition_folders(name))))  # of a repeated key, the first counts
            return {
                key: AddedColumn(kind, arrow().scalar(texts.get(key)).cast(kind).as_py())
                for key, kind in self._key_types.items()
            }
        except ValueError as error:
            raise UsageError(
                f"{name}: a folder's name does not fit the column that it stands for in this job: {error}.\n"
                "Rename the folder, leave it out with --exclude, or use another output folder."
            ) from None

    @cached_property
    def _key_types(self) -> dict[str, ArrowType]:
        """The type of each key. One that the job's plans have given stays, even if folders have come or gone since."""
        found: dict[str, list[str | None]] = {}
        for folders in dict.fromkeys(map(partition_folders, self._files)):
            with contextlib.suppress(ValueError):  # a name that is not UTF-8 is refused once a file in it is planned
                for key, text in _parse(folders):
                    found.setdefault(key, []).append(text)
        planned = {
            key: arrow().string() if isinstance(value, str) else arrow().int32()
            for table in self._planned()
            for key, value in (table.added or {}).items()
            if value is not None
        }
        return {key: planned.get(key, _type_of(texts)) for key, texts in found.items()}


def _parse(folders: str) -> list[tuple[str, str | None]]:
    pairs = ([unquote_to_bytes(side).decode() for side in part.split("=", 1)] for part in folders.split("/")[:-1])
    return [(key, None if text == _NULL else text) for key, text in pairs]


def _type_of(texts: list[str | None]) -> ArrowType:
    """Return int32 if all of a key's values fit it, as pyarrow does, or else text. Nulls alone leave it open."""
    column = arrow().array(texts)
    with contextlib.suppress(ValueError):
        column = column.cast("int32") if any(texts) else column
    return column.type
