"""Walk IN, a folder at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shardrun.errors import UsageError
from shardrun.inputs.filelist import read_file_list
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.storage import Listing, RetryingStorage, join
from shardrun.util.logs import inherit_logger, log

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "lost+found", "icon\r"})
_LITTER_LENGTHS = frozenset(map(len, _LITTER))


class Group(NamedTuple):
    """The items of one folder."""

    folder: str
    names: list[str]
    """In order."""
    subfolders: Sequence[str] = ()


class Scan:
    """Iterating gives every candidate. The handler's file types are known only later: see `file_types`."""

    def __init__(
        self,
        source: InputRoot,
        out: RetryingStorage,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        files: str | None = None,
        depth: int | None = None,
    ) -> None:
        self.location = source.storage.location
        self.excluded = 0
        self.fresh = False
        """Whether to make sure that listings are current, which takes writing to IN."""
        self.unreadable: set[str] = set()
        self._storage = source.storage
        self._out = out
        self._out_identity: object = None
        self._include, self._exclude = Globs(include), Globs(exclude)
        self._depth = depth
        if source.only and (files or depth):
            raise UsageError(f"{'--files' if files else '--folders'} needs IN to be a folder, and it is a file.")
        self.listed = {"": [source.only]} if source.only else read_file_list(files, source.storage) if files else None

    def __iter__(self) -> Iterator[Group]:
        self.excluded = 0
        for folder, names, subfolders in self._walk() if self.listed is None else self._from_list(self.listed):
            before = len(names)
            if self._include:
                names = self._include.select(folder, names)
            if self._exclude:
                names = self._exclude.select(folder, names, matching=False)
            self.excluded += before - len(names)
            names.sort()
            yield Group(folder, names, subfolders)

    def file_types(self, handlers: Sequence[str]) -> Globs:
        """The handler's file types, where they apply: not when the user has chosen the items."""
        return Globs(() if self._include or self.listed is not None or self._depth else handlers)

    def is_out(self, folder: str) -> bool:
        """Whether this folder of IN is OUT, under any name."""
        source = self._storage
        if join(source.location, folder).rstrip("/") == self._out.location.rstrip("/"):
            return True
        if source.whole_files or self._out.raw.whole_files:
            return False
        if self._out_identity is None and (out := self._out.info("")):
            self._out_identity = out.identity
        return self._out_identity is not None and getattr(source.info(folder), "identity", None) == self._out_identity

    def _from_list(self, listed: dict[str, list[str]]) -> Iterator[Group]:
        for folder, names in listed.items():
            if self.is_out(folder) or (folder and self._exclude.match_with_folders(folder)):
                self.excluded += len(names)
            else:
                yield Group(folder, list(names))

    def _walk(self) -> Iterator[Group]:
        waiting: list[tuple[str, frozenset[object]]] = [("", self._above_the_root())]
        with ThreadPoolExecutor(self._storage.parallel, "scan", inherit_logger()) as threads:
            each = threads.map if self._storage.parallel > 1 else map
            while waiting:
                some = [waiting.pop() for _ in range(min(len(waiting), self._storage.parallel))]
                below: list[tuple[str, frozenset[object]]] = []
                for (folder, _), found in zip(some, each(self._visit, some), strict=True):
                    if found is None:
                        continue
                    (files, folders), above = found
                    if self._depth == (folder.count("/") + 2 if folder else 1):
                        yield Group(folder, [name for name in folders if not self.is_out(join(folder, name))])
                        continue
                    folders = sorted(self._exclude.select(folder, folders, matching=False))
                    below += [(join(folder, name), above) for name in folders]
                    yield Group(folder, [] if self._depth else files, folders)
                waiting += reversed(below)

    def _visit(self, place: tuple[str, frozenset[object]]) -> tuple[Listing, frozenset[object]] | None:
        folder, above = place
        try:
            identity = self._identity(folder)
            if identity is not None and identity in above:
                log.warning("Not following %s, a link to a folder that holds it.", folder, extra={"once": True})
                return None
            if self.is_out(folder):
                return None
            if self.fresh:
                self._storage.refresh(folder)
            files, folders = self._storage.list(folder)
        except OSError as error:
            if not folder:
                raise UsageError(f"Cannot read IN, {self.location}: {error.strerror or error}.") from None
            if folder not in self.unreadable:
                log.warning("Cannot read the folder %s, so its files are left undone: %s.", folder, error.strerror)
            self.unreadable.add(folder)
            return None
        self.unreadable.discard(folder)
        return Listing(without_litter(files), without_litter(folders)), above | {identity}

    def _identity(self, folder: str) -> object:
        found = None if self._storage.whole_files else self._storage.info(folder)
        return found.identity if found else None

    def _above_the_root(self) -> frozenset[object]:
        above: set[object] = {self._identity("")}
        path = ".."
        try:
            while (identity := self._identity(path)) not in above:
                above.add(identity)
                path += "/.."
        except OSError:
            pass
        return frozenset(above - {self._identity("")})


def without_litter(names: list[str]) -> list[str]:
    return [n for n in names if n[0] != "." and not (len(n) in _LITTER_LENGTHS and n.lower() in _LITTER)]
