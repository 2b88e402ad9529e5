"""Tell those who only read OUT which files no longer have their recorded content."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from shardrun.inputs.content import LARGEST_HASHED, Content, is_same, size_of, stamps
from shardrun.storage import Storage
from shardrun.util.humanize import first_few

RUN_AGAIN = "Run the same command again to do the difference."
_AT_ONCE, _NAMED = 10_000, 3
_LEAST_COST = 256 << 10


def describe_changes(root: Storage, files: Iterable[Sequence[str]]) -> Iterator[str]:
    """Each file is its path, its stamp and its digest. One that is gone has not changed. Only so many are read."""
    changed, unread, allowance = list[str](), list[str](), LARGEST_HASHED
    for (path, *recorded), now in _touched(root, iter(files)):
        allowance -= max(size_of(now), _LEAST_COST)
        if allowance < 0 and size_of(now) == size_of(recorded[0]):
            unread.append(path)
        elif not is_same(Content(*recorded), root, path, now):
            changed.append(path)
        if max(len(changed), len(unread)) > _NAMED:
            break
    if names := changed or unread:
        has = "has" if len(names) == 1 else "have"
        listed = first_few(names, _NAMED, ", ")
        yield f"{listed} {has} {'changed' if changed else 'been touched'} since the job ran. {RUN_AGAIN}"


def _touched(root: Storage, files: Iterator[Sequence[str]]) -> Iterator[tuple[Sequence[str], str]]:
    while some := list(islice(files, _AT_ONCE)):
        pairs = zip(some, stamps(root, [file[0] for file in some]), strict=True)
        yield from ((file, now) for file, now in pairs if now and now != file[1])
