"""Stand-ins for schedulers' commands, which give the replies in their manuals, and a way to play a task."""

import json
import os
import shutil
import sys

# What `qsub --version` writes to standard output and error, and the reply to a job.
REPLIES = {
    "torque": ("", "Version: 6.1.3\nCommit: 1a2b3c\n", "21[].head.example\n"),
    "pbs": ("pbs_version = 23.06.06\n", "", "21[].head.example\n"),
    "sge": ("", 'qsub: invalid option argument "--version"\n', "21.1-3:1\n"),
    "slurm": ("Usage:\n", "Unknown option: version\n", "21;cluster\n"),
}

_COMMAND = """#!{python} -IS
import json, os, sys
version_out, version_err, out, err, code = {answers!r}
if sys.argv[1:] == ["--version"]:
    sys.stdout.write(version_out), sys.stderr.write(version_err), sys.exit()
call = dict(words=[os.path.basename(sys.argv[0]), *sys.argv[1:]], environment=dict(os.environ))
with open({record!r}, "w") as file:
    json.dump(call | dict(script=os.fsdecode(sys.stdin.buffer.read())), file)
sys.stdout.write(out), sys.stderr.write(err), sys.exit(code)
"""


def variables(scheduler, index):
    """Those that a task of job 21 is given."""
    return {
        "torque": {"PBS_JOBID": f"21[{index}].head.example", "PBS_ARRAYID": index, "PBS_NUM_PPN": "1"},
        "pbs": {
            "PBS_JOBID": f"21[{index}].head.example",
            "PBS_ARRAY_ID": "21[].head.example",
            "PBS_ARRAY_INDEX": index,
        },
        "sge": {"JOB_ID": "21", "SGE_TASK_ID": index, "SGE_ROOT": "/sge"},
        "slurm": {"SLURM_JOB_ID": "30", "SLURM_ARRAY_JOB_ID": "21", "SLURM_ARRAY_TASK_ID": index},
    }[scheduler]


class Site:
    """A login node whose PATH holds nothing else, so that no test can reach a real scheduler."""

    def __init__(self, lab):
        self.lab = lab
        self.bin, self._record = lab.path / "bin", lab.path / "queued"
        self.bin.mkdir()
        for tool in ("cat", "sleep"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        lab.env |= {"PATH": str(self.bin), "SHARDRUN_GPUS": None}

    def install(self, scheduler, out=None, err="", code=0):
        self.scheduler = scheduler
        *version, reply = REPLIES[scheduler]
        answers = (*version, reply if out is None else out, err, code)
        for name in ("qsub", "sbatch") if scheduler == "slurm" else ("qsub",):
            self.program(name, _COMMAND.format(python=sys.executable, answers=answers, record=str(self._record)))

    def program(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)

    def submit(self, *options, array=3, **more):
        return self.lab.command("submit", "--array", array, self.lab.inp, self.lab.out, *options, **more)

    @property
    def queued(self):
        return json.loads(self._record.read_text()) if self._record.exists() else None

    def start_task(self, index=1, given=None, env=None):
        """Start the queued script elsewhere, with the submitted environment but for what schedulers reset."""
        script = self.lab.path / "spooled"
        script.write_bytes(os.fsencode(self.queued["script"]))
        environment = dict.fromkeys(os.environ | self.lab.env) | self.queued["environment"]
        environment |= dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH")) | {"PATH": "/nowhere"}
        environment |= (given or variables(self.scheduler, str(index))) | (env or {})
        return self.lab.start_program("/bin/bash", "-c", 'cd / && exec /bin/bash "$0"', script, env=environment)

    def log(self, index=1):
        return (self.lab.out / f".shardrun/logs/{self.scheduler}-21.{index}.log").read_text(errors="replace")
