"""Supervise the workers: start and stop them, hand out tickets, and carry out what the failure policy decides."""

import logging
import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import assert_never

from shardrun.errors import UnfinishedError
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.runner import actions
from shardrun.runner.device_sharing import DeviceSharing, Scale
from shardrun.runner.events import WorkerMessage
from shardrun.runner.evidence import Health
from shardrun.runner.failure_policy import FailurePolicy, PoolView
from shardrun.runner.metrics.estimator import Measurements
from shardrun.runner.placement import Place
from shardrun.runner.slot import Slot, SlotState
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.runner.worker_process import Post, Worker
from shardrun.storage import scrub
from shardrun.util.humanize import counted, duration
from shardrun.util.logs import log
from shardrun.util.processes import describe_exit
from shardrun.worker import messages
from shardrun.worker.activity import Activity, last_parts
from shardrun.worker.messages import Cause, Done, FromWorker, Outcome, Ready, Ticket, WorkerConfig

Launch = Callable[[WorkerConfig, Mapping[str, str], Post], Worker]

_LONGEST_STOP = 120.0
_LONGEST_OVERLOAD = _TIME_TO_CANCEL = 1.0
_MANY_BYTES = 1 << 16
_TOLD_TO_STOP = (SlotState.STOPPING, SlotState.RETIRING)


class Supervisor:
    """A pool of workers lasts from `start` until, after `stop`, `has_workers` is False. Then another may start."""

    def __init__(
        self,
        config: WorkerConfig,
        tickets: TicketQueue,
        policy: FailurePolicy,
        launch: Launch,
        post: Callable[[WorkerMessage], None],
        scale: Scale,
    ) -> None:
        self.slots: list[Slot] = []
        self.seconds: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.measurements = Measurements(bool(config.settings.sample))
        self.stopping = False
        self.model: Ready | None = None
        """What the first worker to load the model said of it."""
        self.room_gib = 0
        """The GPU memory of the largest worker that wanted more tickets at the latest `dispatch`."""
        self._config = config
        self._tickets = tickets
        self._policy = policy
        self._launch = launch
        self._post = post
        self._scale = scale
        self._sharing = DeviceSharing(scale)
        self._broken: set[tuple[int, str]] = set()
        self._warned_slow: set[int] = set()

    @property
    def working(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_retired]

    @property
    def gpu_gib(self) -> int:
        """That of its largest worker, even while the pool is stopped."""
        return max((slot.place.gpu_gib for slot in self.working), default=0)

    @property
    def is_served(self) -> bool:
        return self._config.model.is_served

    @property
    def has_workers(self) -> bool:
        return any(slot.worker for slot in self.slots)

    @property
    def out_of_budget(self) -> str:
        """Once no worker can go on for lack of budget, the sentence that says so."""
        return min((slot.out_of_budget for slot in self.working if slot.in_flight), default="")

    def start(self, places: list[Place]) -> None:
        healthy = {slot.place.device.pin for slot in self.working}  # such a GPU may only have been full
        self.slots, self._broken = [], {each for each in self._broken if each[1] not in healthy}
        self.stopping, self._sharing = False, DeviceSharing(self._scale)
        self._policy.on_new_pool()
        self._add_slots(places)
        if not self.slots:
            raise UnfinishedError("Work is left, but every device on offer has failed before in this run.")

    def stop(self) -> None:
        """Tell every worker to publish what it has computed, and exit."""
        self.stopping = True
        for slot in self.slots:
            self._stop_worker(slot)

    def kill(self) -> None:
        for slot in self.slots:
            if slot.worker:
                slot.worker.kill()

    def dispatch(self, share: int | None, nothing_to_claim: bool, gib_elsewhere: int = 0) -> int:
        """Hand out the waiting tickets, and return how many more could be placed."""
        wants, working, largest = dict[Slot, int](), self.working, self.gpu_gib
        # The largest worker takes whatever was claimed: an item is claimed for a last try when no larger one is left.
        limits = {slot: gib if 0 < (gib := slot.place.gpu_gib) < largest else math.inf for slot in working}
        self._policy.largest_gpu = max(largest, gib_elsewhere)
        for slot in sorted(working, key=lambda slot: len(slot.in_flight)):
            if self._policy.health(slot.number) in (Health.TRUSTED, Health.DOUBTED):
                room = slot.room(share, self._tickets.parts_each)
                self._give(slot, tickets := self._tickets.take(room, slot.is_idle, limits[slot]))
                wants[slot] = 0 if tickets and tickets[0].alone else room - len(tickets)
        for slot in working:
            if slot.is_idle:
                pool = PoolView(nothing_to_claim and not self._tickets.waiting, all(s.is_idle for s in self.working))
                self._carry_out(self._policy.on_idle(slot.number, pool))
        least = min((ticket.too_small for ticket in self._tickets.waiting), default=math.inf)
        wanting = [slot for slot, count in wants.items() if count and limits[slot] <= least]
        self.room_gib = max((slot.place.gpu_gib for slot in wanting), default=0)
        return sum(wants[slot] for slot in wanting)

    def rebalance(self, share: int | None, seconds: float) -> None:
        """Take back what was given out while items were quick, for an idle worker here or on another machine."""
        self._tickets.release_if_unwanted(seconds)
        has_idle = any(slot.is_idle for slot in self.working)
        for slot in self.working:
            if slot.worker and slot.state is SlotState.READY:
                window = slot.window(share, self._tickets.parts_each)
                slot.overloaded_for = slot.overloaded_for + seconds if len(slot.in_flight) > window else 0.0
                if slot.overloaded_for > (0.0 if has_idle else _LONGEST_OVERLOAD):
                    slot.worker.send(messages.Recall(window))

    def share_cores(self, unclaimed: int) -> None:
        """On a CPU, add workers while that is worth it, and give the cores to those that have work."""
        if not self.stopping and (places := self._sharing.share_cores(self.working, unclaimed)):
            first = self.working[0]
            self._add_slots(places)
            self._sharing.send_share(first, self._beside(first))

    def tick(self, seconds: float, starved: bool) -> None:
        """Time what the workers do. `starved` says that there is work to claim, so an idle worker awaits storage."""
        for slot in self.slots:
            slot.seconds_in_state += seconds
            slot.idle_for = slot.idle_for + seconds if slot.is_idle else 0.0
            if starved and slot.is_idle and slot.finished and slot.place.gpu_gib == self.gpu_gib:
                self.seconds.update(wait_claim=seconds)  # type: ignore[call-overload]
            limit = max(self._config.settings.timeout or _LONGEST_STOP, 5)
            if slot.state is SlotState.READY:
                self._check_calls(slot, seconds)
            elif slot.worker and slot.state in _TOLD_TO_STOP and slot.seconds_in_state > limit:
                template = "%s has not left after %s, so it is killed. Does close() hang?"
                log.warning(template, slot.place, duration(limit))
                slot.enter(slot.state)
                slot.worker.kill()

    def on_probes(self, number: int, claims: list[Claim]) -> None:
        self._carry_out(self._policy.on_probes(number, self._tickets.issue(claims)))

    def on_message(self, number: int, message: FromWorker) -> None:
        slot = self._slot(number)
        match message:
            case messages.Report():
                slot.batch_size, slot.loaders, slot.demand = message.batch_size, message.loaders, message.demand
                slot.arithmetic, slot.threads = message.arithmetic, message.threads
                slot.out_of_budget = message.out_of_budget
                self.seconds.update(message.seconds)
                self._count(slot, message)
                self._on_outcomes(slot, message.outcomes)
            case messages.Resumed() | messages.PartsDone() | messages.PartFailed():
                self._on_parts(slot, message)
            case messages.Notice():
                log.log(message.level, "%s", message.text, extra={"once": message.once})
            case messages.Ready() if slot.state is SlotState.LOADING:
                self._on_ready(slot, message)
            case messages.Crowded() if slot.state is SlotState.READY:
                self._make_room(slot)
            case messages.Cause() if slot.state is SlotState.READY:
                slot.enter(SlotState.FAULTED, message)
            case messages.Fatal() if not self.stopping:
                loads_here = any(each.model for each in (slot, *self._beside(slot)))
                # The other workers' requests are paid for, and each of those workers will end the run in its turn.
                others = [each for each in self.slots if each is not slot and not each.is_retired]
                awaits = self.is_served and any(each.in_flight for each in others)
                if message.ends_the_run and not (awaits or (loads_here and slot.state is SlotState.LOADING)):
                    raise message.error
                reason = self._with_log(str(message.error)) if self.is_served else str(message.error)
                self._carry_out(self._policy.on_unusable(number, reason, bool(self.model)))
            case messages.Exited():
                self._on_exit(slot, message.status)

    def _count(self, slot: Slot, report: messages.Report) -> None:
        """A canary's tokens are paid for, but it makes no result."""
        self.counts.update(report.counts)
        if (report.counts or report.measurements) and any(ticket.canary for ticket in slot.in_flight.values()):
            self.counts["cut_off"] -= report.counts.get("cut_off", 0)
        else:
            self.measurements.add(report.measurements)

    def _with_log(self, text: str) -> str:
        return f"{text}\nThe log is {scrub(self._config.out)}/{layout.LOGS}/{self._config.runner}.log"

    def _on_ready(self, slot: Slot, ready: Ready) -> None:
        device = slot.place.device
        where = f"{device.name}, {device.pin}" if device.is_gpu else counted(slot.place.placement.threads, "thread")
        level = logging.DEBUG if slot.model else logging.INFO
        log.log(level, "%s is ready: %s; %s.", slot.place, ready.runtime, where, extra={"not_for_map": True})
        slot.load_seconds = slot.seconds_in_state
        slot.enter(SlotState.READY)
        slot.model, slot.batch_size, self.model = ready, ready.batch_size, self.model or ready
        slot.demand = ready.demand
        if device.is_gpu:  # a CPU's first worker has all its cores, so there is no hurry
            self._add_slots(self._sharing.further_places(slot))
        self._sharing.send_share(slot, self._beside(slot))

    def _make_room(self, slot: Slot) -> None:
        for other in self._sharing.make_room(slot, self._beside(slot)):
            self._stop_worker(other, retire=True)
            self._carry_out(self._policy.on_retired(other.number))

    def _on_outcomes(self, slot: Slot, outcomes: list[Outcome]) -> None:
        pairs = [(slot.in_flight.pop(outcome.ticket), outcome) for outcome in outcomes]
        if self.stopping:  # the signal that stops the run may be what made an item fail
            pairs = [(ticket, outcome) for ticket, outcome in pairs if isinstance(outcome, Done) and not ticket.canary]
        before = self._tickets.done + self._tickets.partly_done
        self._carry_out(self._policy.on_outcomes(slot.number, pairs))
        slot.count_finished(self._tickets.done + self._tickets.partly_done - before)

    def _on_parts(self, slot: Slot, message: messages.Journalled) -> None:
        assert self._tickets.pieces
        ticket = slot.in_flight[message.ticket]
        if isinstance(message, messages.PartFailed):
            self._carry_out(self._policy.on_part_failed(ticket, message))
        elif isinstance(message, messages.PartsDone):
            if message.done:
                self._carry_out(self._policy.on_parts_done(slot.number, ticket))
            self._tickets.pieces.add(ticket, message.records, message.done)
        else:
            self._tickets.pieces.resume(ticket, message)
            self._policy.on_outputs_listed([ticket.claim.item] if message.tally.done else [])

    def _on_exit(self, slot: Slot, status: int) -> None:
        assert slot.worker
        board, state, cause, in_flight = slot.worker.board, slot.state, slot.exit_cause, list(slot.in_flight.values())
        slot.worker, slot.in_flight = None, {}
        slot.enter(SlotState.RETIRED if slot.is_retired else SlotState.EMPTY)
        if self.stopping:
            return
        if state in _TOLD_TO_STOP:
            self._carry_out(self._policy.on_exit(in_flight))
        elif state is SlotState.LOADING:
            reason = f"The model did not load: its process {describe_exit(status)}."
            self._carry_out(self._policy.on_unusable(slot.number, reason, bool(self.model)))
        else:
            call = max(board.read(), key=_likelihood, default=Activity(0, 0, -1, "predict"))
            failure = Failure("", f"The worker {describe_exit(status)}", call.stage)
            cause = cause or Cause(failure, call.part, whole=call.whole)
            cause = replace(cause, suspects=last_parts([*cause.suspects.items(), *board.in_calls().items()]))
            held = in_flight[0].claim.item if len(in_flight) == 1 else f"{len(in_flight)} items"
            log.warning("%s is being replaced. It held %s. %s.", slot.place, held, cause.headline)
            if isinstance(cause, messages.EngineDeath):
                log.warning("%s", self._with_log(cause.failure.traceback).lstrip(), extra={"plain": True})
            # A machine that is out of memory raises no error: the kernel kills a process.
            if state is SlotState.READY and status == -signal.SIGKILL and self._is_crowded(slot):
                self._make_room(slot)
                self._carry_out(self._policy.on_exit(in_flight))
            else:
                self._carry_out(self._policy.on_crash(slot.number, in_flight, cause, time.monotonic()))
        if slot.is_retired:
            for each in self._beside(slot):
                self._sharing.send_share(each, self._beside(each))
        else:
            self._start_worker(slot)

    def _carry_out(self, todo: Iterable[actions.Action]) -> None:
        for action in todo:
            match action:
                case actions.MarkDone(published):
                    self._tickets.mark_done(published)
                case actions.Requeue(tickets):
                    self._tickets.waiting.extendleft(reversed(tickets))
                case actions.RecordFailure(number, ticket, failure):
                    self._tickets.record_failure(ticket, failure, self._slot(number).place.device.label)
                case actions.SaveErrors(ticket, errors):
                    assert self._tickets.pieces
                    self._tickets.pieces.add_errors(ticket, errors)
                case actions.Release(tickets):
                    self._tickets.release(tickets)
                case actions.HandOn(ticket, failed):
                    self._tickets.hand_on(ticket, failed)
                case actions.Postpone(ticket):
                    self._tickets.postpone(ticket)
                case actions.Run(number, ticket):
                    self._give(self._slot(number), [ticket])
                case actions.RunCanary(number, item):
                    self._give(self._slot(number), [self._tickets.issue_canary(item)])
                case actions.RequestProbes(number, count):
                    self._tickets.claimer.claim_probes(number, count)
                case actions.Restart(number):
                    self._stop_worker(self._slot(number))  # its exit starts the next
                case actions.Retire(number, reason):
                    self._retire(self._slot(number), reason)
                case actions.Abort(error):
                    raise error
                case _:
                    assert_never(action)

    def _check_calls(self, slot: Slot, seconds: float) -> None:
        timeout = self._config.settings.timeout
        for activity, age in slot.time_activities(seconds).items():
            if (ticket := slot.in_flight.get(activity.ticket)) is None:
                continue
            cancels = slot.demand is not None and activity.stage == "predict"  # unless the call blocks or resists
            if timeout and age > timeout + _TIME_TO_CANCEL * cancels and slot.worker:
                error = f"Timed out: {activity.stage} took longer than --timeout {duration(timeout)}"
                failure = Failure(ticket.claim.item, error, activity.stage)
                slot.enter(SlotState.FAULTED, Cause(failure, activity.part, whole=activity.whole))
                slot.worker.kill()
                return
            has_deadline = timeout or (cancels and self.is_served)
            if not has_deadline and age > slot.slow_after and ticket.id not in self._warned_slow:
                self._warned_slow.add(ticket.id)
                template = "%s (or its batch) has been in %s for %s, far slower than the rest. --timeout would end it."
                log.warning(template, ticket.claim.item, activity.stage, duration(age))

    def _add_slots(self, places: list[Place]) -> None:
        for place in places:
            if (place.number, place.device.pin) not in self._broken:
                self.slots.append(slot := Slot(place))
                self._start_worker(slot)

    def _start_worker(self, slot: Slot) -> None:
        number, config = slot.number, replace(self._config, placement=slot.place.placement, gpu_gib=slot.place.gpu_gib)
        self._policy.on_launch(number, slot.place.device.pin)
        slot.worker = self._launch(config, slot.place.environment(), partial(self._receive, number))
        slot.enter(SlotState.LOADING)

    def _receive(self, number: int, message: FromWorker) -> None:
        """It is called in the thread that reads the worker's messages."""
        self._post(WorkerMessage(number, message))
        if isinstance(message, messages.PartsDone) and len(message.records) > _MANY_BYTES and self._tickets.pieces:
            self._tickets.pieces.wait_for_room()

    def _stop_worker(self, slot: Slot, retire: bool = False) -> None:
        if slot.worker and slot.state not in _TOLD_TO_STOP:
            slot.enter(SlotState.STOPPING)
            slot.worker.stop()
        if retire:
            slot.enter(SlotState.RETIRING if slot.worker else SlotState.RETIRED)

    def _retire(self, slot: Slot, reason: str) -> None:
        # Until one worker has loaded the model, the fault is likely the model's, and the last to fail will say so.
        level = logging.WARNING if self.model or slot.place.device.is_gpu else logging.DEBUG
        log.log(level, "%s is dropped, and the others go on. %s", slot.place, reason.partition("\n")[0])
        self._broken.add((slot.number, slot.place.device.pin))
        self._stop_worker(slot, retire=True)

    def _give(self, slot: Slot, tickets: list[Ticket]) -> None:
        if tickets and slot.worker:
            may_wait = 0 < slot.place.gpu_gib < self._policy.largest_gpu
            for ticket in tickets:
                slot.in_flight[ticket.id], ticket.may_wait = ticket, may_wait and not ticket.canary
            pieces = self._tickets.pieces
            slot.worker.give(list(map(pieces.with_unsaved_lines, tickets)) if pieces else tickets)

    def _slot(self, number: int) -> Slot:
        return next(slot for slot in self.slots if slot.number == number)

    def _is_crowded(self, slot: Slot) -> bool:
        return self._sharing.shares_cores(slot) and any(not each.is_retired for each in self._beside(slot))

    def _beside(self, slot: Slot) -> list[Slot]:
        return [each for each in self.slots if each is not slot and each.place.device == slot.place.device]


def _likelihood(call: Activity) -> tuple[bool, bool]:
    """Of the calls that a dead worker was in, one on a part is the likelier cause, and of those the model's."""
    return call.part >= 0, call.part >= 0 and call.stage == "predict"
