"""The lines with which a run ends."""

import shlex
from collections.abc import Callable, Iterator
from functools import partial

from shardrun.console import done_of, in_items
from shardrun.summary import Counts, Estimate, Range, Summary
from shardrun.util import humanize
from shardrun.util.logs import log

_GOES_ON = {"--budget": "A higher --budget", "--sample": "The command without --sample"}


def summarise(summary: Summary, out: str) -> None:
    """Log the closing lines. Those that ask for action are warnings, so that -q keeps them."""
    say, warn = partial(log.info, "%s", extra={"plain": True}), partial(log.warning, "%s", extra={"plain": True})
    counts, out = summary.rows or summary.items, shlex.quote(out)
    (warn if summary.exit_code else say)(_outcome(summary, counts))
    if summary.reused or (summary.computed and summary.kept):
        say(f"It kept {summary.kept:,}, reused {summary.reused:,} and computed {summary.computed:,}.")
    if summary.prompt_tokens or summary.completion_tokens:
        say(f"It used {humanize.tokens(summary.prompt_tokens, summary.completion_tokens, summary.cost)}.")
    if summary.cut_off:
        some = humanize.counted(summary.cut_off, counts.unit)
        warn(f"The model cut off the input or the answer of {some}. See `shardrun status {out}`.")
    for line in _estimates(summary.estimate, summary.stopped_by == "--sample") if summary.estimate else ():
        say(line)
    if summary.advice and (summary.computed or summary.items_computed):
        say(f"Bottleneck: {summary.advice}.")
    if counts.failed or summary.items.failed:
        advice = f"To try again, `shardrun retry {out}` and repeat this run."
        warn(f"See why with `shardrun status {out} --failed`. {advice}", extra={"plain": True, "not_for_map": True})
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
        more = _GOES_ON.get(summary.stopped_by, "The same command")
        return f"Stopped by {summary.stopped_by}: {job}. {own} {more} continues the job."
    idle = "This runner computed nothing." if summary.reused else "This runner made no new output."
    return f"{job}. {own if made or summary.items_computed else idle}"


def _estimates(estimate: Estimate, is_random: bool) -> Iterator[str]:
    some = f"{estimate.count:,} of {humanize.counted(estimate.total, estimate.unit)}"
    if is_random:
        yield f"Going by a sample of {some}, with 95 % ranges:"
    else:
        yield f"Going by {some}, which may be unlike the rest (--sample draws them at random):"
    low, _, high = map(humanize.duration, estimate.seconds)
    time, disk = low if low == high else f"{low} to {high}", _ranged(estimate.bytes, humanize.size)
    timed = f"{time} for the whole job, and " if estimate.seconds.high else ""  # --debug measures no time
    yield f"Estimate for one such runner: {timed}{disk} of output."
    if estimate.prompt_tokens.likely or estimate.completion_tokens.likely:
        prompts, answers = (
            _ranged(each, "{:,.0f}".format) for each in (estimate.prompt_tokens, estimate.completion_tokens)
        )
        yield f"At this rate, the whole job uses {prompts} tokens in prompts and {answers} in answers."
        if estimate.cost:
            yield f"At this price, it costs {_ranged(estimate.cost, humanize.amount)}."


def _ranged(figure: Range, show: Callable[[float], str]) -> str:
    low, likely, high = map(show, figure)
    return likely if low == high else f"{likely} ({low} to {high})"
