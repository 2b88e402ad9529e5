"""What users' functions, classes and commands can do."""

import json
import sys

import numpy as np
import pytest

from tests.lab import is_running, until


def test_arrays_of_different_shapes_never_share_a_batch(lab):
    names = lab.inputs(60)
    lab.handler("""
        import numpy as np

        class Stack(shardrun.Handler):
            suffix = ".npy"
            batch_size = 8

            def load(self, item):
                number = int(item.path.stem)
                return {"x": np.full((1 + number % 3, 2), number), "name": item.name}

            def predict(self, batch):
                note(len(batch))
                return np.stack([each["x"] for each in batch])

            def close(self):
                note("closed")
    """)
    lab.run()
    for number, name in enumerate(names):
        assert np.load(lab.out / f"{name}.npy").tolist() == [[number] * 2] * (1 + number % 3)
    *sizes, last = lab.notes()
    assert (sum(map(int, sizes)), last) == (60, "closed")
    assert max(map(int, sizes)) > 1


def test_loading_and_saving_run_beside_predict(lab):
    lab.inputs(12)
    lab.handler("""
        import threading
        loading, saving = threading.Event(), threading.Event()

        class Overlap(shardrun.Handler):
            batch_size = 1

            def load(self, item):
                if item.name == "00006.txt":
                    loading.set()
                return item.name

            def predict(self, batch):
                if batch == ["00005.txt"]:
                    assert loading.wait(60)
                if batch == ["00002.txt"]:
                    saving.set()
                return [b"1"]

            def save(self, result, item, path):
                assert item.name != "00001.txt" or saving.wait(60)
                path.write_bytes(result)
    """)
    lab.run("--retries", 0, "--loaders", 1)


def test_loaded_items_wait_in_a_bounded_queue(lab):
    lab.inputs(600)
    lab.handler("""
        class Counts(shardrun.Handler):
            waiting = set()

            def load(self, item):
                self.waiting.add(item.name)
                return item.name

            def predict(self, batch):
                time.sleep(0.002)
                waiting = len(self.waiting)
                self.waiting.difference_update(batch)
                return [waiting] * len(batch)
    """)
    lab.run("--batch-size", 4, "--loaders", 2, "--no-fsync")
    assert max(lab.result(name[:-5]) for name in lab.outputs()) <= 3 * 4 + 2


def test_loaders_multiply_while_they_only_wait(lab):
    lab.inputs(400)
    lab.handler("""
        import threading

        class Waits(shardrun.Handler):
            def load(self, item):
                time.sleep(0.05)
                return threading.get_ident()

            def predict(self, batch):
                return batch
    """)
    lab.run("--no-fsync")
    assert len({lab.result(name[:-5]) for name in lab.outputs()}) >= 8


def test_folders_as_items_and_as_outputs(lab):
    lab.inputs(["p/1/a.dcm", "p/1/deep/b.dcm", "p/2/a.dcm", "p/3/a.dcm", "p/4/a.dcm", "loose.txt", "p/.hidden/a"])
    lab.handler("""
        class Scans(shardrun.Handler):
            suffix = ""
            include = ("*.dcm",)

            def load(self, item):
                return item

            def predict(self, batch):
                for item in batch:
                    item.out.mkdir()
                    if item.name != "p/3":
                        name = "log.txt" if item.name == "p/4" else "mask.nii"
                        (item.out / name).write_text(str(len(list(item.path.rglob("*.dcm")))))
                return [None] * len(batch)
    """)
    lab.run("--folders", 2, "--expect", "*.NII", "--batch-size", 1, code=1)
    assert {name: (lab.out / name).read_text() for name in lab.outputs()} == {"p/1/mask.nii": "2", "p/2/mask.nii": "1"}
    assert "empty folder" in lab.failures()["p/3"]["error"]
    assert "--expect" in lab.failures()["p/4"]["error"]
    assert [lab.status()[name] for name in ("total", "done", "failed")] == [4, 2, 2]
    assert lab.drafts() == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_handler_imports_its_neighbours_and_starts_processes(lab, method):
    lab.inputs(3)
    (lab.path / "code").mkdir()
    (lab.path / "code/helper.py").write_text("FACTOR = 3")
    (lab.path / "code/model.py").write_text(f"""
import multiprocessing, helper

def triple(number):
    return number * helper.FACTOR

def work(path):
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        return pool.map(triple, [int(path.stem), 5])
""")
    (lab.path / "queue.py").write_text("raise SystemExit('a file in the working folder shadowed the standard library')")
    program = [sys.executable, "-P", "-m", "shardrun", "in", "out"]
    lab.start_program(*program, "--model", "code/model.py:work").wait()
    assert lab.result("00002.txt") == [6, 15]


def test_a_model_from_a_package(lab):
    lab.inputs(1)
    (lab.path / "pack").mkdir()
    (lab.path / "pack/__init__.py").touch()
    (lab.path / "pack/net.py").write_text("class Plain:\n def predict(self, batch): return [self.device] * len(batch)")
    lab.run("--model", "pack.net:Plain")
    assert lab.result("00000.txt") == "cpu"


def test_debug_runs_in_this_process_and_stops_at_the_first_error(lab):
    lab.inputs(["a", "b", "c"])
    lab.handler("def work(path): note(os.getpid()); return 1 / (path.name != 'b')")
    run = lab.run("--debug", "--workers-per-gpu", 2, code=1)
    assert lab.notes() == [str(run.pid)] * 2
    assert "ZeroDivisionError" in run.stderr
    assert "while processing b" in run.stderr
    assert lab.files() == ["a.json"]
    lab.handler("def work(path):\n if path.name == 'c': breakpoint()\n return 1")
    assert "(Pdb) 'c'" in lab.run("--debug", "--accept-change", stdin="path.name\nc\n").stdout
    assert lab.status()["complete"]


def test_debug_from_a_variable_or_the_file_ends_as_the_flag_does(lab):
    lab.inputs(1)
    lab.handler("def work(path): return 1 / 0")
    assert "ZeroDivisionError" in lab.run(env={"SHARDRUN_DEBUG": "1"}, code=1).stderr
    (lab.path / "debug.toml").write_text("debug = true")
    assert "Read settings from debug.toml" in lab.run("--config", "debug.toml", code=1).stderr
    assert lab.files() == []


class TestCommands:
    def test_standard_output_is_the_result_without_out(self, lab):
        lab.inputs({"a.md": "one two", "empty.md": ""})
        lab.run("--", "cat", "{in}")
        assert {name: (lab.out / name).read_text() for name in lab.files()} == {
            "a.md.txt": "one two",
            "empty.md.txt": "",
        }

    def test_without_in_the_input_is_standard_input(self, lab):
        lab.inputs({"a": "one two"})
        lab.run("--", "wc", "-w")
        assert (lab.out / "a.txt").read_text().strip() == "2"

    def test_paths_are_absolute_and_out_has_the_extension(self, lab):
        lab.inputs(["a.mp4"])
        script = "import json, sys; json.dump(sys.argv[1:], open(sys.argv[2][6:], 'w'))"
        lab.command(
            "--suffix", ".nii.gz", "in", "out", "--", sys.executable, "-c", script, "{in}", "--out={out}", "--help"
        )
        source, out, flag = json.loads((lab.out / "a.mp4.nii.gz").read_text())
        assert (source, out.endswith(".nii.gz"), flag) == (str(lab.inp / "a.mp4"), True, "--help")

    def test_failures_keep_the_end_of_standard_error_and_publish_nothing(self, lab):
        lab.inputs(["crash", "fail", "good", "silent", "zzz"])
        script = """case $0 in
            *fail) echo half >"$1"; seq 5000 >&2; echo "CUDA error: out of memory" >&2; exit 3;;
            *crash) kill -SEGV $$;; *silent) ;; *) echo whole >"$1";; esac"""
        lab.run("--", "sh", "-c", script, "{in}", "{out}", code=1)
        failures = lab.failures()
        assert failures["fail"]["error"] == "sh exited with status 3: CUDA error: out of memory"
        assert "4999\n5000" in failures["fail"]["traceback"]
        assert "SIGSEGV" in failures["crash"]["error"]
        assert "wrote nothing" in failures["silent"]["error"]
        assert (lab.outputs(), lab.drafts()) == (["good", "zzz"], [])

    def test_a_timeout_ends_the_whole_tree(self, lab):
        lab.inputs(["a", "slow"])
        script = 'case $0 in *slow) (sleep 600 & printf "$!\\0" >>notes); sleep 600;; esac'
        lab.run("--timeout", 1, "--retries", 0, "--", "sh", "-c", script, "{in}", code=1)
        assert "--timeout" in lab.failures()["slow"]["error"]
        assert [is_running(int(pid)) for pid in lab.notes()] == [False]

    def test_a_missing_program_is_named(self, lab):
        lab.inputs(1)
        assert "'no-such-program' was not found" in lab.run("--", "no-such-program", "{in}", code=2).error
        assert "No shell" in lab.run("--", "cp {in} {out}", code=2).error


@pytest.mark.parametrize("result", ["self.buffer[: len(batch)]", "list(self.buffer[: len(batch)])"])
def test_predict_may_reuse_its_buffer(lab, result):
    names = lab.inputs(100)
    lab.handler(f"""
        import numpy as np

        class Reuses(shardrun.Handler):
            batch_size = 4
            buffer = np.zeros((4, 1), int)

            def predict(self, batch):
                self.buffer[: len(batch), 0] = [int(path.stem) for path in batch]
                return {result}
    """)
    lab.run()
    assert [lab.result(name) for name in names] == [[number] for number in range(100)]


def test_a_data_frame_is_not_taken_for_a_list_of_its_column_names(lab):
    lab.inputs(1)
    lab.handler("""
        class Frame(list):
            columns = ["score"]

        class Work(shardrun.Handler):
            def predict(self, batch):
                return Frame(Frame.columns)
    """)
    assert "to_dict" in lab.run(code=1).stderr


@pytest.mark.parametrize("ending", ["pass", "hold()"])
def test_a_pool_left_open_or_a_close_that_hangs_does_not_hold_the_run(lab, ending):
    lab.inputs(2)
    lab.handler(f"""
        import atexit, concurrent.futures

        class Work(shardrun.Handler):
            def __init__(self):
                self.pool = concurrent.futures.ProcessPoolExecutor(1)
                atexit.register(note, "atexit")

            def predict(self, batch):
                return list(self.pool.map(str, batch))

            def close(self):
                {ending}
    """)
    run = lab.run("--timeout", 5)
    assert ("Does close() hang?" in run.stderr, lab.notes()) == (
        (False, ["atexit"]) if ending == "pass" else (True, [])
    )


def test_from_python_instances_and_closures_are_told_apart_and_debug_leaves_no_trace(lab):
    lab.inputs(3)
    script = """
import os, pathlib, pytest, shardrun

class Says(shardrun.Handler):
    def __init__(self, word):
        self.word = word
    def predict(self, batch):
        return [self.word] * len(batch)

def says(word):
    return lambda path: word

for make in (Says, says):
    shardrun.run("in", make.__name__ + "-" + str(make is says), model=make("A"), limit=1)
    with pytest.raises(shardrun.UsageError, match="word=A, and this run has word=B"):
        shardrun.run("in", make.__name__ + "-" + str(make is says), model=make("B"))

before = dict(os.environ)
for number in (1, 2):
    pathlib.Path("edited.py").write_text(f"def work(path): return {number}")
    shardrun.run("in", "out", model="edited.py:work", debug=True, limit=1, accept_change=True)
assert dict(os.environ) == before
"""
    lab.start_program(sys.executable, "-c", script).wait()
    assert [lab.result(name[:-5]) for name in lab.outputs()] == [1, 2]


def test_a_call_that_hangs_after_many_brief_ones_holds_back_no_result(lab):
    lab.inputs(3000)
    lab.handler("""
        calls = []

        def work(path):
            calls.append(path)
            if len(calls) == 2001:
                hold()
        """)
    run = lab.start("--no-fsync")
    until(lambda: len(lab.outputs()) == 2000)
    lab.open_gate()
    run.wait()
    assert len(lab.outputs()) == 3000
