"""Say how other machines can join a call's job."""

import os
import shlex
from dataclasses import replace

from shardrun.cluster.arguments import flags, toml_options
from shardrun.config.settings import Settings
from shardrun.mapping.job_folder import JobFolder
from shardrun.storage import without_secrets

_OF_THIS_RUNNER = ("reuse", "recompute", "gpus", "workers_per_gpu", "limit", "max_time", "debug", "verbose")


def live_objects(settings: Settings) -> list[object]:
    """Return the functions, classes and handlers that were given themselves, and not by name."""
    return [each for each in vars(settings).values() if callable(each) or hasattr(each, "predict")]


def how_to_join(settings: Settings, job: JobFolder) -> str:
    """Give a command if one can say it all: it cannot name a notebook's function, and must not show a secret."""
    shared = replace(settings, **{name: getattr(Settings(), name) for name in _OF_THIS_RUNNER})
    places = [place.removeprefix(os.getcwd() + "/") for place in (job.source, job.out)]
    words = ["shardrun", *flags(shared), *places, *(("--", *settings.command) if settings.command else ())]
    if live_objects(settings) or toml_options(shared) or without_secrets(words) != words:
        same = f"Other machines that see {os.getcwd()} can join by making the same call there, on the same rows."
        return same if job.is_found_again else ""
    return f"Other machines that see this folder can join with: cd {shlex.quote(os.getcwd())} && {shlex.join(words)}"
