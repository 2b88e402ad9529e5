"""The steps of a submitted script outside its run: `python -m shardrun.cli.task OUT NAME ON_END begin|STATUS`."""

import signal
import sys

from shardrun.cluster import NOT_NEEDED
from shardrun.cluster.rounds import SubmittedTask
from shardrun.console import messages
from shardrun.errors import ShardrunError
from shardrun.storage import open_output
from shardrun.summary import Summary
from shardrun.util.logs import log
from shardrun.util.processes import STOP_SIGNALS


def step(out: str, name: str, on_end: str | None, code: int | None, summary: Summary | None, error: str | None) -> int:
    """Record a task's start, or with a `code` its end, and return the status to exit with."""
    with messages():
        try:
            if not (task := SubmittedTask.current(open_output(out), name, on_end)):
                return code or 0
            if code is None:
                return 0 if task.begin() else NOT_NEEDED
            for number in STOP_SIGNALS:  # a task that requeues itself is sent one, and little is left to do
                signal.signal(number, lambda *_: None)
            return task.end(code, summary, error)
        except ShardrunError as trouble:
            log.warning("This task could not be recorded. %s", trouble)
            return code or 0


if __name__ == "__main__":
    *place, status = sys.argv[1:]
    sys.exit(step(place[0], place[1], place[2], None if status == "begin" else int(status), None, None))
