"""The lines with which a run ends."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardrun.console import done_of, in_items
from shardrun.summary import Counts, Progress, Summary
from shardrun.util import humanize
from shardrun.util.logs import log


def summarise(summary: Summary, out: str) -> None:
    """Log the closing lines. Those that ask for action are warnings, so that -q keeps them."""
    say, warn = partial(log.info, "%s", extra={"plain": True}), partial(log.warning, "%s", extra={"plain": True})
    counts, out = summary.rows or summary.items, shlex.quote(out)
    (warn if summary.exit_code else say)(_outcome(summary, counts))
    if summary.reused or (summary.computed and summary.kept):
        say(f"It kept {summary.kept:,}, reused {summary.reused:,} and computed {summary.computed:,}.")
    if summary.prompt_tokens or summary.completion_tokens:
        say(f"It used {humanize.tokens(summary.prompt_tokens, summary.completion_tokens)}.")
    if summary.cut_off:
        some = humanize.counted(summary.cut_off, counts.unit)
        warn(f"The model cut off the input or the answer of {some}. See `shardrun status {out}`.")
    if summary.stopped_by == "--limit" and summary.items.per_second and summary.items.left:
        for line in _estimates(summary):
            say(line)
    if summary.advice and summary.items_computed:
        say(f"Bottleneck: {summary.advice}.")
    if counts.failed or summary.items.failed:
        warn(
            f"See why with `shardrun status {out} --failed`. To try again, `shardrun retry {out}` and repeat this run."
        )
    if summary.unreadable_folders:
        warn(f"{humanize.counted(summary.unreadable_folders, 'folder')} in IN could not be read.")


def _outcome(summary: Summary, counts: Counts) -> str:
    made, rate = summary.computed, counts.per_second
    failed = [f"{counts.failed:,} failed"] if counts.failed else []
    if summary.items.failed and not failed:  # they hold no parts of their own
        failed = [f"{humanize.counted(summary.items.failed, 'join')} failed"]
    job = ", ".join([done_of(counts), *failed, *in_items(counts, summary.items)])
    own = f"This runner made {made:,} in {humanize.duration(summary.seconds)}"
    own += f" ({humanize.rate(rate, counts.unit)} once started)." if made > 1 and rate else "."
    if summary.stopped_by == "--no-wait":
        return f"Stopped by --no-wait: {job}. {own} Other runners are doing the rest."
    if summary.stopped_by:
        return f"Stopped by {summary.stopped_by}: {job}. {own} The same command continues the job."
    idle = "This runner computed nothing." if summary.reused else "This runner made no new output."
    return f"{job}. {own if made or summary.items_computed else idle}"


def _estimates(summary: Summary) -> Iterator[str]:
    """Estimate the whole job's time, output and tokens from what this runner did."""
    items, rows, all_items = summary.items, summary.rows, summary.items.total or 0
    at_first = Progress(replace(items, done=0, failed=0), rows and replace(rows, done=0, failed=0))
    whole, left = (humanize.duration(each.seconds_left or 0) for each in (at_first, Progress(items, rows)))
    disk = humanize.size(summary.bytes_per_item * all_items)
    yield f"Estimate for one such runner: {whole} for the whole job ({left} left), and {disk} of output."
    if summary.computed and (summary.prompt_tokens or summary.completion_tokens):
        times = summary.total / summary.computed if summary.total else all_items / max(1, summary.items_computed)
        tokens = humanize.tokens(times * summary.prompt_tokens, times * summary.completion_tokens)
        yield f"At this rate, the whole job uses {tokens}."
