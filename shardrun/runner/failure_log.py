"""Log a run's failures: the first few to the console, and the rest only to its file."""

import logging

from shardrun.util.logs import log

_SHOWN = 10
_ADVICE = {"not_for_map": True}


def log_failure(number: int, line: str, traceback: str = "") -> None:
    """`number` counts from 1."""
    log.log(logging.WARNING if number <= _SHOWN else logging.DEBUG, "%s", line)
    if traceback:
        log.log(logging.WARNING if number == 1 else logging.DEBUG, "  %s", traceback, extra={"plain": True})
    if number == _SHOWN:
        log.warning("Further failures are not shown here. `shardrun status --failed` lists them.", extra=_ADVICE)
