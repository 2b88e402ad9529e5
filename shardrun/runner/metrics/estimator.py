"""Estimate the whole job from what was measured of a `--sample`, or of the first rows under `--limit`."""

import json
import math
import statistics
import time
from collections.abc import Iterable, Sequence

from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.storage import RetryingStorage, join
from shardrun.summary import Estimate, Price, Range, Tokens
from shardrun.worker.messages import Measurement

Amounts = dict[str, float]
"""The "bytes", "prompt_tokens" and "completion_tokens" of a file or row, and its share of the run's "seconds".

A short run, or one with few requests in flight, leaves places for calls empty. With them full, it is "least_seconds".
"""

_WARM_AFTER = 60.0


class Measurements:
    """Adds up what workers measure: of each file or row for a sample, and else of all together."""

    def __init__(self, is_sample: bool) -> None:
        self._is_sample = is_sample
        self._of_each: dict[str, Amounts] = {}

    def add(self, measurements: Iterable[Measurement]) -> None:
        for unit, name, amount in measurements:
            amounts = self._of_each.setdefault(unit if self._is_sample else "", {})
            amounts[name] = amounts.get(name, 0.0) + amount

    def finished(self, elapsed: float, workers: int, is_async: bool) -> dict[str, Amounts]:
        found = {unit: amounts for unit, amounts in self._of_each.items() if "bytes" in amounts}
        busy = sum(amounts.get("seconds", 0.0) for amounts in found.values())
        for amounts in found.values():
            least = amounts.get("seconds", 0.0) / workers
            own = max(least, elapsed * (amounts.get("seconds", 0.0) / busy if busy else 1 / len(found)))
            amounts |= {"seconds": own, "least_seconds": least if is_async or elapsed < _WARM_AFTER else own}
        return found


def with_earlier(own: dict[str, Amounts], storage: RetryingStorage, beat: Beat) -> dict[str, Amounts]:
    """Keep a sample's measurements in OUT, and add those of other runs like this one. A row's latest count."""
    like, found = layout.digest(beat.model + beat.filter), dict[str, Amounts]()
    names = sorted(name for name in storage.list(layout.SAMPLES, fresh=True).files if name.startswith(like))
    for data in storage.map(storage.read, [join(layout.SAMPLES, name) for name in names]):
        found |= layout.parse(data) or {}
    if own:
        key = join(layout.SAMPLES, f"{like}-{time.time_ns()}")
        storage.put(layout.draft(beat.id, key), key, json.dumps(own).encode())
    return found | own


def extrapolate(measured: Sequence[Amounts], count: int, population: int, unit: str, price: Price | None) -> Estimate:
    """`measured` has the amounts of `count` files or rows. Only if they are apart is there a range."""

    def scaled(name: str) -> Range:
        values = [amounts.get(name, 0.0) for amounts in measured]
        likely = sum(values) * population / count
        if len(values) < 2:
            return Range(likely, likely, likely)
        student = 1.96 + 2.4 / (count - 1) + 8.4 / (count - 1) ** 3  # the t distribution's 97.5th percentile
        margin = student * population * statistics.stdev(values) * math.sqrt(max(0, 1 - count / population) / count)
        return Range(max(min(sum(values), likely), likely - margin), likely, likely + margin)

    seconds = scaled("seconds")._replace(low=scaled("least_seconds").low)
    prompt, completion = scaled("prompt_tokens"), scaled("completion_tokens")
    cost = price and Range(*(Tokens(*pair).cost(price) for pair in zip(prompt, completion, strict=True)))
    return Estimate(count, population, unit, seconds, scaled("bytes"), prompt, completion, cost)
