"""A record in OUT that any worker may change, with no lock: each version is published under the next number."""

import os
from collections.abc import Callable
from typing import Any

from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage

Record = dict[str, Any]


class SharedRecord:
    """Of the writers that have read one version, one publishes the next, and the others start again from that.

    No version is ever removed, or a writer that was frozen could publish under its number.
    """

    def __init__(self, storage: RetryingStorage, folder: str, runner: str = "") -> None:
        self.count = 0
        """How many versions there were at the latest look."""
        self._storage, self._folder, self._runner = storage, folder, runner
        self._latest: Record = {}

    def exists(self) -> bool:
        return self._storage.exists(self._key(0))

    def read(self) -> Record:
        self._storage.raw.refresh(self._folder)
        count, step = self.count, 1
        while step:  # the steps double until they pass the last version, and then they halve
            found = self._storage.exists(self._key(count + step - 1))
            count, step = (count + step, 2 * step) if found else (count, step // 2)
        if count > self.count:
            self._adopt(count - 1)
        return self._latest

    def update(self, change: Callable[[Record], Record]) -> Record:
        """Publish what `change` makes of the latest version, unless that is the same. It may be called many times."""
        while (record := change(self.read())) != self._latest:
            number = self.count
            key, data = self._key(number), layout.dump({"id": os.urandom(8).hex(), "record": record})
            # A reply may be lost, so only the version's content tells whose it is.
            if self._storage.put(layout.draft(self._runner, key), key, data) or self._adopt(number) == data:
                self.count, self._latest = number + 1, record
                break
        return record

    def _adopt(self, number: int) -> bytes | None:
        self._storage.raw.refresh(self._folder)
        version = layout.parse(data := self._storage.read(self._key(number)))
        if not (version and isinstance(version.get("record"), dict)):
            raise UsageError(f"{self._storage.location}/{self._key(number)} is damaged. Remove it, and run this again.")
        self.count, self._latest = number + 1, version["record"]
        return data

    def _key(self, number: int) -> str:
        return f"{self._folder}/{number:05}"
