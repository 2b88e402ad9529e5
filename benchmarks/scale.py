"""An array of up to a thousand runners on one file server, in the simulation's virtual time."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.limits import Figure
from tests.simulation.crowd import Crowd


def thousand_runners(bench: Bench) -> Iterator[Figure]:
    each = bench.count(1000)
    for runners, per_folder in ((10, 1000), (100, 1000), (100, 100 * each), (1000, 1000)):
        outcome = Crowd(runners, items := runners * each, per_folder).play()
        what = f"{runners:,} simulated runners, {items:,} items of 2 s, {min(items, per_folder):,} in a folder"
        parts = ", ".join(f"{name} {count / items:.1f}" for name, count in outcome.operations.most_common(7))
        measured = f"{outcome.share:.1%}; {outcome.per_item:.1f} ({parts})"
        yield Figure(f"{what}: of ideal; operations for an item", measured, "95 %", outcome.share >= 0.95)
    waited = Crowd(100, 5000, deaths=[100.0] * 10).play().slowest_takeover
    what = "Ten of 100 such runners are killed near the end: until the last takeover"
    yield Figure(what, f"{waited:.0f} s", "1.5 x `--stale-after` = 90 s", waited <= 90)
