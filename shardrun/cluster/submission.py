"""`shardrun submit`: check the job, write its script and queue it."""

import getpass
import os
import shlex
import socket
import time

from shardrun.cluster import queueing
from shardrun.cluster.checks import check_job, uses_the_hub
from shardrun.cluster.records import Order, Submission, new_name, seal
from shardrun.cluster.resources import Resources
from shardrun.cluster.rounds import queue_round
from shardrun.cluster.script import write_script
from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.models.loading import download
from shardrun.storage import is_url, open_input, open_output
from shardrun.util.humanize import counted
from shardrun.util.logs import log

_LOCAL_LOGS = ".shardrun-logs"
_ROUNDS_WITHOUT_NODES = 10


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
    unsealed = new_name()
    script = write_script(scheduler, resources, settings, source, storage.location, logs, unsealed)
    if dry_run:
        if script.secrets:
            log.info("Words that hold secrets are left out: submit passes them as %s.", ", ".join(script.secrets))
        if not os.path.isdir(logs):
            log.info("To queue this script by hand, first run: mkdir -p %s", shlex.quote(logs))
        if resources.until_done:
            log.info("Only a script that submit has queued goes on by itself.")
        return script.text
    order = Order(
        scheduler=scheduler.name,
        site=scheduler.site(),
        host=socket.gethostname(),
        user=getpass.getuser(),
        time=time.time(),
        tasks=resources.array,
        walltime=resources.walltime,
        until_done=resources.until_done,
        logs=logs,
    )
    submission = Submission(storage, seal(unsealed, script.text), order)
    left_out = scheduler.overriding(resources)
    environ = {name: value for name, value in os.environ.items() if name not in left_out} | script.secrets
    job = _queue(submission, resources, os.fsencode(script.text.replace(unsealed, submission.name)), environ)
    _report(submission, job)
    if resources.until_done:
        _queue_ahead(submission, job, resources, environ)
    return job


def _queue(submission: Submission, resources: Resources, script: bytes, environ: dict[str, str]) -> str:
    storage, in_a_bucket = submission.storage, is_url(submission.storage.location)
    storage.verify(f"{submission.script_key}.probe")
    # A scheduler drops a task whose log it cannot open. OUT's storage makes folders that its group can share.
    home = open_output(submission.order.logs) if in_a_bucket else storage
    home.retry(home.raw.draft_path, "log" if in_a_bucket else f"{layout.LOGS}/log")
    submission.create(script)  # before queueing, since a task may start at once
    try:
        job = queueing.submit_script(submission.scheduler, script, environ)
    except queueing.NotQueuedError as error:
        submission.remove()
        raise UsageError(f"{error}\n{queueing.advice(str(error), resources)}") from None
    submission.add_round(job, after=None)
    return job


def _queue_ahead(submission: Submission, job: str, resources: Resources, environ: dict[str, str]) -> None:
    """One round waits behind the one that runs. Where nodes cannot add to them, all the rounds are queued now."""
    wanted = resources.rounds or (2 if submission.scheduler.continues_from_nodes() else _ROUNDS_WITHOUT_NODES)
    if wanted > 2 and not resources.rounds:
        log.info("This site may not let nodes submit jobs, so %d rounds are queued now. --rounds sets that.", wanted)
    for queued in range(1, wanted):
        if submission.look().ending:
            return
        try:
            job = queue_round(submission, job, environ)
        except UsageError as error:
            log.warning("Only %s could be queued now, so a task must add any more. %s", counted(queued, "round"), error)
            return
    log.info("Another round follows each one, until the job is complete or a round finishes nothing.")


def _report(submission: Submission, job: str) -> None:
    scheduler, out = submission.scheduler, submission.storage.location
    aside = "  (a scheduler cannot write to a bucket)" if is_url(out) else ""
    abrupt = "  (kills at once; finished results are kept)" if scheduler.cancel_kills else ""
    log.info("Submitted %s to %s as job %s.", counted(submission.order.tasks, "task"), scheduler.title, job)
    log.info("  Progress: shardrun status --watch %s", shlex.quote(out))
    log.info("  Cancel:   shardrun cancel %s%s", shlex.quote(out), abrupt)
    log.info("  Logs:     %s%s", shlex.quote(submission.order.logs), aside)
    log.info("  Script:   %s", shlex.quote(f"{out}/{submission.script_key}"))
