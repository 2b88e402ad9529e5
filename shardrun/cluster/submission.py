"""`shardrun submit`: check the job, write its script and queue it."""

import os
import shlex
import time

from shardrun.cluster import queueing
from shardrun.cluster.checks import check_job, uses_the_hub
from shardrun.cluster.resources import Resources
from shardrun.cluster.schedulers import Scheduler
from shardrun.cluster.script import Script, write_script
from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.models.loading import download
from shardrun.storage import RetryingStorage, is_url, open_input, open_output
from shardrun.util.humanize import counted
from shardrun.util.logs import log

_SCRIPTS = f"{layout.HOME}/scripts"
_LOCAL_LOGS = ".shardrun-logs"


def submit_job(source: str, out: str, settings: Settings, resources: Resources, name: str | None, dry_run: bool) -> str:
    """Queue the job and return its id. With `dry_run`, return the script, and write and download nothing."""
    storage = open_output(out)
    # Absolute, so that it is not mistaken for a flag. A URL stays as typed: its `location` has lost its password.
    source = source if is_url(source) else open_input(source).location
    logs = os.path.abspath(_LOCAL_LOGS) if is_url(storage.location) else f"{storage.location}/{layout.LOGS}"
    scheduler = queueing.choose_scheduler(name, dry_run)
    model = check_job(source, storage, settings, resources)
    if not dry_run and uses_the_hub(model, settings):
        download(model)
    if resources.gpus_per_task and not resources.cpus_per_task:
        log.info("A task usually gets one CPU, too few to feed a GPU. --cpus-per-task asks for more.")
    script = write_script(scheduler, resources, settings, source, storage.location, logs)
    if not dry_run:
        return _queue(scheduler, resources, script, storage, logs)
    if script.secrets:
        log.info("Words that hold secrets are left out: submit passes them as %s.", ", ".join(script.secrets))
    if not os.path.isdir(logs):
        log.info("To queue this script by hand, first run: mkdir -p %s", shlex.quote(logs))
    return script.text


def _queue(scheduler: Scheduler, resources: Resources, script: Script, storage: RetryingStorage, logs: str) -> str:
    data, in_a_bucket = os.fsencode(script.text), is_url(storage.location)
    copy = f"{_SCRIPTS}/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.sh"
    storage.verify(f"{copy}.probe")
    # A scheduler drops a task whose log it cannot open. OUT's storage makes folders that its group can share.
    home = open_output(logs) if in_a_bucket else storage
    home.retry(home.raw.draft_path, "log" if in_a_bucket else f"{layout.LOGS}/log")
    storage.create(copy, data)  # before queueing, as the proof that OUT can be written
    try:
        reply = queueing.submit_script(scheduler, resources, data, script.secrets)
    except UsageError:
        storage.remove(copy)
        raise
    job = queueing.job_id(scheduler, reply)  # if it finds none, the job may still be queued, so the copy stays
    aside = "  (a scheduler cannot write to a bucket)" if in_a_bucket else ""
    abrupt = "  (kills at once; finished results are kept)" if scheduler.cancel_kills else ""
    log.info("Submitted %s to %s as job %s.", counted(resources.array, "task"), scheduler.title, job)
    log.info("  Progress: shardrun status --watch %s", shlex.quote(storage.location))
    log.info("  Queue:    %s %s", scheduler.watch, shlex.quote(job))
    log.info("  Cancel:   %s %s%s", scheduler.cancel, shlex.quote(job), abrupt)
    log.info("  Logs:     %s%s", shlex.quote(logs), aside)
    log.info("  Script:   %s", shlex.quote(f"{storage.location}/{copy}"))
    return job
