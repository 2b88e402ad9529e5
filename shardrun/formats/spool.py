"""Records that wait on disk, for a writer that must see them all before it can write the first."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 14


class Spool:
    """Add every record, then read them as often as needed. Only this process can write the file, so pickle is safe."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self._file = file

    def add(self, record: Any) -> None:
        pickle.dump(record, self._file)
        self.count += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))

    def groups(self, columns: int) -> Iterator[list[Any]]:
        """Lists that fit in memory, also once the records' missing columns are filled in."""
        group, start, most = [], 0, _GROUP_ROWS // max(1, columns // 16) or 1
        for number, record in enumerate(self, 1):
            group.append(record)
            if number == self.count or len(group) == most or self._file.tell() - start >= _GROUP_BYTES:
                yield group
                group, start = [], self._file.tell()


@contextlib.contextmanager
def spooling(folder: Path | None) -> Iterator[Spool]:
    """Give a folder beside the result where there is one, since /tmp is often small or held in memory."""
    with tempfile.TemporaryFile(dir=folder, prefix=".shardrun-") as file:
        yield Spool(file)
