"""`shardrun status`."""

import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from shardrun import api
from shardrun.cli.watch import Watch
from shardrun.errors import NoJobError, printable
from shardrun.storage import is_url, open_output
from shardrun.util import humanize

Status = dict[str, Any]

_CAUSES, _RUNNERS, _PAST_RUNNERS, _NAMES = 5, 30, 3, 10
_START_UP, _NFS_CACHE = 3.0, 65.0
_STATES = {
    "done": "done",
    "failed": "failed",
    "running": "running",
    "stale": "stale (their runner is gone)",
    "pending": "pending",
}


@click.command()
@click.argument("out", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, a line each time.")
@click.option(
    "--watch", is_flag=True, help="Keep it up to date until nothing more can happen, and exit as a run would."
)
@click.option("--failed", is_flag=True, help="List every failure, with its traceback.")
def status(out: str, as_json: bool, watch: bool, failed: bool) -> None:
    """Show how far a job has come. Nothing is written."""
    if watch:
        _wait_for_a_job(out)
    ending = Watch(_NFS_CACHE if not is_url(out) and open_output(out).raw.parallel > 1 else _START_UP)
    while True:
        started = time.monotonic()
        now = api.status(out)
        took = time.monotonic() - started
        if as_json:
            click.echo(json.dumps(now, indent=None if watch else 2))
        else:
            text = "\n".join(printable(line) for line in (_failures(now) if failed else _overview(now)))
            if watch and sys.stdout.isatty():
                click.clear()
            click.echo(text + "\n" if watch else text)
        if not watch:
            return
        if (code := ending.exit_code(now, started)) is not None:
            sys.exit(code)
        time.sleep(max(1.0, 5 * took))


def _wait_for_a_job(out: str) -> None:
    for attempt in itertools.count():
        try:
            api.status(out)
            return
        except NoJobError as error:
            if not attempt:
                click.echo(f"{printable(str(error))} Waiting for a runner to start.", err=True)
            time.sleep(1)


def _overview(now: Status) -> Iterator[str]:
    alive = [each for each in now["runners"] if each["state"] in ("running", "waiting")]
    if now["model"]:
        yield from _progress(now, is_busy=bool(alive) or any(each["active"] for each in now["submissions"]))
    else:
        yield "No task has started its work."
    yield from _submissions(now)
    yield from _runners(now["runners"], alive, now["unit"])
    yield from _causes(now["failures"])


def _submissions(now: Status) -> Iterator[str]:
    from shardrun.cluster.schedulers import SCHEDULERS
    from shardrun.cluster.task_states import STATES

    for each in now["submissions"]:
        if not (each["active"] or each is now["submissions"][-1]):
            continue
        first, *later = each["jobs"] or ["unknown"]
        rounds = f" and {humanize.counted(len(later), 'further round')}" if later else ""
        counts = ", ".join(f"{each[state]:,} {state}" for state in STATES if each[state])
        yield ""
        yield f"Tasks of {SCHEDULERS[each['scheduler']].title} job {first}{rounds}: {counts or 'none'}"
        if each["active"] and not each["confirmed"]:
            yield f"  The scheduler could not be asked from here, so a lost task may be counted. Try on {each['host']}."
        if each["outcome"] == "cancelled":
            yield "  Cancelled."
        elif each["reason"] and each["outcome"] == "complete":
            yield f"  The job is complete, but {each['reason']}."
        elif each["reason"] and not each["checked"]:
            yield f"  Given up, since {each['reason']}."
        elif each["queued"] and not (each["active"] or each["outcome"]):
            yield "  The queued tasks wait for those that cannot start. Cancel the job, and submit it again."
        if now["complete"] and not each["checked"]:
            yield "  The job was complete before this was submitted, and no task has looked for new inputs."
        yield from _failed_tasks(each["failures"])


def _failed_tasks(failures: list[Status]) -> Iterator[str]:
    alike: dict[str, list[Status]] = {}
    for failure in failures:
        alike.setdefault(re.sub(r"\S*\d\S*", "", failure["error"]), []).append(failure)
    for first, *others in sorted(alike.values(), key=len, reverse=True)[:_CAUSES]:
        yield f"  Task {first['job']}.{first['task']}{f' and {len(others):,} more' if others else ''} failed:"
        lines = first["error"].splitlines()
        yield from (f"    {line}" for line in (lines if len(lines) <= 8 else [*lines[:2], "...", *lines[-5:]]))
        yield f"    Log: {first['log']}"


def _progress(now: Status, is_busy: bool) -> Iterator[str]:
    rows, unit = now["rows"], now["unit"]
    measure = rows if rows and rows["total"] else now
    total, settled = measure["total"], measure["done"] + measure["failed"]
    filled = 30 * settled // total if total else 0
    whole = humanize.counted(total, unit if measure is rows else now["claimed_unit"]) if rows else f"{total:,}"
    so_far = " so far (still scanning)" if now["scanning"] else ""
    yield now["model"]
    yield f"[{'#' * filled:.<30}] {100 * settled // max(1, total)} % of {whole}{so_far}"
    counts = ", ".join(
        f"{now[name]:,} {words}" for name, words in _STATES.items() if now[name] or name in ("done", "failed")
    )
    if rows:
        yield f"{humanize.counted(rows['done'], unit)} done, {rows['failed']:,} failed"
    yield f"{now['claimed_unit'].capitalize()}s: {counts}" if rows else counts
    if count := now["cut_off"]["count"]:
        shown = now["cut_off"]["names"][:_NAMES]
        more = f"; and {count - len(shown):,} more, which `shardrun collect` marks" if count > len(shown) else ""
        yield f"{humanize.counted(count, unit)} cut off by the model: {'; '.join(shown)}{more}"
    if tokens := now.get("tokens"):
        yield f"Used {humanize.tokens(**tokens, cost=now['cost'])}"
    if budget := now.get("budget"):
        spent, limit = (humanize.amount(budget[name], budget["is_money"]) for name in ("spent", "limit"))
        yield f"Spent or reserved: {spent} of a budget of {limit}"
    if rate := now["rows_per_second" if rows else "items_per_second"]:
        left = f", {humanize.duration(now['eta_seconds'])} left" if (now["eta_seconds"] or 0) >= 1 else ""
        yield humanize.rate(rate, unit) + left
    elif not (now["complete"] or is_busy):
        again = "Submit it" if now["submissions"] else "Run the same command"
        yield f"The job is not finished, and nothing is running it. {again} again to go on."
    yield from filter(None, [now["mix"], *now["unfinished_runs"][:_CAUSES]])
    yield from now["changed_tables"][:_CAUSES]
    if oldest := now["oldest_claim"]:
        yield f"Longest in progress: {oldest['output']}, for {humanize.duration(oldest['seconds'])}"
    chosen = {each["precision"]: each["evidence"] for runner in now["runners"] for each in runner["precision"]}
    yield from (f"Precision: {precision}, since {evidence}." for precision, evidence in sorted(chosen.items()))
    if now["advice"]:
        yield f"Bottleneck: {now['advice']}."


def _runners(everyone: list[Status], alive: list[Status], unit: str) -> Iterator[str]:
    shown = alive[:_RUNNERS] + [each for each in everyone if each not in alive][-_PAST_RUNNERS:]
    rows = [("RUNNER", "STATE", "DONE", "RATE", "DEVICES")]
    for each in shown:
        job = f" (job {each['job']}, task {each['task']})" if each["task"] is not None else ""
        state = f"silent {humanize.duration(each['silent_seconds'])}" if each["state"] == "stale" else each["state"]
        if each["rows_done"] is not None:
            done = f"{each['rows_done']:,}"
            rate = each["rows_per_second"] and humanize.rate(each["rows_per_second"], unit)
        else:  # the job has no rows, or this runner has counted only pieces
            done = f"{each['done']:,}" if unit == "item" else humanize.counted(each["done"], "piece")
            rate = each["items_per_second"] and humanize.rate(each["items_per_second"])
        gpus = each["gpus"] if each in alive else {}
        devices = "; ".join(_device(name, gpus.get(name, {})) for name in each["devices"])
        rows.append((each["id"] + job, state, done, rate or "-", devices or "-"))
    if shown:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if len(everyone) > len(shown):
        yield f"and {len(everyone) - len(shown):,} more; --json lists them all"


def _device(name: str, figures: Status) -> str:
    parts = [f"{figures['utilisation']} %"] if "utilisation" in figures else []
    parts += [humanize.size(figures["memory_used"])] if "memory_used" in figures else []
    if "power" in figures:
        limit = f" of {figures['power_limit']:.0f}" if "power_limit" in figures else ""
        parts.append(f"{figures['power']:.0f}{limit} W")
    parts += [f"{figures['temperature']} C"] if "temperature" in figures else []
    parts += [f"slowed by {reason}" for reason in figures.get("throttling", ())]
    return f"{name} ({', '.join(parts)})" if parts else name


def _causes(failures: list[Status]) -> Iterator[str]:
    from shardrun.inputs.split.splitter import describe_part
    from shardrun.job.protocol.failures import by_cause

    causes = by_cause(failures)
    if causes:
        yield ""
        yield "Failures by cause (--failed lists each):"
    for cause, group in causes[:_CAUSES]:
        yield f"{len(group):>7,}  {cause[:200]}"
        yield f"         {', '.join(map(describe_part, group[:3]))}{', ...' if len(group) > 3 else ''}"
    if len(causes) > _CAUSES:
        yield f"         and {humanize.counted(len(causes) - _CAUSES, 'other cause')}"


def _failures(now: Status) -> Iterator[str]:
    from shardrun.inputs.split.splitter import describe_part

    for failure in now["failures"]:
        where = [str(failure[name]) for name in ("stage", "host", "device") if failure.get(name)]
        where += [humanize.counted(failure["attempts"], "attempt")] if "attempts" in failure else []
        yield describe_part(failure) + (f"  ({', '.join(where)})" if where else "")
        trace = failure.get("traceback", "")
        text = trace if failure["error"] in trace else f"{failure['error']}\n{trace}"
        yield from (f"    {line}" for line in text.strip().split("\n"))
    if (unlisted := now["failed"] + now["failed_rows"] - len(now["failures"])) > 0:
        yield f"{unlisted:,} more are not listed here. `shardrun collect` has them all."
    if not now["failures"]:
        yield "There are no failures."
