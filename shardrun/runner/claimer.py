"""The thread that makes the runner's calls to OUT: it lists, claims items, releases them and records failures."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from shardrun.errors import ShardrunError
from shardrun.inputs.scan import Group
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.completion import Completion, Unfinished
from shardrun.job.protocol.drafts import clear_void_drafts
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.gpu_offers import GpuOffers
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.peers import CROWD
from shardrun.job.protocol.selection import Selection
from shardrun.job.protocol.session import Session
from shardrun.job.shared_backlog import SharedBacklog
from shardrun.job.shared_listings import empty_scans, turns
from shardrun.job.sources.sample import RandomSample
from shardrun.runner.discovery import Discovered, ScanEvent
from shardrun.runner.events import ClaimerUpdate, Event, JobState, ProbesClaimed, ThreadFailed
from shardrun.runner.metrics.peer_stats import PeerWatcher
from shardrun.util.logs import start_thread

_SHORTEST_WAIT, _LONGEST_BACKOFF = 0.3, 5.0
_MOST_AT_ONCE = 256
_REVIEW_DELAY_WITHOUT_DEVICE = 15.0
"""Extra seconds between reviews for a runner that has no GPU yet, and only checks whether the job is done."""


class Claimer:
    """From `start` to `stop`, the public methods never block. Their results are posted to the runner's loop."""

    def __init__(
        self,
        session: Session,
        completion: Completion,
        outputs: Outputs,
        naming: Naming,
        first_place: float,
        post: Callable[[Event], None],
        piece_sizes: Callable[[], dict[str, int | None]] = dict,
        gpu_gib: Callable[[], int] = lambda: 0,
    ) -> None:
        self._piece_sizes = piece_sizes
        self._session = session
        self._completion = completion
        self._outputs = outputs
        self._claims = session.claims_on(outputs)
        self._gpus = GpuOffers(session.storage, session.peers, session.id, completion.filter.digest, gpu_gib)
        follows = completion.filter.follow
        self._backlog = SharedBacklog(session, outputs, self._claims, naming, first_place, self._gpus, follows)
        self.too_small = self._backlog.too_small
        self._post = post
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._found: deque[Discovered] = deque()
        self._others = PeerWatcher(session.peers)
        self._job_state = JobState()
        self._target = self._delivered = self._room_gib = 0
        self._at_first = (0, 0)
        self._scanning = self._more_may_come = True
        self._is_announced = self._has_claimed = self._others_are_alive = self._selection_is_due = False
        self._active_at = self._review_at = self._started_at = self._look_at = time.monotonic()
        self._stopped = False

    def start(self, found: Iterable[Discovered]) -> None:
        def discover() -> None:
            for each in found:
                if self._stopped:
                    return
                self._found.append(each)
                self._inbox.put(None)

        start_thread("discovery", discover, self._on_error)
        self._thread = start_thread("claimer", self._run, self._on_error)

    def stop(self, wait: float) -> None:
        """Claim no more, but finish recording the failures that were asked for, if that takes no longer than `wait`."""
        self._stopped = True
        self._inbox.put(None)
        self._thread.join(min(wait, threading.TIMEOUT_MAX))

    def aim_for(self, total: int, room_gib: int = 0) -> None:
        """Claim until `total` claims have been supplied in all. A running total, so that none is asked for twice.

        `room_gib` is the GPU memory of the largest worker that they are for.
        """
        self._room_gib = room_gib
        more, self._target = total > self._target, total
        if more:
            self._inbox.put(None)

    def claim_probes(self, slot: int, count: int) -> None:
        self._inbox.put(lambda: self._post(ProbesClaimed(slot, self._backlog.take_spread(count))))

    def published(self, claims: list[Claim]) -> None:
        self._claims.published(*claims)
        if not self._claims.held:
            self._inbox.put(None)

    def release(self, claims: list[Claim]) -> None:
        self._inbox.put(lambda: self._session.storage.map(self._claims.release, claims))

    def hand_back(self, claim: Claim, is_sampled: bool) -> None:
        """Save the lines of a piece that this run has done some of. If it `is_sampled`, never claim it again."""

        def hand_back() -> None:
            self._outputs.save(claim.output)
            if is_sampled:
                self._backlog.pass_over(claim.item)
            self._claims.release(claim)

        self._inbox.put(hand_back)

    def hand_on(self, claim: Claim, gpu_gib: int) -> None:
        self._inbox.put(partial(self._backlog.hand_on, claim, gpu_gib))

    def release_all(self) -> None:
        self.release(list(self._claims.held.values()))

    def fail(self, claim: Claim, failure: Failure) -> None:
        if failure.gpu_gib:  # so that the next review asks whether a larger GPU has come
            self.too_small[claim.output] = failure.gpu_gib
        self._inbox.put(partial(self._claims.fail, claim, failure))

    def finalise(self, settled: bool, is_new_job: bool) -> tuple[Selection, list[Unfinished]]:
        """After `stop`, write the selection, and mark a complete job. Also return what keeps it from being so."""
        session, chosen, left = self._session, self._selection(), list[Unfinished]()
        try:
            if is_new_job:
                session.register()
            chosen.write(session.storage, session.id)
            if settled:
                self._tidy(chosen.folders)
                left = self._completion.finish(chosen, self._backlog.without_outputs(), self._outputs)
        except ShardrunError:
            if session.has_heartbeat:  # rerunning a finished job needs no write access
                raise
        return chosen, left

    def _tidy(self, folders: list[str]) -> None:
        """In a crowd, whoever finds another runner at this leaves it to that one."""
        session = self._session

        def tidy() -> int:
            clear_void_drafts(session.storage, self._outputs, session.id, folders)
            empty_scans(session)
            return 0

        if session.peers.is_crowded and session.has_heartbeat:
            turns(session, session.left, layout.REVIEWS, "drafts").poll("", tidy)
        else:
            tidy()

    def _selection(self) -> Selection:
        return replace(self._backlog.selection(self._completion.filter, self._more_may_come), sizes=self._piece_sizes())

    def _on_error(self, error: BaseException) -> None:
        if not self._stopped:
            self._post(ThreadFailed(error))

    def _run(self) -> None:
        busy = True
        while True:
            stopped = self._stopped
            self._run_requests(0 if busy or stopped else 0.1)
            if stopped:
                self._gpus.offer(0)
                return
            if time.monotonic() >= self._look_at:
                self._look_at_gpus()
            claims = [] if self._stopped else self._claim()
            busy = bool(claims or self._found)
            self._post_update(claims)
            if self._found and not self._stopped:
                self._add_found()
            elif not self._stopped:
                self._review()
            if not self._stopped:
                self._announce_work()
            self._post_update([])

    def _run_requests(self, timeout: float) -> None:
        try:
            request = self._inbox.get(timeout > 0, timeout or None)
            while True:
                if request:
                    request()
                request = self._inbox.get_nowait()
        except queue.Empty:
            pass

    def _claim(self) -> list[Claim]:
        wanted = self._target - self._delivered
        if wanted <= 0 or not self._backlog.claimable:
            return []
        self._session.register()
        claims = self._backlog.take(min(wanted, _MOST_AT_ONCE), self._room_gib)
        self._delivered += len(claims)
        self._active_at, self._has_claimed, self._others_are_alive = time.monotonic(), True, False
        self._review_at = self._active_at + _SHORTEST_WAIT
        self._others.forget_beats()
        return claims

    def _look_at_gpus(self, fresh: bool = False) -> None:
        if self._session.has_heartbeat:
            self._gpus.look(fresh)
            self._claims.leaves_over = self._gpus.larger and self._gpus.own()
            now = time.monotonic()
            self._look_at = now + min(_LONGEST_BACKOFF, max(_SHORTEST_WAIT, (now - self._started_at) / 20))

    def _announce_work(self) -> None:
        """Keep the job from counting as complete, from the listing that shows work: the model may take long to load."""
        session, backlog = self._session, self._backlog
        is_due, self._selection_is_due = self._selection_is_due, False
        if is_due and self._is_announced and session.storage.exists(layout.COMPLETE):
            backlog.review()  # another runner has finished during our scan, so our listings are old
        if not backlog.settled and (is_due or not self._is_announced):
            session.register()
            self._completion.announce(chosen := self._selection())
            if not self._scanning:
                chosen.write(session.storage, session.id)
        self._is_announced = not backlog.settled

    def _add_found(self) -> None:
        backlog, groups = self._backlog, list[Group]()
        most = 4 * self._session.storage.raw.parallel
        while self._found and len(groups) < most and isinstance(self._found[0], Group):
            groups.append(self._found[0])
            self._found.popleft()
        done, failed = backlog.done, backlog.failed
        if groups:
            backlog.add(groups)
        elif isinstance(event := self._found.popleft(), RandomSample):
            backlog.keep_to(event.items)
        else:
            backlog.end_scan()
            self._more_may_come = event is not ScanEvent.END
            self._scanning = False
            self._others.start_counting()
            self._selection_is_due = True
        self._at_first = (self._at_first[0] + backlog.done - done, self._at_first[1] + backlog.failed - failed)

    def _review(self) -> None:
        backlog = self._backlog
        if backlog.settled and not (backlog.failed and self._more_may_come):  # a follower looks out for `retry`
            return
        if self._session.has_heartbeat:
            self._others.refresh()
        finished_own = self._has_claimed and not self._claims.held
        due = self._review_at + (_REVIEW_DELAY_WITHOUT_DEVICE if backlog.claimable else 0)
        if self._scanning or (backlog.claimable and self._has_claimed) or not (finished_own or time.monotonic() >= due):
            return
        self._session.start_heartbeat()
        self._has_claimed &= not finished_own
        started, idle = time.monotonic(), not self._claims.held
        if backlog.too_small:
            self._look_at_gpus(fresh=True)
        backlog.review()
        awaited = backlog.blockers | ({self._gpus.larger_runner} if backlog.too_small and self._gpus.larger else set())
        self._others_are_alive = idle and not backlog.claimable and self._others.have_all_beaten(awaited)
        now = time.monotonic()
        crowd = 3 if backlog.is_shared else max(1, self._others.work.runners / CROWD)
        wait = max(_SHORTEST_WAIT, 5 * (now - started)) * crowd
        self._review_at = now + max(wait, min(_LONGEST_BACKOFF * crowd, (now - self._active_at) / 20))

    def _post_update(self, claims: list[Claim]) -> None:
        backlog = self._backlog
        job_state = JobState(
            backlog.total,
            backlog.done,
            backlog.failed,
            *self._at_first,
            self._scanning,
            self._more_may_come,
            backlog.claimable,
            None if self._scanning else backlog.few_left,
            self._others_are_alive,
            self._claims.collisions,
            backlog.examples,
            self._others.work,
            backlog.left_of_sample,
            self._gpus.larger,
        )
        if claims or job_state != self._job_state:
            self._job_state = job_state
            self._post(ClaimerUpdate(self, claims, job_state))
