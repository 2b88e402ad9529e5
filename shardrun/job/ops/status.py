"""Work out how far a job has come, without writing or waiting. IN is only compared with the records."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardrun.job.kind import Job
from shardrun.job.ops import bottleneck
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import unfinished
from shardrun.job.protocol.cut_marks import read_marks
from shardrun.job.protocol.failures import read_failures
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.ledger import cost_of, read_accounts, usage_in
from shardrun.job.protocol.outputs import Surveyor
from shardrun.job.protocol.own_folders import OwnFolders
from shardrun.job.protocol.runners import RunnerStatus, read_runners
from shardrun.job.protocol.selection import Selection, count_outputs
from shardrun.storage import RetryingStorage, join, split
from shardrun.summary import IN_TOKENS, Counts, Price, Progress, Tokens


@dataclass
class _Listing:
    done: int = 0
    failed: list[str] = field(default_factory=list)
    claimed: list[tuple[str, int]] = field(default_factory=list)
    """Outputs (or their stems) with their highest placeholder's number."""
    foreign: int = 0
    cut_off: list[str] = field(default_factory=list)
    settled: Counter[str] = field(default_factory=Counter)
    """Outputs and failure records, by folder."""


def read_status(storage: RetryingStorage, in_flat_memory: bool = False) -> dict[str, Any]:
    job = Job.open(storage)
    manifest, is_marked = job.manifest, storage.exists(layout.COMPLETE)
    outputs = job.sink.surveyor if in_flat_memory else job.sink.outputs
    selection, left_open = Selection.read(storage), unfinished(storage, outputs)
    latest = selection or Selection()
    others = [each for each in left_open if selection and not latest.is_like(each.selection)]
    selections = [latest, *(each.selection for each in others)]
    selection = _together(selections) if others else selection
    found = _count(outputs, job.source.naming.suffix, selection)
    claims = storage.map(lambda claim: _owner(storage, *claim), found.claimed)
    runners = read_runners(storage)
    alive = {each.beat.id: each.beat for each in runners if each.is_alive}
    # A placeholder that names no one yet, or has just gone, is most likely a live runner's.
    running = [(output, since) for output, owner, since in claims if owner in alive or (alive and not owner)]
    is_closed = is_marked and not left_open
    # In a finished job, a dead runner's placeholder is that of an item which was left out since.
    is_finished = is_closed and found.done + len(found.failed) >= latest.total
    counts = {
        "done": found.done,
        "failed": len(found.failed),
        "running": len(running) + found.foreign,
        "stale": 0 if is_finished else len(claims) - len(running),
    }
    scanning = [beat.total for beat in alive.values() if beat.details.get("scanning")]
    known = [selection.total] if selection else [each.beat.total for each in runners]
    if others:  # how far the selections overlap is not recorded, so this is the least that they have together
        known += [_least_total(each, found.settled) for each in selections]
    total = max(sum(counts.values()), *known, *scanning, 0)
    rate = sum(beat.items_per_second for beat in alive.values())
    items = Counts(total=total, done=counts["done"], failed=counts["failed"], per_second=rate)
    census = job.sink.count(job.source.sizes(selections))
    rows_rate = sum(beat.rows_per_second for beat in alive.values())
    rows = replace(census.counts, per_second=rows_rate) if census else None
    eta = Progress(items, rows).seconds_left
    made_by = job.sink.models() if manifest.earlier else {manifest.id}
    oldest = min(((since, output) for output, since in running if since), default=None)
    return {
        "model": manifest.title,
        "models": [each for each in manifest.models() if each["id"] in made_by],
        "mix": manifest.describe_mix(made_by),
        "total": total,
        **counts,
        "pending": total - sum(counts.values()),
        "failed_rows": census.error_lines if census else 0,
        "unit": job.unit,
        "claimed_unit": job.source.claimed_unit,
        "rows": rows and {"total": rows.total, "done": rows.done, "failed": rows.failed},
        **(_spending(storage, [each.beat for each in runners]) if manifest.is_llm else {}),
        "cut_off": read_marks(storage, found.cut_off, may_hold_many=bool(census)),
        "scanning": bool(scanning),
        "complete": items.left == 0 and not scanning and is_closed,
        "unfinished_runs": [
            each.explain(storage.location) for each in others if each.selection.filter != latest.filter
        ],
        # A runner that is at work may be doing the difference just now.
        "changed_tables": [] if alive else job.source.changes(job.sink, latest),
        "items_per_second": round(items.per_second, 4),
        "rows_per_second": rows and round(rows.per_second, 4),
        "eta_seconds": 0.0 if items.left == 0 else eta and round(eta, 1),
        **_diagnose(runners),
        "oldest_claim": oldest and {"output": oldest[1], "seconds": round(max(0.0, time.time() - oldest[0]), 1)},
        "runners": [_describe(each) for each in runners],
        "failures": [asdict(each) for each in read_failures(storage, sorted(found.failed))]
        + (census.errors if census else []),
    }


def before_any_run() -> dict[str, Any]:
    """Return the status of a job that has been submitted, and none of whose tasks has loaded its model yet."""
    numbers = ("total", "done", "failed", "running", "stale", "pending", "failed_rows", "items_per_second")
    unknown = ("model", "mix", "rows", "rows_per_second", "eta_seconds", "bottleneck", "advice", "oldest_claim")
    return {
        **dict.fromkeys(numbers, 0),
        **dict.fromkeys(unknown),
        **{name: [] for name in ("models", "unfinished_runs", "changed_tables", "runners", "failures")},
        "unit": "item",
        "claimed_unit": "item",
        "cut_off": {"count": 0, "names": []},
        "scanning": False,
        "complete": False,
    }


def _spending(storage: RetryingStorage, beats: list[Beat]) -> dict[str, Any]:
    """Runs without a price count at the latest one. The budget is the latest run's."""
    used = Tokens.total(beat.tokens for beat in beats)
    price = next((Price(*each) for beat in reversed(beats) if (each := beat.details.get("price"))), None)
    budget = None
    if beats and beats[-1].details.get("budget") and (accounts := read_accounts(storage)).budget:
        budget = {"limit": accounts.budget, "spent": accounts.spent, "is_money": accounts.price != IN_TOKENS}
    tokens = {"prompt_tokens": used.prompt, "completion_tokens": used.completion}
    return {"tokens": tokens, "cost": price and cost_of(usage_in(beats), price), "budget": budget}


def add_up(detail: str, beats: Iterable[Beat]) -> Counter[str]:
    """Add up the heartbeats' "seconds" or "counts", name by name."""
    total = Counter[str]()
    for beat in beats:
        total.update(beat.details.get(detail, {}))
    return total


def _together(selections: list[Selection]) -> Selection:
    folders = {folder for each in selections for folder in each.folders}
    return Selection(0, sorted(folders), sorted({mirror for each in selections for mirror in each.mirrors}))


def _least_total(selection: Selection, settled: Counter[str]) -> int:
    """Count the items in a selection's folders, and those that are settled in other folders."""
    outside = settled.total() - sum(settled[folder] for folder in selection.folders)
    return selection.total + selection.strangers + len(selection.strange_failures) + outside


def _count(outputs: Surveyor, suffix: str, selection: Selection | None) -> _Listing:
    """List the selection's folders, or all the job's if no run has finished its scan yet."""
    folders = OwnFolders(None).walk(outputs) if selection is None else outputs.survey_each(selection.folders)
    found = _Listing(done=-selection.strangers if selection else 0)
    strange = set(selection.strange_failures if selection else ())
    mirrors: dict[str, list[str]] = {}
    for folder, name in map(split, selection.mirrors if selection else ()):
        mirrors.setdefault(folder, []).append(name)
    for folder, survey in folders:
        if selection is None:  # nothing says which folders are outputs, so none counts
            mirrors[folder] = [name for name in survey.folders if name.endswith(suffix) and name[0] != "."]
        done, finished = count_outputs(survey, suffix, mirrors.get(folder, ())), survey.finished()
        failed = [key for stem in survey.failures.difference(finished) if (key := join(folder, stem)) not in strange]
        found.done += done
        found.settled[folder] += done + len(failed)
        found.failed += failed
        open_claims = survey.claims.keys() - finished.keys() - survey.failures
        found.claimed += [(join(folder, stem), max(survey.claims[stem])) for stem in open_claims]
        found.cut_off += [join(folder, name) for name in survey.cut_off()]
        found.foreign += len(survey.foreign)
    found.done = max(0, found.done)
    return found


def _owner(storage: RetryingStorage, output: str, number: int) -> tuple[str, str, float | None]:
    key = layout.placeholder(output, number)
    owner = (storage.peek(key) or b"").decode("ascii", "replace").strip()
    return output, owner, info.modified if owner and (info := storage.info(key)) else None


def _diagnose(runners: list[RunnerStatus]) -> dict[str, str | None]:
    """Name the bottleneck of the live runners, or else of the last runner and those that ran beside it."""
    worked = [each for each in runners if bottleneck.shares(each.beat.details.get("seconds", {}))]
    latest = max((each.beat.started for each in worked), default=0.0)
    beats = [each.beat for each in worked if each.is_alive]
    beats = beats or [each.beat for each in worked if each.beat.started + each.beat.seconds >= latest]
    stage = bottleneck.bottleneck(add_up("seconds", beats))
    agreeing = (beat for beat in beats if bottleneck.bottleneck(beat.details["seconds"]) == stage)
    return {"bottleneck": stage, "advice": next((beat.details.get("advice") for beat in agreeing), None)}


def _describe(sighting: RunnerStatus) -> dict[str, Any]:
    beat = sighting.beat
    return {
        "id": beat.id,
        "host": beat.host,
        "pid": beat.pid,
        "state": sighting.state,
        "devices": beat.devices,
        "workers": beat.workers,
        "done": beat.done,
        "failed": beat.failed,
        "items_per_second": beat.items_per_second if sighting.is_alive else 0.0,
        "rows_done": beat.rows_done,
        "rows_per_second": beat.rows_per_second if sighting.is_alive else 0.0,
        "silent_seconds": round(sighting.silent_for, 1),
        **{name: beat.details.get(name) for name in ("scheduler", "job", "task")},
        "gpus": beat.details.get("gpus", {}),
        "precision": beat.details.get("precision", []),
    }
