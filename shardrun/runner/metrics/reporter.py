"""Turn the runner's figures into its heartbeat, its progress and its summary."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardrun.config.settings import Settings
from shardrun.job.ops import bottleneck
from shardrun.job.protocol.heartbeat import Beat
from shardrun.runner.events import JobState
from shardrun.runner.hardware import Hardware
from shardrun.runner.metrics.idle_cores import IdleCores
from shardrun.runner.metrics.meter import Meter
from shardrun.runner.metrics.progress import Progress, estimate
from shardrun.runner.metrics.row_counter import RowCounter
from shardrun.runner.supervisor import Supervisor
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.summary import Counts, Summary
from shardrun.util.logs import log
from shardrun.worker.messages import Arithmetic

_ADVISE_AFTER = 60.0
_SHORT_RUN = 10.0
"""Seconds of work, below which the figures are mostly those of warming up, and there is no time to be saved."""


class Reporter:
    def __init__(
        self,
        beat: Beat,
        tickets: TicketQueue,
        supervisor: Supervisor,
        hardware: Hardware,
        settings: Settings,
        task: dict[str, Any],
        show: Callable[[Progress], None],
        flushes: bool,
    ) -> None:
        """`flushes` says whether --no-fsync would change anything."""
        self.rows: RowCounter | None = None
        """Set once the job is known to have pieces."""
        self._beat = beat
        self._tickets = tickets
        self._supervisor = supervisor
        self._hardware = hardware
        self._settings = settings
        self._task = task
        self._show = show
        self._flushes = flushes
        self._meter = Meter()
        self._idle = IdleCores()
        self._advised = False
        beat.details = dict(task)

    @property
    def _rows_done(self) -> int | None:
        return self._tickets.pieces.done if self._tickets.pieces else None

    def start(self) -> None:
        self._meter.start()

    def stop(self, job_state: JobState) -> None:
        self._meter.stop()
        self._meter.note(self._tickets.done, self._tickets.takeovers, self._rows_done, final=True)
        self._fill_in(job_state)

    def count(self) -> None:
        if self._tickets.taken:
            self._meter.items.count(self._tickets.done + self._tickets.failed)
            if pieces := self._tickets.pieces:
                self._meter.rows.count(pieces.done + pieces.failed)

    def update(self, job_state: JobState) -> None:
        self._meter.devices = self._hardware.devices
        self._idle.sample(is_at_work=bool(self._tickets.held))
        self._meter.note(self._tickets.done, self._tickets.takeovers, self._rows_done)
        self._fill_in(job_state)
        if self._meter.seconds > _ADVISE_AFTER and not self._advised and (advice := self._beat.details["advice"]):
            self._advised = True
            log.info("Bottleneck: %s.", advice)
        loading = self._supervisor.has_workers and not any(slot.model for slot in self._supervisor.slots)
        items = _at(estimate(job_state, self._tickets), self._beat.items, job_state.others.items)
        rows = _at(self.rows.estimate(job_state), self._beat.rows, job_state.others.rows) if self.rows else None
        activity = "loading" if loading else self._beat.state
        self._show(Progress(items, rows, activity, job_state.scanning, 1 + job_state.others.runners))

    def summary(
        self, job_state: JobState, rows: Counts | None, code: int, unreadable: int, stopped_by: str | None
    ) -> Summary:
        """A run that ends in a hurry has not counted the `rows`."""
        self.count()
        tickets, workers = self._tickets, max(1, len(self._supervisor.slots))
        items = replace(estimate(job_state, tickets), per_second=self._meter.items.overall(workers))
        if self.rows:
            rows = replace(rows or self.rows.estimate(job_state), per_second=self._meter.rows.overall(workers))
        counts = rows or items
        return Summary(
            total=counts.total,
            done=counts.done,
            failed=counts.failed,
            computed=tickets.done if self._rows_done is None else self._rows_done,
            seconds=self._meter.seconds,
            exit_code=code,
            items=items,
            items_computed=tickets.done,
            unreadable_folders=unreadable,
            stopped_by=stopped_by,
            items_per_second=items.per_second,
            bytes_per_item=tickets.bytes / tickets.done if tickets.done else 0.0,
            bottleneck=bottleneck.bottleneck(self._supervisor.seconds),
            advice=self._advice(job_state),
            rows=rows,
            rows_per_second=rows.per_second if rows else 0.0,
            **self._supervisor.counts,
        )

    def _fill_in(self, job_state: JobState) -> None:
        beat, tickets, slots = self._beat, self._tickets, self._supervisor.working
        working = bool(tickets.held or job_state.claimable or job_state.scanning)
        beat.state = "running" if working else "waiting"
        beat.devices = list(dict.fromkeys(each.label for slot in slots for each in slot.place.device.units))
        beat.workers = 0 if self._supervisor.stopping and not working else len(slots)
        beat.total, beat.held, beat.done, beat.failed = job_state.total, tickets.held, tickets.done, tickets.failed
        beat.items_per_second = round(self._meter.items.of_late(), 5) if working else 0.0
        if pieces := tickets.pieces:
            beat.rows_done, beat.rows_failed = pieces.done, pieces.failed
            beat.rows_per_second = round(self._meter.rows.of_late(), 5) if working else 0.0
        beat.details = self._task | {  # a new dict, since the heartbeat's thread may be reading the last
            "scanning": job_state.scanning,
            "failed_claims": job_state.failed_claims,
            "seconds": {name: round(seconds, 6) for name, seconds in self._supervisor.seconds.items()},
            "counts": dict(self._supervisor.counts),
            "advice": self._advice(job_state),
            "precision": [each._asdict() for each in self._arithmetic()],
            "gpus": self._meter.gpus,
            "history": self._meter.history,
        }

    def _arithmetic(self) -> list[Arithmetic]:
        """Of the first worker that has chosen each precision."""
        chosen = {each.precision: each for slot in reversed(self._supervisor.slots) if (each := slot.arithmetic)}
        return sorted(chosen.values())

    def _advice(self, job_state: JobState) -> str | None:
        slots, model, settings = self._supervisor.slots, self._supervisor.model, self._settings
        if self._idle.seconds < _SHORT_RUN or not (self._tickets.done or self._rows_done):
            return None
        own_cpus = self._supervisor.seconds["cpu"] / self._idle.seconds
        setup = bottleneck.Setup(
            len({slot.place.device.pin for slot in slots if slot.place.device.is_gpu}),
            self._settings.workers_per_gpu or max(Counter(slot.place.device for slot in slots).values(), default=1),
            self._hardware.cpus,
            max((slot.loaders for slot in slots), default=1),
            self._flushes,
            can_pack(self._settings) and not self._tickets.pieces,
            self._meter.utilisation,
            self._meter.throttled,
            self._awaited() if model and model.demand else "",
            settings.concurrency,
            min(self._idle.cpus, self._hardware.cpus - own_cpus),
            self._hardware.is_for_built_in,
            job_state.total > len(slots),
        )
        return bottleneck.advice(self._supervisor.seconds, setup)

    def _awaited(self) -> str:
        """Say what the calls of an async `predict` wait for."""
        if self._settings.endpoint:
            return "endpoint"
        return "engine" if self._supervisor.is_served else "handler"


def _at(counts: Counts, own: Counts, others: Counts) -> Counts:
    """Return the job's counts with the rate of all its runners."""
    return replace(counts, per_second=own.per_second + others.per_second)


def can_pack(settings: Settings) -> bool:
    """Whether --pack could be added to this command, which has an output for each item."""
    others = (settings.command, settings.folders, settings.follow, settings.expect)
    return not any(others) and settings.placeholder != "empty"
