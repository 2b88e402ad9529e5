"""Samples are fair, and their ranges hold the truth about as often as they say."""

import random
from collections import Counter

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
            measured = Measurements(is_sample=True)
            chosen = chance.sample(range(1000), size)
            measured.add((str(row), "prompt_tokens", tokens[row] / 2) for row in chosen * 2)  # two requests each
            low, _, high = extrapolate(measured.sums, 1000, "row", None).prompt_tokens
            hits += low <= sum(tokens) <= high
        assert 178 <= hits <= 198, size


def test_few_requests_in_flight_give_a_time_from_all_places_full_to_the_rate_seen():
    sums = {"count": 50, "elapsed": 100.0, "seconds": 50 * 100 / 250, "async": 1}
    assert extrapolate(sums, 1000, "row", None).seconds == (400, 2000, 2000)
    assert extrapolate(sums | {"async": 0}, 1000, "row", None).seconds == (2000, 2000, 2000)
