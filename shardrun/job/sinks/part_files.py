"""Results of rows and parts that are files of their own. A line names its file, and has the digest of its content.

That digest ties the files to the piece: two pieces are equal only if their files are, and a file that is set aside is
found again by it.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from shardrun.formats.piece_file import DIGEST_FIELD, Line
from shardrun.job.content.aside import Shelved, copy_to_draft, stored_digest
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import log

NUMBERED = re.compile(r"[0-9]{6,}")
"""How the name of such a file begins."""
_ASIDE = Shelved("part", "files", "0").key()
"""One folder holds them all, so that a million do not slow every listing of what is aside."""


def file_in(line: Line) -> str | None:
    path = line.get("result")
    is_file = line.get(DIGEST_FIELD) and isinstance(path, str) and layout.is_inside(path)
    return path if is_file else None


def path_of(folder: str, line: Line, numbers: Iterable[int], suffix: str) -> str:
    """`numbers` are the part's place in what each cutter has given."""
    places = [line["row"], *numbers] if "row" in line else numbers
    return join(folder, "/".join(f"{place:06}" for place in places) + suffix)


class PartFiles:
    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        self._storage, self._runner = storage, runner
        self._are_used = False

    @property
    def are_used(self) -> bool:
        """Whether the job has any. If not, no piece need be read to find them."""
        self._are_used = self._are_used or self._storage.exists(layout.PART_FILES)
        return self._are_used

    def publish(self, draft: str, path: str, digest: str, may_replace: Callable[[], bool] = lambda: True) -> bool:
        """Give a flushed draft its name, and set aside what has that. Return False if another file keeps the name.

        A runner that was taken for dead must not displace its successor's files, which is what `may_replace` is for.
        """
        storage = self._storage
        if not self._are_used:
            storage.create(layout.PART_FILES, b"")
            self._are_used = True
        if (found := stored_digest(storage, path)) and found != digest and may_replace():
            log.info("%s is in the way of a result, so it is set aside.", path, extra={"once": True})
            self._shelve(path, found)
        return storage.publish(draft, path) or stored_digest(storage, path) == digest

    def bring(self, line: Line, folder: str, levels: int, others: Sequence[RetryingStorage] = ()) -> Line | None:
        """Put the file of an earlier line where it belongs now, and return its new line, or None if it is lost.

        `levels` is the number of cutters that number the parts, and `others` are further OUTs to look in.
        """
        if not (old := file_in(line)):
            return line
        names, digest, storage = old.split("/"), line[DIGEST_FIELD], self._storage
        if levels:
            path = join(path_of(folder, line, (), "").removesuffix("/"), "/".join(names[-levels:]))
        else:
            path = path_of(folder, line, (), NUMBERED.sub("", names[-1], count=1))
        if stored_digest(storage, path) != digest:
            draft = layout.draft(self._runner, path)
            places = ((source, key) for source in (storage, *others) for key in (join(_ASIDE, digest), old))
            if not any(copy_to_draft(source, key, digest, storage, draft) for source, key in places):
                return None
            if not self.publish(draft, path, digest):
                return None
        return line | {"result": path}

    def set_aside(self, lines: Iterable[Line]) -> None:
        self.set_aside_paths(filter(None, map(file_in, lines)))

    def set_aside_others(
        self, folder: str, levels: int, suffix: str, lines: Iterable[Line], numbers: range | None
    ) -> None:
        """Set aside the files with a piece's `numbers`, or with any, that its lines do not name.

        A runner that was killed may have made them from another version of the input, and saved no line for them.
        """
        found: Iterable[str]
        if numbers is None:
            found = self._numbered(folder, levels, suffix)
        elif levels == 1:  # the folder may hold a million files of other pieces, so it is not listed
            found = (path_of(folder, {}, [number], suffix) for number in numbers)
        else:
            inner = [path_of(folder, {}, [number], "") for number in numbers]
            found = chain(*self._storage.map(lambda each: list(self._numbered(each, levels - 1, suffix)), inner))
        own = set(map(file_in, lines))
        self.set_aside_paths([path for path in found if path not in own])

    def set_aside_paths(self, paths: Iterable[str]) -> None:
        self._storage.map(self._shelve, paths)

    def remove(self, lines: Iterable[Line]) -> None:
        def remove(path: str) -> None:
            # Move it away first: a half-removed folder must never have a result's name.
            self._storage.move(path, away := layout.draft(self._runner, path))
            self._storage.remove_tree(away)

        self._storage.map(remove, filter(None, map(file_in, lines)))

    def _numbered(self, folder: str, levels: int, suffix: str) -> Iterator[str]:
        files, folders = self._storage.list(folder, fresh=True)
        for name in filter(NUMBERED.fullmatch, folders if levels > 1 else ()):
            yield from self._numbered(join(folder, name), levels - 1, suffix)
        is_own = re.compile(NUMBERED.pattern + re.escape(suffix)).fullmatch
        yield from (join(folder, name) for name in filter(is_own, () if levels > 1 else (*files, *folders)))

    def _shelve(self, path: str, digest: str = "") -> None:
        if digest := digest or stored_digest(self._storage, path):
            is_there = self._storage.info(key := join(_ASIDE, digest))
            self._storage.move(path, f"{key}-{os.urandom(4).hex()}" if is_there else key)
