"""Whether an input has changed, as far as its size and time can tell."""

from typing import NamedTuple, Self

from shardrun.storage import Storage, join

_DEEPEST = 8


class Version(NamedTuple):
    """An input's size and time. While both stay the same, the content is assumed to be the same."""

    size: int
    modified: float

    @classmethod
    def of(cls, storage: Storage, name: str, depth: int = 0) -> "Version":
        """Return `MISSING` if the input is not there. A folder's version moves with that of any file in it."""
        found = storage.info(name)
        if found is None:
            return MISSING
        if not found.is_folder or depth == _DEEPEST:
            return cls(found.size, found.modified)
        # A folder's own time is left out, since programs make and remove lock files in the folders that they read.
        files, folders = storage.list(name)
        inside = [cls.of(storage, join(name, each), depth + 1) for each in (*files, *folders) if each[0] != "."]
        return cls(sum(each.size + 1 for each in inside), max((each.modified for each in inside), default=0.0))

    @classmethod
    def before(cls, time: float) -> Self:
        """Stands for whichever version the input had at that time."""
        return cls(ANY_SIZE, time)

    @property
    def id(self) -> str:
        return f"{self.size} {self.modified!r}"

    def replaces(self, earlier: "Version") -> bool:
        """Whether the input has changed since. One that is gone has not: its result may be all that is left of it."""
        if self == MISSING:
            return False
        return self.modified > earlier.modified if earlier.size == ANY_SIZE else self != earlier

    def resembles(self, other: "Version") -> bool:
        """Compare to the second, for want of a hash. Filesystems and their clients round times differently."""
        return self.size == other.size and int(self.modified) == int(other.modified)


MISSING = Version(-1, 0.0)
ANY_SIZE = -2
