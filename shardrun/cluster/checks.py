"""Pre-flight checks on the login node, for what would otherwise stop every task hours later. Nothing is written."""

import shutil
import time
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec

from shardrun.cluster.activation import refuse_another_python
from shardrun.cluster.resources import Resources
from shardrun.cluster.shell import check_syntax
from shardrun.config.model import read_model
from shardrun.config.settings import DEFAULT_STALE_AFTER, Settings
from shardrun.devices import parse_gpus
from shardrun.errors import UsageError
from shardrun.inputs.root import open_root
from shardrun.job.kind import Job, has_results, shape_of
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.session import Session
from shardrun.models.llm.engines import EngineCommand
from shardrun.models.spec import ModelSpec, parse_model
from shardrun.runner import run_manifest
from shardrun.runner.discovery import Discovery
from shardrun.storage import RetryingStorage
from shardrun.util.logs import log

_STREAMS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")


def agree_on_gpus(settings: Settings, resources: Resources, count_was_typed: bool) -> tuple[Settings, Resources]:
    """A task that asks for no GPU uses none, and one that uses none asks for none."""
    kind = "none" if settings.endpoint else None if settings.gpus is None else parse_gpus(settings.gpus).kind
    if (size := settings.gpus_per_worker or 1) > 1:
        resources = resources if count_was_typed else replace(resources, gpus_per_task=size)
        if kind == "none" or not resources.gpus_per_task or resources.gpus_per_task % size:
            raise UsageError(f"With --gpus-per-worker {size}, each task needs {size} GPUs, or a multiple of that.")
    if kind == "named" and resources.gpus_per_task:
        log.warning(
            "--gpus %s says which GPUs, not how many, and a task that is given others will fail.\n"
            "To ask for a number of them, leave it out and use --gpus-per-task.",
            settings.gpus,
        )
    uses_none = kind == "none"
    if uses_none and not count_was_typed:
        resources = replace(resources, gpus_per_task=0)
    elif uses_none and resources.gpus_per_task:
        log.warning(
            "Each task asks for a GPU, which %s will leave unused.",
            (settings.endpoint and "--endpoint") or "--gpus none",
        )
    elif settings.gpus is None and not resources.gpus_per_task:
        settings, uses_none = replace(settings, gpus="none"), True
    if uses_none and settings.require_gpu:
        raise UsageError("--require-gpu does not go with --gpus-per-task 0 or --gpus none.")
    return settings, resources


def check_job(source: str, storage: RetryingStorage, settings: Settings, resources: Resources) -> ModelSpec:
    """Check the settings, the model's path, IN and OUT as a runner would, and return the model."""
    if settings.debug:
        raise UsageError("--debug needs a terminal, and a task has none. Run it in an interactive job.")
    if settings.files and (settings.files == "-" or settings.files.startswith(_STREAMS)):
        raise UsageError(f"--files {settings.files} is a stream, which no task can read. Save the list as a file.")
    for flag, code in (("--on-end", settings.on_end), *(("--setup", each) for each in resources.setup)):
        if code:
            check_syntax(flag, code)
    if resources.rounds and not resources.until_done:
        raise UsageError("--rounds needs --until-done.")
    if resources.until_done and (settings.sample or settings.limit):
        raise UsageError("--until-done does the whole job, so it does not go with --sample or --limit.")
    if resources.until_done and settings.follow:
        raise UsageError(
            "--until-done does not go with --follow, since a round that only waits for inputs would end it.\n"
            "Submit this stage from the --on-end of the one before."
        )
    Job(storage, Manifest(shape_of(settings, "", None), {}))  # it refuses what this storage cannot do
    if not (settings.command or str(settings.model).startswith("llm:")):  # those may have a Python of their own
        refuse_another_python(resources.setup)
    spec = _model(settings, resources)
    session = Session(
        storage,
        new_runner_id(),
        DEFAULT_STALE_AFTER,
        settings.accept_change,
        lambda error: None,
        partial(has_results, storage),
        settings.recompute,
    )
    if resources.after or settings.follow:
        _warn_if_missing(source)
    else:
        discovery = Discovery(source, settings, session, spec)
        while not discovery.has_candidates():
            time.sleep(0.01)
    recorded = Manifest.read(storage)
    if recorded or settings.reuse:
        own = run_manifest.before_loading(settings, spec, source, recorded, storage.location)
        if recorded:
            session.registration.agrees(recorded, own)
        if not resources.after:  # or the other job may yet be made
            run_manifest.reusable(settings, spec, own, storage)
    return spec


def _model(settings: Settings, resources: Resources) -> ModelSpec:
    command = settings.command
    if command and resources.setup and "/" not in command[0] and not shutil.which(command[0]):
        log.warning("The command %r is not found here, so --setup must provide it.", command[0])
        return replace(parse_model(None, settings.task, settings.option, ["/bin/sh"]), command=command)
    spec = read_model(settings)
    if spec.is_served and not (settings.endpoint or resources.setup):
        EngineCommand.find(settings.serve)
    if spec.kind == "module" and not resources.setup:
        package = spec.target.partition(".")[0]  # looking deeper would import it
        if not (package and (PathFinder.find_spec(package, list(spec.search_path)) or find_spec(package))):
            raise UsageError(
                f"--model {settings.model}: there is no module {package!r}.\nInstall it, or set PYTHONPATH."
            )
    return spec


def uses_the_hub(spec: ModelSpec, settings: Settings) -> bool:
    """False for an engine that has weights of its own, whatever the model is called."""
    command = EngineCommand.parse(settings.serve) if settings.serve else None
    return not settings.endpoint and bool(command is None or command.known or spec.target in command.words)


def _warn_if_missing(source: str) -> None:
    try:
        open_root(source)
    except UsageError as error:
        log.warning("%s Going on, since another job may yet make it.", error)
