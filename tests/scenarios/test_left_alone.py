"""`--until-done`, `cancel`, and what `status` says of tasks, on stand-ins for Torque's and OpenPBS's servers."""

import pytest

from tests.cluster.batch_server import BatchServer
from tests.cluster.standin import Site
from tests.lab import until

TWO_FOR_EACH_TASK = """
made = []

def work(path):
    if len(made) == 2:  # the walltime has come
        while len(list((HERE / "out").glob("*.json"))) < len((HERE / "notes").read_bytes().split(b"\\0")) - 1:
            time.sleep(0.01)
        os.killpg(os.getsid(0), signal.SIGTERM)
        hold()
    made.append(note(path.name))
    return {"text": path.read_text()}
"""
ON_END = ("--on-end", 'echo "$SHARDRUN_EXIT $SHARDRUN_OUT" >> ended')
UNTIL_DONE = ("--until-done", "--gpus-per-task", 0, *ON_END)


@pytest.fixture
def site(lab):
    lab.inputs(10)
    lab.handler(TWO_FOR_EACH_TASK)
    site = Site(lab)
    site.configure_node(exec_with_exec=True)
    return site


def ended(lab):
    return (lab.path / "ended").read_text().splitlines()


def tasks(lab):
    (submission,) = lab.status()["submissions"]
    return {state: submission[state] for state in ("queued", "running", "ended", "failed") if submission[state]}


@pytest.mark.parametrize(("kind", "nodes_may"), [("torque", False), ("pbs", False), ("torque", True)])
def test_a_job_of_three_walltimes_ends_by_itself(site, lab, kind, nodes_may):
    server = BatchServer(site, kind, nodes_may, quota=4)
    said = site.submit(*UNTIL_DONE, array=2).stderr
    assert ("10 rounds" in said and "Only 4 rounds" in said) != nodes_may
    watch = lab.start_command("status", "out", "--watch")
    until(server.step)
    names = [f"{at:05}.txt" for at in range(10)]
    lab.assert_complete(names)
    assert (sorted(lab.notes()), ended(lab)) == (names, [f"0 {lab.out}"])
    assert server["most_queued"] == (2 if nodes_may else 4)
    assert (server.exit_codes[:4], tasks(lab)) == ([0] * 4, {"ended": 8})
    assert len(server.exit_codes) == (6 if nodes_may else 8)  # a node that may submit may also delete
    watch.wait(0)


@pytest.mark.parametrize(
    ("kind", "crash", "says"),
    [
        ("torque", ("--model", "broken.py:work"), "No module named 'nowhere'"),
        ("pbs", ("--setup", "module load cuda"), "module: command not found"),
        ("torque", ("--setup", "echo Loading; kill -9 $$"), "killed before it could say why"),
    ],
)
def test_tasks_that_all_crash_stop_it_after_a_round_and_status_says_why(site, lab, kind, crash, says):
    (lab.path / "broken.py").write_text("import nowhere\ndef work(path): pass")
    server = BatchServer(site, kind)
    site.submit(*UNTIL_DONE, "--rounds", 2, *crash, array=2)
    until(server.step)
    said = lab.command("status", "out").stdout
    assert "2 ended, 2 failed\n  Given up, since a round finished nothing.\n  Task 21.0 and 1 more failed:" in said
    assert says in said and f"Log: {lab.out}/.shardrun/logs/{kind}-21.0.log" in said
    assert (server.exit_codes[2:], ended(lab)) == ([0, 0], [f"75 {lab.out}"])


def test_cancel_ends_running_and_queued_tasks_and_watch_then_exits_with_75(site, lab):
    lab.handler("def work(path):\n note(1)\n hold()")
    server = BatchServer(site, "torque", nodes_may=True)
    site.submit(*UNTIL_DONE, array=3)
    assert "6 queued" in lab.command("status", "out").stdout
    at_first = lab.status()
    watch = lab.start_command("status", "out", "--watch")
    until(lambda: server.step(slots=1) or lab.notes())
    said = lab.command("status", "out").stdout
    assert "job 21[].head.example and 1 further round: 5 queued, 1 running" in said and "nothing is running" not in said
    assert "1 running task, and 5 queued" in lab.command("cancel", "out").stderr
    assert server.step()
    assert "6 ended\n  Cancelled." in lab.command("status", "out").stdout
    watch.wait(75)
    assert "No submitted task" in lab.command("cancel", "out").stderr
    assert not (lab.path / "ended").exists()
    assert at_first.keys() == lab.status().keys()


def test_a_plain_array_whose_walltime_leaves_work_says_so_once(site, lab):
    server = BatchServer(site, "pbs")
    site.submit("--gpus-per-task", 0, *ON_END, array=2)
    until(server.step)
    assert (server.exit_codes, ended(lab), tasks(lab)) == ([143, 143], [f"75 {lab.out}"], {"ended": 2})
    asked = server["asked"]
    assert "its tasks ended with work left" in lab.command("status", "out").stdout
    assert server["asked"] == asked


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (("--rounds", 3), "needs --until-done"),
        (("--until-done", "--sample", 3), "does the whole job"),
        (("--until-done", "--follow"), "from the --on-end of the one before"),
        (("--setup", "module load cuda && conda activate elsewhere"), "Run `conda activate elsewhere` here first"),
    ],
)
def test_what_cannot_work_is_refused_at_submit(site, lab, words, says):
    BatchServer(site, "torque")
    assert says in site.submit(*words, code=2).error
    assert not lab.out.exists()


def test_a_command_may_have_a_python_of_its_own(site):
    assert "conda activate" in site.submit("--dry-run", "--setup", "conda activate other", "--", "cat").stdout
