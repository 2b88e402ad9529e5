"""Look in every place where a job has seen IN, to tell which of its inputs are gone."""

import itertools
import os
from collections.abc import Iterator
from functools import lru_cache

from shardrun.errors import ShardrunError, UsageError
from shardrun.inputs.root import open_root
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Selection
from shardrun.storage import Listing, RetryingStorage, Storage, join, split


def input_locations(storage: RetryingStorage, manifest: Manifest) -> list[str]:
    """Return every place where a run has seen IN, the latest run's first."""
    latest = selection.filter.source if (selection := Selection.read(storage)) else ""
    keys = [join(layout.OTHER_INPUTS, name) for name in sorted(storage.list(layout.OTHER_INPUTS).files)]
    others = map(os.fsdecode, filter(None, storage.map(storage.peek, keys)))
    return list(dict.fromkeys([latest or manifest.input, manifest.input, *others]))


class InputListings:
    def __init__(
        self, storage: RetryingStorage, manifest: Manifest, moved_to: str | None = None, trusts_empty: bool = False
    ) -> None:
        """Raise if any IN is out of reach, since it may hold any input, unless the user says that it has moved."""
        self._trusts_empty = trusts_empty
        self.roots = [] if moved_to is None else [_open(moved_to, storage)]
        for location in input_locations(storage, manifest):
            try:
                self.roots.append(_open(location, storage))
            except UsageError:
                if moved_to is None:
                    raise
        self._names = lru_cache(16)(self._list)

    def pages(self, folder: str) -> Iterator[Listing]:
        for root in self.roots:
            is_empty = True
            for page in root.list_pages(folder):
                is_empty = is_empty and not any(page)
                yield page
            if is_empty and _may_be_away(root, folder, self._trusts_empty):
                raise FileNotFoundError(folder)

    def lacks(self, item: str) -> bool:
        folder, name = split(item)
        return (names := self._names(folder)) is not None and name not in names and not self.finds(item)

    def finds(self, item: str) -> bool:
        """Ask for the item by name: a web index may leave it out, and a filesystem may list it in another case."""
        try:
            return any(root.info(item) for root in self.roots)
        except (ShardrunError, OSError):
            return True

    def _list(self, folder: str) -> set[str] | None:
        """Return all that is in a folder of IN, whatever a run would select, or None if that cannot be known."""
        try:
            return {name for page in self.pages(folder) for name in itertools.chain(*page)}
        except (ShardrunError, OSError):
            return None


def _open(location: str, out: RetryingStorage) -> Storage:
    try:
        root = open_root(location).storage
        names = (name for page in root.list_pages("") for name in itertools.chain(*page))
        is_empty = all(join(root.location, name) == out.location for name in names)
    except (ShardrunError, OSError) as error:
        raise UsageError(str(error)) from None
    if is_empty:
        raise UsageError(f"IN is empty: {root.location}. Is it not mounted?")
    return root


def _may_be_away(root: Storage, folder: str, trusts_empty: bool) -> bool:
    """Whether the folder, or one above it, is an empty mount point, or a link to nothing, which is listed as a file."""
    name = None
    while folder and root.info(folder) is None:
        folder, name = split(folder)
    files, folders = root.list(folder)
    return name in files or not (trusts_empty or files or folders)
