"""The results that a job has, or may take from another: its published pieces, and what it has set aside."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from shardrun.errors import ItemError
from shardrun.formats.piece_file import Line, read_piece_file
from shardrun.inputs.content import Content, size_of
from shardrun.inputs.split.splitter import NAME_COPY
from shardrun.job.content.aside import CHECKPOINTS, Shelved, stored_digest
from shardrun.job.content.key_files import VOID, KeyFiles
from shardrun.job.content.records import Usable
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sinks.checkpoints import Checkpoints, SavedLines
from shardrun.job.sinks.notes import agreed_format
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.plans import Plans
from shardrun.storage import RetryingStorage
from shardrun.util.disk_dict import DiskDict


class Lot(NamedTuple):
    """The lines of one piece, or of its checkpoints."""

    keys: list[str]
    lines: Callable[[], Iterator[Line]]
    is_whole: bool
    """Whether a file that has any part here has all of them."""
    output: str = ""
    """Set if the piece is in this job's OUT, under this name."""


class KnownFiles:
    """The digests of the files that earlier results were made from, so that few files need be read again."""

    def __init__(self) -> None:
        self.spare_sizes: set[int] = set()
        """The sizes of those that may have been moved."""
        self._by_path = DiskDict[bytes, list[tuple[Content, bool]]]()

    def add(self, path: str, content: Content, is_spare: bool, is_ours: bool) -> None:
        """Unless it `is_ours`, it was in another IN, where the same path may mean another file."""
        if content.digest:
            self._by_path[os.fsencode(path)] = [*self._by_path.get(os.fsencode(path), []), (content, is_ours)]
            self.spare_sizes.update([size_of(content.stamp)] if is_spare else [])

    def of(self, path: str, only_ours: bool) -> list[Content]:
        return [content for content, is_ours in self._by_path.get(os.fsencode(path), []) if is_ours or not only_ours]


class EarlierLines:
    def __init__(self, storage: RetryingStorage, manifest: Manifest, usable: Usable, is_own: bool) -> None:
        self.usable, self.is_own, self._input = usable, is_own, manifest.input
        self.own_fields = {"row", "item", NAME_COPY, *manifest.shape.get("keep", ())}
        """The fields of a line that come from its row or file, and not from the model or a cutter."""
        self.format = agreed_format(storage) or ""
        self._storage, self._key_files = storage, KeyFiles(storage)

    def __bool__(self) -> bool:
        return bool(self._key_files.by_output or self._key_files.aside or self._unfinished)

    def void_keys(self) -> Iterator[str]:
        return (key for name in self._key_files if name.result == VOID for key in self._key_files.keys(name))

    def add_files(self, known: KnownFiles, location: str) -> None:
        """Add the files in the order in which they were read. `location` is this run's IN."""
        is_ours = self.is_own or self._input == location
        for name in sorted(self._key_files, key=lambda name: name.tag):
            is_spare = not self.is_own or self._aside(name) is not None
            for path, *content in self._key_files.header(name)["files"]:
                known.add(path, Content(*content), is_spare, is_ours)
        for saved in self._checkpoints():
            for path, *content in filter(None, (basis.file for basis in saved.bases.values())):
                known.add(path, Content(*content), True, is_ours)

    def lots(self) -> Iterator[Lot]:
        for name in self._key_files:
            if name.result != VOID and self.format and (keys := self._key_files.keys(name)):
                if name in self._key_files.in_place(name.output):
                    output = self._key_files.header(name)["output"]
                    if layout.is_inside(output) and self._storage.exists(file := output + self.format):
                        yield Lot(keys, partial(self._lines, file, name.result), True, output * self.is_own)
                if aside := self._aside(name):
                    yield Lot(keys, partial(self._lines, aside.key(), name.result), True)
        for saved in self._checkpoints():
            keys = [basis.key if (basis := saved.bases.get(part)) else "" for part in saved.lines]
            yield Lot(keys, saved.lines.scan, is_whole=False)

    def _aside(self, name: Shelved) -> Shelved | None:
        return next((each for each in self._key_files.aside.get(name.output, ()) if each.result == name.result), None)

    def _lines(self, file: str, result: str) -> Iterator[Line]:
        """Yield nothing unless the file is the one that the keys were written for."""
        if stored_digest(self._storage, file) == result:
            with contextlib.suppress(ItemError), self._storage.open(file) as opened:
                yield from read_piece_file(opened, self.format)

    def _checkpoints(self) -> Iterator[SavedLines]:
        for each in itertools.chain(*self._key_files.aside.values()):
            if each.result == CHECKPOINTS:
                (saved := SavedLines()).add(self._storage.read(each.key()) or b"")
                yield saved
        yield from itertools.starmap(Checkpoints(self._storage, "").read, self._unfinished)

    @cached_property
    def _unfinished(self) -> list[tuple[str, str]]:
        """Another job's pieces that have checkpoints, each with its plan's id."""
        entries = [] if self.is_own else Plans(self._storage).read_new()
        plans = {piece: entry.id for entry in entries for piece in entry.pieces}
        looks = PieceOutputs(self._storage, "").look_at(plans)
        return [(piece, plans[piece]) for piece, name, survey in looks if name in survey.checkpoints]
