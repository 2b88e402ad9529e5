"""Read a table or an archive that must not change meanwhile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from shardrun.errors import UsageError
from shardrun.inputs.content import stamps
from shardrun.inputs.tables.streams import borrowed
from shardrun.inputs.version import Version
from shardrun.storage import Storage


@contextlib.contextmanager
def open_unchanged(
    storage: Storage, name: str, version: Version, is_intact: Callable[[], bool] = lambda: False, stamp: str = ""
) -> Iterator[BinaryIO]:
    """Open an input. If its version or stamp moves, reading raises, unless `is_intact` finds the same bytes.

    Every read is checked, since a result may be in a checkpoint long before the last read.
    """
    known = version, "" if storage.whole_files else stamp

    def check(*_: object) -> None:
        nonlocal known
        if (now := (Version.of(storage, name), known[1] and stamps(storage, [name])[0])) != known:
            if now[0].size < version.size or not is_intact():
                raise UsageError(f"{name} has changed, or was touched, while in use.\nRun the same command again.")
            known = now

    check()
    with storage.open(name) as file:
        yield file if storage.whole_files else borrowed(file, check)
    check()
