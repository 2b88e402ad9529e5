"""Go on with a piece: take over its saved lines, and give the parts that have none."""

import itertools
from collections.abc import Callable, Hashable, Iterator

from shardrun.errors import ItemError
from shardrun.inputs.split.splitter import Part
from shardrun.job.sinks.checkpoint_file import encode_line
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.worker.work.piece_parts import PieceParts


def parts_left(
    saved: SavedLines, lines: PieceLines, parts: PieceParts, save: Callable[[bytes], None]
) -> Iterator[tuple[int, Part]]:
    """Yield the parts that have no saved line, each with its number, and put the others' lines in `lines`.

    Where parts keep their numbers, the number is the key, and the saved lines at the start are not read again.
    """
    if not saved.lines:
        yield from enumerate(parts.read(0))
        return
    numbers = itertools.count()
    by_whole: dict[Hashable, dict[tuple[Hashable, ...], int]] = {}
    for old, line in () if parts.can_seek else saved.lines.items():
        key = parts.key_of(line)
        by_whole.setdefault(key[0], {})[key] = old

    def restore(old: int) -> None:
        lines.restore(number := next(numbers), line := saved.lines[old], basis := saved.bases.get(old))
        if old != number:  # its old record is about to be replaced
            save(encode_line(number, line, saved.versions.get(old), basis, moved_from=old)[0])

    def find(number: int, part: Part) -> tuple[list[int], bool]:
        """Return the old numbers of the lines that are saved for a part, and whether those are all that it needs."""
        if parts.can_seek:
            return ([number], True) if number in saved.lines else ([], False)
        own = by_whole.get((key := parts.key_of(part.line))[0], {})
        # What cannot be read now keeps the results of its parts: they may be all that is left of it.
        keys = [each for each in own if each[: len(key)] == key] if isinstance(part.subject, ItemError) else [key]
        found = sorted(own.pop(each) for each in keys if each in own)
        return found, bool(found) and (key in keys or _has_no_gap(found, saved))

    start = 0
    while parts.can_seek and start in saved.lines:
        restore(start)
        start += 1
    for number, part in enumerate(parts.read(start), start):
        found, is_done = find(number, part)
        for old in found:
            restore(old)
        if not is_done:
            yield next(numbers), part


def _has_no_gap(numbers: list[int], saved: SavedLines) -> bool:
    """Whether these lines and their two neighbours were all saved, and in order, which shows that none is missing."""
    span = range(max(0, numbers[0] - 1), numbers[-1] + 2)
    return all(number in saved.lines for number in span) and saved.older.isdisjoint(span[1:])
