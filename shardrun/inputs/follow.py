"""`--follow`: scan IN again and again, and give each new input once, when it has stopped changing."""

import time
from collections.abc import Callable, Iterator, Sequence

from shardrun.inputs.scan import Group, Scan
from shardrun.inputs.version import MISSING, Version
from shardrun.storage import Storage, join

QUIET_SECONDS = 3.0


class Follower:
    def __init__(self, scan: Scan, storage: Storage, check: Callable[[str, list[str], Sequence[str]], None]) -> None:
        """`check` is shown all the names that a folder has had, whenever it gains one."""
        self.changing: dict[str, tuple[Version, float]] = {}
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

    def _is_quiet(self, before: dict[str, tuple[Version, float]]) -> Callable[[str], bool]:
        def judge(item: str) -> bool:
            now = time.monotonic()
            try:
                seen = Version.of(self._storage, item)
            except OSError:  # if that lasts, a worker fails the item by name
                seen = MISSING
            since = before[item][1] if item in before and before[item][0] == seen else now
            if now - since < QUIET_SECONDS:
                self.changing[item] = seen, since
            return item not in self.changing

        return judge
