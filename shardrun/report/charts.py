"""The coordinates of the charts' marks. The templates draw them; every chart shares one time axis."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shardrun.report.timeline import Lane, Timeline
from shardrun.util import humanize
from shardrun.util.spread import spread

WIDTH, LEFT, RIGHT = 960, 170, 940
MOST_LANES = 40

_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400
_LABEL_WIDTH = 110
_MAX_PAUSES = 30


class Mark(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Area:
    height: int
    outline: str
    """An SVG path, with the base line at y = height."""
    levels: list[Mark]


class Axis:
    def __init__(self, timeline: Timeline) -> None:
        self._seconds = timeline.seconds or 1.0
        step = next((each for each in _STEPS if 8 * each >= self._seconds), 0)
        step = step or _DAY * math.ceil(_round_up(self._seconds / _DAY / 8))
        self.ticks = [Mark(self.x(at), _time(at)) for at in range(0, int(self._seconds) + 1, step)]
        self.pauses: list[Mark] = []
        # The longest first, so that they get the space for a label.
        for pause in sorted(timeline.pauses, key=lambda each: -each.seconds)[:_MAX_PAUSES]:
            x = self.x(pause.at)
            has_room = all(abs(x - other.at) > _LABEL_WIDTH for other in self.pauses if other.label)
            self.pauses.append(Mark(x, f"{humanize.duration(pause.seconds)} pause" if has_room else ""))

    def x(self, seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds / self._seconds, 1)

    def marks(self, counts: list[tuple[float, int]]) -> list[tuple[float, int]]:
        """Place counted events, adding up those that would be drawn on top of each other."""
        placed: list[tuple[float, int]] = []
        for seconds, count in counts:
            if placed and self.x(seconds) - placed[-1][0] < 12:
                placed[-1] = (placed[-1][0], placed[-1][1] + count)
            else:
                placed.append((self.x(seconds), count))
        return placed


def area(values: list[float], height: int, top: float | None = None) -> Area:
    """Draw the values as equally wide steps across the time axis."""
    top = top or max(values) or 1.0
    step = _round_up(top / (height // 32))
    count = math.ceil(top / step - 1e-6)
    scale, width = height / (count * step), (RIGHT - LEFT) / len(values)
    steps = (f"V{height - value * scale:.1f}H{LEFT + at * width:.1f}" for at, value in enumerate(values, 1))
    levels = [Mark(round(height - at * step * scale, 1), f"{at * step:,.10g}") for at in range(count + 1)]
    return Area(height, f"M{LEFT},{height}{''.join(steps)}V{height}", levels)


def shown_lanes(lanes: list[Lane]) -> list[Lane]:
    """Choose the runners to draw. Of many, some that died and some that took over claims are always among them."""
    dead = spread([lane for lane in lanes if lane.died], MOST_LANES // 3)
    rescuers = spread([lane for lane in lanes if lane.takeovers and not lane.died], MOST_LANES // 4)
    chosen = {lane.number for lane in dead + rescuers}
    others = spread([lane for lane in lanes if lane.number not in chosen], MOST_LANES - len(chosen))
    return sorted(dead + rescuers + others, key=lambda lane: lane.number)


def _round_up(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= value)


def _time(seconds: int) -> str:
    return humanize.duration(seconds).removesuffix("00s").removesuffix("00m").removesuffix("00h") if seconds else "0"
