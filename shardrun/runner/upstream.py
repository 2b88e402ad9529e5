"""The job whose OUT a `--follow` run takes as its IN."""

import itertools
from typing import Self

from shardrun.job.kind import Job
from shardrun.job.protocol.completion import is_complete
from shardrun.job.protocol.manifest import Manifest
from shardrun.storage import RetryingStorage, Storage, join
from shardrun.util.logs import log


class Upstream:
    def __init__(self, storage: RetryingStorage, manifest: Manifest, takes_folders: bool) -> None:
        self._storage = storage
        self._sink = Job(storage, manifest).sink
        self._takes_folders = takes_folders
        self._is_complete = False
        self._filling: set[str] = set()

    @classmethod
    def at(cls, source: Storage, takes_folders: bool) -> Self | None:
        storage = RetryingStorage(source)
        if (manifest := Manifest.read(storage)) is None:
            return None
        log.info("IN is the job of %s. Following it until it is complete.", manifest.title, extra={"once": True})
        return cls(storage, manifest, takes_folders)

    def look(self) -> bool:
        """Return whether the job is complete."""
        self._is_complete = is_complete(self._storage, self._sink.outputs)
        return self._is_complete

    def is_whole(self, item: str) -> bool:
        """Whether it is an output or lies in one. Any other folder may gain outputs until the job is complete."""
        if not self._takes_folders:
            return self._sink.is_whole(item)
        if self._is_complete:
            return True
        folders = itertools.accumulate(item.split("/"), join)
        if item not in self._filling and any(map(self._sink.is_result_folder, folders)):
            return True
        self._filling.add(item)
        log.info("That job fills %s file by file, so it is taken once the job is complete.", item, extra={"once": True})
        return False
