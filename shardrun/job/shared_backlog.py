"""The backlog of a runner that may be in a crowd, where one runner's review of OUT serves all."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from shardrun.errors import UsageError
from shardrun.job.content.checks import Checks
from shardrun.job.protocol import layout
from shardrun.job.protocol.backlog import Backlog, Folder, Stale
from shardrun.job.protocol.claim_order import ClaimOrder, Stretch
from shardrun.job.protocol.claims import Claim, Claims
from shardrun.job.protocol.gpu_offers import GpuOffers
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.protocol.session import Session
from shardrun.job.shared_listings import are_names, pack, turns, unpack
from shardrun.storage import join, split

_MOST_LOST = 8
"""After so many collisions in a row, a newer review is cheaper than trying on."""
_COSTLY = 80_000
"""Items times runners. Below that, a runner's own listings are cheap, and spare collisions by being newer."""
_ASK_EVERY = 1.0
_WATCHED = 4
_UNKNOWN = ("",)
"""Blockers that are never seen to beat, so that --no-wait does not leave the rest to runners that may be dead."""


class SharedBacklog(Backlog):
    """A review that it takes began after its first request, and lists every folder, so it rests on nothing older."""

    def __init__(
        self,
        session: Session,
        outputs: Outputs,
        claims: Claims,
        naming: Naming,
        place: float,
        gpus: GpuOffers,
        follows: bool,
        clock: Callable[[], float] = time.monotonic,
        chance: random.Random | None = None,
    ) -> None:
        super().__init__(session.storage, outputs, claims, naming, place, clock, chance, gpus)
        self._session, self._follows = session, follows
        self._began_in_a_crowd, self._has_scanned, self._awaits_listing = session.peers.is_crowded, False, False
        self._lost_in_a_row, self._ask_at, self._is_reviewer = 0, 0.0, False

    @property
    def is_shared(self) -> bool:
        """A runner that learns of a crowd later joins it after its scan, and only if listing for itself is costly."""
        peers = self._session.peers
        joins = self._has_scanned and peers.is_crowded and self.total * len(peers.known) >= _COSTLY
        return (self._began_in_a_crowd or joins) and not self._follows and self._sample is None

    @property
    def claimable(self) -> bool:
        return self._lost_in_a_row >= _MOST_LOST or super().claimable

    @property
    def settled(self) -> bool:
        return self._awaits_listing or super().settled

    def end_scan(self) -> None:
        self._has_scanned = True
        if self._awaits_listing:
            self._take_review(self._reviews.share("", self._make_review))

    def take(self, count: int, gpu_gib: int | None = None) -> list[Claim]:
        if self._lost_in_a_row >= _MOST_LOST and self._clock() >= self._ask_at:
            self.review()
            self._ask_at = self._clock() + _ASK_EVERY
        return super().take(count, gpu_gib)

    def review(self) -> None:
        if not self.is_shared:
            super().review()
        elif found := self._reviews.poll("", self._make_review):
            self._take_review(found)
        else:
            self.blockers = set(_UNKNOWN)

    @cached_property
    def _reviews(self) -> Checks:
        return turns(self._session, self._session.left, layout.REVIEWS, (self._digests, self._naming))

    def _list(self, folders: list[Folder], fresh: bool = False, first: bool = False) -> None:
        if not self.is_shared:
            super()._list(folders, fresh, first)
        elif not first:  # the folders are new, and `end_scan` will ask about them all
            self._awaits_listing = True

    def _claim(self, picks: list[tuple[Stretch[Folder], str]], order: ClaimOrder[Folder] | None = None) -> list[Claim]:
        """A review may be older than our own claims. After an error, creating one of those again would seem to win."""
        held, output = self._claims.held, self._naming.output
        return super()._claim([one for one in picks if output(join(one[0].folder.path, one[1])) not in held], order)

    def _on_collision(self, folders: list[Folder]) -> None:
        if not self.is_shared:
            super()._on_collision(folders)
            return
        self._lost_in_a_row = 1 if self._won_in_a_row else self._lost_in_a_row + 1
        if self._lost_in_a_row >= _MOST_LOST:
            self._order.clear()

    def _make_review(self) -> str:
        """For each folder, give the runs of items that are plainly free, the other open ones, and their markers."""
        folders, claimed = {}, []
        for path, survey in self._outputs.survey_each([at for at, one in self._folders.items() if one.total], True):
            self._outputs.sweep(path, survey)
            self._count(folder := replace(self._folders[path], open=self._folders[path].names), survey)
            self._take_back(folder, survey)  # once here, and not by every runner that takes this review
            if folder.open and self._outputs.must_wait(folder.open[-1], survey):
                survey.foreign.add(self._naming.output(folder.open[-1]))
            marks = [survey.claims, list(survey.failures), list(survey.foreign), survey.size_marks]
            marked, free, others = {layout.stem(name) for kind in marks for name in kind}, set[str](), list[str]()
            for name, output in zip(folder.open, self._naming.outputs(folder.open), strict=True):
                (others.append if (stem := layout.stem(output)) in marked else free.add)(name)
                if stem in survey.claims:
                    claimed.append(Stale("", join(path, output), survey.claims[stem]))
            folders[path] = _runs(folder.names, free), others, marks, folder.strangers
        owners = {each.output: holder.owner for each, holder in self._read_holders(claimed) if holder.number}
        self._is_reviewer = True
        return pack([folders, self.examples, owners])

    def _take_review(self, text: str) -> None:
        folders, examples, owners = unpack(text)
        self._order.clear()
        self._lost_in_a_row, self._awaits_listing = 0, False
        self.done, held = 0, set(self._claims.held)
        self.examples = self.examples or tuple(filter(layout.is_inside, examples))
        for path, (runs, marked, (claims, failures, foreign, sizes), strangers) in folders.items():
            folder = self._folders[path]
            if not are_names(marked):
                raise UsageError(
                    f"{self._storage.location}/{layout.REVIEWS} is damaged. Remove it, and run this again."
                )
            # From now on the plainly free ones are only in the order: none is, by the time that `open` is asked for.
            had_marks, folder.open, folder.strangers = bool(folder.open or folder.strange_failures), marked, strangers
            if had_marks or marked or failures:
                survey = Survey(set(), [], claims, set(failures), set(foreign), size_marks=sizes)
                self._take_back(folder, survey)
                self._order.replace(folder, self._sort_out(folder, survey, held))
            self.done += folder.total - len(marked)
            for start, stop in runs:
                self._order.add(folder, folder.names, range(start, stop))
                self.done -= stop - start
        if not self._place:
            self._order.jump()
        # The reviewer judges every holder. The others each judge a few, and those that they know to be gone.
        peers, holders = self._session.peers, set(owners.values())
        peers.watch(peers.neighbours(holders) if self._is_reviewer else [])
        self._is_reviewer = False
        watched = {*peers.neighbours(holders)[:_WATCHED], *filter(peers.was_gone, holders), self._session.id, ""}
        chosen = {split(output)[0] for output, owner in owners.items() if owner in watched}
        claimed = self._claimed_in([self._folders[path] for path in sorted(chosen)])
        found = self._read_holders([each for each in claimed if owners.get(each.output) in watched])
        # A placeholder that has gone since is most likely a finished item's, and no reason to load a model.
        self._judge([(each, holder) for each, holder in found if holder.number])
        if owners and not self.blockers and any(folder.claimed for folder in self._folders.values()):
            self.blockers.update(_UNKNOWN)


def _runs(names: Sequence[str], chosen: set[str]) -> list[tuple[int, int]]:
    """Return where each run of chosen names starts and stops."""
    are_chosen = itertools.pairwise([False, *map(chosen.__contains__, names), False]) if chosen else ()
    edges = [at for at, (before, now) in enumerate(are_chosen) if before != now]
    return list(zip(edges[::2], edges[1::2], strict=True))
