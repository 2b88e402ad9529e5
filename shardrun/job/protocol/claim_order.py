"""The order in which one runner tries items.

Runners that walked one list in one order would collide on every item. So each follows a stretch of neighbouring items,
and at its first collision jumps to a random place.
"""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

F = TypeVar("F")

_LENGTH = 256
_FEW_STRETCHES = 64


@dataclass(slots=True, eq=False)
class Stretch(Generic[F]):
    folder: F
    names: Sequence[str]
    """They are not copied, and so never changed."""
    left: Sequence[int] = ()
    """The places in `names` of those that are still on offer."""


class ClaimOrder(Generic[F]):
    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._stretches: deque[Stretch[F]] = deque()
        self._of: dict[F, list[Stretch[F]]] = {}

    def __bool__(self) -> bool:
        while self._stretches and not self._stretches[0].left:
            self._stretches.popleft()
        return bool(self._stretches)

    def __iter__(self) -> Iterator[Stretch[F]]:
        return (stretch for stretch in self._stretches if stretch.left)

    def few(self) -> int | None:
        """Count the items, unless there are so many that the count does not matter."""
        lengths = [len(stretch.left) for stretch in itertools.islice(self, _FEW_STRETCHES)]
        return sum(lengths) if len(lengths) < _FEW_STRETCHES else None

    def clear(self) -> None:
        self._stretches, self._of = deque(), {}

    def replace(self, folder: F, stretches: Iterable[Sequence[str]], first: bool = False) -> None:
        """Make these the folder's only stretches."""
        old = self._of.pop(folder, [])
        for stretch in old:
            stretch.left = ()
        if len(old) > 8:
            self._stretches = deque(self)
        for names in list(stretches)[:: -1 if first else 1]:
            self.add(folder, names, range(len(names)), first)

    def add(self, folder: F, names: Sequence[str], places: range, first: bool = False) -> None:
        made = [Stretch(folder, names, places[at : at + _LENGTH]) for at in range(0, len(places), _LENGTH)]
        self._of.setdefault(folder, []).extend(made)
        if first:
            self._stretches.extendleft(reversed(made))
        else:
            self._stretches.extend(made)

    def pop(self, count: int) -> list[tuple[Stretch[F], str]]:
        taken: list[tuple[Stretch[F], str]] = []
        while len(taken) < count and self:
            stretch, wanted = self._stretches[0], count - len(taken)
            taken += [(stretch, stretch.names[at]) for at in stretch.left[:wanted]]
            stretch.left = stretch.left[wanted:]
        return taken

    def pop_spread(self, count: int) -> list[tuple[Stretch[F], str]]:
        """Take items at even distances over the whole list, the last one among them."""
        total = sum(len(stretch.left) for stretch in self)
        wanted = deque(sorted({total - 1 - step * total // count for step in range(count)} if total else ()))
        taken, passed = [], 0
        for stretch in self:
            passed += len(stretch.left)
            while wanted and wanted[0] < passed:
                stretch.left = left = list(stretch.left)
                taken.append((stretch, stretch.names[left.pop(wanted.popleft() - passed)]))
        return taken

    def jump(self, place: float | None = None) -> None:
        """Go on from this fraction of the list, or from a random place."""
        if not self:
            return
        position = (self._chance.random() if place is None else place) * len(self._stretches)
        self._stretches.rotate(-int(position))
        if self:
            stretch = self._stretches[0]
            if skipped := int(position % 1 * len(stretch.left)):
                head = Stretch(stretch.folder, stretch.names, stretch.left[:skipped])
                stretch.left = stretch.left[skipped:]
                self._stretches.append(head)
                self._of[stretch.folder].append(head)


def place_of(index: int) -> float:
    """Where task `index` of an array starts: 0, 1/2, 1/4, 3/4, … They are spread out whatever the array's size."""
    bits = f"{index:b}"
    return int(bits[::-1], 2) / 2.0 ** len(bits)
