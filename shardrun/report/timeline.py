"""The runners' heartbeats on one time axis, with the pauses in which no runner ran cut out."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardrun.job import migrate
from shardrun.job.protocol.runners import RunnerStatus
from shardrun.summary import Counts

_MAX_BINS = 120


class Point(NamedTuple):
    seconds: float
    done: int
    takeovers: int
    utilisation: float | None


class Span(NamedTuple):
    start: float
    end: float
    value: float


class Pause(NamedTuple):
    at: float
    seconds: float


@dataclass
class Lane:
    """One runner's row in the charts, with its times on the job's axis."""

    number: int
    runner: RunnerStatus
    start: float
    counts_rows: bool = False

    @property
    def counts(self) -> Counts:
        return self.runner.beat.rows if self.counts_rows else self.runner.beat.items

    @property
    def end(self) -> float:
        return self.start + self.runner.beat.seconds

    @cached_property
    def points(self) -> list[Point]:
        beat = self.runner.beat
        history: list[list[Any]] = [[0, 0, 0, None, 0], *beat.details.get("history", ())]
        column = 4 if self.counts_rows else 1  # earlier heartbeats have no column of rows
        done = [(each[column] or 0) if column < len(each) else 0 for each in history]
        times = (self.start + min(each[0], beat.seconds) for each in history)
        points = [Point(at, count, *each[2:4]) for at, count, each in zip(times, done, history, strict=True)]
        # A long run's history is downsampled, so the heartbeat's own count is later than its last point.
        return [*points, points[-1]._replace(seconds=self.end, done=max(self.counts.done, points[-1].done))]

    @cached_property
    def made(self) -> list[Span]:
        """The spans of time in which items were finished, each with their number."""
        pairs = itertools.pairwise(self.points)
        return [Span(a.seconds, b.seconds, b.done - a.done) for a, b in pairs if b.done > a.done]

    @cached_property
    def takeovers(self) -> list[tuple[float, int]]:
        pairs = itertools.pairwise(self.points)
        return [(b.seconds, b.takeovers - a.takeovers) for a, b in pairs if b.takeovers > a.takeovers]

    @cached_property
    def gpu_use(self) -> list[Span]:
        pairs = itertools.pairwise(self.points)
        return [Span(a.seconds, b.seconds, b.utilisation) for a, b in pairs if b.utilisation is not None]

    @property
    def mean_gpu_use(self) -> float | None:
        """The mean GPU utilisation from the runner's first result to its last."""
        if not self.made:
            return None
        spans = [each for each in self.gpu_use if self.made[0].start <= each.start < self.made[-1].end]
        seconds = sum(each.end - each.start for each in spans)
        return sum((each.end - each.start) * each.value for each in spans) / seconds if seconds else None

    @property
    def died(self) -> bool:
        return self.runner.state == "stale"


class Timeline:
    def __init__(self, runners: list[RunnerStatus], unit: str = "item") -> None:
        """`runners` are in the order of their starts. `unit` is the job's, as in `Job.unit`."""
        counts_rows = unit != "item" and all(migrate.counts_parts(each.beat) for each in runners)
        self.unit = unit if counts_rows or unit == "item" else "piece"
        self.lanes: list[Lane] = []
        self.pauses: list[Pause] = []
        self.seconds = 0.0
        origin = runners[0].beat.started if runners else 0.0
        for number, runner in enumerate(runners, 1):
            if (idle := runner.beat.started - origin - self.seconds) > 0:
                self.pauses.append(Pause(self.seconds, idle))
                origin += idle
            self.lanes.append(lane := Lane(number, runner, max(0.0, runner.beat.started - origin), counts_rows))
            self.seconds = max(self.seconds, lane.end)
        self._bins = max(1, min(_MAX_BINS, int(self.seconds / 0.5)))

    def throughput(self) -> list[float]:
        """Return the items per second of all runners together, in equal bins of time."""
        # With only an item or two in a bin, the chart would show quantisation noise.
        bins = min(self._bins, max(10, sum(lane.counts.done for lane in self.lanes) // 8))
        return self._per_second((span for lane in self.lanes for span in lane.made), bins)

    def runners_at_work(self) -> list[float]:
        spans = (Span(lane.start, lane.end, lane.end - lane.start) for lane in self.lanes)
        return self._per_second(spans, self._bins)

    def gpu_use(self) -> list[float] | None:
        """Return the mean utilisation in each bin, or None if no GPU reported any."""
        spans = [
            (span, (span.end - span.start) * max(1, len(lane.runner.beat.details.get("gpus", ()))))
            for lane in self.lanes
            for span in lane.gpu_use
        ]
        busy = self._per_second((Span(span.start, span.end, span.value * part) for span, part in spans), self._bins)
        weights = self._per_second((Span(span.start, span.end, part) for span, part in spans), self._bins)
        return [part / whole if whole else 0.0 for part, whole in zip(busy, weights, strict=True)] if spans else None

    def _per_second(self, spans: Iterable[Span], count: int) -> list[float]:
        """Share each span's value among the bins that it covers."""
        bins, width = [0.0] * count, self.seconds / count or 1.0
        for span in spans:
            for at, share in self._shares(span.start / width, span.end / width):
                bins[min(max(at, 0), count - 1)] += share * span.value / width
        return bins

    @staticmethod
    def _shares(start: float, end: float) -> Iterator[tuple[int, float]]:
        if end <= start:
            yield int(start), 1.0
            return
        for at in range(int(start), math.ceil(end)):
            yield at, (min(end, at + 1) - max(start, at)) / (end - start)
