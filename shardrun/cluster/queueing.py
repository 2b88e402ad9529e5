"""Find this machine's scheduler, submit a script to it, and take jobs back."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from shardrun.cluster.resources import Resources
from shardrun.cluster.schedulers import SCHEDULERS, Scheduler, query
from shardrun.errors import UsageError
from shardrun.util.humanize import counted
from shardrun.util.logs import log

# Never `qsub -help`, which Torque reads as -h -e lp, and answers by queueing its standard input.
_VERSION_REPLIES = {"pbs": r"^pbs_version\b", "torque": r"^[Vv]ersion: ", "sge": r"invalid option argument"}

# These describe the machine or the job that submit itself runs in. A task would mistake them for its own.
_CURRENT_JOB_VARIABLES = re.compile(
    r"CUDA_VISIBLE_DEVICES|JOB_ID|JOB_COMPLETION_INDEX|NSLOTS|NCPUS|LSB_JOB\w+|SGE_(TASK|HGR)_\w+"
    r"|PBS_(JOBID|ARRAY\w+|GPUFILE|NUM_\w+|VERSION)|SLURM_(JOB|STEP|ARRAY|CPU|GPU|MEM|TRES|NTASKS|NPROCS|NNODES)\w*"
    r"|SLURM_RESTART_COUNT|GPU_DEVICE_ORDINAL|ROCR_VISIBLE_DEVICES|SHARDRUN_(EXIT|OUT)"
)
_NO_COMPLAINT = re.compile(
    r"(?i)has (deleted|registered)|does not exist|already"
    r"|(unknown|invalid|nonexistent) job|has finished|invalid for state"
)


def _find_scheduler() -> Scheduler | None:
    """Three schedulers have a `qsub`, and Slurm has a fourth that imitates Torque's."""
    if shutil.which("qsub"):
        if os.environ.get("SGE_ROOT"):
            return SCHEDULERS["sge"]
        reply = query("qsub", "--version")
        for name, pattern in _VERSION_REPLIES.items():
            if re.search(pattern, f"{reply.stdout}\n{reply.stderr}", re.MULTILINE):
                return SCHEDULERS[name]
    return SCHEDULERS["slurm"] if shutil.which("sbatch") else None


def choose_scheduler(name: str | None, dry_run: bool) -> Scheduler:
    scheduler = SCHEDULERS[name] if name else _find_scheduler()
    if scheduler is None and dry_run:
        log.info("No scheduler was found, so this script is for Slurm. --scheduler names another.")
        return SCHEDULERS["slurm"]
    if scheduler is None:
        found = "This qsub is none that shardrun knows" if shutil.which("qsub") else "There is no sbatch or qsub here"
        raise UsageError(
            f"{found}.\nSubmit from a login node, name the scheduler with --scheduler {'|'.join(SCHEDULERS)}, "
            "or print the script with --dry-run."
        )
    if not dry_run and not shutil.which(scheduler.command[0]):
        raise UsageError(
            f"{scheduler.title}'s {scheduler.command[0]} is not on the PATH.\n"
            "Submit from a login node, or print the script with --dry-run."
        )
    return scheduler


class NotQueuedError(UsageError):
    """The scheduler has certainly not queued the job."""


def submit_script(scheduler: Scheduler, script: bytes, environ: Mapping[str, str], after: str | None = None) -> str:
    """Queue the script with this environment, and return the job's id. `after` overrides the script's dependency."""
    environment = {name: value for name, value in environ.items() if not _CURRENT_JOB_VARIABLES.fullmatch(name)}
    command = [*scheduler.command, *(scheduler.dependency([after]).split() if after else ())]
    try:
        reply = subprocess.run(command, input=script, env=environment, capture_output=True)
    except OSError as error:
        raise NotQueuedError(f"Cannot run {scheduler.command[0]}: {error.strerror}.") from None
    lines = [line.strip() for line in (reply.stderr + b"\n" + reply.stdout).decode(errors="replace").splitlines()]
    output = [line for line in lines if line]
    if reply.returncode:
        reason = "\n".join(output) or f"{scheduler.command[0]} exited with status {reply.returncode}"
        raise NotQueuedError(f"{scheduler.title} refused the job: {reason}")
    return _job_id(scheduler, output)


def dequeue(scheduler: Scheduler, ids: Sequence[str]) -> str:
    """Cancel these jobs and tasks. Return the scheduler's complaint, unless it is only that some have ended."""
    if not ids or not (reply := query(scheduler.cancel, *ids)).returncode:
        return ""
    lines = f"{reply.stdout}\n{reply.stderr}".strip().splitlines() or [f"{scheduler.cancel} has failed."]
    return next((line for line in lines if line and not _NO_COMPLAINT.search(line)), "")


def _job_id(scheduler: Scheduler, output: list[str]) -> str:
    """Return the id in a scheduler's reply, and show the user any notices that the site has put around it."""
    ids = [found for line in output if (found := re.fullmatch(scheduler.reply, line))]
    for line in output:
        if not ids or line != ids[-1][0]:
            log.warning("%s", line, extra={"plain": True})
    if not ids:
        raise UsageError(
            f"{scheduler.command[0]} reported no error, and no job's id either.\n"
            f"The job may be queued: look with {scheduler.watch} before you submit it again."
        )
    return str(ids[-1][1])


def advice(reason: str, resources: Resources) -> str:
    counts = ((resources.gpus_per_task, "GPU"), (resources.cpus_per_task, "CPU"))
    asked = " and ".join(counted(count, what) for count, what in counts if count)
    if asked and "cannot locate feasible nodes" in reason:  # Torque does not say what is lacking
        return (
            f"No node seems to have what one task asks for: {asked}. "
            "Lower --gpus-per-task or --cpus-per-task, or name another --queue."
        )
    if resources.gpus_per_task and re.search(r"(?i)gpu|gres|generic resource|node configuration", reason):
        return "Each task asks for a GPU: name a --queue that has some, or give --gpus-per-task 0."
    return "Nothing was queued. --dry-run shows what was asked for."
