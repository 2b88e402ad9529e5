"""`--follow`: scan IN again and again, and give each new input once, when it has stopped changing."""

import time
from collections.abc import Callable, Iterator, Sequence

from shardrun.inputs.scan import Group, Scan
from shardrun.storage import Storage, join

QUIET_SECONDS = 3.0

Signature = tuple[int, float]


def signature(storage: Storage, name: str, depth: int = 0) -> Signature:
    """An input's size and time, which move while it is being copied. The size is -1 if it is not there."""
    found = storage.info(name)
    if found is None:
        return -1, 0.0
    if not found.is_folder or depth == 8:
        return found.size, found.modified
    # A folder's own time is left out, since programs make and remove lock files in the folders that they read.
    files, folders = storage.list(name)
    inside = [signature(storage, join(name, each), depth + 1) for each in (*files, *folders) if each[0] != "."]
    return sum(size + 1 for size, _ in inside), max((time for _, time in inside), default=0.0)


class Follower:
    def __init__(self, scan: Scan, storage: Storage, check: Callable[[str, list[str], Sequence[str]], None]) -> None:
        """`check` is shown all the names that a folder has had, whenever it gains one."""
        self.changing: dict[str, tuple[Signature, float]] = {}
        self._scan = scan
        self._storage = storage
        self._check = check
        self._given: dict[str, set[str]] = {}

    def look(self, narrow: Callable[[Group], Group], is_whole: Callable[[str], bool] | None) -> Iterator[Group]:
        """Scan once. Where inputs appear in one step, `is_whole` takes the place of watching them stand still."""
        before, self.changing = self.changing, {}
        for folder, names, subfolders in map(narrow, self._scan):
            given = self._given.setdefault(folder, set())
            new = [name for name in names if name not in given]
            ready = [name for name in new if (is_whole or self._is_quiet(before))(join(folder, name))]
            if ready:
                given.update(ready)
                self._check(folder, list(given), subfolders)
                yield Group(folder, ready, subfolders)

    def _is_quiet(self, before: dict[str, tuple[Signature, float]]) -> Callable[[str], bool]:
        def judge(item: str) -> bool:
            now = time.monotonic()
            try:
                seen = signature(self._storage, item)
            except OSError:  # if that lasts, a worker fails the item by name
                seen = -1, 0.0
            since = before[item][1] if item in before and before[item][0] == seen else now
            if now - since < QUIET_SECONDS:
                self.changing[item] = seen, since
            return item not in self.changing

        return judge
