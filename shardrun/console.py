"""What a person sees of a run: messages, a bar on a terminal or plain lines in a log, and the closing summary."""

import contextlib
import logging
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from shardrun.errors import indented, printable
from shardrun.runner.events import StopReason
from shardrun.runner.metrics.progress import Progress
from shardrun.summary import Counts, Summary
from shardrun.util import humanize, logs
from shardrun.util.logs import log

if TYPE_CHECKING:
    from tqdm import tqdm


LINE_EVERY = 30.0
_BAR = "{desc}{percentage:3.0f}%%|{bar}| %s [{elapsed}{postfix}]"


class Console(logging.Handler):
    """One run's standard error: its messages, and beneath them a bar on a terminal, or else a line now and then."""

    def __init__(self, level: int, bar: bool) -> None:
        super().__init__(level)
        self._wants_bar = bar and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: tqdm[Any] | None = None
        self._line_at = time.monotonic() + LINE_EVERY

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        # Line breaks are kept where the template has one, and in a traceback. Elsewhere they are a file name's.
        tidy = indented if getattr(record, "plain", False) or "\n" in str(record.msg) else printable
        label = "Warning: " if record.levelno >= logging.WARNING and not getattr(record, "plain", False) else ""
        with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to stop
            write = print if (bar := self._bar) is None else bar.write
            write(label + tidy(record.getMessage()) + "\n", file=sys.stderr, end="")

    def show_progress(self, progress: Progress) -> None:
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
def messages(quiet: bool = False, verbose: bool = False, bar: bool = False) -> Iterator[Console]:
    """Give the calling thread a logger of its own, which writes to standard error. No global setting is changed."""
    console = Console(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO, bar and not quiet)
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
    """Counts are left out while there is nothing to count."""
    counts = progress.rows or progress.items
    if counts.settled or (counts.total and progress.activity != "loading"):
        return ", ".join([_row_counts(counts), *_remarks(progress)])
    remarks = ", ".join(_remarks(progress))
    return f"Still {remarks}." if remarks else "Nothing is done yet."


def _label(progress: Progress) -> str:
    if (rows := progress.rows) is None:
        return "{n_fmt}/{total_fmt}"
    return f"{rows.settled:,}" + (f"/{rows.total:,}" if rows.total else "") + f" {rows.unit}s"


def _row_counts(rows: Counts) -> str:
    if rows.total is None:
        return f"{humanize.counted(rows.done, rows.unit)} done"
    return f"{rows.done:,} of {humanize.counted(rows.total, rows.unit)} done"


def _seconds_left(items: Counts, rows: Counts | None) -> float:
    """Go by rows, where it is known how many there are. Return 0 for want of a rate."""
    by_rows = rows.seconds_left if rows else None
    return (items.seconds_left or 0.0) if by_rows is None else by_rows


def _remarks(progress: Progress) -> Iterator[str]:
    counts = progress.rows or progress.items
    if counts.failed:
        yield f"{counts.failed:,} failed"
    if counts.per_second:
        yield humanize.rate(counts.per_second, counts.unit)
    if (left := _seconds_left(progress.items, progress.rows)) >= 1 and not progress.scanning:
        yield f"{humanize.duration(left)} left"
    if progress.activity == "loading":
        yield "loading the model"
    elif progress.scanning:
        yield "looking for inputs"
    elif progress.activity == "waiting":
        yield "waiting for other runners" if progress.items.left else "waiting for new inputs"
    if progress.runners > 1:
        yield f"with {progress.runners} runners"


def summarise(summary: Summary, out: str) -> None:
    """Log the closing lines. Those that ask for action are warnings, so that -q keeps them."""
    for level, line in _closing_lines(summary, shlex.quote(out)):
        log.log(level, "%s", line, extra={"plain": True})


def _closing_lines(summary: Summary, out: str) -> Iterator[tuple[int, str]]:
    rows, items, all_items = summary.rows or summary.items, summary.items, summary.items.total or 0
    made, rate = summary.computed, rows.per_second
    counts = _row_counts(rows) + (f", {rows.failed:,} failed" if rows.failed else "")
    if rows.total is None:
        counts += f", in {items.done:,} of {humanize.counted(all_items, rows.piece)}"
    own = f"This runner made {made:,} in {humanize.duration(summary.seconds)}"
    own += f" ({humanize.rate(rate, rows.unit)} once started)." if made > 1 and rate else "."
    level = logging.WARNING if summary.exit_code else logging.INFO
    if summary.stopped_by:
        rest = (
            "Other runners are doing the rest."
            if summary.stopped_by == StopReason.NO_WAIT.value
            else "The same command continues the job."
        )
        yield level, f"Stopped by {summary.stopped_by}: {counts}. {own} {rest}"
    else:
        yield level, f"{counts}. {own if made or summary.items_computed else 'This runner made no new output.'}"
    if used := summary.prompt_tokens + summary.completion_tokens:
        yield logging.INFO, f"It used {humanize.tokens(summary.prompt_tokens, summary.completion_tokens)}."
    if summary.cut_off:
        some = humanize.counted(summary.cut_off, rows.unit)
        yield logging.WARNING, f"The model cut off the input or the answer of {some}. See `shardrun status {out}`."
    if summary.stopped_by == StopReason.LIMIT.value and items.per_second and items.left:
        time_left = humanize.duration(_seconds_left(items, summary.rows))
        at_first = replace(items, done=0, failed=0), summary.rows and replace(summary.rows, done=0, failed=0)
        whole = humanize.duration(_seconds_left(*at_first))
        disk = humanize.size(summary.bytes_per_item * all_items)
        yield (
            logging.INFO,
            f"Estimate for one such runner: {whole} for the whole job ({time_left} left), and {disk} of output.",
        )
        if used and made:
            times = rows.total / made if rows.total else all_items / max(1, summary.items_computed)
            tokens = humanize.tokens(times * summary.prompt_tokens, times * summary.completion_tokens)
            yield logging.INFO, f"At this rate, the whole job uses {tokens}."
    if summary.advice and summary.items_computed:
        yield logging.INFO, f"Bottleneck: {summary.advice}."
    if rows.failed:
        yield (
            logging.WARNING,
            f"See why with `shardrun status {out} --failed`. To try again, `shardrun retry {out}` and repeat this run.",
        )
    if summary.unreadable_folders:
        yield logging.WARNING, f"{humanize.counted(summary.unreadable_folders, 'folder')} in IN could not be read."
