"""`shardrun submit` against stand-ins for the schedulers' commands. The scripts that it writes run in a real bash."""

import os
import signal

import pytest

from tests.cluster.standin import Site
from tests.lab import Lab, until
from tests.services.nvml import gpu_uuid

ODD = 'it\'s "a" $HOME `id` 5%A \\n\n#$ -l x\n#PBS é'
SETTINGS = """
class Work(shardrun.Handler):
    def __init__(self, **options):
        self.options = options

    def predict(self, batch):
        return [{"options": self.options, "environment": dict(os.environ)} for _ in batch]
"""
HELD = """
def work(path):
    note(path.name)
    hold()
    return 1
"""


@pytest.fixture
def site(lab):
    lab.inputs(["a"])
    lab.handler(SETTINGS)
    site = Site(lab)
    site.install("slurm")
    return site


@pytest.mark.parametrize(
    ("scheduler", "command", "job"),
    [
        ("torque", "qsub", "21[].head.example"),
        ("pbs", "qsub", "21[].head.example"),
        ("sge", "qsub -terse", "21"),
        ("slurm", "sbatch --parsable", "21"),
    ],
)
def test_the_scheduler_is_found_and_its_task_does_the_job_whatever_the_paths(tmp_path, scheduler, command, job):
    with Lab(tmp_path / ODD.replace("\\", "")) as lab:
        lab.inp, lab.out = lab.path / f"in {ODD}", lab.path / f"-out {ODD}\udcff"
        names = lab.inputs(3)
        lab.handler()
        site = Site(lab)
        site.install(scheduler)
        submitted = lab.command("submit", "--array", "3", lab.inp.name, f"./{lab.out.name}")
        assert (submitted.stdout, site.queued["words"]) == (f"{job}\n", command.split())
        assert "shardrun status --watch" in submitted.stderr
        script = site.queued["script"]
        assert [os.fsdecode(each.read_bytes()) for each in (lab.out / ".shardrun/scripts").iterdir()] == [script]
        assert not any(line.startswith(("#$ -l x", "#PBS é")) for line in script.splitlines())

        site.start_task(2).wait()
        lab.assert_complete(names)
        assert "3 of 3 items done" in site.log(2)
        assert [(each["scheduler"], each["job"], each["task"]) for each in lab.status()["runners"]] == [
            (scheduler, job, 2)
        ]


def test_tasks_get_the_settings_as_they_were_at_submit_time(site, lab):
    (lab.path / "shardrun.toml").write_text('suffix = ".old.json"\n[option]\nmean = [1, 2]\nid = "5"\ntop = 1\n')
    site.submit("-o", "flag=a b", env={"SHARDRUN_OPTION": "top=2"})
    (lab.path / "shardrun.toml").write_text('suffix = ".new.json"\ndrop_extension = true\n[option]\nnew = 1\n')
    site.start_task(env={"SHARDRUN_OPTION": "profile=1", "SHARDRUN_EXCLUDE": "*"}).wait()
    assert lab.result("a.old")["options"] == {"mean": [1, 2], "id": "5", "top": 2, "flag": "a b"}


def test_tasks_get_this_environment_but_not_this_machines_grant_and_the_script_holds_no_secret(site, lab):
    kept = {"HF_TOKEN": "hunter1", "PYTHONPATH": "/my code", "LD_LIBRARY_PATH": "/my/lib", "SLURM_CONF": "/conf"}
    here = {"CUDA_VISIBLE_DEVICES": "3", "SLURM_JOB_ID": "5", "SLURM_CPUS_PER_TASK": "9", "SBATCH_ACCOUNT": "other"}
    options = ["--account", "lab", "-o", "url=https://ada:hunter2@host/w", "--setup", "export DB_PASSWORD=hunter3"]
    submitted = site.submit(*options, env=kept | here)
    assert "hunter" not in site.queued["script"] + submitted.stderr
    assert here.keys().isdisjoint(site.queued["environment"])
    (lab.path / "random.py").write_text("raise SystemExit(9)")
    site.start_task().wait()
    assert lab.result("a")["options"] == {"url": "https://ada:hunter2@host/w"}
    assert (kept | {"PATH": str(site.bin), "DB_PASSWORD": "hunter3"}).items() <= lab.result("a")["environment"].items()


@pytest.mark.parametrize(("scheduler", "first"), [("slurm", 0), ("sge", 1)])
def test_only_the_last_three_tasks_wait_for_the_others(site, lab, scheduler, first):
    site.install(scheduler)
    site.submit("--no-fsync", array=5)
    leaves = []
    for index in (first + 1, first + 2):
        (lab.out / "a.json").unlink(missing_ok=True)
        site.start_task(index).wait()
        leaves.append(lab.result("a")["environment"].get("SHARDRUN_NO_WAIT"))
    assert leaves == ["1", None]


@pytest.mark.parametrize(("options", "most", "least"), [((), 420, 300), (("--max-time", "100"), 100, 100)])
def test_the_time_that_setup_took_comes_off_the_walltime(site, lab, options, most, least):
    site.submit("--walltime", "1h", "--setup", "SECONDS=$((SECONDS + 3000))", *options)
    site.start_task().wait()
    assert least <= float(lab.result("a")["environment"]["SHARDRUN_MAX_TIME"]) <= most


def test_a_task_lets_go_before_its_walltime_and_on_the_schedulers_signal(site, lab):
    lab.handler(HELD)
    site.submit("--walltime", "1h", "--setup", 'SECONDS="$SPENT"')
    task = site.start_task(env={"SPENT": "0"})
    until(lab.notes)
    task.signal(signal.SIGUSR2, group=False)  # it would kill a shell that had not made way for the runner
    task.wait(143)
    assert lab.files() == []
    site.start_task(2, env={"SPENT": "3418"}).wait(75)
    assert "Stopped by --max-time" in site.log(2)
    site.start_task(0, env={"SPENT": "3500"}).wait(75)
    assert "--setup took all" in site.log(0)
    assert lab.files() == []


def test_setup_may_provide_the_command_and_its_failure_stops_the_task(site, lab):
    site.program("later", '#!/bin/sh\ncat "$1"')
    (lab.path / "module").mkdir()
    (site.bin / "later").rename(lab.path / "module/later")
    setup = ["--setup", "PATH=$PWD/module:$PATH; cd /", "--setup", "(exit $STATUS)"]
    assert "--setup must provide it" in site.submit(*setup, "--", "later", "{in}").stderr
    site.start_task(env={"STATUS": "99"}).wait(2)
    assert "--setup ended with status 99" in site.log()
    site.start_task(env={"STATUS": "0"}).wait()
    assert (lab.out / "a.txt").read_text() == "'a'"


@pytest.mark.parametrize(
    ("options", "given", "used"),
    [((), {}, gpu_uuid(1)), ((), {"SGE_HGR_gpu": "2"}, gpu_uuid(2)), (("--gpus-per-task", "0"), {}, "")],
)
def test_where_grid_engine_names_no_gpu_a_task_takes_an_idle_one(site, lab, fake_gpus, options, given, used):
    site.install("sge")
    site.submit(*options, env=fake_gpus("gpu util=97", "gpu", "gpu"))
    site.start_task(env=given).wait()
    assert lab.result("a")["environment"]["CUDA_VISIBLE_DEVICES"] == used
    assert "Warning" not in site.log()


def test_a_faulty_setup_shows_no_secret(site, lab):
    refused = site.submit("--setup", "export DB_PASSWORD=hunter3 )", code=2).stderr
    assert "--setup is not valid shell code: line 1: syntax error" in refused and "hunter" not in refused
    site.submit("--setup", "echo DB_PASSWORD=hunter3; false")
    site.start_task().wait(2)
    (failure,) = lab.status()["submissions"][0]["failures"]
    assert "--setup ended with status 1" in failure["error"] and "hunter" not in failure["error"]


def test_gpus_given_as_a_count_gets_a_warning(site):
    assert "not how many" in site.submit("--dry-run", "--gpus", "2").stderr
    assert "Warning" not in site.submit("--dry-run", "--gpus", "2", "--gpus-per-task", "0").stderr


def test_an_array_of_one_is_a_plain_job_on_pbs_pro(site, lab):
    site.install("pbs", out="21.head.example\n")
    assert site.submit(array=1).stdout == "21.head.example\n"
    assert "-J" not in site.queued["script"].split()
    site.start_task(given={"PBS_JOBID": "21.head.example"}).wait()
    assert "1 of 1 item done" in site.log(0)


def test_a_dry_run_needs_no_scheduler_and_writes_and_downloads_nothing(lab):
    lab.inputs({"rows.csv": "text\na\n"})
    site = Site(lab)
    env = {"HF_HOME": str(lab.path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "no sbatch or qsub" in site.submit(code=2, env=env).error
    before = set(lab.path.iterdir())
    plain = site.submit("--dry-run", "--model", "hf:owner/name", "--split", "1", "--gpus", "none", env=env)
    assert "#SBATCH --array=0-2\n" in plain.stdout
    assert "--gres" not in plain.stdout
    lab.inputs(["a.jpg"])
    options = ["--scheduler", "torque", "--workers-per-gpu", "2", "--directive", "#PBS -m n", "--directive", "-l x=1"]
    torque = site.submit("--dry-run", *options, env=env)
    assert "#PBS -l nodes=1:gpus=1:shared\n#PBS -m n\n#PBS -l x=1\n" in torque.stdout
    assert set(lab.path.iterdir()) == before


@pytest.mark.slow
def test_weights_that_cannot_be_fetched_stop_the_submission(site, lab):
    env = {"HF_HOME": str(lab.path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "could not be downloaded" in site.submit("--model", "timm:resnet18.a1_in1k", code=2, env=env).error
    assert not (site.queued or lab.out.exists())


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("missing out", "IN does not exist"),
        ("in in", "the same folder"),
        ("in out --exclude *", "leave none"),
        ("in out --model net.onnx", "net.onnx does not exist"),
        ("in out --model nowhere.net:Net", "no module 'nowhere'"),
        ("in out --gpus first", "--gpus cannot be"),
        ("in out --gpus-per-task 0 --require-gpu", "does not go with"),
        ("in out --debug", "needs a terminal"),
        ("in out --files -", "no task can read"),
        ("in out --files /dev/fd/63", "no task can read"),
        ("in handler.py/out", "Cannot use"),
    ],
)
def test_what_would_stop_every_task_stops_the_submission(site, lab, words, says):
    assert says in lab.command("submit", "--array", "2", *words.split(), code=2).error
    assert not (site.queued or lab.out.exists())


def test_another_jobs_out_is_refused_and_the_same_job_is_continued(site, lab):
    lab.run("-o", "top_k=5", "--gpus", "none")
    assert "top_k=5, and this run has top_k=9" in site.submit("-o", "top_k=9", code=2).error
    assert not site.queued
    assert site.submit("-o", "top_k=5").stdout == "21\n"


def test_in_may_be_made_by_the_job_that_this_one_comes_after(site, lab):
    lab.inp = lab.path / "later"
    assert "another job may yet make it" in site.submit("--after", "20").stderr
    assert "#SBATCH --dependency=afterany:20\n" in site.queued["script"]


def test_a_refusal_is_passed_on_and_leaves_no_script(site, lab):
    site.install("pbs", out="", err="qsub: Unknown resource: ngpus\n", code=1)
    refused = site.submit("--scheduler", "pbs", code=2)
    assert refused.error.startswith("Error: PBS Pro refused the job: qsub: Unknown resource: ngpus\n")
    assert "--gpus-per-task 0" in refused.error
    assert (refused.stdout, list((lab.out / ".shardrun/scripts").iterdir())) == ("", [])


def test_a_sites_notices_are_shown_and_never_taken_for_the_id(site):
    site.install("torque", out="12 hours of your allocation are left\n21[].head\n")
    submitted = site.submit()
    assert submitted.stdout == "21[].head\n"
    assert "12 hours" in submitted.stderr
    site.install("torque", out="")
    assert "may be queued" in site.submit(code=2).error
