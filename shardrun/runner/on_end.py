"""`--on-end`: a command that is claimed like an item, and so runs once for each time that the job is completed."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace

from shardrun.config.settings import Settings
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.session import Session
from shardrun.job.sinks.checkpoint_writer import INTERVAL
from shardrun.runner.signals import Signals
from shardrun.summary import Summary
from shardrun.util.logs import log
from shardrun.util.processes import describe_exit

_OF_THIS_RUN = ("SHARDRUN_ON_END", "SHARDRUN_MAX_TIME", "SHARDRUN_NO_WAIT")
"""The command may start the next stage, which must not inherit these."""
_INSIDE = "_SHARDRUN_INSIDE_ON_END"
"""The digest of the command that started this run. A stage that reads the same shardrun.toml must not run it again."""
_LONGEST_PAUSE = 2.0


def has_worked(beat: Beat) -> bool:
    """Whether a runner has left anything new in OUT. One that was killed had not saved its last seconds' rows."""
    unsaved = 0 if beat.state == "ended" else 2 * INTERVAL * beat.rows_per_second
    return bool(beat.done or beat.failed or (beat.rows_done or 0) > unsaved)


def _is_inside(command: str) -> bool:
    return os.environ.get(_INSIDE) == layout.digest(command)


def run_command(command: str, code: int, out: str, is_stopped: Callable[[], object] = lambda: False) -> int:
    """Run the user's shell code, and return its status. OUT reaches it as a variable, never as code."""
    if _is_inside(command):
        return 0
    env = {name: value for name, value in os.environ.items() if name not in _OF_THIS_RUN}
    env |= {"SHARDRUN_EXIT": str(code), "SHARDRUN_OUT": out, _INSIDE: layout.digest(command)}
    if env.get("SHARDRUN_GPUS", "").startswith("idle:"):  # a task's stand-in for its own grant
        del env["SHARDRUN_GPUS"]
    log.info("Running --on-end.")
    with subprocess.Popen(["/bin/bash", "-c", command], stdin=subprocess.DEVNULL, env=env) as shell:
        while shell.poll() is None:
            if is_stopped():
                shell.send_signal(signal.SIGTERM)
            time.sleep(0.05)
    if shell.returncode and not is_stopped():
        log.warning("--on-end %s, and is not tried again.", describe_exit(shell.returncode))
    return shell.returncode


class OnEnd:
    """Each time that it runs leaves a numbered record of the runners so far. A later one's work makes it due again."""

    def __init__(self, session: Session, settings: Settings, deadline: float, signals: Signals) -> None:
        self._session, self._storage, self._settings, self._deadline = session, session.storage, settings, deadline
        self._command = settings.on_end or ""
        self._folder = f"{layout.ON_END}/{layout.digest(self._command)}"
        self._outputs = Outputs(session.storage, session.id)
        self._signals = signals

    def after(self, summary: Summary) -> Summary:
        """Run it, or wait for the runner that does, in case that one dies. The summary tells if this was cut short."""
        if _is_inside(self._command):
            return summary
        claims, pause = self._session.claims_on(self._outputs), 0.0
        with self._signals.caught():
            while not (received := self._signals.received):
                survey = self._outputs.survey(self._folder, fresh=True)
                number = max((int(name) + 1 for name in survey.names if name.isdecimal()), default=0)
                placeholders = survey.claims.get(f"{number:05}", [])
                if number and not placeholders and not self._is_due(number - 1, summary):
                    return summary
                self._session.start_heartbeat()
                key = f"{self._folder}/{number:05}"
                if claim := claims.take_over(key, key, placeholders):
                    try:
                        if self._run(key, summary.exit_code):
                            return summary
                    finally:
                        claims.release(claim)
                elif self._settings.no_wait or time.monotonic() > self._deadline:
                    return replace(summary, stopped_by="--no-wait" if self._settings.no_wait else "--max-time")
                elif placeholders:
                    log.info("Another runner is running --on-end. Waiting for it.", extra={"once": True})
                time.sleep(pause := min(pause + 0.02, _LONGEST_PAUSE))
        log.warning("--on-end was stopped by %s. The same command runs it again.", received.name)
        return replace(summary, exit_code=self._signals.exit_code, stopped_by=received.name)

    def _is_due(self, latest: int, summary: Summary) -> bool:
        record = layout.parse(self._storage.read(f"{self._folder}/{latest:05}")) or {}
        later = set(self._session.peers.listed(fresh=True)).difference(record.get("runners", ()))
        if self._session.id in later and (summary.reused or has_worked(self._session.beat)):
            return True
        beats = (Beat.decode(self._storage.peek(layout.heartbeat(runner))) for runner in later)
        return any(beat and has_worked(beat) for beat in beats)

    def _run(self, key: str, code: int) -> bool:
        """Return False if a signal has cut it short."""
        runners = self._session.peers.listed(fresh=True)  # a runner has a heartbeat before it publishes anything
        status = run_command(self._command, code, self._storage.location, lambda: self._signals.received)
        if status and self._signals.received:
            return False
        record = layout.dump({"exit": code, "status": status, "runners": runners})
        self._storage.put(layout.record_draft(self._session.id), key, record)
        self._outputs.sweep(self._folder, self._outputs.survey(self._folder, fresh=True))
        return True
