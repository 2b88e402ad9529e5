"""Go on with a piece: take over its saved lines, and give the parts that have none."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator

from shardrun.errors import ItemError
from shardrun.formats.checkpoint_file import encode_line
from shardrun.inputs.split.splitter import Part, Splitter
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.worker.work.piece_lines import PieceLines

NumberedParts = Iterator[tuple[int, Part]]


def by_number(saved: SavedLines, lines: PieceLines, parts_from: Callable[[int], NumberedParts]) -> NumberedParts:
    for part, line in saved.lines.items():
        lines.restore(part, line)
    start = next(part for part in itertools.count() if part not in lines)
    return ((part, each) for part, each in parts_from(start) if part not in lines)


def by_key(
    saved: SavedLines, lines: PieceLines, parts: Iterable[Part], splitter: Splitter, save: Callable[[bytes], None]
) -> NumberedParts:
    """A file that failed before may have many parts now, and then every later part has another number."""
    by_whole: dict[Hashable, dict[tuple[Hashable, ...], int]] = {}
    for number, line in saved.lines.items():
        key = splitter.key_of(line)
        by_whole.setdefault(key[0], {})[key] = number
    places = itertools.count()

    def restore(number: int) -> None:
        lines.restore(place := next(places), line := saved.lines[number])
        if number != place:  # its old record is about to be replaced
            save(encode_line(place, line, saved.seen.get(number))[0])

    for part in parts:
        own = by_whole.get((key := splitter.key_of(part.line))[0], {})
        # What cannot be read now keeps the results that it has: they may be all that is left of it.
        inside = [each for each in own if each[: len(key)] == key] if isinstance(part.subject, ItemError) else [key]
        numbers = sorted(own.pop(each) for each in inside if each in own)
        for number in numbers:
            restore(number)
        if not numbers or (key not in inside and not _is_whole(numbers, saved)):
            yield next(places), part


def _is_whole(numbers: list[int], saved: SavedLines) -> bool:
    """Whether there is no gap among these lines, or next to them."""
    return all(number in saved.lines for number in range(max(0, numbers[0] - 1), numbers[-1] + 2))
