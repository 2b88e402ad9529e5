"""Write a command's messages and a run's progress to standard error."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from shardrun.errors import indented, printable
from shardrun.summary import Counts, Progress
from shardrun.util import humanize, logs
from shardrun.util.logs import log

if TYPE_CHECKING:
    from tqdm import tqdm


LINE_EVERY = 30.0
_BAR = "{desc}{percentage:3.0f}%%|{bar}| %s [{elapsed}{postfix}]"


class Console(logging.Handler):
    """Prints messages, and shows progress as a bar on a terminal or as an occasional line elsewhere."""

    def __init__(self, level: int, bar: bool, invitation: str | None = None) -> None:
        """`shardrun.map` gives an `invitation` to join, perhaps empty. It also hides what is marked `not_for_map`."""
        super().__init__(level)
        self._wants_bar = bar and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel."))
        self._bar: tqdm[Any] | None = None
        self._line_at = time.monotonic() + LINE_EVERY
        self._invitation, self._is_map = invitation, invitation is not None and level >= logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or (self._is_map and getattr(record, "not_for_map", False)):
            return
        # Line breaks are kept where the template has one, and in a traceback. Elsewhere they are a file name's.
        tidy = indented if getattr(record, "plain", False) or "\n" in str(record.msg) else printable
        label = "Warning: " if record.levelno >= logging.WARNING and not getattr(record, "plain", False) else ""
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to stop
            write = print if (bar := self._bar) is None else bar.write
            write(label + tidy(record.getMessage()) + "\n", file=sys.stderr, end="")

    def show_progress(self, progress: Progress) -> None:
        if self._invitation and progress.items.left > 1 and not progress.scanning:
            log.info("%s", self._invitation)
            self._invitation = ""
        if time.monotonic() >= self._line_at:
            self._line_at = time.monotonic() + LINE_EVERY
            log.info("%s", progress_line(progress), extra={"file_only": self._wants_bar})
        if not self._wants_bar:
            return
        with contextlib.suppress(OSError):
            bar = self._bar = _new_bar() if self._bar is None else self._bar
            counts = progress.rows if progress.rows and progress.rows.total else progress.items
            bar.total, bar.n, bar.ncols = counts.total, counts.settled, _width()
            bar.bar_format = _BAR % _label(progress) if progress.items.total else "[{elapsed}{postfix}]"
            bar.set_postfix_str(", ".join(_remarks(progress)))

    def close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            with contextlib.suppress(OSError):
                bar.close()


@contextlib.contextmanager
def messages(
    quiet: bool = False, verbose: bool = False, bar: bool = False, invitation: str | None = None
) -> Iterator[Console]:
    """Give the calling thread a logger of its own, which writes to standard error. No global setting is changed."""
    level = logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO
    console = Console(level, bar and not quiet, invitation)
    logger = logging.Logger(logs.SHARED.name, logging.DEBUG)
    logger.handlers = [console, *logs.SHARED.handlers]  # those are the calling program's
    logger.addFilter(partial(_is_new, set()))
    token = logs.current.set(logger)
    try:
        yield console
    finally:
        console.close_bar()
        logs.current.reset(token)


def _is_new(seen: set[str], record: logging.LogRecord) -> bool:
    """Let a record marked `once` through one time for each template, however many workers say it."""
    once, before = getattr(record, "once", None), len(seen)
    if once:
        seen.add(once if isinstance(once, str) else str(record.msg))
    return not once or len(seen) > before


def _new_bar() -> "tqdm[Any]":
    from tqdm import tqdm  # only now: an array's thousand tasks have no terminal

    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which starts a process of its own
    return tqdm(file=sys.stderr, leave=False, nrows=24, bar_format="[{elapsed}]")


def _width() -> int:
    try:
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1  # some terminals report no size
    except (OSError, ValueError):
        return 100


def progress_line(progress: Progress) -> str:
    """Describe the progress in one line, which has no counts while there is nothing to count."""
    counts = progress.rows or progress.items
    if counts.settled or (counts.total and progress.activity != "loading"):
        return ", ".join([done_of(counts), *in_items(counts, progress.items), *_remarks(progress)])
    remarks = ", ".join(_remarks(progress))
    return f"Still {remarks}." if remarks else "Nothing is done yet."


def _label(progress: Progress) -> str:
    if (rows := progress.rows) is None:
        return "{n_fmt}/{total_fmt}"
    return f"{rows.settled:,}" + (f"/{rows.total:,}" if rows.total else "") + f" {rows.unit}s"


def done_of(counts: Counts) -> str:
    if counts.total is None:
        return f"{humanize.counted(counts.done, counts.unit)} done"
    return f"{counts.done:,} of {humanize.counted(counts.total, counts.unit)} done"


def in_items(counts: Counts, items: Counts) -> list[str]:
    """Parts that have no total say little of how far the job has come."""
    return [f"in {items.done:,} of {humanize.counted(items.total or 0, counts.piece)}"] * (counts.total is None)


def _remarks(progress: Progress) -> Iterator[str]:
    counts = progress.rows or progress.items
    if counts.failed:
        yield f"{counts.failed:,} failed"
    if counts.per_second:
        yield humanize.rate(counts.per_second, counts.unit)
    if (left := progress.seconds_left or 0) >= 1 and not progress.scanning:
        yield f"{humanize.duration(left)} left"
    if progress.activity == "loading":
        yield "loading the model"
    elif progress.scanning:
        yield "looking for inputs"
    elif progress.activity == "waiting":
        yield "waiting for other runners" if progress.items.left else "waiting for new inputs"
    if progress.runners > 1:
        yield f"with {progress.runners} runners"
