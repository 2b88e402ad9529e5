"""The job script: the directives, the submitter's environment and working directory, then `exec` of the runner."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shardrun._version import __version__
from shardrun.cluster import NOT_NEEDED, SUBMISSION_VARIABLE, arguments
from shardrun.cluster.resources import Resources
from shardrun.cluster.schedulers import Request, Scheduler
from shardrun.cluster.shell import Words, quote
from shardrun.config.settings import Settings
from shardrun.devices.limits import user_sets_threads

_WAITING_TASKS = 3
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
"""Schedulers pass on the rest of the environment, but reset or withhold these."""


@dataclass(frozen=True)
class Script:
    text: str
    secrets: dict[str, str]
    """Variables that the script reads, whose values are kept out of its text."""


def write_script(
    scheduler: Scheduler, resources: Resources, settings: Settings, source: str, out: str, logs: str, name: str
) -> Script:
    """`name` is the submission's."""
    words = Words()
    shares_gpus = (settings.workers_per_gpu or 1) > 1
    request = Request(resources, logs if re.fullmatch(r"[\w./+-]+", logs) else None, shares_gpus)
    parts = (
        _header(scheduler, request),
        _log(scheduler, logs),
        _environment(),
        _record(out, name, settings, words),
        _setup(resources, words),
        _gpus(scheduler, resources, settings),
        _waiting(scheduler, resources),
        _time_left(resources, settings),
        _runner(replace(settings, max_time=None) if resources.walltime else settings, source, out, name, words),
    )
    return Script("\n\n".join(filter(None, map("\n".join, parts))) + "\n", words.secrets)


def _header(scheduler: Scheduler, request: Request) -> Iterator[str]:
    yield "#!/bin/bash"
    # The user's directives come last, so that they override ours.
    own = (line.removeprefix(scheduler.prefix).lstrip() for line in request.resources.directive)
    after = [scheduler.dependency(request.resources.after)] if request.resources.after else []
    yield from (f"{scheduler.prefix} {line}" for line in (*scheduler.directives(request), *after, *own))
    yield f"# Written by shardrun {__version__}."


def _log(scheduler: Scheduler, logs: str) -> Iterator[str]:
    """The script opens its own log: a directive cannot quote a path, and PBS shows its log only at the end."""
    mask = os.umask(0o077)
    os.umask(mask)
    yield "SECONDS=0"
    yield f"umask {mask:03o}"
    job, task = f"${{{scheduler.job_variable}%%[!0-9]*}}", f"${{{scheduler.index_variable}:-{scheduler.first_index}}}"
    yield f'exec >>{quote(logs)}/"{scheduler.name}-{job}.{task}.log" 2>&1'


def _environment() -> Iterator[str]:
    yield from (f"export {name}={quote(os.environ[name])}" for name in _SEARCH_PATHS if name in os.environ)
    if user_sets_threads():  # OpenPBS overwrites it
        yield f"export OMP_NUM_THREADS={quote(os.environ['OMP_NUM_THREADS'])}"
    yield "# The settings are all below, as they were when this was submitted."
    yield 'unset "${!SHARDRUN_@}"'
    yield _enter()


def _enter() -> str:
    return f"cd {quote(os.getcwd())} || exit 2"


def _record(out: str, name: str, settings: Settings, words: Words) -> Iterator[str]:
    """This comes before --setup, since the next round is queued with the environment that this task was given."""
    yield "# Record this task for `shardrun status`, and leave if it is not needed. The runner records its own end."
    yield f"record=({_python()} -m shardrun.cli.task {words(out, name, settings.on_end or '')})"
    yield f'"${{record[@]}}" begin; [ $? != {NOT_NEEDED} ] || exit 0'
    yield """trap 'exec "${record[@]}" $?' EXIT"""


def _setup(resources: Resources, words: Words) -> Iterator[str]:
    for command in resources.setup:
        # Never the command's own status: to Grid Engine, 99 and 100 mean "run it again".
        yield f'eval {words(command)} || {{ echo "Error: --setup ended with status $?."; exit 2; }}'
    if resources.setup:
        yield _enter()


def _gpus(scheduler: Scheduler, resources: Resources, settings: Settings) -> Iterator[str]:
    if resources.gpus_per_task and settings.gpus is None and scheduler.gpu_variables:
        named = "".join(f"${{{name}+x}}" for name in (*scheduler.gpu_variables, "SHARDRUN_GPUS"))
        yield "# Where GPUs are counted but not named, take as many idle ones as were asked for."
        yield f'[ -n "{named}" ] || export SHARDRUN_GPUS=idle:{resources.gpus_per_task}'


def _waiting(scheduler: Scheduler, resources: Resources) -> Iterator[str]:
    if resources.array > _WAITING_TASKS:
        first_to_wait = scheduler.first_index + resources.array - _WAITING_TASKS
        yield "# The last tasks stay to the end, in case another dies. The rest leave when nothing is left to claim."
        yield f'[ "${{{scheduler.index_variable}:-{first_to_wait}}}" -ge {first_to_wait} ] || export SHARDRUN_NO_WAIT=1'


def _time_left(resources: Resources, settings: Settings) -> Iterator[str]:
    if resources.working_time:
        yield "# Stop cleanly before the walltime."
        yield f"export SHARDRUN_MAX_TIME=$(({resources.working_time} - SECONDS))"
        yield '[ "$SHARDRUN_MAX_TIME" -gt 0 ] || { echo "Error: --setup took all of the --walltime."; exit 75; }'
        if settings.max_time:
            yield f'[ "$SHARDRUN_MAX_TIME" -le {int(settings.max_time)} ] || SHARDRUN_MAX_TIME={settings.max_time}'


def _python() -> str:
    """-P keeps the user's own files, a random.py say, from shadowing modules."""
    from_here = Path(__file__).parents[2] == Path.cwd()
    return quote(sys.executable) + ("" if from_here else " -P")


def _runner(settings: Settings, source: str, out: str, name: str, words: Words) -> Iterator[str]:
    """`exec`, because a scheduler's warning signal goes to the script's own process, and would kill a shell."""
    lines = [f"{SUBMISSION_VARIABLE}={name} exec {_python()} -m shardrun run"]
    # Naming a file, even an empty one, keeps the task from reading a shardrun.toml that has changed since.
    table = arguments.toml_options(settings)
    lines.append(f"--config=/dev/stdin <<<{words(table)}" if table else "--config=/dev/null")
    lines += map(words, (*arguments.flags(settings), source, out))
    if settings.command:
        lines.append(words("--", *settings.command))
    yield " \\\n    ".join(lines)
