"""Files that a program wrote beside a result, such as its figures. They keep their names, so that its links hold.

Each has a hidden tag that names its output. So no survey takes it for an output, and no other item replaces it.
"""

import os
from collections.abc import Container, Iterable
from itertools import accumulate

from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage, join, split


class SideFiles:
    """Those of one output, by their paths from its folder. Change them only while the output does not exist."""

    def __init__(self, storage: RetryingStorage, runner: str, output: str) -> None:
        self._storage, self._runner, self._output = storage, runner, output
        self._folder, self._owner = split(output)[0], os.fsencode(output)
        self._record = join(layout.SIDES, layout.digest(output))

    def reserve(self, paths: list[str], unavailable: Container[str], seal: str) -> list[str]:
        """Tag the paths that are free, and return the others. What an earlier attempt left is removed first."""
        self.remove()
        if paths:
            self._storage.put(self._draft(), self._record, layout.dump({"paths": paths, "seal": seal}), replace=True)
        return [path for path in paths if path.partition("/")[0] in unavailable or not self._tag(path)]

    def publish(self, drafts: str, files: Iterable[str]) -> None:
        """One at a time, since a bucket takes no folder."""
        for file in files:
            try:
                self._storage.raw.flush_draft(join(drafts, file))
            except OSError as error:
                raise self._storage.explain(error) from None
            self._storage.publish(join(drafts, file), join(self._folder, file))

    def seal(self) -> str:
        """A random word that ends the result's digest in its record, since equal results may have other side files."""
        return str((layout.parse(self._storage.read(self._record)) or {}).get("seal", ""))

    def keys(self) -> list[str]:
        record = layout.parse(self._storage.read(self._record)) or {}
        keys = filter(layout.is_inside, (join(self._folder, path) for path in record.get("paths", ())))
        return [key for key in keys if self._storage.read(layout.side_tag(key)) == self._owner]

    def remove(self) -> None:
        for key in self.keys():
            self._storage.remove_tree(key)
            self._storage.remove(layout.side_tag(key))
        self._storage.remove(self._record)

    def _tag(self, path: str) -> bool:
        """The folders above it, as in figures/a_1.png, are shared, so their tags are empty."""
        *shared, own = (join(self._folder, each) for each in accumulate(path.split("/"), join))
        for key, owner in (dict.fromkeys(shared, b"") | {own: self._owner}).items():
            is_new = not self._storage.info(key) and self._storage.put(self._draft(), layout.side_tag(key), owner)
            if not (is_new or self._storage.read(layout.side_tag(key)) == owner):
                return False
        return True

    def _draft(self) -> str:
        return layout.draft(self._runner, self._output)
