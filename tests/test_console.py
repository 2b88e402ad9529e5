from dataclasses import replace

import pytest

from shardrun.console import progress_line
from shardrun.runner.metrics.progress import Progress
from shardrun.summary import RowCounts

START = Progress(0, 0, 0, False, 1, 0.0, "loading")
AT_WORK = Progress(100, 40, 0, False, 1, 2.0, "running")


@pytest.mark.parametrize(
    ("progress", "line"),
    [
        (START, "Still loading the model."),
        (replace(START, total=5), "Still loading the model."),
        (replace(START, rows=RowCounts("page", None, 0, 0)), "Still loading the model."),
        (replace(START, total=5, done=2), "2 of 5 items done, loading the model"),
        (replace(START, activity="running", scanning=True), "Still looking for inputs."),
        (replace(START, activity="waiting"), "Still waiting for new inputs."),
        (
            replace(AT_WORK, failed=2, runners=3),
            "40 of 100 items done, 2 failed, 2.0 items/s, 29s left, with 3 runners",
        ),
        (replace(AT_WORK, done=99), "99 of 100 items done, 2.0 items/s"),
        (replace(AT_WORK, activity="waiting", items_per_second=0), "40 of 100 items done, waiting for other runners"),
    ],
)
def test_a_line_of_progress_is_what_a_person_would_say(progress, line):
    assert progress_line(progress) == line
