"""Find this machine's scheduler, and submit a script to it."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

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
)


def _find_scheduler() -> Scheduler | None:
    """Three schedulers have a `qsub`, and Slurm has a fourth that imitates Torque's."""
    if shutil.which("qsub"):
        if os.environ.get("SGE_ROOT"):
            return SCHEDULERS["sge"]
        reply = "\n".join(query("qsub", "--version"))
        for name, pattern in _VERSION_REPLIES.items():
            if re.search(pattern, reply, re.MULTILINE):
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


def submit_script(scheduler: Scheduler, resources: Resources, script: bytes, secrets: Mapping[str, str]) -> list[str]:
    """Queue the script with this environment, and return the lines of the scheduler's reply."""
    left_out = scheduler.overriding(resources) | set(filter(_CURRENT_JOB_VARIABLES.fullmatch, os.environ))
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    try:
        reply = subprocess.run(scheduler.command, input=script, env={**environment, **secrets}, capture_output=True)
    except OSError as error:
        raise UsageError(f"Cannot run {scheduler.command[0]}: {error.strerror}.") from None
    lines = [line.strip() for line in (reply.stderr + b"\n" + reply.stdout).decode(errors="replace").splitlines()]
    output = [line for line in lines if line]
    if reply.returncode:
        reason = "\n".join(output) or f"{scheduler.command[0]} exited with status {reply.returncode}"
        raise UsageError(f"{scheduler.title} refused the job: {reason}\n{_fix(reason, resources)}")
    return output


def job_id(scheduler: Scheduler, output: list[str]) -> str:
    """Return the id in a scheduler's reply, and show the user any notices that the site has put around it."""
    ids = [found for line in output if (found := re.fullmatch(scheduler.reply, line))]
    for line in output:
        if not ids or line != ids[-1][0]:
            log.warning("%s", line, extra={"plain": True})
    if not ids:
        raise UsageError(
            f"{scheduler.command[0]} reported no error, and no job's id either.\n"
            f"The job may be queued: look with {scheduler.watch.split()[0]} before you submit it again."
        )
    return str(ids[-1][1])


def _fix(reason: str, resources: Resources) -> str:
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
