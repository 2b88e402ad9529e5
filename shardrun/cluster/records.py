"""What `submit` has queued and how each of its tasks ended, as files in OUT."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from shardrun.cluster.schedulers import JOB_ID, SCHEDULERS, TaskId, job_number
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage, is_url, without_secrets

_TASK = re.compile(r"(?:task|ended)-(\d+)\.(\d+)")
_FIRST = "0"
"""The number of the round before the first."""
_LOG_LINES, _LOG_BYTES = 5, 2000


class _Record:
    @classmethod
    def decode(cls, data: bytes | None) -> Self | None:
        known: Any = cls
        try:
            return cls(**{each.name: (layout.parse(data) or {})[each.name] for each in fields(known)})
        except KeyError:
            return None


@dataclass(frozen=True)
class Order(_Record):
    """What was submitted, where and by whom."""

    scheduler: str
    site: str
    host: str
    user: str
    time: float
    tasks: int
    walltime: int | None
    until_done: bool
    logs: str


@dataclass(frozen=True)
class TaskRecord(_Record):
    state: str
    """One of "running", "ended", "failed" and, for a task that has requeued itself, "queued"."""
    time: float
    exit_code: int | None = None
    error: str = ""


@dataclass(frozen=True)
class Ending(_Record):
    """Why a submission's queued tasks have nothing left to do."""

    outcome: str
    """One of "complete", "given up" and "cancelled"."""
    reason: str = ""
    is_dequeued: bool = False
    """Whether the scheduler has removed those tasks."""


def _name(kind: str, task: TaskId) -> str:
    return f"{kind}-{task.job}.{task.number}"


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def seal(name: str, script: str) -> str:
    """Add the digest of a script, which holds `name`, to that name. A task can then tell whether OUT's copy is true."""
    return f"{name}-{layout.digest(script)}"


class Submission:
    """One `submit`. Each of its *rounds* is an array that starts when the one before has ended."""

    def __init__(self, storage: RetryingStorage, name: str, order: Order) -> None:
        self.storage, self.name, self.order = storage, name, order
        self.scheduler = SCHEDULERS[order.scheduler]
        self.script_key = f"{layout.SCRIPTS}/{name}.sh"
        self._folder = f"{layout.SUBMISSIONS}/{name}"

    @classmethod
    def open(cls, storage: RetryingStorage, name: str) -> Self | None:
        order = Order.decode(storage.read(f"{layout.SUBMISSIONS}/{name}/order"))
        return cls(storage, name, order) if order and order.scheduler in SCHEDULERS else None

    @classmethod
    def all(cls, storage: RetryingStorage) -> list[Self]:
        found = storage.map(lambda name: cls.open(storage, name), storage.list(layout.SUBMISSIONS).folders)
        return sorted(filter(None, found), key=lambda each: each.order.time)

    def create(self, script: bytes) -> None:
        self.storage.create(self.script_key, script)
        self._write("order", asdict(self.order))

    def remove(self) -> None:
        self.storage.remove_tree(self._folder)
        self.storage.remove(self.script_key)

    def script(self) -> bytes | None:
        """Return the script as it was submitted, or None if its copy has been changed."""
        data, unsealed = self.storage.read(self.script_key), self.name.rpartition("-")[0]
        return data if seal(unsealed, os.fsdecode(data or b"").replace(self.name, unsealed)) == self.name else None

    def has_been_completed(self) -> bool:
        """Whether the job has been marked complete since this was submitted, by the clock of OUT."""
        mark, order = self.storage.info(layout.COMPLETE), self.storage.info(f"{self._folder}/order")
        return bool(mark and order and mark.modified >= order.modified)

    def look(self, fresh: bool = False) -> "History":
        return History(self, self.storage.list(self._folder, fresh).files)

    def read(self, name: str) -> bytes | None:
        return self.storage.read(f"{self._folder}/{name}")

    def claim(self, what: str) -> bool:
        return self.storage.create(f"{self._folder}/.{what}.claim", f"{new_name()}\n".encode())

    def add_round(self, job: str, after: str | None) -> bool:
        return self._write(f"after-{after or _FIRST}", {"job": job})

    def note(self, task: TaskId, record: TaskRecord) -> None:
        """The record's name tells whether the task is over, so that one listing shows which are."""
        ended = _name("ended", task)
        self._write(ended if record.state in ("ended", "failed") else _name("task", task), asdict(record), replace=True)
        if record.state == "running":  # a scheduler may start a task again
            self.storage.remove(f"{self._folder}/{ended}")

    def end(self, ending: Ending, replace: bool = False) -> bool:
        """Return whether this is the first ending."""
        return self._write("end", asdict(ending), replace)

    def tasks_of(self, job: str) -> list[TaskId]:
        first = self.scheduler.first_index
        return [TaskId(job_number(job), number) for number in range(first, first + self.order.tasks)]

    def log(self, task: TaskId) -> str:
        folder = self.order.logs if is_url(self.storage.location) else f"{self.storage.location}/{layout.LOGS}"
        return f"{folder}/{self.scheduler.name}-{task.job}.{task.number}.log"

    def last_words(self, task: TaskId) -> str:
        """Return the end of a task's log, if it can be read from here."""
        try:
            with Path(self.log(task)).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
                lines = file.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
                return "\n".join(without_secrets(lines))  # OUT may be more public than a log
        except OSError:
            return ""

    def _write(self, name: str, record: dict[str, Any], replace: bool = False) -> bool:
        key = f"{self._folder}/{name}"
        return self.storage.put(f"{self._folder}/.{new_name()}", key, layout.dump(record), replace)


class History:
    """What one listing shows of a submission. Each record is read when it is first needed."""

    def __init__(self, submission: Submission, names: list[str]) -> None:
        self._submission, self._names = submission, set(names)
        self.started = {TaskId(found[1], int(found[2])) for found in map(_TASK.fullmatch, names) if found}

    @cached_property
    def rounds(self) -> list[str]:
        """The jobs' ids, in order."""
        return list(self._rounds())

    @cached_property
    def ending(self) -> Ending | None:
        return Ending.decode(self._submission.read("end")) if "end" in self._names else None

    def has_round_after(self, job: str) -> bool:
        return f"after-{job}" in self._names

    def record(self, task: TaskId) -> TaskRecord | None:
        name = _name("ended" if self.is_over(task) else "task", task)
        return TaskRecord.decode(self._submission.read(name)) if name in self._names else None

    def is_over(self, task: TaskId) -> bool:
        return _name("ended", task) in self._names

    def has_begun(self, task: TaskId) -> bool:
        return bool((record := self.record(task)) and record.state != "queued")

    def _rounds(self) -> Iterator[str]:
        job, left = _FIRST, set(self._names)
        while (name := f"after-{job_number(job)}") in left:
            left.remove(name)
            job = str((layout.parse(self._submission.read(name)) or {}).get("job"))
            if not re.fullmatch(JOB_ID, job):  # it becomes a word of a scheduler's command
                return
            yield job
