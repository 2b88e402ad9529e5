"""When `status --watch` ends, and with which exit code."""

from typing import Any

from shardrun.errors import UnfinishedError

_BETWEEN_BEATS = 12.0


class Watch:
    def __init__(self, patience: float) -> None:
        """`patience` is how long a runner's start or end may take to show in OUT."""
        self._patience = patience
        self._quiet_since: float | None = None
        self._silences: dict[str, float] = {}

    def exit_code(self, status: dict[str, Any], now: float) -> int | None:
        """Return None while more can happen."""
        submissions = status["submissions"]
        # A job that was complete before a submission may have new inputs, which only its tasks will see.
        if status["complete"] and (not submissions or submissions[-1]["checked"]):
            return int(bool(status["failed"] or status["failed_rows"]))
        # A runner that only seems stale, since this machine's clock is wrong, still beats.
        silences = {each["id"]: each["silent_seconds"] for each in status["runners"] if each["state"] == "stale"}
        has_beaten = any(seconds < self._silences.get(runner, 0) for runner, seconds in silences.items())
        self._silences = silences
        is_alive = any(each["state"] in ("running", "waiting") for each in status["runners"])
        if has_beaten or is_alive or any(each["active"] for each in submissions):
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = now
        elif now - self._quiet_since >= max(self._patience, _BETWEEN_BEATS * bool(silences)):
            return UnfinishedError.exit_code
        return None
