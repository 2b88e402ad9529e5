"""One OUT is one job: its record, removing outputs, and sharing it with people and scripts."""

import json
import os
import shutil
import stat
import time

import pytest

from tests.lab import ECHO, until

TWO = """
def other(path, top_k=5, weights=None):
    return "other"

def work(path, top_k=5, weights=None):
    if top_k == "typo":
        raise ValueError("typo")
    return top_k
"""


def test_two_models_never_mix_by_accident(lab):
    lab.inputs(3)
    lab.handler(TWO)
    lab.run("-o", "top_k=5", "--limit", 1)
    assert "made with top_k=5, and this run has top_k=10" in lab.run("-o", "top_k=10", code=2).error
    assert "handler.py:work, and this run has handler.py:other" in lab.run("--model", "handler.py:other", code=2).error
    for options in (["--suffix", ".txt"], ["--drop-extension"], ["--placeholder", "empty"], ["--pack", 2]):
        assert options[0] in lab.run("-o", "top_k=5", "--accept-change", *options, code=2).error
    assert len(lab.files()) == 1
    lab.run("-o", "top_k=10", "--accept-change", "--limit", 1)
    lab.run("-o", "top_k=10", "--workers-per-gpu", 2, "--batch-size", 3)
    assert [lab.result(name[:-5]) for name in lab.outputs()] == [5, 10, 10]


def test_a_file_counts_by_its_content_and_not_by_its_place(lab):
    lab.inputs(3)
    lab.handler(TWO)
    (lab.path / "w.bin").write_text("first")
    lab.run("-o", "weights=w.bin", "--limit", 1)
    (lab.path / "moved").mkdir()
    for name in ("w.bin", "handler.py"):
        shutil.copy(lab.path / name, lab.path / "moved")
    lab.run("--model", lab.path / "moved/handler.py:work", "-o", f"weights={lab.path}/moved/w.bin", "--limit", 1)
    (lab.path / "w.bin").write_text("second")
    assert "another w.bin" in lab.run("-o", "weights=w.bin", code=2).error


def test_a_commands_words_bind_and_so_does_its_script(lab):
    lab.inputs(2)
    (lab.path / "run.sh").write_text("echo $1")
    lab.run("--limit", 1, "--", "sh", "run.sh", "a")
    assert "sh run.sh a, and this run has sh run.sh b" in lab.run("--", "sh", "run.sh", "b", code=2).error
    (lab.path / "run.sh").write_text("echo fixed $1")
    assert "--recompute" in lab.run("--", "sh", "run.sh", "a", code=2).error


@pytest.mark.parametrize("options", [[], ["--suffix", ".txt"]])
def test_a_typo_binds_no_one_while_there_is_no_output(lab, options):
    lab.inputs(3)
    lab.handler(TWO)
    lab.run("-o", "top_k=typo", *options, code=1)
    runs = [lab.start("-o", "top_k=3") for _ in range(3)]
    for run in runs:
        run.wait()
    assert lab.files() == [f"0000{at}.txt.json" for at in range(3)]
    assert (lab.status()["done"], lab.status()["failed"]) == (3, 0)


def test_starting_afresh_neither_counts_nor_clears_a_job_inside_out(lab):
    lab.inputs(["good", "bad"])
    lab.handler("def work(path, fail): return 1 / (fail not in (path.name, 'all'))")
    lab.command("in", "out/inner", "-o", "fail=bad", code=1)
    inner = lab.files()
    lab.run("-o", "fail=all", code=1)
    lab.run("-o", "fail=neither")
    assert lab.files() == ["bad.json", "good.json", *inner]


def test_the_corrected_command_joins_a_job_that_a_quicker_runner_of_it_has_taken(lab):
    lab.inputs(2)
    lab.handler("if os.environ.get('SLOW'): note('loading'); hold()" + TWO)
    lab.run("-o", "top_k=typo", code=1)
    slow = lab.start("-o", "top_k=3", env={"SLOW": "1"})
    until(lab.notes)
    lab.run("-o", "top_k=3", "--limit", 1)
    lab.open_gate()
    slow.wait()
    assert len(lab.files()) == len(lab.outputs()) == 2


def test_a_secret_among_the_options_binds_but_is_never_written(lab):
    lab.inputs(2)
    lab.handler("def work(path, url, api_key): return 1 if '0.' in path.name else int(api_key)")
    options = ("-o", "url=https://me:hunter22@localhost/x", "-o")
    lab.run(*options, "api_key=hunter22", "--include", "*0.txt")
    assert "invalid literal" in lab.run(*options, "api_key=hunter22", code=1).stderr
    assert "another value of -o api_key" in lab.run(*options, "api_key=hunter23", code=2).error
    script = 'echo "$@" "https://host/a?sig=$(printf "hunter%d" $(seq 200 300))" >&2; exit 1'
    words = "--token", "hunter22", "--password=hunter23", "-H", "X-Api-Key: hunter24"
    lab.command("in", "other", "--", "sh", "-c", script, "sh", *words, code=1)
    written = [path for out in ("out", "other") for path in (lab.path / out).rglob("*") if path.is_file()]
    assert len(written) > 6
    assert not any(b"hunter2" in path.read_bytes() for path in written)


def test_a_live_runner_binds_the_job_before_its_first_output(lab):
    lab.inputs(3)
    lab.handler("def work(path, n=0): note(n); hold(); return n")
    first = lab.start("-o", "n=1")
    until(lab.notes)
    assert "n=1, and this run has n=2" in lab.run("-o", "n=2", code=2).error
    assert "A runner is at work" in lab.command("redo", "out", "--match", "*", "--yes", code=2).error
    lab.open_gate()
    first.wait()
    assert lab.notes() == ["1"] * 3


def test_a_handler_that_now_takes_more_types_gets_them(lab):
    lab.inputs(["a.jpg", "b.png"])
    source = "class Work(shardrun.Handler):\n include = {}\n def predict(self, batch): return [1] * len(batch)"
    lab.handler(source.format("('*.JPG',)"))
    assert "left out 1 file (1 .png)" in lab.run().stderr
    lab.handler(source.format("('*.jpg', '*.png')"))
    lab.run("--accept-change")
    assert lab.outputs() == ["a.jpg.json", "b.png.json"]


def test_a_newer_format_is_refused_by_name(lab):
    lab.inputs(1)
    lab.handler()
    (lab.out / ".shardrun").mkdir(parents=True)
    (lab.out / ".shardrun/job").write_text(json.dumps({"format": 4}))
    for words in (["in", "out"], ["status", "out"], ["retry", "out"]):
        assert "format 4" in lab.command(*words, code=2).error


def test_redo_asks_first_and_removes_only_what_was_named(lab):
    names = lab.inputs(["cats/a.jpg", "cats/b.jpg", "dogs/a.jpg", "dogs/c.png"])
    lab.handler()
    lab.run()
    assert "--yes" in lab.command("redo", "out", "--match", "cats/*", code=2).error
    assert len(lab.outputs()) == 4
    lab.command("redo", "out", "--match", "cats/*", stdin="y\n")
    lab.command("redo", "out", "--match", "*.png", "--yes")
    assert lab.outputs() == ["dogs/a.jpg.json"]
    assert lab.status()["pending"] == 3
    lab.run()
    os.utime(lab.inp / "cats/b.jpg", (time.time() + 5,) * 2)
    lab.command("redo", "out", "--changed", "--yes")
    assert lab.outputs() == ["cats/a.jpg.json", "dogs/a.jpg.json", "dogs/c.png.json"]
    lab.run()
    lab.assert_complete(names)


def test_redo_removes_a_folder_output_whole(lab):
    lab.inputs(["sub/a", "sub/b"])
    lab.run("--", "sh", "-c", 'mkdir "$0" && touch "$0/a" "$0/x"', "{out}")
    assert lab.status()["done"] == 2
    lab.command("redo", "out", "--match", "a", "--yes")
    assert lab.files() == ["sub/b/a", "sub/b/x"]
    assert lab.status()["done"] == 1


def test_everything_is_open_to_the_group_where_out_is(lab):
    lab.inputs(["a/b/good", "a/b/bad"])
    lab.handler("def work(path): return 1 / (path.name == 'good')")
    lab.out.mkdir()
    lab.out.chmod(0o775)
    lab.run(code=1, umask=0o077)
    for path in lab.out.rglob("*"):
        wanted = stat.S_IRWXG if path.is_dir() else stat.S_IRGRP | stat.S_IWGRP
        assert path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) == wanted, path


class TestEmptyPlaceholders:
    def test_a_scripts_claims_are_respected_until_they_are_old(self, lab):
        names = lab.inputs(["done", "free", "old", "young"])
        lab.handler()
        lab.out.mkdir()
        (lab.out / "done.json").write_text(json.dumps({"text": "'done'"}))
        for name in ("old", "young"):
            (lab.out / f"{name}.json").touch()
        os.utime(lab.out / "old.json", (time.time() - 4000,) * 2)
        run = lab.start("--placeholder", "empty")
        until(lambda: len(lab.notes()) == 2 and lab.status()["done"] == 3)
        assert lab.status()["running"] == 1
        assert run.is_running
        (lab.out / "young.json").write_text(json.dumps({"text": "'young'"}))
        run.wait()
        assert sorted(lab.notes()) == ["free", "old"]
        lab.assert_complete(names)

    @pytest.mark.parametrize("number", [15, 9])
    def test_a_script_sees_our_claim_and_it_does_not_outlast_us(self, lab, number):
        names = lab.inputs(2)
        lab.handler("def work(path): note(1); hold(); return {'text': path.read_text()}")
        run = lab.start("--placeholder", "empty")
        until(lab.notes)
        assert (lab.out / "00000.txt.json").read_bytes() == b""
        run.signal(number)
        run.wait(None)
        assert lab.files() == ([] if number == 15 else [".00000.txt.json.claim", "00000.txt.json"])
        lab.open_gate()
        lab.run("--placeholder", "empty")
        lab.assert_complete(names)

    def test_an_empty_result_is_done_and_a_failure_leaves_no_output(self, lab):
        lab.inputs(["bad", "empty"])
        lab.handler("def work(path): note(path.name); return {'empty': b''}[path.name]")
        for _ in range(2):
            lab.run("--placeholder", "empty", "--stale-after", 1, code=1)
        assert lab.files() == [".bad.json.failed", "empty.json"]
        assert lab.counts()["empty"] == 1

    def test_the_default_mode_points_to_the_option(self, lab):
        lab.inputs(["a", "b"])
        lab.handler(ECHO)
        lab.out.mkdir()
        (lab.out / "a.json").touch()
        assert "--placeholder empty" in lab.run().stderr


def test_a_comment_is_no_change_and_an_edited_module_is_refused_by_name(lab):
    lab.inputs(3)
    (settings := lab.path / "settings.py").write_text("LABEL = 'old'")
    lab.handler("import settings\ndef work(path): return settings.LABEL")
    lab.run("--limit", 1)
    settings.write_text('# why\nLABEL = "old"\n')
    assert "Warning" not in lab.run("--limit", 1).stderr
    settings.write_text("LABEL = 'newer'")
    assert "another settings.py" in lab.run(code=2).error
    assert "does not go with" in lab.run("--recompute", "--accept-change", code=2).error
    for run in [lab.start("--recompute") for _ in range(3)]:
        run.wait()
    job = json.loads((lab.out / ".shardrun/job").read_text())
    assert (job["epoch"], [each["kept"] for each in job["earlier"]]) == (1, [False])


RESEARCH = """
import sys
from pathlib import Path
HERE = Path(__file__).parent
sys.path.append(str(HERE / "repo"))
import network

def work(path):
    return network.NAME + (HERE / "best.pt").read_text()
"""


def test_a_retrained_checkpoint_and_an_edit_in_a_cloned_repository_are_refused_by_name(lab):
    lab.inputs(2)
    lab.handler(RESEARCH)
    (lab.path / "repo").mkdir()
    (module := lab.path / "repo/network.py").write_text("NAME = 'a'")
    (weights := lab.path / "best.pt").write_text("1")
    lab.run("--limit", 1)
    module.write_text("NAME = 'bb'")
    weights.write_text("2")
    error = lab.run(code=2).error
    assert "another network.py" in error and "another best.pt" in error
    lab.run("--recompute")
    assert [lab.result(name[:-5]) for name in lab.outputs()] == ["bb2", "bb2"]


def test_weights_that_the_first_run_fetches_are_no_change_and_bind_later_runs(lab):
    lab.inputs(3)
    lab.handler("import os\nif not os.path.exists('net.pt'): os.system('echo 1 >net.pt')\ndef work(path): return 1")
    lab.run("--limit", 1)
    lab.run("--limit", 1)
    (lab.path / "net.pt").write_text("2")
    assert "another net.pt" in lab.run(code=2).error
