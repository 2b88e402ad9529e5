from dataclasses import replace

import pytest

from shardrun.console import progress_line
from shardrun.summary import Counts, Progress

START, LOADING = Counts(total=0), "loading"
AT_WORK = Counts(total=100, done=40, per_second=2.0)


@pytest.mark.parametrize(
    ("progress", "line"),
    [
        (Progress(START, activity=LOADING), "Still loading the model."),
        (Progress(Counts(total=5), activity=LOADING), "Still loading the model."),
        (Progress(START, Counts("page"), LOADING), "Still loading the model."),
        (Progress(Counts(total=5, done=2), activity=LOADING), "2 of 5 items done, loading the model"),
        (Progress(START, scanning=True), "Still looking for inputs."),
        (Progress(START, activity="waiting"), "Still waiting for new inputs."),
        (
            Progress(replace(AT_WORK, failed=2), runners=3),
            "40 of 100 items done, 2 failed, 2.0 items/s, 29s left, with 3 runners",
        ),
        (Progress(replace(AT_WORK, done=99)), "99 of 100 items done, 2.0 items/s"),
        (Progress(AT_WORK, Counts("row", 900, 400, per_second=50)), "400 of 900 rows done, 50.0 rows/s, 10s left"),
        (Progress(Counts(total=100, done=40), activity="waiting"), "40 of 100 items done, waiting for other runners"),
    ],
)
def test_a_line_of_progress_is_what_a_person_would_say(progress, line):
    assert progress_line(progress) == line
