"""One runner's view of what is left to do, learned from listings and never from a stat per item."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.job.protocol.claim_order import ClaimOrder, Stretch
from shardrun.job.protocol.claims import Claim, Claims, Holder
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.protocol.selection import Filter, Selection, count_outputs
from shardrun.storage import RetryingStorage, join, split

_LISTING_SHARE = 1 / 20
"""While there is work to claim, the most of its time that a runner gives to listing a folder again."""


@dataclass(slots=True, eq=False)
class _Folder:
    path: str
    subfolders: Sequence[str] = ()
    mirrors: Sequence[str] = ()
    total: int = 0
    open: list[str] = field(default_factory=list)
    """The items that had no output at the latest listing."""
    done: int = 0
    failed: int = 0
    claimed: list[tuple[str, list[int]]] = field(default_factory=list)
    """The open items that had placeholders then, with their numbers."""
    strangers: int = 0
    """Outputs there that belong to no selected item."""
    strange_failures: Sequence[str] = ()
    worth_listing_at: float = 0.0


class _Stale(NamedTuple):
    item: str
    output: str
    numbers: list[int]


class Backlog:
    """For one thread. Its counts are those of the latest listings."""

    def __init__(
        self,
        storage: RetryingStorage,
        outputs: Outputs,
        claims: Claims,
        naming: Naming,
        place: float = 0.0,
        clock: Callable[[], float] = time.monotonic,
        chance: random.Random | None = None,
    ) -> None:
        self.total = self.done = self.failed = 0
        self.examples: tuple[str, ...] = ()
        """A few items that have outputs."""
        self.blockers: set[str] = set()
        """The runners that held items at the latest review."""
        self._storage = storage
        self._outputs = outputs
        self._claims = claims
        self._naming = naming
        self._place = place
        self._clock = clock
        self._folders: dict[str, _Folder] = {}
        self._order: ClaimOrder[_Folder] = ClaimOrder(chance or random.Random())
        self._stale: list[_Stale] = []
        self._won_in_a_row = self._digests = 0
        self._current: _Folder | None = None
        self._sample: dict[str, set[str]] | None = None
        """By folder, the only items to claim. Those that are settled are taken out."""

    @property
    def claimable(self) -> bool:
        return bool(self._order) or bool(self._stale)

    @property
    def few_left(self) -> int | None:
        """How many items are believed to be claimable, or None if there are many."""
        free = self._order.few()
        return None if free is None else free + len(self._stale)

    @property
    def settled(self) -> bool:
        return self.done + self.failed == self.total

    @property
    def left_of_sample(self) -> int | None:
        return None if self._sample is None else sum(map(len, self._sample.values()))

    def keep_to(self, items: Iterable[str]) -> None:
        """Claim only these. Call this before any items are added; the others still count."""
        self._sample = {}
        for folder, name in map(split, items):
            self._sample.setdefault(folder, set()).add(name)

    def pass_over(self, item: str) -> None:
        """The sample's part of this item is done."""
        folder, name = split(item)
        (self._sample or {}).get(folder, set()).discard(name)

    def add(self, groups: Sequence[tuple[str, list[str], Sequence[str]]]) -> None:
        """Add newly found items, as (folder, names, names of its subfolders in IN)."""
        touched = {}
        for path, names, subfolders in groups:
            self._naming.check(path, names, subfolders)
            folder = self._folders.setdefault(path, _Folder(path))
            folder.subfolders = subfolders
            folder.mirrors = [name for name in subfolders if name.endswith(self._naming.suffix)]
            folder.open = folder.open + names if folder.open else names
            folder.total += len(names)
            self.total += len(names)
            if names:
                touched[path] = folder
                self._digests += int(layout.digest("\0".join((path, *names))), 16)  # a sum, for folders in any order
        self._list(list(touched.values()))

    def take(self, count: int) -> list[Claim]:
        """Claim up to `count` items: free ones first, then those of runners that are gone."""
        if self._place:
            self._order.jump(self._place)
            self._place = 0.0
        won: list[Claim] = []
        while len(won) < count and self._order:
            self._look_before_entering()
            won += self._claim(self._order.pop(min(self._stride, count - len(won))))
        while len(won) < count and self._stale:
            stale = [self._stale.pop() for _ in range(min(count - len(won), len(self._stale)))]
            won += filter(None, self._storage.map(lambda each: self._claims.take_over(*each), stale))
        return won

    def take_spread(self, count: int) -> list[Claim]:
        """Claim up to `count` items that lie far apart."""
        return self._claim(self._order.pop_spread(count))

    def review(self) -> None:
        """With nothing left to claim: list folders again, and find retried items and those whose holders are gone."""
        folders = [each for each in self._folders.values() if each.open and self._chosen_in(each) != set()]
        self._list(folders, fresh=True)
        claimed = [
            _Stale(item, output, numbers)
            for folder in folders
            for name, numbers in folder.claimed
            if (output := self._naming.output(item := join(folder.path, name))) not in self._claims.held
        ]
        holders = self._storage.map(lambda each: self._claims.holder(each.output, each.numbers), claimed)
        self._stale, self.blockers = [], set()
        verdicts: dict[Holder | str, bool] = {Holder(): True}
        for each, holder in zip(claimed, holders, strict=True):
            judged = (holder.owner or each.output) if holder.number else holder
            if judged not in verdicts:
                verdicts[judged] = self._claims.is_gone(each.output, holder)
            if verdicts[judged]:
                self._stale.append(each)
            else:
                self.blockers.add(holder.owner)

    def without_outputs(self) -> list[str]:
        folders = self._folders.values()
        return sorted(self._naming.output(join(folder.path, name)) for folder in folders for name in folder.open)

    def selection(self, filter: Filter, more_may_come: bool) -> Selection:
        folders = self._folders.values()
        return Selection(
            self.total,
            sorted(folder.path for folder in folders if folder.total),
            sorted(join(folder.path, name) for folder in folders for name in folder.mirrors),
            sum(folder.strangers for folder in folders),
            sorted(join(folder.path, stem) for folder in folders for stem in folder.strange_failures),
            "" if more_may_come or filter.follow else f"{self._digests:x}",
            filter,
        )

    def _chosen_in(self, folder: _Folder) -> set[str] | None:
        return None if self._sample is None else self._sample.get(folder.path, set())

    def _claim(self, picks: list[tuple[Stretch[_Folder], str]]) -> list[Claim]:
        items = [join(stretch.folder.path, name) for stretch, name in picks]
        claims = self._storage.map(lambda item: self._claims.acquire(item, self._naming.output(item)), items)
        if lost := [stretch for (stretch, _), claim in zip(picks, claims, strict=True) if claim is None]:
            for stretch in lost:
                stretch.names = []  # another runner is, or was, on this stretch: leave it for a later listing
            # Fresh, or a client's cache would offer the same lost items again, at once and without end.
            self._list_if_worth_it([stretch.folder for stretch in lost], fresh=True)
            self._order.jump()
        self._won_in_a_row = 0 if lost else self._won_in_a_row + len(claims)
        return [claim for claim in claims if claim]

    @property
    def _stride(self) -> int:
        """How many to claim in one go. At a collision they may all be lost, so it grows with each success."""
        return max(min(self._won_in_a_row + 1, self._storage.raw.parallel), min(self._won_in_a_row // 32, 16))

    def _look_before_entering(self) -> None:
        """Where others are at work, one listing of a folder costs less than finding out claim by claim."""
        while self._claims.collisions and self._order and next(iter(self._order)).folder is not self._current:
            ahead = [stretch.folder for stretch in itertools.islice(self._order, self._storage.raw.parallel)]
            self._current = ahead[0]
            self._list_if_worth_it(ahead)

    def _list_if_worth_it(self, folders: list[_Folder], fresh: bool = False) -> None:
        now = self._clock()
        self._list([folder for folder in dict.fromkeys(folders) if now >= folder.worth_listing_at], fresh, first=True)

    def _list(self, folders: list[_Folder], fresh: bool = False, first: bool = False) -> None:
        step = self._storage.raw.parallel
        for at in range(0, len(folders), step):
            started, some = self._clock(), folders[at : at + step]
            held = set(self._claims.held)  # as it was before the listing, which misses what workers publish meanwhile
            surveys = self._storage.map(lambda folder: self._outputs.survey(folder.path, fresh), some)
            for folder, survey in zip(some, surveys, strict=True):
                self._outputs.sweep(folder.path, survey)
                self._count(folder, survey)
                *free, last = self._sort_out(folder, survey, held)
                waits = last and self._outputs.must_wait(last[-1], survey)
                self._order.replace(folder, [*free, last[:-1] if waits else last], first)
                folder.worth_listing_at = started + (self._clock() - started) / _LISTING_SHARE

    def _count(self, folder: _Folder, survey: Survey) -> None:
        if names := survey.names:
            before = folder.open
            pairs = zip(before, self._naming.outputs(before), strict=True)
            folder.open = [name for name, output in pairs if output not in names]
            if not self.examples and len(folder.open) < len(before):
                spread = itertools.chain(before[:: max(1, len(before) // 64)], before)
                done = itertools.islice((name for name in spread if self._naming.output(name) in names), 64)
                self.examples = tuple(dict.fromkeys(join(folder.path, name) for name in done))[::-4]
        self.done += folder.total - len(folder.open) - folder.done
        folder.done = folder.total - len(folder.open)
        folder.strangers = count_outputs(survey, self._naming.suffix, folder.mirrors) - folder.done
        needed = itertools.chain(folder.subfolders, self._naming.outputs(folder.open)) if survey.sides else ()
        if taken := survey.sides.intersection(map(layout.stem, needed)):
            raise UsageError(
                f"A newer input needs the name {join(folder.path, min(taken))} in OUT, where the program has written "
                "it beside another result.\nRename that input."
            )

    def _sort_out(self, folder: _Folder, survey: Survey, held: set[str]) -> list[list[str]]:
        """Note which open items are failed or claimed, and return the stretches of free ones between them."""
        self.failed -= folder.failed
        folder.failed, folder.claimed, folder.strange_failures = 0, [], ()
        if chosen := self._chosen_in(folder):
            chosen.intersection_update(folder.open)
        if chosen is None and not (survey.claims or survey.failures or survey.foreign or held):
            return [folder.open]
        stretches: list[list[str]] = [[]]
        prefix, unmatched = join(folder.path, ""), set(survey.failures)
        for name, output in zip(folder.open, self._naming.outputs(folder.open), strict=True):
            stem = layout.stem(output)
            if prefix + output in held:
                unmatched.discard(stem)
            elif stem in survey.failures:
                folder.failed += 1
                unmatched.discard(stem)
                self.pass_over(prefix + name)
            elif chosen is not None and name not in chosen:
                continue
            elif stem in survey.claims:
                folder.claimed.append((name, survey.claims[stem]))
            elif output not in survey.foreign:
                stretches[-1].append(name)
                continue
            if stretches[-1]:
                stretches.append([])
        self.failed += folder.failed
        folder.strange_failures = list(unmatched)
        return stretches
