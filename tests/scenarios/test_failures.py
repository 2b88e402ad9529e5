"""Bad items, dying workers and broken machines."""

import os
import re
import signal

import pytest

from tests.lab import is_running, until

TROUBLE = """
import ctypes

class Trouble(shardrun.Handler):
    def load(self, item):
        return item.name

    def predict(self, batch):
        note(len(batch))
        if "00013.txt" in batch:
            raise ValueError("unlucky")
        if "00027.txt" in batch:
            ctypes.string_at(0)
        if "00044.txt" in batch:
            ctypes.PyDLL(None).sleep(3600)  # keeps the GIL, so no thread of the worker's can step in
        return [{"text": ascii(name)} for name in batch]
"""


def test_only_the_guilty_items_of_a_batch_fail_and_retry_completes_the_job(lab):
    names = lab.inputs(60)
    lab.handler(TROUBLE)
    lab.run("--batch-size", 8, "--timeout", 1.5, code=1)
    failures = lab.failures()
    assert sorted(failures) == ["00013.txt", "00027.txt", "00044.txt"]
    assert failures["00013.txt"]["error"] == "ValueError: unlucky"
    assert "SIGSEGV" in failures["00027.txt"]["error"]
    assert "--timeout" in failures["00044.txt"]["error"]
    assert max(map(int, lab.notes())) == 8
    assert len(lab.outputs()) == 57
    assert "unlucky" in lab.command("status", "out", "--failed").stdout

    lab.command("retry", "out", "--match", "*13*")
    assert sorted(lab.failures()) == ["00027.txt", "00044.txt"]
    lab.command("retry", "out")
    assert not (lab.out / ".shardrun/complete").exists()
    lab.handler(TROUBLE.replace(".txt", ".gone"))
    assert "made with another handler.py" in lab.run("--accept-change").stderr
    lab.assert_complete(names)


@pytest.mark.parametrize("stage", ["load", "save"])
def test_a_hang_or_a_kill_in_a_thread_costs_only_its_item(lab, stage):
    lab.inputs(12)
    lab.handler(f"""
        def trouble(stage, name):
            if stage == {stage!r} and name == "00004.txt":
                hold()
            if stage == {stage!r} and name == "00008.txt":
                os.kill(os.getpid(), signal.SIGKILL)

        class Work(shardrun.Handler):
            def load(self, item):
                trouble("load", item.name)

            def predict(self, batch):
                return [b"1"] * len(batch)

            def save(self, result, item, path):
                path.write_bytes(result)
                trouble("save", item.name)
    """)
    lab.run("--timeout", 1, "--retries", 0, code=1)
    failures = lab.failures()
    assert {name: each["stage"] for name, each in failures.items()} == {"00004.txt": stage, "00008.txt": stage}
    assert "too much memory" in failures["00008.txt"]["error"]
    assert len(lab.outputs()) == 10
    assert lab.drafts() == []


def test_too_few_results_never_shift_onto_neighbours(lab):
    names = lab.inputs(20)
    lab.handler("""
        class Drops(shardrun.Handler):
            batch_size = 4

            def predict(self, batch):
                return [path.name for path in batch if path.name != "00009.txt"]
    """)
    lab.run(code=1)
    assert "returned 0 results for a batch of 1" in lab.failures()["00009.txt"]["error"]
    assert [lab.result(name) for name in names if name != "00009.txt"] == [
        name for name in names if name != "00009.txt"
    ]


def test_what_a_failed_batch_changed_in_place_is_loaded_again(lab):
    names = lab.inputs(20)
    lab.handler("""
        class Mutates(shardrun.Handler):
            batch_size = 4

            def load(self, item):
                return [item.name]

            def predict(self, batch):
                for each in batch:
                    each.append("seen")
                if len(batch) > 1:
                    raise RuntimeError("not together")
                return batch
    """)
    lab.run()
    assert [lab.result(name) for name in names] == [[name, "seen"] for name in names]


@pytest.mark.parametrize(("retries", "code"), [(1, 1), (2, 0)])
def test_retries_are_further_tries(lab, retries, code):
    lab.inputs(["a", "flaky", "z"])
    lab.handler("""
        tries = []

        def work(path):
            tries.append(path.name)
            if path.name == "flaky" and tries.count("flaky") < 3:
                raise SystemExit("not yet")
            return 1
    """)
    lab.run("--retries", retries, code=code)


BREAKABLE = """
def work(path):
    if os.environ.get("BROKEN") == "crash":
        os.abort()
    if os.environ.get("BROKEN") or "bad" in path.name:
        raise RuntimeError("no libfoo here")
    return {"text": path.read_text()}
"""


@pytest.mark.parametrize(("count", "how"), [(200, "raise"), (8, "raise"), (200, "crash")])
def test_a_broken_machine_blames_no_item(lab, count, how):
    names = lab.inputs(count)
    lab.handler(BREAKABLE)
    cause = "no libfoo here" if how == "raise" else "SIGABRT"
    assert cause in lab.run(env={"BROKEN": how}, code=2).error
    assert lab.files() == []
    lab.run("--limit", 3)
    assert cause in lab.run("--workers-per-gpu", 2, env={"BROKEN": how}, code=75).error
    assert len(lab.files()) == 3
    lab.run()
    lab.assert_complete(names)


@pytest.mark.parametrize("place", ["a", "m", "z"])
def test_a_long_streak_of_truly_bad_items_is_recorded(lab, place):
    lab.inputs([f"{place}-bad-{at}" for at in range(100)] + [f"{side}{at}" for side in "gs" for at in range(50)])
    lab.handler(BREAKABLE)
    lab.run(code=1)
    assert (len(lab.outputs()), len(lab.failures()), lab.placeholders()) == (100, 100, [])


def test_a_job_of_one_bad_item_records_it(lab):
    lab.inputs(["bad"])
    lab.handler(BREAKABLE)
    lab.run(code=1)
    assert list(lab.failures()) == ["bad"]


@pytest.mark.parametrize(
    "message", ["CUDA error: device-side assert triggered", "something that no one has seen before"]
)
@pytest.mark.parametrize("guilty", ["00020.txt", "00055.txt"])
def test_an_item_that_spoils_its_process_is_the_only_failure(lab, message, guilty):
    lab.inputs(60)
    lab.handler(f"""
        class Spoils(shardrun.Handler):
            batch_size = 4
            spoiled = False

            def predict(self, batch):
                self.spoiled |= any(path.name == {guilty!r} for path in batch)
                if self.spoiled:
                    raise RuntimeError({message!r})
                return [1] * len(batch)
    """)
    lab.run(code=1)
    assert list(lab.failures()) == [guilty]
    assert message in lab.failures()[guilty]["error"]
    assert len(lab.outputs()) == 59


def test_an_item_far_slower_than_the_rest_gets_a_warning(lab):
    lab.inputs(["a", "b", "slow"])
    lab.handler("def work(path): return path.name == 'slow' and hold()")
    run = lab.start()
    until(lambda: "slow (or its batch) has been in predict" in run.stderr)
    lab.open_gate()
    run.wait()


@pytest.mark.parametrize("victim", ["runner", "worker"])
@pytest.mark.fresh
def test_nothing_outlives_its_runner_or_its_worker(lab, victim):
    lab.inputs(1)
    lab.handler("""
        import ctypes, subprocess

        def work(path):
            if (HERE / "notes").exists():
                return 1
            orphan = subprocess.run(["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"], capture_output=True).stdout
            note(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid} {int(orphan)}")
            ctypes.PyDLL(None).sleep(600)
    """)
    run = lab.start()
    pids = [int(pid) for pid in until(lab.notes)[0].split()]
    os.kill(run.pid if victim == "runner" else pids[0], signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)), "the worker and what it started to end")
    run.wait(-9 if victim == "runner" else 0)


def test_an_input_that_is_still_being_copied_is_put_off(lab):
    lab.inputs({"a": "whole", "b": "ha"})
    lab.handler("""
        def work(path):
            text = path.read_text()
            if text == "ha":
                note("read half")
                hold()
            return text
    """)
    run = lab.start()
    until(lab.notes)
    (lab.inp / "b").write_text("half and half")
    lab.open_gate()
    run.wait()
    assert lab.result("b") == "half and half"


def test_a_handler_that_writes_to_its_input_fails_rather_than_loops(lab):
    lab.inputs(["a", "b"])
    lab.handler("def work(path): return path.name == 'b' and path.write_text(path.read_text() + 'x')")
    lab.run("--retries", 0, code=1)
    assert "changes whenever" in lab.failures()["b"]["error"]


def test_an_input_that_the_command_moves_away_is_not_lost(lab):
    names = lab.inputs(3)
    lab.run("--", "mv", "{in}", "{out}")
    assert [(lab.out / name).read_text() for name in names] == list(map(ascii, names))


def test_a_trial_on_an_input_that_is_gone_condemns_no_one(lab):
    lab.inputs(["a", "bad1", "bad2"])
    lab.handler("def work(path): return path.unlink() if path.name == 'a' else 1 / 0")
    lab.run(code=1)
    assert list(lab.failures()) == ["bad1", "bad2"]


def test_from_its_third_owner_on_an_item_runs_alone_and_pre_emption_fails_nothing(lab):
    lab.inputs(9)
    lab.handler("""
        class Work(shardrun.Handler):
            batch_size = 4

            def predict(self, batch):
                if any(path.name == "00002.txt" for path in batch) and not (HERE / "go").exists():
                    os.killpg(0, signal.SIGKILL)
                return [len(batch)] * len(batch)
    """)
    for _ in range(2):
        lab.run(code=-signal.SIGKILL)
    assert ".00002.txt.json.claim2" in lab.placeholders()
    lab.open_gate()
    lab.run()
    assert lab.result("00002.txt") == 1
    assert len(lab.files()) == len(lab.outputs()) == 9


@pytest.mark.parametrize("death", ["os.abort()", "raise RuntimeError('CUDA error: device-side assert triggered')"])
def test_a_death_sends_only_one_batch_through_singly(lab, death):
    lab.inputs(3000)
    lab.handler(f"""
        class Dies(shardrun.Handler):
            batch_size = 16

            def predict(self, batch):
                if any(path.name == "01500.txt" for path in batch):
                    {death}
                time.sleep(0.005)
                return [len(batch)] * len(batch)
    """)
    said = lab.run("--no-fsync", code=1).stderr
    assert int(re.search(r"It held (\d+) items", said)[1]) > 100
    assert list(lab.failures()) == ["01500.txt"]
    alone = [name for name in lab.outputs() if name > "01000" and (lab.out / name).read_text() == "1\n"]
    assert 15 <= len(alone) < 40  # a short batch may hold one item, too


def test_items_that_kill_a_worker_only_together_all_get_done(lab):
    names = lab.inputs(40)
    lab.handler("""
        class Hoards(shardrun.Handler):
            batch_size = 64
            loaded = 0

            def load(self, item):
                self.loaded += 1
                if self.loaded > 3:
                    os.kill(os.getpid(), signal.SIGKILL)
                return item.name

            def predict(self, batch):
                self.loaded -= len(batch)
                return [{"text": ascii(name)} for name in batch]
    """)
    assert lab.run().stderr.count("is being replaced") <= 6
    lab.assert_complete(names)
