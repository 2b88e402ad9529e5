"""Folders as people really keep them."""

import os
import sys

import pytest

from tests.lab import until

ODD = [
    "a/same.txt",
    "b/same.txt",
    "x.jpg",
    "x.png",
    "写真/Привет мир.TXT",
    "-rf",
    "[a-z]*?.txt",
    "line\nbreak.txt",
    "\x1b[31mred.txt",
    "{out}",
    "{in} $(id) `id` ;'\"%s.txt",
    "b.claim",
    "c.failed",
    "é" * 123 + ".txt",
    "n" * 250,
    *([os.fsdecode(b"caf\xe9.txt"), "X.JPG"] if sys.platform == "linux" else []),
]


def test_any_name_goes_through_a_handler(lab):
    lab.inputs(ODD)
    lab.handler("def work(path): return {'text': path.read_text(), 'name': path.name}")
    lab.run()
    lab.assert_complete(ODD)
    assert all(lab.result(name)["name"] == os.path.basename(name) for name in ODD)
    assert lab.status()["done"] == len(ODD)
    assert "no new output" in lab.run().stderr


def test_any_name_goes_through_a_command(lab):
    lab.inputs(ODD)
    lab.run("--", "cp", "{in}", "{out}")
    assert {name: (lab.out / name).read_text() for name in lab.files()} == {name: ascii(name) for name in ODD}
    assert lab.status()["done"] == lab.status()["total"] == len(ODD)


def test_any_name_can_fail_be_shown_and_be_retried(lab):
    lab.inputs([*ODD, "!good"])
    lab.handler("""
        def work(path):
            if path.name != "!good" and not (HERE / "go").exists():
                raise ValueError(path.name)
            return {"text": path.read_text()}
    """)
    shown = [
        lab.run("-v", code=1).stderr,
        *(lab.command("status", "out", *more).stdout for more in ([], ["--failed"], ["--json"])),
    ]
    shown += [log.read_text() for log in (lab.out / ".shardrun/logs").iterdir()]
    assert not any("\x1b" in text for text in shown)
    assert "line\\nbreak.txt" in shown[2]
    assert sorted(lab.failures()) == sorted(ODD)
    lab.command("retry", "out")
    lab.open_gate()
    lab.run()
    lab.assert_complete([*ODD, "!good"])


def test_a_long_name_is_claimed_and_taken_over_under_its_hash(lab):
    names = lab.inputs(["n" * 250])
    lab.handler("def work(path): note(1); hold(); return {'text': path.read_text()}")
    run = lab.start()
    until(lab.notes)
    assert lab.status()["running"] == 1
    run.kill()
    lab.open_gate()
    lab.run()
    lab.assert_complete(names)


def test_a_name_too_long_for_its_output_fails_by_name(lab):
    lab.inputs(["a", "n" * 255, "z"])
    lab.handler()
    lab.run(code=1)
    assert "too long" in lab.failures()["n" * 255]["error"]


def test_links_are_followed_and_loops_litter_and_out_are_left_out(lab):
    lab.inputs(["a", "sub/b", ".hidden", ".git/x", "Thumbs.db", "__MACOSX/a", "sub/@eaDir/b"])
    (lab.path / "elsewhere").mkdir()
    (lab.path / "elsewhere/c").write_text("c")
    for link, target in {"far": "../elsewhere", "again": "a", "sub/loop": "..", "up": "..", "gone": "nothing"}.items():
        (lab.inp / link).symlink_to(target)
    os.mkfifo(lab.inp / "pipe")
    lab.out = lab.inp / "results"
    (lab.inp / "to-out").symlink_to("results")
    lab.handler()
    lab.run(code=1)
    assert "link to a file that does not exist" in lab.failures()["gone"]["error"]
    lab.run(code=1)
    assert lab.outputs() == ["a.json", "again.json", "far/c.json", "sub/b.json"]


def test_an_unreadable_folder_is_reported_and_the_job_is_not_complete(lab):
    lab.inputs(["a", "locked/b"])
    lab.handler()
    # Root can read anything, so the refusal is injected.
    script = """
import os, shardrun.cli
real = os.scandir
def scandir(path="."):
    if str(path).endswith("in/locked"):
        raise PermissionError(13, "Permission denied", path)
    return real(path)
os.scandir = scandir
shardrun.cli.main()
"""
    assert "Cannot read the folder locked" in lab.start_python("-c", script, "in", "out").wait(1).stderr
    assert lab.outputs() == ["a.json"]
    assert not lab.status()["complete"]


@pytest.mark.parametrize(
    ("options", "outputs"),
    [
        (["--include", "*.jpg", "--exclude", "old"], ["A.JPG.json", "raw/c.jpg.json"]),
        (["--include", "raw/*", "--exclude", "*.gz"], ["raw/c.jpg.json"]),
        (["--drop-extension", "--suffix", "txt", "--include", "*.jpg"], ["A.txt", "old/b.txt", "raw/c.txt"]),
        (["--strip", "_0000.nii.gz", "--include", "*.gz"], ["raw/scan.json"]),
    ],
)
def test_choosing_items_and_naming_outputs(lab, options, outputs):
    lab.inputs(["A.JPG", "old/b.jpg", "raw/c.jpg", "raw/scan_0000.nii.gz"])
    lab.handler("def work(path): return 'x'")
    assert "This run left out" in lab.run(*options).stderr
    assert lab.outputs() == outputs


@pytest.mark.parametrize(("names", "options"), [(["x.jpg", "x.png"], ["--drop-extension"]), (["x", "x.json/y"], [])])
def test_two_inputs_with_one_output_name_are_refused_by_name(lab, names, options):
    lab.inputs(names)
    lab.handler()
    assert "would both become x.json" in lab.run(*options, code=2).error
    assert lab.files() == []


def test_one_file_as_in(lab):
    lab.inputs(["a", "b"])
    lab.handler()
    lab.command("in/b", "out")
    lab.assert_complete(["b"])


def test_a_list_of_files_and_the_status_of_the_latest_selection(lab):
    lab.inputs(["a", "b", "bad", "sub/é", "sub/d"])
    lab.handler("def work(path): return 1 / (path.name != 'bad')")
    lab.run("--include", "b*", code=1)
    (lab.path / "list").write_bytes("a\r\n\r\nsub\\é\r\n./a\r\nsub/d\r\n".encode("utf-16"))
    lab.run("--files", "list", "--limit", 2)
    status = lab.status()
    assert [status[name] for name in ("total", "done", "failed", "pending", "failures")] == [3, 2, 0, 1, []]
    lab.run("--files", "list")
    assert lab.outputs() == ["a.json", "b.json", "sub/d.json", "sub/é.json"]


def test_what_another_runner_makes_meanwhile_is_not_said_to_be_kept(lab):
    lab.inputs(40)
    lab.handler("import os\ndef work(path): note(os.getpid()); hold(); return 1")
    runs = [lab.start("--workers-per-gpu", 1) for _ in range(2)]
    until(lambda: len(set(lab.notes())) == 2)
    lab.open_gate()
    assert [run.wait().stderr.count("It kept") for run in runs] == [0, 0]
