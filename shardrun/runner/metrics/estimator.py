"""Estimate the whole job from what was measured of a `--sample`, or of the first rows under `--limit`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from shardrun.summary import Estimate, Price, Range, Tokens
from shardrun.worker.messages import Measurement

_WARM_AFTER = 60.0
_SQUARED = " squared"


class Measurements:
    """Adds up what workers have measured, and for a sample also the squares of each file's or row's sums."""

    def __init__(self, is_sample: bool) -> None:
        self.sums = Counter[str]()
        """By name. Those of several runners can be added up. A sample's include its "count"."""
        self._is_sample = is_sample
        self._of_each: dict[str, dict[str, float]] = {}

    def add(self, measurements: Iterable[Measurement]) -> None:
        for unit, name, amount in measurements:
            self.sums.update({name: amount})
            if self._is_sample:
                own = self._of_each.setdefault(unit, {})
                before = own.get(name, 0.0)
                own[name] = now = before + amount
                self.sums.update({name + _SQUARED: now * now - before * before})
                self.sums["count"] = len(self._of_each)


def extrapolate(sums: Mapping[str, float], population: int, unit: str, price: Price | None) -> Estimate:
    """`sums` also has the "count" of what was measured, and the seconds that this took, as "elapsed".

    "seconds" is the time that it would have taken had every place for a call been filled. A short run falls short of
    that, and so may any that is "async", so the low end of their time goes by it.
    """
    count = min(int(sums["count"]), population)

    def scaled(name: str) -> Range:
        total, squares = sums.get(name, 0.0), sums.get(name + _SQUARED)
        likely = total * population / sums["count"]
        if squares is None or count < 2:
            return Range(likely, likely, likely)
        variance = max(0.0, squares - total * total / sums["count"]) / (sums["count"] - 1)
        student = 1.96 + 2.4 / (count - 1) + 8.4 / (count - 1) ** 3  # the t distribution's 97.5th percentile
        margin = student * population * math.sqrt(variance / count * (1 - count / population))
        return Range(max(min(total, likely), likely - margin), likely, likely + margin)

    ideal, elapsed = scaled("seconds"), sums.get("elapsed", 0.0) * population / sums["count"]
    seconds = Range(*(elapsed * each / ideal.likely if ideal.likely else elapsed for each in ideal))
    if ideal.likely and (sums.get("async") or sums.get("elapsed", 0.0) < _WARM_AFTER):
        seconds = seconds._replace(low=min(seconds.low, ideal.low))
    prompt, completion = scaled("prompt_tokens"), scaled("completion_tokens")
    cost = price and Range(*(Tokens(*pair).cost(price) for pair in zip(prompt, completion, strict=True)))
    return Estimate(count, population, unit, seconds, scaled("bytes"), prompt, completion, cost)
