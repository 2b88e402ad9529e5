"""`--pack`: the parts are files in IN, or the members of an archive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardrun.errors import ItemError
from shardrun.formats.piece_file import Line
from shardrun.inputs import archives
from shardrun.inputs.globs import Globs
from shardrun.inputs.items import BytesItem
from shardrun.inputs.split.splitter import Part, Splitter
from shardrun.inputs.split.unchanged import open_unchanged
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.storage import Storage
from shardrun.util.humanize import first_few


@dataclass(frozen=True)
class Pack(Splitter):
    names: list[str]
    is_one_input, version = False, None

    @property
    def size(self) -> int:
        return len(self.names)

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        return (Part({"item": name}, stored(name)) for name in self.names[start:])

    def outline(self) -> Iterator[Line]:
        return ({"item": name} for name in self.names)


@dataclass(frozen=True)
class MemberGlobs:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def matcher(self) -> Callable[[str], bool]:
        include, exclude = Globs(self.include), Globs(self.exclude)
        return lambda path: (not include or include.match(path)) and not exclude.match_with_folders(path)


@dataclass(frozen=True)
class Archive(Splitter):
    name: str
    version: Version
    globs: MemberGlobs

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        name = None
        with open_unchanged(storage, self.name, self.version) as file:
            for path, content in archives.read_members(file, self.name, self.globs.matcher(), start):
                name = f"{self.name}/{path}"
                yield Part({"item": name}, content if isinstance(content, ItemError) else BytesItem(name, content))
        if name is None and not start:
            include, exclude = self.globs.include, self.globs.exclude
            matching = f" that matches {first_few(include, 6)}" if include else ""
            raise ItemError(
                f"{self.name} holds no file{matching}{', once --exclude is applied' if exclude else ''}.\n"
                "Choose its files with --include, or leave it out with --exclude."
            )

    def outline(self) -> Iterator[Line]:
        yield {"item": self.name}
