"""Find a job's bottleneck from where its workers' time went, and suggest a fix.

A worker's predicting thread is always in one of: "predict", "wait_load", "wait_save" or "wait_claim". The other
threads add up their own time: "load" (of which "load_cpu" on a core), "save" (encoding) and "storage" (publishing).
With many calls in flight, each moment is divided by the share of places that stand empty; "loop_cpu" is on a core.
Places may also stand empty for a limit: "wait_rate", "wait_budget", or "wait_server" while that refuses.
"cpu" is what the workers' whole processes, and the commands that they ran, have spent on cores.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from shardrun.config.settings import DEFAULT_CONCURRENCY, MOST_CONCURRENCY

Seconds = Mapping[str, float]

_LIMITS = {
    "wait_rate": ("--rate", "raise it if the server allows more"),
    "wait_budget": ("--budget", "each reserves its worst case, so lower -o max_tokens, or raise the budget"),
    "wait_server": ("the server's rate limit, or its outage", "ask for a higher limit, or keep under it with --rate"),
}


@dataclass(frozen=True)
class Setup:
    """The facts about one runner that its advice depends on."""

    gpus: int
    workers_per_device: int
    cpus: int
    loaders: int
    fsync: bool
    can_pack: bool
    utilisation: float | None = None
    throttled: tuple[str, ...] = ()
    awaits: str = ""
    """If `predict` is async, what it waits for: a "handler" of the user's, the worker's "engine", or an "endpoint"."""
    concurrency: int | None = None
    """The value of --concurrency, if the user gave one."""
    spare_cpus: float = math.inf
    """How many of its `cpus` have stood idle."""
    could_use_gpu: bool = True
    has_work_for_more: bool = True
    """Whether the job has more items, or pieces, than this runner has workers."""
    can_split: bool = False
    """Whether --split could be added, to share each file's parts among workers."""


def shares(seconds: Seconds) -> dict[str, float]:
    """Split the predicting threads' time among the stages that they worked in or waited for."""
    encoding, publishing = seconds.get("save", 0.0), seconds.get("storage", 0.0)
    for_save = seconds.get("wait_save", 0.0) * encoding / (encoding + publishing or 1)
    parts = {
        "load": seconds.get("wait_load", 0.0),
        "predict": seconds.get("predict", 0.0),
        "save": for_save,
        "storage": seconds.get("wait_save", 0.0) - for_save + seconds.get("wait_claim", 0.0),
    }
    if waited := sum(seconds.get(name, 0.0) for name in _LIMITS):
        parts["limit"] = waited
    total = sum(parts.values())
    return {stage: part / total for stage, part in parts.items()} if total else {}


def bottleneck(seconds: Seconds) -> str | None:
    parts = shares(seconds)
    return max(parts, key=lambda stage: parts[stage]) if parts else None


def advice(seconds: Seconds, setup: Setup) -> str | None:
    """Return one sentence that gives the bottleneck's share of the time, and the change to try."""
    if (stage := bottleneck(seconds)) is None:
        return None
    share = f"{100 * shares(seconds)[stage]:.0f} % of the time"
    if stage == "limit":
        limit, fix = _LIMITS[max(_LIMITS, key=lambda name: seconds.get(name, 0.0))]
        return f"requests waited {share} for {limit}; {fix}"
    device = "the GPU" if setup.gpus else "the model"
    more = f"try --workers-per-gpu {count}" if (count := _most_workers(setup)) > setup.workers_per_device else ""
    if setup.can_split and not setup.has_work_for_more and setup.spare_cpus >= 1:
        more = "try --split 1000 with a new OUT, so that several workers share a file"
    if stage == "load" and seconds.get("load_cpu", 0.0) < 0.1 * seconds.get("load", 0.0):
        loaders = f"try --loaders {min(128, max(16, 2 * setup.loaders))}, or" if setup.loaders < 128 else "use"
        return f"{device} waited {share} for reading; {loaders} faster storage"
    if stage in ("load", "save"):
        work = "decoding" if stage == "load" else "saving"
        return f"{device} waited {share} for {work}; {_either(more, 'ask for more CPUs')}"
    if stage == "storage":
        fixes = _either("--pack 1000 with a new OUT" if setup.can_pack else "", "--no-fsync" if setup.fsync else "")
        return f"{device} waited {share} for the output folder; try {fixes or 'faster storage'}"
    busy = f"the model ran {share}"
    if setup.throttled:
        return f"{busy}, on a GPU slowed by: {', '.join(setup.throttled)}; check its cooling and power"
    if setup.awaits in ("engine", "endpoint") and not (setup.has_work_for_more or setup.concurrency):
        return None
    if setup.awaits:
        return f"{busy}; {_for_async(seconds, setup, more)}"
    if setup.gpus and setup.utilisation is not None and setup.utilisation < 60:
        return f"{busy}, but the GPU was only {setup.utilisation:.0f} % busy; {more or 'ask for more CPUs'}"
    if not setup.gpus and (fixes := _either(more, "use a GPU" if setup.could_use_gpu else "")):
        return f"{busy}; {'' if more else 'to go faster, '}{fixes}"
    if not setup.has_work_for_more:
        return None
    return f"{busy}; to go faster, run the same command on more {'GPUs' if setup.gpus else 'machines'}"


def _either(*fixes: str) -> str:
    return ", or ".join(filter(None, fixes))


def _most_workers(setup: Setup) -> int:
    """Return the most workers to advise for each device. Each new one needs an idle core, and no engine of its own."""
    if setup.awaits == "engine" or not setup.has_work_for_more:
        return 0
    devices, now = max(1, setup.gpus), setup.workers_per_device
    return round(min(setup.cpus // devices, 4 * now, now + setup.spare_cpus / devices))


def _for_async(seconds: Seconds, setup: Setup, more_workers: str) -> str:
    if seconds.get("loop_cpu", 0.0) > 0.6 * seconds["predict"]:
        fix = more_workers or "run the same command on more machines"
        return f"making the calls keeps a core busy, so {fix}"
    if setup.awaits == "handler":
        calls = setup.concurrency or DEFAULT_CONCURRENCY
        return (
            f"if what it calls can take more than {calls} at once, try --concurrency {min(4 * calls, MOST_CONCURRENCY)}"
        )
    if setup.concurrency:
        return f"if the engine can take more than {setup.concurrency} at once, leave out --concurrency"
    if setup.awaits == "endpoint":
        return "to go faster, run the same command with another engine too"
    return f"to go faster, run the same command on more {'GPUs' if setup.gpus else 'machines'}"
