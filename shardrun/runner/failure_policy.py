"""Is it the item or the machine? Every failure and crash is blamed here, by a state machine with no I/O and no clock.

A broken GPU or a missing library fails every item at once, and would use up the queue. So a slot's failures are held,
still claimed, until the slot is shown to be healthy. docs/architecture.md draws the states.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardrun.errors import EverythingFailedError, UnfinishedError, UsageError
from shardrun.runner import actions
from shardrun.runner.actions import Action
from shardrun.runner.evidence import PROBES, STREAK, Evidence, Health, Held
from shardrun.runner.part_blame import HeldErrors, under_suspicion, without_part
from shardrun.worker.messages import Cause, Done, EngineDeath, Failed, Outcome, PartFailed, Position, Returned, Ticket

_CANARIES = 16
_IDLE_CRASHES = 3


class PoolView(NamedTuple):
    nothing_left: bool
    """No ticket waits, and no item can be claimed."""
    all_idle: bool
    """Every worker has loaded its model, and holds no ticket."""


class FailurePolicy:
    """Each `on_` method takes one event, and returns what to do.

    A ticket that is passed in is the policy's until it comes out in exactly one action, perhaps as a changed copy.
    A canary's ticket holds no claim, and never comes out.
    """

    def __init__(self, retries: int) -> None:
        self.largest_gpu = 0
        """The GiB of the largest that works on the job, here or in another runner."""
        self._retries = retries
        self._slots: dict[int, Evidence] = {}
        self._canaries: deque[str] = deque(maxlen=_CANARIES)
        """Items that have outputs. The last is the first choice."""
        self._job_has_output = self._probes_have_failed = False
        self._proven_devices: set[str] = set()
        self._quarantined: set[int] = set()
        """Tickets that may break their process in a way that CUDA does not report. Each failure gets a new one."""
        self._cleared: set[int | None] = set()
        """Pieces that killed workers on a machine which then passed a canary."""
        self._errors = HeldErrors()
        self._unexplained = 0
        """After a crash that no one item has repeated, how many more must finish before it counts as chance."""

    def health(self, slot: int) -> Health:
        return self._slots[slot].health

    def on_new_pool(self) -> None:
        self._slots.clear()

    def on_launch(self, slot: int, device: str) -> None:
        self._slots.setdefault(slot, Evidence(device)).process_has_succeeded = False

    def on_outputs_listed(self, items: Sequence[str]) -> None:
        """These items have outputs, or are pieces with results in checkpoints, so they can be canaries."""
        if items and not self._job_has_output:
            self._job_has_output = True
            self._canaries += items

    def on_parts_done(self, slot: int, ticket: Ticket) -> list[Action]:
        """Rows of a piece have passed. One of them can be a canary, although the piece is not published."""
        evidence = self._slots[slot]
        evidence.crashes, evidence.fatal_rows, evidence.process_has_succeeded = 0, 0, True
        evidence.crashed_piece = None
        self.on_outputs_listed([ticket.claim.item])
        return self._errors.confirm(ticket)

    def on_part_failed(self, ticket: Ticket, error: PartFailed) -> list[Action]:
        return self._errors.on_error(ticket, error)

    def on_outcomes(self, slot: int, outcomes: list[tuple[Ticket, Outcome]]) -> list[Action]:
        todo: list[Action] = []
        published, recalled = [], []
        for ticket, outcome in outcomes:  # their order does not matter, since they carry their times
            if ticket.piece and isinstance(outcome, Done):
                todo += self._errors.confirm(ticket)
            elif ticket.piece:
                self._errors.drop([ticket])
            if ticket.canary:
                todo += self._on_canary(slot, ticket, outcome)
            elif isinstance(outcome, Done):
                published.append((ticket, outcome))
            elif isinstance(outcome, Failed):
                todo += self._on_failure(slot, ticket, outcome)
            elif outcome.seen:
                todo.append(actions.Postpone(replace(ticket, seen=outcome.seen, changes=outcome.changes, rerun=False)))
            elif outcome.alone:
                self._slots[slot].streak = 0
                recalled.append(replace(ticket, alone=True))
            else:
                recalled.append(ticket)
        if recalled:
            todo.append(actions.Requeue(recalled))
        return todo + self._on_successes(slot, published) if published else todo

    def on_crash(self, slot: int, in_flight: Sequence[Ticket], cause: Cause, at: float) -> list[Action]:
        """The worker died, or was killed for a timeout. Only a ticket that had it to itself can be blamed."""
        evidence = self._slots[slot]
        evidence.crashes, evidence.last_failure = evidence.crashes + 1, cause.failure
        if isinstance(cause, EngineDeath) and not any(t.rerun or t.alone for t in in_flight) and in_flight:
            return self.on_exit(in_flight)  # to run hundreds of requests one by one takes more evidence than this
        # If the last crash's suspects all passed alone, the cause may be the size of all that the worker held.
        suspect_all = len(in_flight) == 1 or self._unexplained > 0
        self._unexplained = len(in_flight) if len(in_flight) > 1 else 0
        match in_flight:
            case [] if evidence.crashes >= _IDLE_CRASHES:
                return self._retire(slot, f"Its worker keeps dying with nothing to do. {cause.headline}.")
            case [only] if _could_have_caused(only, cause):
                return (self._blame_a_part if only.piece and not only.canary else self._blame)(slot, only, cause, at)
        return self.on_exit(
            [under_suspicion(t, cause) if suspect_all or t.id in cause.suspects else t for t in in_flight]
        )

    def on_exit(self, in_flight: Sequence[Ticket]) -> list[Action]:
        """The worker is gone, and these tickets are not to blame."""
        self._errors.drop(in_flight)
        again = [replace(ticket, rerun=True) for ticket in in_flight if not ticket.canary]
        return [actions.Requeue(sorted(again, key=lambda ticket: not ticket.alone))]

    def on_idle(self, slot: int, pool: PoolView) -> list[Action]:
        """Test a worker that has had a streak, or that holds failures and can expect no further success."""
        evidence = self._slots[slot]
        if handed_on := self._hand_on(evidence):
            return handed_on
        if evidence.probes and (self._canaries or evidence.health is Health.TRUSTED):
            return [actions.Requeue(evidence.take_probes())]
        if evidence.health is Health.TRUSTED or (evidence.health is Health.DOUBTED and not pool.nothing_left):
            return []
        if not self._canaries:
            return self._probe(slot, pool)
        if evidence.health is Health.DOUBTED and len(evidence.held) == 1 and evidence.device in self._proven_devices:
            return self._record(slot, evidence.take_all())
        return [actions.RunCanary(slot, self._canary_for(evidence) or self._canaries[-1])]

    def on_probes(self, slot: int, tickets: list[Ticket]) -> list[Action]:
        evidence = self._slots.get(slot)
        if evidence is None or not evidence.awaits_probes:
            return [actions.Requeue(tickets)]
        evidence.probes, evidence.awaits_probes = tickets, False
        return []

    def on_unusable(self, slot: int, reason: str, any_has_loaded: bool) -> list[Action]:
        """The model did not load here, or cannot run here. If it loads nowhere, the last slot to try will say why."""
        if not any_has_loaded and self._working() == [self._slots[slot]]:
            return [actions.Abort(UsageError(reason))]
        return self._retire(slot, reason)

    def on_retired(self, slot: int) -> list[Action]:
        evidence = self._slots[slot]
        tickets = [held.ticket for held in evidence.take_all()] + evidence.take_probes()
        evidence.verdict, evidence.awaits_probes = Health.RETIRED, False
        return [actions.Release(tickets)]

    def _on_successes(self, slot: int, published: list[tuple[Ticket, Done]]) -> list[Action]:
        evidence = self._slots[slot]
        self._job_has_output = True
        self._proven_devices.add(evidence.device)
        if passed := [ticket.claim.item for ticket, done in published[-_CANARIES:] if done.began]:
            self._canaries += passed
            evidence.passed = passed[-1]
        if self._unexplained > 0:
            self._unexplained -= sum(not ticket.alone for ticket, _ in published)
        todo: list[Action] = [actions.MarkDone(published)]
        if began := max(done.began for _, done in published):  # 0 where the model did not run
            evidence.crashes, evidence.fatal_rows, evidence.process_has_succeeded = 0, 0, True
            evidence.healthy_at, evidence.streak = max(evidence.healthy_at, began), STREAK
            todo += [*self._record(slot, evidence.take_confirmed()), actions.Requeue(evidence.take_probes())]
        return todo

    def _on_failure(self, slot: int, ticket: Ticket, failed: Failed) -> list[Action]:
        evidence = self._slots[slot]
        if evidence.health is Health.RETIRED:
            return [actions.Release([ticket])]
        evidence.held.append(Held(ticket, failed))
        evidence.last_failure = failed.failure
        todo = self._hand_on(evidence) + self._record(slot, evidence.take_confirmed())
        return [*todo, actions.Restart(slot)] if ticket.id in self._quarantined else todo

    def _hand_on(self, evidence: Evidence) -> list[Action]:
        """An item that a larger GPU can try says nothing against this one."""
        return [actions.HandOn(*held) for held in evidence.take_too_large(self.largest_gpu)]

    def _canary_for(self, evidence: Evidence) -> str | None:
        """Once one has not fitted, a slot's own success is the first choice."""
        own = [evidence.passed] if evidence.too_large and evidence.passed else []
        return next((item for item in (*own, *reversed(self._canaries)) if item not in evidence.too_large), None)

    def _blame(self, slot: int, ticket: Ticket, cause: Cause, at: float) -> list[Action]:
        ticket = replace(ticket, alone=True, attempts=ticket.attempts + 1)
        if not ticket.canary and ticket.attempts <= self._retries:
            return self.on_exit([ticket])
        failure = replace(cause.failure, item=ticket.claim.item, attempts=ticket.attempts)
        return self.on_outcomes(slot, [(ticket, Failed(ticket.id, failure, at))])

    def _blame_a_part(self, slot: int, ticket: Ticket, cause: Cause, at: float) -> list[Action]:
        """Only a part that ran by itself in a fresh worker is to blame: one that leaks can die on any."""
        evidence, position, crashes = self._slots[slot], cause.position, dict(ticket.crashes or {})
        is_proof = ticket.alone and cause.part < ticket.unbatched_below and not evidence.process_has_succeeded
        crashes[position] = count = crashes.get(position, ticket.attempts) + (cause.part >= 0 or is_proof)
        errors_stand = ticket.errors_stand or ticket.id in self._cleared
        ticket = replace(under_suspicion(ticket, cause), crashes=crashes, errors_stand=errors_stand)
        evidence.crashed_piece = ticket.id
        if not is_proof or count <= self._retries:
            return self.on_exit([ticket])
        if position == Position():  # it died reading the input, or writing the output
            return self._blame(slot, replace(ticket, attempts=count - 1), cause, at)
        evidence.fatal_rows += 1
        return self.on_exit([without_part(ticket, position, cause.failure.error)])

    def _on_canary(self, slot: int, canary: Ticket, outcome: Outcome) -> list[Action]:
        evidence = self._slots[slot]
        if isinstance(outcome, Failed) and (gib := outcome.failure.gpu_gib) and canary.claim.item != evidence.passed:
            evidence.too_large.add(canary.claim.item)
            if self._canary_for(evidence):
                return []
            if gib < self.largest_gpu:  # nothing can test this slot, so the larger GPU judges its failures
                evidence.fatal_rows = 0
                return [actions.HandOn(ticket, outcome) for ticket, _ in evidence.take_all()]
        match outcome, evidence.health:
            case _, Health.RETIRED:
                return []
            case Returned(), _:  # its input is gone, or it is a piece of nothing but errors
                self._canaries = deque((item for item in self._canaries if item != canary.claim.item), _CANARIES)
                evidence.passed = "" if evidence.passed == canary.claim.item else evidence.passed
                return []
            case Failed(), health if evidence.process_has_succeeded and health is not Health.RETESTING:
                evidence.verdict = Health.RETESTING
                return [actions.Restart(slot)]
            case Failed(failure=failure), _:
                reason = f"Every item fails here, even {failure.item}, which has an output: {failure.error}"
                return self._retire(slot, f"{reason}\n{failure.traceback}".strip())
            case _, Health.RETESTING:  # so one of the held items broke the last process
                suspects = [replace(ticket, alone=True, attempts=0) for ticket, _ in evidence.take_all()]
                self._quarantined.update(ticket.id for ticket in suspects)
                return [actions.Requeue(suspects)]
        evidence.fatal_rows = 0
        self._cleared.add(evidence.crashed_piece)
        return self._record(slot, evidence.take_all())

    def _probe(self, slot: int, pool: PoolView) -> list[Action]:
        """With no output to run again, look for one success among items from all over the list."""
        evidence = self._slots[slot]
        if evidence.probes is None and not self._probes_have_failed:
            evidence.probes, evidence.awaits_probes = [], True
            return [actions.RequestProbes(slot, PROBES)]
        if evidence.probes:
            is_dear = evidence.crashes or evidence.streak < STREAK
            attempts = self._retries if is_dear else 0  # so that each costs one loading of the model at most
            return [actions.Run(slot, replace(evidence.probes.pop(), alone=True, attempts=attempts))]
        if not pool.all_idle or any(each.probes or each.awaits_probes for each in self._working()):
            return []
        too_few_to_tell = sum(each.failures for each in self._working()) < PROBES
        if too_few_to_tell and not evidence.streak and not pool.nothing_left:  # what it handed back serves as probes
            evidence.streak = PROBES
            return []
        if not self._probes_have_failed and (too_few_to_tell or self._proven_devices):
            if self._proven_devices:  # the job has worked, but every input that has an output is gone
                evidence.fatal_rows = 0
            return self._record(slot, evidence.take_all())
        self._probes_have_failed, last = True, evidence.last_failure
        reason = f"Every item tried has failed, so the items are not blamed. The last error: {last.error}"
        return self._retire(slot, f"{reason}\n{last.traceback}".strip(), EverythingFailedError)

    def _record(self, slot: int, confirmed: Iterable[Held]) -> list[Action]:
        """A piece whose rows are all bad runs once more, to be published as a piece of errors."""
        return [
            actions.Requeue([replace(ticket, errors_stand=True)])
            if failed.parts
            else actions.RecordFailure(slot, ticket, failed.failure)
            for ticket, failed in confirmed
        ]

    def _retire(self, slot: int, reason: str, kind: type[UsageError] = UsageError) -> list[Action]:
        release = self.on_retired(slot)
        if self._working():
            return [actions.Retire(slot, reason), *release]
        advice = "No item was blamed. Fix this machine, or run the same command on another."
        return [actions.Abort(UnfinishedError(f"{reason}\n{advice}") if self._job_has_output else kind(reason))]

    def _working(self) -> list[Evidence]:
        return [each for each in self._slots.values() if each.health is not Health.RETIRED]


def _could_have_caused(only: Ticket, cause: Cause) -> bool:
    """Whether a crash counts against the one ticket that its worker held."""
    if not (only.id in cause.suspects or only.rerun or only.canary):
        return False  # it may have been sent to a worker that was dead already
    # A worker can finish the item that timed out just as it is killed, and leave another one behind.
    return only.alone or cause.failure.item in ("", only.claim.item)
