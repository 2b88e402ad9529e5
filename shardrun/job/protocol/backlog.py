"""One runner's view of what is left to do, learned from listings and never from a stat per item."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.job.protocol.claim_order import ClaimOrder, Stretch
from shardrun.job.protocol.claims import Claim, Claims, Holder
from shardrun.job.protocol.gpu_offers import GpuOffers
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.protocol.selection import Filter, Selection, count_outputs
from shardrun.storage import RetryingStorage, join, split

_LISTING_SHARE = 1 / 20
"""While there is work to claim, the most of its time that a runner gives to listing a folder again."""


@dataclass(slots=True, eq=False)
class Folder:
    path: str
    subfolders: Sequence[str] = ()
    mirrors: Sequence[str] = ()
    total: int = 0
    names: list[str] = field(default_factory=list)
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


class Stale(NamedTuple):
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
        gpus: GpuOffers | None = None,
    ) -> None:
        self.total = self.done = self.failed = 0
        self.examples: tuple[str, ...] = ()
        """A few items that have outputs."""
        self.blockers: set[str] = set()
        """The runners that held items at the latest review."""
        self.too_small: dict[str, int] = {}
        """For outputs with size marks, the highest."""
        self._gpus = gpus
        self._storage = storage
        self._outputs = outputs
        self._claims = claims
        self._naming = naming
        self._place = place
        self._clock = clock
        self._folders: dict[str, Folder] = {}
        self._order: ClaimOrder[Folder] = ClaimOrder(chance or random.Random())
        self._oversized: dict[int, ClaimOrder[Folder]] = defaultdict(lambda: ClaimOrder(chance or random.Random()))
        """The free items that have size marks, by the highest."""
        self._stale: list[Stale] = []
        self._won_in_a_row = self._digests = 0
        self._current: Folder | None = None
        self._sample: dict[str, set[str]] | None = None
        """By folder, the only items to claim. Those that are settled are taken out."""

    @property
    def claimable(self) -> bool:
        return bool(self._order or self._stale or self._to_try())

    @property
    def few_left(self) -> int | None:
        """How many items are believed to be claimable, or None if there are many."""
        free = [order.few() for order in (self._order, *self._to_try())]
        return None if None in free else sum(filter(None, free)) + len(self._stale)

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
            folder = self._folders.setdefault(path, Folder(path))
            folder.subfolders = subfolders
            folder.mirrors = [name for name in subfolders if name.endswith(self._naming.suffix)]
            folder.open = folder.open + names if folder.open else names
            folder.names = folder.names + names if folder.names else names
            folder.total += len(names)
            self.total += len(names)
            if names:
                touched[path] = folder
                self._digests += int(layout.digest("\0".join((path, *names))), 16)  # a sum, for folders in any order
        self._list(list(touched.values()))

    def take(self, count: int, gpu_gib: int | None = None) -> list[Claim]:
        """Claim up to `count` items: those that await a worker of `gpu_gib`, free ones, then those of gone runners."""
        if self._place:
            self._order.jump(self._place)
            self._place = 0.0
        won: list[Claim] = []
        while len(won) < count and (orders := self._to_try(gpu_gib)):
            won += self._claim(orders[0].pop(min(self._stride, count - len(won))), orders[0])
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

    def hand_on(self, claim: Claim, gpu_gib: int) -> None:
        """Release an item that did not fit. If it is for another worker of ours, find it again soon."""
        self.too_small[claim.output] = gpu_gib
        self._claims.mark_size(claim, gpu_gib)
        self._claims.release(claim)
        if self._may_try(gpu_gib):
            self._list_if_worth_it([self._folders[split(claim.item)[0]]])

    def review(self) -> None:
        """With nothing left to claim: list folders again, and find retried items and those whose holders are gone."""
        folders = [each for each in self._folders.values() if each.open and self._chosen_in(each) != set()]
        self._list(folders, fresh=True)
        self._judge(self._read_holders(self._claimed_in(folders)))

    def _claimed_in(self, folders: list[Folder]) -> list[Stale]:
        return [
            Stale(item, output, numbers)
            for folder in folders
            for name, numbers in folder.claimed
            if (output := self._naming.output(item := join(folder.path, name))) not in self._claims.held
        ]

    def _read_holders(self, claimed: list[Stale]) -> list[tuple[Stale, Holder]]:
        return self._storage.map(lambda each: (each, self._claims.holder(each.output, each.numbers)), claimed)

    def _judge(self, holders: list[tuple[Stale, Holder]]) -> None:
        self._stale, self.blockers = [], set()
        verdicts: dict[Holder | str, bool] = {Holder(): True}
        for each, holder in holders:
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

    def _chosen_in(self, folder: Folder) -> set[str] | None:
        return None if self._sample is None else self._sample.get(folder.path, set())

    def _may_try(self, too_small: int, gpu_gib: int | None = None) -> bool:
        return not (too_small and self._gpus) or self._gpus.may_try(too_small, gpu_gib)

    def _to_try(self, gpu_gib: int | None = None) -> list[ClaimOrder[Folder]]:
        orders = sorted(self._oversized.items(), reverse=True)
        return [order for too_small, order in orders if order and self._may_try(too_small, gpu_gib)]

    def _claim(self, picks: list[tuple[Stretch[Folder], str]], order: ClaimOrder[Folder] | None = None) -> list[Claim]:
        items = [join(stretch.folder.path, name) for stretch, name in picks]
        claims = self._storage.map(lambda item: self._claims.acquire(item, self._naming.output(item)), items)
        if lost := [stretch for (stretch, _), claim in zip(picks, claims, strict=True) if claim is None]:
            for stretch in lost:
                stretch.left = ()  # another runner is, or was, on this stretch: leave it for a later listing
            self._on_collision([stretch.folder for stretch in lost])
            (self._order if order is None else order).jump()
        self._won_in_a_row = 0 if lost else self._won_in_a_row + len(claims)
        return [claim for claim in claims if claim]

    def _on_collision(self, folders: list[Folder]) -> None:
        # Fresh, or a client's cache would offer the same lost items again, at once and without end.
        self._list_if_worth_it(folders, fresh=True)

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

    def _list_if_worth_it(self, folders: list[Folder], fresh: bool = False) -> None:
        now = self._clock()
        self._list([folder for folder in dict.fromkeys(folders) if now >= folder.worth_listing_at], fresh, first=True)

    def _list(self, folders: list[Folder], fresh: bool = False, first: bool = False) -> None:
        step = self._storage.raw.parallel
        for at in range(0, len(folders), step):
            started, some = self._clock(), folders[at : at + step]
            held = set(self._claims.held)  # as it was before the listing, which misses what workers publish meanwhile
            surveys = self._storage.map(lambda folder: self._outputs.survey(folder.path, fresh), some)
            for folder, survey in zip(some, surveys, strict=True):
                self._outputs.sweep(folder.path, survey)
                self._count(folder, survey)
                self._take_back(folder, survey)
                *free, last = self._sort_out(folder, survey, held)
                waits = last and self._outputs.must_wait(last[-1], survey)
                self._order.replace(folder, [*free, last[:-1] if waits else last], first)
                folder.worth_listing_at = started + (self._clock() - started) / _LISTING_SHARE

    def _count(self, folder: Folder, survey: Survey) -> None:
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

    def _take_back(self, folder: Folder, survey: Survey) -> None:
        """Reopen this run's items that failed on a smaller GPU than one that lives now."""
        if (gpus := self._gpus) and (failed := survey.failures.intersection(survey.size_marks)):
            chosen = self._chosen_in(folder)
            outputs = self._naming.outputs(folder.open if chosen is None else sorted(chosen))
            ours = {stem: join(folder.path, output) for output in outputs if (stem := layout.stem(output)) in failed}
            are_open = self._storage.map(lambda stem: gpus.take_back(ours[stem], survey.size_marks[stem]), ours)
            survey.failures.difference_update(itertools.compress(ours, are_open))

    def _sort_out(self, folder: Folder, survey: Survey, held: set[str]) -> list[list[str]]:
        """Note which open items are failed or claimed, and return the stretches of free ones between them."""
        self.failed -= folder.failed
        folder.failed, folder.claimed, folder.strange_failures = 0, [], ()
        if chosen := self._chosen_in(folder):
            chosen.intersection_update(folder.open)
        for order in self._oversized.values():
            order.replace(folder, ())
        if chosen is None and not (survey.claims or survey.failures or survey.foreign or survey.size_marks or held):
            return [folder.open]
        stretches: list[list[str]] = [[]]
        oversized: dict[int, list[str]] = {}
        prefix, unmatched = join(folder.path, ""), set(survey.failures)
        for name, output in zip(folder.open, self._naming.outputs(folder.open), strict=True):
            stem, too_small = layout.stem(output), 0
            if stem in survey.size_marks:
                self.too_small[prefix + output] = too_small = max(survey.size_marks[stem])
            if prefix + output in held:
                unmatched.discard(stem)
            elif stem in survey.failures:
                folder.failed += 1
                unmatched.discard(stem)
                self.pass_over(prefix + name)
            elif chosen is not None and name not in chosen:
                continue
            elif stem in survey.claims:
                folder.claimed += [(name, survey.claims[stem])] if self._may_try(too_small) else []
            elif too_small and output not in survey.foreign:
                oversized.setdefault(too_small, []).append(name)
            elif output not in survey.foreign:
                stretches[-1].append(name)
                continue
            if stretches[-1]:
                stretches.append([])
        for too_small, names in oversized.items():
            self._oversized[too_small].replace(folder, [names])
        self.failed += folder.failed
        folder.strange_failures = list(unmatched)
        return stretches
