"""An output is its own item's, and whole; an input is never touched."""

import os
import re
import stat
import sys

import pytest

from shardrun.job.protocol import layout
from tests.lab import until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
AS_ANY_USER = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") if os.geteuid() == 0 else ()
"""Root without its capabilities is refused what any user is."""


@on_linux
@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("exec > >(sleep 1.5; cat); cat", "a.txt"),
        ("(sleep 1.5; echo -n data) 2>/dev/null &", "a.txt"),
        ("cat > >(exec >{out}; sleep 1.5; cat)", "a"),
        ("mkdir {out}; cat > >(exec >{out}/x; sleep 1.5; cat)", "a/x"),
    ],
)
def test_a_result_is_published_only_when_its_last_writer_has_gone(lab, script, output):
    lab.inputs({"a": "data"})
    run = lab.run("--", "bash", "-c", script)
    assert (lab.out / output).read_text() == "data" and "Warning" not in run.stderr


@on_linux
def test_a_server_that_a_command_starts_holds_nothing_up(lab):
    lab.inputs({"a": "data"})
    run = lab.run("--", "sh", "-c", "sleep 600 >/dev/null & cat")
    assert (lab.out / "a.txt").read_text() == "data" and "sh left a process running" in run.stderr


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["--include", "*.jpg"], ["--include", "*.png"]),
        (["--exclude", "b.jpg"], ["--exclude", "b.png"]),
    ],
)
def test_an_output_made_from_one_input_never_counts_for_another(lab, first, second):
    lab.inputs(["a.jpg", "b.jpg", "b.png", "c.png"])
    lab.handler()
    lab.run("--drop-extension", *first)
    made = (lab.out / "b.json").read_text()
    assert re.search(r"b\.\w+ and b\.\w+ would both become b.json", lab.run("--drop-extension", *second, code=2).error)
    lab.run("--drop-extension", *first)
    assert lab.status()["complete"]
    lab.command("redo", "out", "--match", "b.json", "--yes")
    lab.run("--drop-extension", *second)
    assert (lab.out / "b.json").read_text() != made
    lab.run("--drop-extension", *first, code=2)


def test_an_input_that_comes_later_or_is_taken_at_the_same_time_is_refused_too(lab):
    lab.inputs(["a_0.nii"])
    lab.handler("def work(path):\n    note(path.name)\n    hold()")
    lab.start("--strip", "_0.nii")
    until(lab.notes)
    lab.inputs(["a"])
    assert "a_0.nii and a would both" in lab.run("--strip", "_0.nii", "--include", "a", code=2).error


def test_an_input_that_was_converted_takes_over_the_name_of_its_output(lab):
    lab.inputs(["a.wav", "a.xml"])
    lab.handler()
    lab.run("--drop-extension", "--exclude", "*.xml")
    (lab.inp / "a.wav").rename(lab.inp / "a.flac")
    lab.run("--drop-extension", "--exclude", "*.xml")
    assert (lab.notes(), lab.outputs()) == (["a.wav", "a.flac"], ["a.json"])


@pytest.mark.parametrize("script", ["ln {in} {out}", "mkdir {out}; ln {in} {out}/x", "ln -s {in} {out}"])
def test_an_input_that_a_result_links_to_keeps_its_mode(lab, script):
    lab.inputs(["a"])
    (lab.inp / "a").chmod(0o600)
    lab.out.mkdir()
    lab.out.chmod(0o775)
    lab.run("--", "sh", "-c", script)
    assert stat.S_IMODE((lab.inp / "a").stat().st_mode) == 0o600


@pytest.mark.parametrize(("source", "options"), [("in/t.csv", ["--split", 5]), ("in", ["--include", "t.*"])])
def test_collect_replaces_its_own_file_beside_the_input(lab, source, options):
    lab.inputs({"t.csv": "id,text\n1,a\n"})
    lab.handler("def work(item): return 1")
    lab.command(source, "out", *options)
    for _ in range(2):
        lab.command("collect", "out", "in/results.csv")
    lab.command("collect", "out", "in/t.csv", code=2)


def test_no_input_is_replaced_whether_or_not_it_is_done(lab):
    lab.inputs(["a.html", "b.html", "c.csv"])
    lab.handler()
    lab.run("--limit", 1)
    for words in (["report", "out", "in/a.html"], ["report", "out", "in/b.html"], ["collect", "out", "in/c.csv"]):
        assert "is in the job's input" in lab.command(*words, code=2).error


def test_a_name_cannot_pass_for_a_message(lab):
    lab.inputs(["a\nError: forged.1", "a\nError: forged.2", "ok"])
    lab.handler("def work(path):\n    if path.name != 'ok': raise ValueError(path.name)")
    texts = [lab.run("--drop-extension", code=2).stderr, lab.run(code=1).stderr]
    texts += [lab.command("status", "out", *flags).stdout for flags in ([], ["--failed"])]
    texts.append("".join(path.read_text() for path in (lab.out / layout.LOGS).iterdir()))
    assert all("forged" in text and not re.search("^Error: forged", text, re.MULTILINE) for text in texts), texts


def as_any_user(lab, *words):
    return lab.start_program(*AS_ANY_USER, sys.executable, "-m", "shardrun", *words).wait()


def test_a_read_only_folder_is_a_result_that_can_be_done_again(lab):
    lab.inputs(["a"])
    script = "mkdir -p {out}/deep; touch {out}/deep/x; chmod a-w {out}/deep {out}"
    as_any_user(lab, "in", "out", "--", "sh", "-c", script)
    assert lab.outputs() == ["a/deep/x"]
    as_any_user(lab, "redo", "out", "--match", "a", "--yes")
    assert lab.outputs() == lab.drafts() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")
def test_what_another_users_dead_run_left_does_not_stop_the_job(lab):
    lab.inputs(["sub/a", "sub/b"])
    lab.handler()
    lab.run("--limit", 1)
    draft = lab.out / layout.draft("dead", "sub/a.json")
    draft.mkdir(parents=True)
    for path in (draft / "part", lab.out / "sub/.a.json.claim"):
        path.write_text("dead\n")
    for path in (draft, lab.out / "sub/.a.json.claim", lab.out / "sub"):
        os.chown(path, 60001, 60001)
    (lab.out / "sub").chmod(0o1777)
    assert "only that user can remove" in as_any_user(lab, "in", "out").stderr
    assert lab.status()["complete"]
