"""One run, from its arguments to its summary: an event loop that owns the claims and supervises the workers."""

import contextlib
import math
import queue
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, assert_never

from shardrun.config.model import read_model
from shardrun.config.settings import DEFAULT_STALE_AFTER, LONGEST_DRAIN, Settings
from shardrun.devices import Grant
from shardrun.errors import EverythingFailedError, UnfinishedError, UsageError
from shardrun.job.kind import Job, has_results
from shardrun.job.protocol.claim_order import place_of
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.ledger import read_accounts
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.peers import CROWD
from shardrun.job.protocol.session import Session
from shardrun.runner import events
from shardrun.runner.claimer import Claimer
from shardrun.runner.discovery import Discovered, Discovery
from shardrun.runner.events import Event, JobState, StopReason
from shardrun.runner.failure_policy import FailurePolicy
from shardrun.runner.hardware import Hardware
from shardrun.runner.manifest_agreement import ManifestAgreement
from shardrun.runner.metrics.reporter import Reporter, estimate
from shardrun.runner.metrics.row_counter import RowCounter
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.runner.recorder import Recorder
from shardrun.runner.run_limit import RunLimit
from shardrun.runner.signals import Signals
from shardrun.runner.supervisor import Launch, Supervisor
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.runner.worker_process import WorkerProcess
from shardrun.storage import open_output
from shardrun.summary import Progress, Summary
from shardrun.util.logs import log, start_thread
from shardrun.worker.messages import WorkerConfig
from shardrun.worker.work.base import spare_folder

_TICK = 0.1
_REBALANCE_EVERY = 0.2
_GRACE = 1.0
"""After a signal, how long workers get to publish what they have computed."""
_FREE_DEVICES_AFTER = 2.0
_MOST_CHECKS = 3
"""Inputs that change without end must not keep a run from ending."""


class Runner:
    """Make one, `run` it, and then `leave`. All its state belongs to the calling thread; other threads post events."""

    def __init__(
        self,
        source: str,
        out: str,
        settings: Settings,
        grant: Grant,
        task: dict[str, Any],
        show: Callable[[Progress], None],
        owns_process: bool,
    ) -> None:
        """`task` is the scheduler's name, job and task number, where there is a scheduler."""
        self._deadline = time.monotonic() + (settings.max_time or math.inf)
        self._settings = settings
        self._grace = _GRACE + (LONGEST_DRAIN if settings.budget else 0)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        post = self._events.put
        self._signals = Signals(lambda: post(events.Signalled()), owns_process)
        self._spec = read_model(settings)
        self._hardware = hardware = Hardware(settings, grant, self._spec)
        self._storage = storage = open_output(out, not settings.no_fsync)
        name, stale_after = new_runner_id(), settings.stale_after or DEFAULT_STALE_AFTER
        self._session = Session(
            storage,
            name,
            stale_after,
            settings.accept_change,
            on_error=lambda error: post(events.ThreadFailed(error)),
            has_output=partial(has_results, storage),
            recompute=settings.recompute,
        )
        self.log_file = self._session.log
        self._session.peers.is_crowded = (task.get("task") or 0) >= CROWD
        self._discovery = Discovery(source, settings, self._session, self._spec)
        self._first_place = place_of(task.get("task") or 0)
        self._claimer: Claimer | None = None
        self._job_state = JobState()
        self._received = 0
        self._tickets = tickets = TicketQueue(self._discovery.piece_of, limit=RunLimit(settings.limit))
        self._recorder = Recorder(self._session, tickets, lambda error: post(events.ThreadFailed(error)))
        self._checks = 0
        self._check_state: Literal["due", "running", "passed"] = "due"
        self._policy = FailurePolicy(settings.retries)
        config = WorkerConfig(name, source, out, self._spec, settings.for_workers(), self._discovery.identity)
        self._supervisor = Supervisor(config, tickets, self._policy, self._launcher(), post, hardware.scale)
        flushes = not (settings.no_fsync or storage.raw.whole_files)
        self._reporter = Reporter(
            self._session.beat, tickets, self._supervisor, hardware, settings, task, show, flushes
        )
        self._agreement: ManifestAgreement
        self._job: Job
        self._busy_at = time.monotonic()
        self._finishing = False

    def run(self) -> Summary:
        source = self._discovery.location
        self._agreement = ManifestAgreement(self._session, self._settings, self._spec, source, self._start_claiming)
        self._agreement.before_loading()
        # Under --debug a Ctrl-C must reach pdb, or break into the handler, as an ordinary KeyboardInterrupt.
        with contextlib.nullcontext() if self._settings.debug else self._signals.caught():
            try:
                self._reporter.start()
                reason = self._work()
                log.debug("Stopping: %s.", reason.name)
                too_dear = self._supervisor.out_of_budget
                self._stop_workers(self._grace if reason.is_urgent else math.inf)
                if reason is StopReason.BUDGET:  # only now have the workers given back their allowances
                    log.warning("%s %s", read_accounts(self._storage).describe(), too_dear, extra={"plain": True})
                return self._conclude(reason)
            except EverythingFailedError as error:
                raise UsageError(f"{error}\n{self._discovery.flags.hint_after_failures}".rstrip()) from None
            finally:
                self._clean_up()

    def on_end(self, summary: Summary) -> Summary:
        if not (summary.complete and self._settings.on_end):
            return summary
        from shardrun.runner.on_end import OnEnd

        return OnEnd(self._session, self._settings, self._deadline, self._signals).after(summary)

    def leave(self) -> None:
        """Mark the heartbeat ended and write the log, once the caller has logged its last line."""
        self._session.leave()

    def _start_claiming(self, manifest: Manifest, register_first: bool = False) -> None:
        """A job's kind may be known only from its handler. No ticket is issued before that has loaded."""
        if self._claimer:
            self._claimer.stop(wait=math.inf)
        job = Job(self._storage, manifest, self._session.id, stale_after=self._settings.stale_after)
        found = self._discovery.items(job, self._agreement.reusable, self._gpu_gib)

        def items() -> Iterator[Discovered]:
            if register_first:  # a job that takes a new manifest drops its failures and plans, so list only after
                self._session.register()
            yield from found

        self._track_pieces(job)
        self._job, self._job_state, self._check_state = job, JobState(), "due"
        self._received, self._tickets.limit.piece_size = 0, job.source.piece_size
        self._claimer = self._tickets.claimer = Claimer(
            self._session,
            self._discovery.completion,
            job.sink.outputs,
            job.source.naming,
            self._first_place,
            self._events.put,
            self._discovery.piece_sizes,
            self._gpu_gib,
        )
        self._claimer.start(items())

    def _gpu_gib(self) -> int:
        """The GPU memory that this run has for an item. It is 0 if that is unknown. Any thread may ask."""
        largest = 0 if self._finishing else self._hardware.largest()
        return min(largest, self._supervisor.gpu_gib or largest)

    def _track_pieces(self, job: Job) -> None:
        if before := self._tickets.pieces:
            before.stop()
        self._tickets.pieces = self._reporter.rows = None
        if job.sink.writer:
            self._tickets.pieces = pieces = PieceTracker(job.sink.writer)
            pieces.done, pieces.failed = (before.done, before.failed) if before else (0, 0)
            self._reporter.rows = RowCounter(job, self._discovery.piece_sizes, pieces)
            pieces.start(lambda error: self._events.put(events.ThreadFailed(error)))

    def _work(self) -> StopReason:
        ticked = balanced = time.monotonic()
        while True:
            self._handle_events()
            self._record_and_check()
            now = time.monotonic()
            if reason := self._stop_reason(now):
                return reason
            if now - ticked >= _TICK:
                # Capped, so that time spent suspended counts against no item.
                self._supervisor.tick(min(now - ticked, 5 * _TICK), self._job_state.claimable)
                self._tickets.requeue_postponed(now)
                self._reporter.update(self._job_state)
                ticked = now
            self._manage_workers(now)
            self._dispatch()
            if now - balanced >= _REBALANCE_EVERY:
                self._supervisor.rebalance(self._share(), _REBALANCE_EVERY)
                self._supervisor.share_cores(int(min(self._unclaimed(), self._tickets.limit.claims_left)))
                balanced = now

    def _record_and_check(self) -> None:
        """A run ends only after a check that began when all was settled: a frozen runner may have woken meanwhile."""
        job, claimer, post = self._job_state, self._claimer, self._events.put
        self._recorder.take(self._discovery.model_id, is_idle=not (self._tickets.held or job.claimable))
        if self._check_state != "due" or not job.settled or self._tickets.held or self._needs_a_model():
            return

        def check() -> None:
            self._recorder.writer.flush()
            post(events.Checked(claimer, self._discovery.is_current()))

        self._checks += 1
        self._check_state = "running" if job.total and self._checks <= _MOST_CHECKS else "passed"
        if self._check_state == "running":
            start_thread("check", check, lambda error: post(events.ThreadFailed(error)))

    def _handle_events(self) -> None:
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=_TICK / 2)
            while True:
                if self._signals.received and not self._finishing:
                    self._begin_stopping()  # this event may be the signal's doing, and must be blamed on nothing
                self._handle(event)
                event = self._events.get_nowait()

    def _handle(self, event: Event) -> None:
        match event:
            case events.WorkerMessage(slot, message):
                self._supervisor.on_message(slot, message)
                if self._supervisor.model and not self._session.manifest:
                    self._agreement.after_loading(self._supervisor.model)
            case events.ClaimerUpdate(claimer, claims, job_state):
                if claimer is self._claimer:
                    self._job_state, self._received = job_state, self._received + len(claims)
                    self._tickets.waiting += self._tickets.issue(claims)
                    self._policy.on_outputs_listed(job_state.examples)
            case events.Checked(claimer, is_current):
                if claimer is self._claimer and not self._finishing:
                    self._check_state = "passed"
                    if not is_current:
                        self._start_claiming(self._job.manifest)
            case events.ProbesClaimed(slot, claims):
                self._supervisor.on_probes(slot, claims)
            case events.ThreadFailed(error):
                if not self._finishing:
                    raise error
            case events.Signalled():
                pass
            case _:
                assert_never(event)

    def _stop_reason(self, now: float) -> StopReason | None:
        job, tickets, settings = self._job_state, self._tickets, self._settings
        if self._signals.received:
            return StopReason.SIGNAL
        if self._check_state == "passed" and not self._needs_a_model():
            return StopReason.FINISHED
        if now >= self._deadline:
            return StopReason.MAX_TIME
        if self._supervisor.out_of_budget:
            return StopReason.BUDGET
        if tickets.held or job.scanning or job.settled:
            return None
        if job.left_of_sample == 0 or not tickets.limit.claims_left:
            reason = StopReason.SAMPLE if job.left_of_sample == 0 else StopReason.LIMIT
            return reason if estimate(job, tickets).settled < job.total or job.more_may_come else None
        waits_for_others = job.others_are_alive and not (job.more_may_come or job.settled)
        return StopReason.NO_WAIT if settings.no_wait and waits_for_others else None

    def _needs_a_model(self) -> bool:
        """Whether there is work to do, or a question that only the loaded handler can answer."""
        if self._job_state.claimable or self._tickets.held:
            return not self._job_state.settled
        if self._session.manifest:
            return False
        return (self._claimer is None and self._discovery.has_candidates()) or (
            self._agreement.handler_was_edited and self._discovery.left_out_by_type > 0
        )

    def _manage_workers(self, now: float) -> None:
        supervisor = self._supervisor
        if self._needs_a_model():
            self._busy_at = now
            if not supervisor.has_workers and (places := self._hardware.acquire()):
                supervisor.start(places)
                self._reporter.update(self._job_state)  # so that even the first heartbeat names the devices
        elif not supervisor.has_workers:
            self._hardware.release()
            if self._tickets.held and self._job_state.settled:  # others have finished what we held
                self._tickets.release_all()
        elif now - self._busy_at > _FREE_DEVICES_AFTER and not (self._job_state.more_may_come or supervisor.stopping):
            if not (self._job_state.settled or self._job_state.scanning):
                log.info(
                    "Other runners have taken the rest. Freeing the devices, and waiting in case one of them dies."
                )
            supervisor.stop()

    def _dispatch(self) -> None:
        if self._claimer is None:
            return
        job, allowed = self._job_state, self._tickets.limit.claims_left
        nothing_to_claim = allowed <= 0 or not (job.claimable or job.scanning)
        wanted = self._supervisor.dispatch(self._share(), nothing_to_claim, job.larger_gpu)
        self._claimer.aim_for(self._received + int(min(wanted, allowed)), self._supervisor.room_gib)
        self._reporter.count()

    def _share(self) -> int | None:
        """When few items are left, one worker's even part of them."""
        job = self._job_state
        if job.few_left is None:
            return None
        left = min(self._unclaimed(), job.few_left) + self._tickets.held
        return math.ceil(left / max(1, len(self._supervisor.working) + job.others.workers))

    def _unclaimed(self) -> int:
        job = self._job_state
        left = job.total - estimate(job, self._tickets).settled if job.left_of_sample is None else job.left_of_sample
        return max(0, left - self._tickets.held - job.others.held)

    def _begin_stopping(self) -> None:
        self._finishing = True
        self._supervisor.stop()
        if self._claimer:
            self._claimer.aim_for(0)

    def _stop_workers(self, grace: float) -> None:
        self._begin_stopping()
        kill_at = time.monotonic() + grace
        for _ in range(2):
            while self._supervisor.has_workers and time.monotonic() < kill_at:
                before = time.monotonic()
                self._handle_events()
                self._supervisor.tick(min(time.monotonic() - before, 5 * _TICK), starved=False)
                if self._signals.received or time.monotonic() >= self._deadline:
                    kill_at = min(kill_at, time.monotonic() + self._grace)
            self._supervisor.kill()
            kill_at = time.monotonic() + 0.3

    def _conclude(self, reason: StopReason) -> Summary:
        job, tickets, unreadable = self._job_state, self._tickets, len(self._discovery.unreadable)
        if self._claimer:
            self._claimer.stop(wait=0.3 if self._signals.received or reason.is_urgent else math.inf)
        rows, stopped_by, complete = None, reason.value, False
        if not reason.is_urgent:
            if not (self._claimer and job.total):
                raise self._discovery.nothing_to_do()
            self._session.release()  # which saves the lines of unfinished pieces, so that they are counted
            settled = reason is StopReason.FINISHED and not unreadable
            chosen, left = self._claimer.finalise(settled, self._agreement.recorded is None)
            complete = reason is StopReason.FINISHED and not left
            for record in left[:3]:
                log.warning("The job is not complete yet. %s", record.explain(self._storage.location))
            if counter := self._reporter.rows:
                rows = counter.count(chosen.sizes, fresh=True, sweep=self._session.has_heartbeat)
        if tickets.failed and not (job.done or tickets.done) and (hint := self._discovery.flags.hint_after_failures):
            log.warning("%s", hint, extra={"plain": True})
        match reason:
            case StopReason.FINISHED:
                code = int(bool(job.failed or unreadable or (rows and rows.failed)))
            case StopReason.SAMPLE | StopReason.LIMIT | StopReason.NO_WAIT:
                code = int(bool(tickets.failed or tickets.bad_rows))
            case StopReason.MAX_TIME | StopReason.BUDGET:
                code = UnfinishedError.exit_code
            case StopReason.SIGNAL:
                assert self._signals.received
                code, stopped_by = self._signals.exit_code, self._signals.received.name
        summary = self._reporter.summary(job, rows, code, unreadable, stopped_by, self._discovery.reused)
        if reason in (StopReason.SAMPLE, StopReason.LIMIT) and (population := self._discovery.population()):
            return replace(summary, estimate=self._reporter.estimate(*population, self._storage))
        return replace(summary, complete=complete)

    def _clean_up(self) -> None:
        if self._supervisor.has_workers:
            self._stop_workers(_GRACE)
        self._discovery.stop()
        if self._claimer:
            self._claimer.stop(wait=0.1)
        if self._tickets.pieces:
            self._tickets.pieces.stop()
        self._recorder.take(self._discovery.model_id, is_idle=True)
        self._recorder.stop()
        self._session.release()
        self._hardware.release()
        self._reporter.stop(self._job_state)
        shutil.rmtree(spare_folder(self._session.id), ignore_errors=True)

    def _launcher(self) -> Launch:
        if not self._settings.debug:
            return WorkerProcess
        from shardrun.runner.inline_worker import InlineWorker

        return InlineWorker
