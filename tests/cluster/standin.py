"""Stand-ins for schedulers' commands, and a way to play a task.

Torque behaves as 6.1.3 did on Debian 12, and under cgroups as its source says. OpenPBS follows its manuals.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil

from tests.services.nvml import gpu_uuid

NODE_GPUS, NODE_CPUS = 3, 8

# What `qsub --version` writes to standard output and error, and the reply to a job.
REPLIES = {
    "torque": ("", "Version: 6.1.3\nCommit: 1a2b3c\n", "21[].head.example\n"),
    "pbs": ("pbs_version = 23.06.06\n", "", "21[].head.example\n"),
    "sge": ("", 'qsub: invalid option argument "--version"\n', "21.1-3:1\n"),
    "slurm": ("Usage:\n", "Unknown option: version\n", "21;cluster\n"),
}

_COMMAND = """#!{python} -IS
import json, os, re, sys
version_out, version_err, out, err, code, most = {answers!r}
if sys.argv[1:] == ["--version"]:
    sys.stdout.write(version_out), sys.stderr.write(version_err), sys.exit()
if re.search("depend|hold_jid", " ".join(sys.argv[1:])):  # a later round of --until-done, which no test plays
    sys.stdin.buffer.read(), sys.stdout.write(out.replace("21", "22", 1)), sys.exit()
files = [word for word in sys.argv[1:] if not word.startswith("-")]
script = os.fsdecode(open(files[0] if files else 0, "rb").read())
request = "".join(re.findall("(?m)^#PBS -l .*", script))
if any(int(count) > most[name] for name in most for count in re.findall(f":{{name}}=([0-9]+)", request)):
    sys.exit(
        "qsub: submit error (Job exceeds queue resource limits MSG=cannot locate feasible nodes "
        "(nodes file is empty, all systems are busy, or no nodes have the requested feature))"
    )
words = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
with open({record!r}, "w") as file:
    json.dump(dict(words=words, environment=dict(os.environ), folder=os.getcwd(), script=script), file)
sys.stdout.write(out), sys.stderr.write(err), sys.exit(code)
"""


def variables(scheduler, index, cpus="1", job="21"):
    """Those that a task is given."""
    return {
        "torque": {"PBS_JOBID": f"{job}[{index}].head.example", "PBS_ARRAYID": index, "PBS_NUM_PPN": cpus},
        "pbs": {
            "PBS_JOBID": f"{job}[{index}].head.example",
            "PBS_ARRAY_ID": f"{job}[].head.example",
            "PBS_ARRAY_INDEX": index,
            "NCPUS": cpus,
            "OMP_NUM_THREADS": cpus,
        },
        "sge": {"JOB_ID": job, "SGE_TASK_ID": index, "SGE_ROOT": "/sge"},
        "slurm": {"SLURM_JOB_ID": "30", "SLURM_ARRAY_JOB_ID": job, "SLURM_ARRAY_TASK_ID": index},
    }[scheduler]


class Site:
    """A login node whose PATH holds nothing else, so that no test can reach a real scheduler."""

    def __init__(self, lab):
        self.lab, self.job = lab, None
        self.bin, self._record = lab.path / "bin", lab.path / "queued"
        self.bin.mkdir()
        self.configure_node()
        for tool in ("cat", "sleep"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        lab.env |= {"PATH": str(self.bin), "SHARDRUN_GPUS": None}

    def install(self, scheduler, out=None, err="", code=0):
        self.scheduler = scheduler
        *version, reply = REPLIES[scheduler]
        most = {"gpus": NODE_GPUS, "ppn": NODE_CPUS} if scheduler == "torque" else {}
        answers = (*version, reply if out is None else out, err, code, most)
        for name in ("qsub", "sbatch") if scheduler == "slurm" else ("qsub",):
            self.program(name, _COMMAND.format(python=sys.executable, answers=answers, record=str(self._record)))

    def hide_real_commands(self):
        """For a test whose PATH has the system's programs too."""
        for name in ("squeue", "scancel", "scontrol", "qstat", "qdel", "qconf"):
            self.program(name, "#!/bin/sh\nexit 1\n")

    def configure_node(self, fake_gpus=None, cgroups=False, exec_with_exec=False):
        """Set up Torque's compute node. With `fake_gpus` it has GPUs, of which a task gets the last ones."""
        self._fake_gpus, self._cgroups, self._exec_with_exec = fake_gpus, cgroups, exec_with_exec

    def program(self, name, text):
        (self.bin / name).write_text(text)
        (self.bin / name).chmod(0o755)

    def submit(self, *options, array=3, **more):
        return self.lab.command("submit", "--array", array, self.lab.inp, self.lab.out, *options, **more)

    @property
    def queued(self):
        """The job that `start_task` plays: the latest, unless a `BatchServer` has chosen one."""
        return self.job or (json.loads(self._record.read_text()) if self._record.exists() else None)

    def start_task(self, index=1, given=None, env=None):
        """Start the queued script elsewhere, with the submitted environment but for what schedulers reset."""
        script = self.lab.path / f"spooled-{os.urandom(4).hex()}"
        script.write_bytes(os.fsencode(self.queued["script"]))
        script.chmod(0o700)
        start = self._pbs_start if self.scheduler in ("torque", "pbs") else self._plain_start
        shell, environment = start()
        own = given or variables(self.scheduler, str(index), self._asked(r"-l .*:(?:ppn|ncpus)=(\d+)") or "1")
        environment = dict.fromkeys(os.environ | self.lab.env) | environment | own | (env or {})
        return self.lab.start_program("/bin/bash", "-c", shell, script, env=environment)

    def qdel(self, task):
        """As Torque does: TERM to every process, and KILL to all once the first has ended, or after 2 s."""
        first = psutil.Process(task.pid)
        processes = [first, *first.children(recursive=True)]
        _signal(processes, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            task.process.wait(2)
        _signal(processes, signal.SIGKILL)
        return task.wait(None)

    def _plain_start(self):
        reset = {"LD_LIBRARY_PATH": None, "PYTHONPATH": None, "PATH": "/nowhere"}
        return 'cd / && exec /bin/bash "$0"', self.queued["environment"] | reset

    def _pbs_start(self):
        """A login shell, whose profile resets PATH in spite of -V, starts the script in the home folder."""
        submitted, home = self.queued["environment"], self.lab.path / "home"
        home.mkdir(exist_ok=True)
        environment = submitted if self._asked("(-V)$") else {}
        environment |= {"HOME": str(home), "PBS_O_PATH": submitted["PATH"], "PBS_O_WORKDIR": self.queued["folder"]}
        steps = ["PATH=/nowhere", "umask 077", "cd"]
        if self.scheduler == "torque":
            environment |= self._torque_gpus()
            if mebibytes := self._asked(r"-l mem=(\d+)mb"):
                steps.append(f"ulimit -d {int(mebibytes) * 1024}")
        steps.append('exec "$0"' if self._exec_with_exec else '"$0"; exit')  # the shell stays the script's parent
        return "; ".join(steps), environment

    def _torque_gpus(self):
        granted = range(NODE_GPUS - int(self._asked(r"-l .*:gpus=(\d+)") or 0), NODE_GPUS)
        if not (granted and self._fake_gpus):
            return {}
        file = self.lab.path / "gpufile"
        file.write_text("".join(f"{socket.gethostname()}-gpu{number}\n" for number in granted))
        mode = 0 if self._asked(r"-l .*(:shared)") else 3
        # A cgroup hides the other GPUs, so the driver counts from 0. The variable and the file keep the node's numbers.
        shown = granted if self._cgroups else range(NODE_GPUS)
        machine = self._fake_gpus(*(f"gpu uuid={gpu_uuid(number)} mode={mode}" for number in shown))
        return machine | {"PBS_GPUFILE": str(file), "CUDA_VISIBLE_DEVICES": ",".join(map(str, granted))}

    def _asked(self, pattern):
        found = re.search(f"^#PBS {pattern}", self.queued["script"], re.MULTILINE)
        return found and found[1]

    def log(self, index=1):
        return (self.lab.out / f".shardrun/logs/{self.scheduler}-21.{index}.log").read_text(errors="replace")


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
