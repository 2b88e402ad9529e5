"""Each scheduler's commands, variables and directives for a job array."""

import math
import os
import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardrun.cluster.resources import Resources
from shardrun.util.logs import log

JOB_ID = r"\d+(?:\[\])?(?:\.[\w.@-]+)?"

_LITTLE_DATA = 4096
"""Mebibytes. ResNet-18 in torch does not load under an RLIMIT_DATA of 1 GiB, even on a CPU."""


@dataclass(frozen=True)
class Request:
    resources: Resources
    logs: str | None
    """The folder for the scheduler's own log, or None if a directive cannot hold its name."""
    shares_gpus: bool = False


class TaskId(NamedTuple):
    job: str
    """The number with which the job's id begins."""
    number: int


Queue = dict[TaskId, str]
"""The tasks that a scheduler still has, each "queued", "running" or, if it could not be started, "failed"."""


class Scheduler(ABC):
    name: str
    title: str
    command: tuple[str, ...] = ("qsub",)
    """Takes the script on its standard input."""
    prefix: str = "#PBS"
    reply: str = f"({JOB_ID})"
    """The line that holds the new job's id."""
    watch: str = "qstat"
    cancel: str = "qdel"
    cancel_kills: bool = False
    """Whether a task that is cancelled usually has no time to stop cleanly."""
    job_variable: str = "PBS_JOBID"
    index_variable: str
    first_index: int = 0
    gpu_variables: tuple[str, ...] = ()
    """For a scheduler that may grant GPUs without saying which: the variables that name them, if it does."""

    @abstractmethod
    def directives(self, request: Request) -> Iterator[str]: ...

    @abstractmethod
    def dependency(self, jobs: Sequence[str]) -> str:
        """Return the directive to wait for these jobs, however they end: a task at its walltime exits with 75."""

    @abstractmethod
    def site(self) -> str:
        """Name the cluster that this machine's commands speak to, since another has other jobs with the same ids."""

    @abstractmethod
    def queue(self, jobs: Sequence[str], user: str) -> Queue | None:
        """Ask about these jobs of this user, in one call. Return None if there is no answer."""

    @abstractmethod
    def task_id(self, job: str, number: int) -> str: ...

    def continues_from_nodes(self) -> bool:
        """Whether a task can be expected to submit a job, or else to `requeue` itself."""
        return True

    def requeue(self, task: TaskId) -> int | None:
        """Have this running task started again. Return the status to exit with, or None if it cannot be done."""
        return None

    def will_restart(self, task: TaskId) -> bool:
        """Whether the scheduler is stopping this task only to start it again, as when it is preempted."""
        return False

    def overriding(self, resources: Resources) -> set[str]:
        """Return the environment variables that would override these directives."""
        return set()


class Slurm(Scheduler):
    name, title = "slurm", "Slurm"
    command = ("sbatch", "--parsable")
    prefix = "#SBATCH"
    reply = r"(\d+)(?:;\S+)?"
    watch, cancel = "squeue", "scancel"
    job_variable, index_variable = "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"

    def directives(self, request: Request) -> Iterator[str]:
        wanted = request.resources
        yield from ("--job-name=shardrun", f"--array=0-{wanted.array - 1}", "--nodes=1", "--ntasks=1", "--export=ALL")
        yield f"--output={request.logs}/slurm-%A.%a.log" if request.logs else "--output=/dev/null"
        yield "--open-mode=append"
        yield from _given(
            ("--time={}", wanted.clock),
            ("--gres=gpu:{}", wanted.gpus_per_task),
            ("--cpus-per-task={}", wanted.cpus_per_task),
            ("--mem={}M", wanted.memory),
            ("--partition={}", wanted.queue),
            ("--account={}", wanted.account),
            ("--requeue", wanted.until_done),
        )

    def dependency(self, jobs: Sequence[str]) -> str:
        return f"--dependency=afterany:{':'.join(jobs)}"

    def site(self) -> str:
        return _first(r"^ClusterName\s*= *(.+)", query("scontrol", "show", "config").stdout)

    def queue(self, jobs: Sequence[str], user: str) -> Queue | None:
        reply = query("squeue", "--noheader", "--all", "--array", f"--user={user}", "--format=%F %K %t")
        rows = re.findall(r"(?m)^(\d+) (\d+) (\w+)$", reply.stdout)
        found = {TaskId(job, int(number)): "running" if state == "R" else "queued" for job, number, state in rows}
        return None if reply.returncode else found

    def task_id(self, job: str, number: int) -> str:
        return f"{job}_{number}"

    def requeue(self, task: TaskId) -> int | None:
        return None if query("scontrol", "requeue", self.task_id(*task)).returncode else 0

    def will_restart(self, task: TaskId) -> bool:
        restarts = _first(r"\bRestarts=(\d+)", query("scontrol", "show", "job", self.task_id(*task)).stdout)
        return int(restarts or 0) > int(os.environ.get("SLURM_RESTART_COUNT") or 0)

    def overriding(self, resources: Resources) -> set[str]:
        return {"SBATCH_ARRAY_INX", "SBATCH_EXPORT", "SBATCH_OUTPUT", "SBATCH_OPEN_MODE"}.union(
            _given(
                ("SBATCH_TIMELIMIT", resources.walltime),
                ("SBATCH_MEM_PER_NODE", resources.memory),
                ("SBATCH_PARTITION", resources.queue),
                ("SBATCH_ACCOUNT", resources.account),
            )
        )


class _PbsFamily(Scheduler):
    """Only an operator may requeue a task here."""

    node_submit: str
    """The server's setting that lets any node submit."""

    def site(self) -> str:
        return _first(r"^Server: *(.+)", query("qstat", "-B", "-f").stdout)

    def queue(self, jobs: Sequence[str], user: str) -> Queue | None:
        reply = query("qstat", "-t", *jobs)
        if reply.returncode and not re.fullmatch(r"(?i)(.*(unknown job id|job has finished).*\s*)+", reply.stderr):
            return None
        rows = re.findall(r"(?m)^(\d+)(?:\[(\d+)\])?(?:\.\S*)? .* ([^CFX\s]) +\S+ *$", reply.stdout)
        return {TaskId(job, int(number or 0)): "running" if state == "R" else "queued" for job, number, state in rows}

    def task_id(self, job: str, number: int) -> str:
        return job.replace("[]", f"[{number}]")

    def continues_from_nodes(self) -> bool:
        return f"{self.node_submit} = True" in query("qstat", "-B", "-f").stdout

    def _common(self, request: Request) -> Iterator[str]:
        wanted = request.resources
        yield from ("-N shardrun", "-S /bin/bash", "-V", "-j oe")
        yield f"-o {request.logs}/" if request.logs else "-o /dev/null"
        yield from _given(("-l walltime={}", wanted.clock), ("-q {}", wanted.queue), ("-A {}", wanted.account))


class Torque(_PbsFamily):
    name, title = "torque", "Torque"
    node_submit = "allow_node_submit"
    index_variable = "PBS_ARRAYID"
    cancel_kills = True  # the login shell above the script dies on TERM, and Torque then kills all that is left

    def directives(self, request: Request) -> Iterator[str]:
        wanted = request.resources
        yield from self._common(request)
        yield f"-t 0-{wanted.array - 1}"
        # Torque puts a GPU in exclusive mode unless told otherwise, and that admits one process.
        gpus = ":gpus={}:shared" if request.shares_gpus else ":gpus={}"
        yield "-l nodes=1" + "".join(_given((":ppn={}", wanted.cpus_per_task), (gpus, wanted.gpus_per_task)))
        if wanted.memory and wanted.memory < _LITTLE_DATA:
            log.warning(
                "On Torque, --memory also limits what a process may reserve, used or not, and torch alone reserves "
                "about 1 GiB. If the model does not load, ask for more."
            )
        yield from _given(("-l mem={}mb", wanted.memory))

    def dependency(self, jobs: Sequence[str]) -> str:
        kinds = (
            ("afteranyarray:{}", ":".join(job for job in jobs if "[]" in job)),
            ("afterany:{}", ":".join(job for job in jobs if "[]" not in job)),
        )
        return f"-W depend={','.join(_given(*kinds))}"


class PbsPro(_PbsFamily):
    name, title = "pbs", "PBS Pro"
    node_submit = "flatuid"
    index_variable = "PBS_ARRAY_INDEX"
    gpu_variables = ("CUDA_VISIBLE_DEVICES",)

    def directives(self, request: Request) -> Iterator[str]:
        wanted = request.resources
        yield from self._common(request)
        if wanted.array > 1:  # it refuses an array of one, and one that may not be run again
            yield from (f"-J 0-{wanted.array - 1}", "-r y")
        chunk = ((":ncpus={}", wanted.cpus_per_task), (":ngpus={}", wanted.gpus_per_task), (":mem={}mb", wanted.memory))
        yield from _given(("-l select=1{}", "".join(_given(*chunk))))

    def dependency(self, jobs: Sequence[str]) -> str:
        return f"-W depend=afterany:{':'.join(jobs)}"


class GridEngine(Scheduler):
    name, title = "sge", "Grid Engine"
    command = ("qsub", "-terse")
    prefix = "#$"
    reply = r"(\d+)(?:\.[\d:-]+)?"
    job_variable, index_variable = "JOB_ID", "SGE_TASK_ID"
    first_index = 1
    gpu_variables = ("CUDA_VISIBLE_DEVICES", "SGE_HGR_gpu", "SGE_HGR_GPU")

    def directives(self, request: Request) -> Iterator[str]:
        wanted = request.resources
        # Without -notify, qdel sends SIGKILL with no warning signal.
        yield from ("-N shardrun", "-S /bin/bash", "-V", "-notify", f"-t 1-{wanted.array}", "-j y")
        yield f"-o {request.logs}/sge-$JOB_ID.$TASK_ID.log" if request.logs else "-o /dev/null"
        yield from _given(("-l h_rt={}", wanted.clock), ("-q {}", wanted.queue), ("-A {}", wanted.account))
        yield from self._hardware(wanted)

    def dependency(self, jobs: Sequence[str]) -> str:
        return f"-hold_jid {','.join(jobs)}"

    def site(self) -> str:
        master = Path(os.environ.get("SGE_ROOT", ""), os.environ.get("SGE_CELL", "default"), "common/act_qmaster")
        return master.read_text().strip() if os.access(master, os.R_OK) else ""

    def queue(self, jobs: Sequence[str], user: str) -> Queue | None:
        reply = query("qstat", "-g", "d", "-u", user)
        rows = re.findall(r"(?m)^ *(\d+) +\S+ +\S+ +\S+ +(\w+) .* (\d+) *$", reply.stdout)
        found = {
            TaskId(job, int(number)): "failed" if "E" in state else "queued" if "q" in state else "running"
            for job, state, number in rows
        }
        return None if reply.returncode else found

    def task_id(self, job: str, number: int) -> str:
        return f"{job}.{number}"

    def requeue(self, task: TaskId) -> int | None:
        return 99

    def _hardware(self, wanted: Resources) -> Iterator[str]:
        """Resource names are site-specific, and most are multiplied by a task's number of slots."""
        slots = wanted.cpus_per_task or 1
        site = _complexes() if wanted.gpus_per_task or wanted.memory else {}
        if slots > 1:
            yield f"-pe smp {slots}"
        if wanted.memory:  # not h_vmem, which caps address space: CUDA maps far more than it uses
            per_slot = site.get("mem_free", _Complex()).per_slot
            yield f"-l mem_free={math.ceil(wanted.memory / slots) if per_slot else wanted.memory}M"
        if wanted.gpus_per_task:
            name = next((name for name in ("gpu", "gpus", "ngpus", "GPU", "gpu_card") if name in site), "gpu")
            yield f"-l {name}={site.get(name, _Complex()).amount(name, wanted.gpus_per_task, slots):g}"


SCHEDULERS = {each.name: each for each in (Torque(), PbsPro(), Slurm(), GridEngine())}


def _given(*templates: tuple[str, object]) -> Iterator[str]:
    return (template.format(value) for template, value in templates if value)


def job_number(job: str) -> str:
    """Return 21 for 21[].server, and for 21[3].server.domain, as one of its tasks may know it."""
    return _first(r"^(\d+)", job)


def _first(pattern: str, text: str) -> str:
    return found[1].strip() if (found := re.search(pattern, text, re.MULTILINE)) else ""


@dataclass(frozen=True)
class _Complex:
    """One of Grid Engine's resources."""

    per_slot: bool = False
    divisible: bool = False

    def amount(self, name: str, count: int, slots: int) -> float:
        """Return what to ask for, so that a task of this many slots gets `count`."""
        if not self.per_slot:
            return count
        if self.divisible:
            return math.floor(count / slots * 10_000) / 10_000
        each = math.ceil(count / slots)
        if each * slots > count:
            log.warning(
                "This Grid Engine counts %s for each slot, so a task of %d CPUs reserves %d GPUs, not %d.",
                *(name, slots, each * slots, count),
            )
        return each


def _complexes() -> dict[str, _Complex]:
    """Read the site's resources from qconf, which may be missing in a dry run."""
    rows = (line.split() for line in query("qconf", "-sc").stdout.splitlines())
    return {row[0]: _Complex(row[5] == "YES", row[2] == "DOUBLE") for row in rows if len(row) > 5}


def query(*command: str) -> subprocess.CompletedProcess[str]:
    """Run a scheduler's command, without the variables by which users narrow it. One that is missing has failed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(command, input="", capture_output=True, timeout=30, env=env, errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
