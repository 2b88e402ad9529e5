"""`shardrun submit`: check the job, write its script and queue it."""

import os
import shlex
import time

from shardrun.cluster import queueing
from shardrun.cluster.checks import check_job, uses_the_hub
from shardrun.cluster.resources import Resources
from shardrun.cluster.schedulers import SCHEDULERS, Scheduler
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


class Submission:
    def __init__(self, source: str, out: str, settings: Settings, resources: Resources) -> None:
        self._storage = open_output(out)
        # Absolute, so that neither is mistaken for a flag. A URL stays as typed: its `location` has lost its password.
        self._source = source if is_url(source) else open_input(source).location
        self._settings = settings
        self._resources = resources
        self._in_a_bucket = is_url(self._storage.location)
        self._logs = os.path.abspath(_LOCAL_LOGS) if self._in_a_bucket else f"{self._storage.location}/{layout.LOGS}"

    def rehearse(self, name: str | None) -> str:
        """--dry-run: return the script, without writing or downloading anything."""
        check_job(self._source, self._storage, self._settings, self._resources)
        scheduler = SCHEDULERS[name] if name else queueing.find_scheduler()
        if scheduler is None:
            log.info("No scheduler was found, so this script is for Slurm. --scheduler names another.")
        script = self._script(scheduler or SCHEDULERS["slurm"])
        if script.secrets:
            log.info("Words that hold secrets are left out: submit passes them as %s.", ", ".join(script.secrets))
        if not os.path.isdir(self._logs):
            log.info("To queue this script by hand, first run: mkdir -p %s", shlex.quote(self._logs))
        return script.text

    def queue(self, name: str | None) -> str:
        """Return the new job's id."""
        scheduler = queueing.require_scheduler(name)
        model = check_job(self._source, self._storage, self._settings, self._resources)
        if uses_the_hub(model, self._settings):
            download(model)
        script = self._script(scheduler)
        data = os.fsencode(script.text)
        copy = f"{_SCRIPTS}/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.sh"
        self._storage.verify(f"{copy}.probe")
        self._make_log_folder()
        self._storage.create(copy, data)  # before queueing, as the proof that OUT can be written
        try:
            job = queueing.submit_script(scheduler, self._resources, data, script.secrets)
        except UsageError as error:
            if not isinstance(error, queueing.UnknownJobError):
                self._storage.remove(copy)
            raise
        self._log_submitted(scheduler, job, copy)
        return job

    def _script(self, scheduler: Scheduler) -> Script:
        if self._resources.gpus_per_task and not self._resources.cpus_per_task:
            log.info("A task usually gets one CPU, too few to feed a GPU. --cpus-per-task asks for more.")
        out = self._storage.location
        return write_script(scheduler, self._resources, self._settings, self._source, out, self._logs)

    def _make_log_folder(self) -> None:
        """A scheduler drops a task whose log it cannot open. OUT's storage makes folders that its group can share."""
        home: RetryingStorage = open_output(self._logs) if self._in_a_bucket else self._storage
        home.retry(home.raw.draft_path, "log" if self._in_a_bucket else f"{layout.LOGS}/log")

    def _log_submitted(self, scheduler: Scheduler, job: str, copy: str) -> None:
        out, quoted = self._storage.location, shlex.quote(job)
        aside = "  (a scheduler cannot write to a bucket)" if self._in_a_bucket else ""
        abrupt = "  (kills at once; finished results are kept)" if scheduler.cancel_kills else ""
        log.info("Submitted %s to %s as job %s.", counted(self._resources.array, "task"), scheduler.title, job)
        log.info("  Progress: shardrun status --watch %s", shlex.quote(out))
        log.info("  Queue:    %s %s", scheduler.watch, quoted)
        log.info("  Cancel:   %s %s%s", scheduler.cancel, quoted, abrupt)
        log.info("  Logs:     %s%s", shlex.quote(self._logs), aside)
        log.info("  Script:   %s", shlex.quote(f"{out}/{copy}"))
