"""Turn the runner's figures into its heartbeat, its progress and its summary."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardrun.config.settings import Settings
from shardrun.job.ops import bottleneck
from shardrun.job.protocol.heartbeat import Beat
from shardrun.runner.events import JobState
from shardrun.runner.hardware import Hardware
from shardrun.runner.metrics.estimator import extrapolate, with_earlier
from shardrun.runner.metrics.idle_cores import IdleCores
from shardrun.runner.metrics.meter import Meter
from shardrun.runner.metrics.row_counter import RowCounter
from shardrun.runner.supervisor import Supervisor
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.storage import RetryingStorage
from shardrun.summary import Counts, Estimate, Progress, Summary, Tokens
from shardrun.util.logs import log

_ADVISE_AFTER = 60.0
_SHORT_RUN = 10.0
"""A run with fewer seconds of work gets no advice, since its figures are mostly those of warming up."""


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
        """The runner sets this once the job is known to have pieces."""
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
        self._fill_in(job_state, final=True)

    def count(self) -> None:
        if self._tickets.taken:
            self._meter.items.count(self._tickets.done + self._tickets.failed)
            if pieces := self._tickets.pieces:
                self._meter.rows.count(pieces.done + pieces.failed)

    def update(self, job_state: JobState) -> None:
        self._meter.devices = self._hardware.devices
        self._idle.sample(is_at_work=bool(self._tickets.held))
        self._fill_in(job_state)
        if self._meter.seconds > _ADVISE_AFTER and not self._advised and (advice := self._beat.details["advice"]):
            self._advised = True
            log.info("Bottleneck: %s.", advice)
        loading = self._supervisor.has_workers and not any(slot.model for slot in self._supervisor.slots)
        beat, others = self._beat, job_state.others
        items = replace(estimate(job_state, self._tickets), per_second=beat.items_per_second + others.items.per_second)
        rows_rate = beat.rows_per_second + others.rows.per_second
        rows = replace(self.rows.estimate(job_state), per_second=rows_rate) if self.rows else None
        if size := self._settings.sample:  # what the job has done is most likely the sample's
            if rows is None:
                items = _up_to(items, size)
            elif rows.unit in ("row", "file"):
                rows = _up_to(rows, size)
        activity = "loading" if loading else self._beat.state
        self._show(Progress(items, rows, activity, job_state.scanning, 1 + others.runners))

    def summary(
        self, job_state: JobState, rows: Counts | None, code: int, unreadable: int, stopped_by: str | None, reused: int
    ) -> Summary:
        """`rows` is None if the job has no pieces, or if the run ended with no time to count them."""
        self.count()
        tickets, workers = self._tickets, max(1, len(self._supervisor.slots))
        items = replace(estimate(job_state, tickets), per_second=self._meter.items.overall(workers))
        if self.rows and not self.rows.is_only_progress:
            rows = replace(rows or self.rows.estimate(job_state), per_second=self._meter.rows.overall(workers))
        counts, computed = rows or items, (self._rows_done or 0) if rows else tickets.done
        by_others = (job_state.others.rows if rows else job_state.others.items).done
        kept = max(0, counts.done - computed - reused - by_others)
        used, price = self._supervisor.counts, self._settings.price
        return Summary(
            total=counts.total,
            done=counts.done,
            failed=counts.failed,
            computed=computed,
            reused=reused,
            kept=kept if rows else min(kept, job_state.done_at_first),  # others' heartbeats lag behind their work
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
            cost=Tokens(used["prompt_tokens"], used["completion_tokens"]).cost(price) if price else None,
            prompt_tokens=used["prompt_tokens"],
            completion_tokens=used["completion_tokens"],
            cut_off=used["cut_off"],
        )

    def estimate(self, population: int, unit: str, storage: RetryingStorage) -> Estimate | None:
        tickets, workers, model = self._tickets, max(1, len(self._supervisor.slots)), self._supervisor.model
        work, meter = (tickets.pieces, self._meter.rows) if tickets.pieces else (tickets, self._meter.items)
        # Calls that start together end together, so with those the wait for the first is no start-up.
        rate = meter.overall(math.inf if (is_async := bool(model and model.demand)) else workers)
        elapsed = (work.done + work.failed) / (rate or math.inf)
        measured, count = self._supervisor.measurements.finished(elapsed, workers, is_async), tickets.limit.used
        if self._settings.sample:
            count = len(measured := with_earlier(measured, storage, self._beat))
        return extrapolate([*measured.values()], count, population, unit, self._settings.price) if count else None

    def _fill_in(self, job_state: JobState, final: bool = False) -> None:
        beat, tickets, slots = self._beat, self._tickets, self._supervisor.working
        self._meter.note(tickets.done, tickets.takeovers, self._rows_done, final)
        # Each precision is reported with the evidence of the first worker that chose it.
        chosen = {each.precision: each for slot in reversed(self._supervisor.slots) if (each := slot.arithmetic)}
        working = bool(tickets.held or job_state.claimable or job_state.scanning)
        beat.state = "running" if working else "waiting"
        beat.devices = list(dict.fromkeys(each.label for slot in slots for each in slot.place.device.units))
        beat.workers = 0 if self._supervisor.stopping and not working else len(slots)
        beat.total, beat.held, beat.done, beat.failed = job_state.total, tickets.held, tickets.done, tickets.failed
        beat.items_per_second = round(self._meter.items.recent(), 5) if working else 0.0
        if pieces := tickets.pieces:
            beat.rows_done, beat.rows_failed = pieces.done, pieces.failed
            beat.rows_per_second = round(self._meter.rows.recent(), 5) if working else 0.0
        beat.details = self._task | {  # a new dict, since the heartbeat's thread may be reading the last
            "scanning": job_state.scanning,
            "failed_claims": job_state.failed_claims,
            "seconds": {name: round(seconds, 6) for name, seconds in self._supervisor.seconds.items()},
            "counts": dict(self._supervisor.counts),
            "price": self._settings.price,
            "budget": self._settings.budget,
            "advice": self._advice(job_state),
            "precision": [each._asdict() for each in sorted(chosen.values())],
            "gpus": self._meter.gpus,
            "history": self._meter.history,
        }

    def _advice(self, job_state: JobState) -> str | None:
        slots, model, settings = self._supervisor.slots, self._supervisor.model, self._settings
        if self._idle.seconds < _SHORT_RUN or not (self._tickets.done or self._rows_done):
            return None
        own_cpus = self._supervisor.seconds["cpu"] / self._idle.seconds
        per_device = Counter(slot.place.device for slot in slots)
        setup = bottleneck.Setup(
            gpus=len({device.pin for device in per_device if device.is_gpu}),
            workers_per_device=settings.workers_per_gpu or max(per_device.values(), default=1),
            cpus=self._hardware.cpus,
            loaders=max((slot.loaders for slot in slots), default=1),
            fsync=self._flushes,
            can_pack=settings.can_pack and not self._tickets.pieces,
            utilisation=self._meter.utilisation,
            throttled=self._meter.throttled,
            awaits=self._awaited() if model and model.demand else "",
            concurrency=settings.concurrency,
            spare_cpus=min(self._idle.cpus, self._hardware.cpus - own_cpus),
            could_use_gpu=self._hardware.is_for_built_in,
            has_work_for_more=job_state.total > len(slots),
            can_split=settings.can_split,
        )
        return bottleneck.advice(self._supervisor.seconds, setup)

    def _awaited(self) -> str:
        """Say what the calls of an async `predict` wait for."""
        if self._settings.endpoint:
            return "endpoint"
        return "engine" if self._supervisor.is_served else "handler"


def _up_to(counts: Counts, most: int) -> Counts:
    failed = min(counts.failed, most)
    return replace(counts, total=min(counts.total or most, most), done=min(counts.done, most - failed), failed=failed)


def estimate(job_state: JobState, tickets: TicketQueue) -> Counts:
    """Count the job's items as they were last listed, or if that is older, as first listed plus what came since."""
    total, done, failed, others = job_state.total, job_state.done, job_state.failed, job_state.others.items
    if not job_state.settled:
        done = min(max(done, job_state.done_at_first + tickets.done + others.done), total - failed)
        failed = min(max(failed, job_state.failed_at_first + tickets.failed + others.failed), total - done)
    return Counts("item", total, done, failed)
