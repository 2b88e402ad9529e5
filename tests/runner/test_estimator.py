"""Samples are fair, and their ranges hold the truth about as often as they say."""

import random
from collections import Counter

import pytest

from shardrun.job.sources.sample import RandomSample, of_file, of_rows
from shardrun.runner.metrics.estimator import Measurements, extrapolate


def rows(table, size, count=1000):
    return RandomSample.draw(size, of_rows(table, 0, count, "piece"), count, "row").items["piece"]


def test_every_stretch_of_a_table_is_as_likely_and_a_larger_sample_holds_the_smaller():
    tenths = Counter(row // 100 for table in range(100) for row in rows(f"{table}.csv", 50))
    assert all(420 < tenths[at] < 580 for at in range(10))
    assert rows("t.csv", 1) < rows("t.csv", 50) < rows("t.csv", 51) < rows("t.csv", 5000) == set(range(1000))


def test_a_sample_is_the_same_in_every_release():
    files = RandomSample.draw(2, (of_file(name, (name,)) for name in "abcdefgh"), 8, "file")
    assert (sorted(rows("t.csv", 3)), sorted(files.items)) == ([401, 694, 700], ["d", "f"])


def test_the_range_holds_the_total_nineteen_times_in_twenty():
    chance = random.Random(0)
    tokens = [chance.gammavariate(4, 50) for _ in range(1000)]
    for size in (5, 50, 900):
        hits = 0
        for _ in range(200):
            measured = [{"prompt_tokens": each} for each in chance.sample(tokens, size)]
            low, _, high = extrapolate(measured, size, 1000, "row", None).prompt_tokens
            hits += low <= sum(tokens) <= high
        assert 178 <= hits <= 198, size


@pytest.mark.parametrize(
    ("elapsed", "is_async", "seconds"),
    [
        (100, True, (400, 2000, 2000)),
        (100, False, (2000, 2000, 2000)),
        (30, False, (400, 600, 600)),
        (5, True, (400,) * 3),
    ],
)
def test_the_time_ranges_from_all_places_full_to_the_rate_seen(elapsed, is_async, seconds):
    measured = Measurements(is_sample=True)
    measured.add((str(row), name, 0.4) for row in range(50) for name in ("seconds", "seconds", "bytes"))
    measured.add([("unfinished", "seconds", 9)])
    each = list(measured.finished(elapsed, 2, is_async).values())
    assert extrapolate(each, len(each), 1000, "row", None).seconds == pytest.approx(seconds)
