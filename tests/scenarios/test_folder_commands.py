"""A command with {in_dir} and {out_dir}."""

import signal
import sys

import pytest

from shardrun.models.user.result_names import ResultNames
from tests.lab import PRELUDE, until

PROGRAM = """
import sys
source, target, form = map(pathlib.Path, sys.argv[1:])
files = sorted(source.iterdir())
note(" ".join(file.name for file in files))
for file in files:
    text = file.read_text()
    if "skip" not in text:
        result = target / str(form).format(stem=file.name.partition(".")[0].removesuffix("_0000"))
        result.parent.mkdir(exist_ok=True)
        result.write_text("half" if any("crash" in each.read_text() for each in files) else text.upper())
    if "hold" in text:
        note("held")
        hold()
(target / "log.txt").write_text("done")
sys.exit("out of cheese" if any("crash" in file.read_text() for file in files) else 0)
"""


def command(lab, form="{stem}.out"):
    (lab.path / "program.py").write_text(PRELUDE.replace("import shardrun", "") + PROGRAM)
    return "--", sys.executable, "program.py", "{in_dir}", "{out_dir}", form


def results(lab):
    return {name: (lab.out / name).read_text() for name in lab.outputs()}


def test_a_program_starts_once_for_each_full_batch(lab):
    names = lab.inputs({f"{at:03}.dat": f"text {at}" for at in range(100)})
    lab.run("--suffix", ".out", *command(lab))
    assert [len(each.split()) for each in lab.notes()] == [32, 32, 32, 4]
    assert results(lab) == {f"{name}.out": f"TEXT {at}" for at, name in enumerate(names)}
    assert (lab.drafts(), lab.placeholders()) == ([], [])


def test_a_skipped_item_fails_alone_and_a_crash_is_narrowed_by_halves(lab):
    lab.inputs({f"{at:02}.dat": {5: "crash", 20: "skip"}.get(at, "fine") for at in range(32)})
    lab.run("--batch-size", 16, "--suffix", ".out", *command(lab), code=1)
    assert results(lab) == {f"{at:02}.dat.out": "FINE" for at in range(32) if at not in (5, 20)}
    errors = {name: each["error"] for name, each in lab.failures().items()}
    assert "status 1: out of cheese" in errors.pop("05.dat") and "wrote no result" in errors.pop("20.dat")
    assert [len(each.split()) for each in lab.notes() if "05.dat" in each] == [16, 8, 4, 2, 1, 1]
    assert len(lab.notes()) <= 13 and not errors


def test_names_that_would_collide_never_share_a_batch(lab):
    names = lab.inputs(
        {name: name for name in ("cats/1.jpg", "dogs/1.jpg", "cats/1.png", "cats/2.jpg", "cats/[2].jpg")}
    )
    assert "cannot be told apart" in lab.run("--suffix", ".out", *command(lab)).stderr
    assert results(lab) == {f"{name}.out": name.upper() for name in names}


def test_produces_and_strip_say_which_result_is_whose(lab):
    lab.inputs({"a_0000.nii.gz": "a", "a_b_0000.nii.gz": "ab", "c_0000.nii.gz": "c"})
    options = ("--strip", "_0000.nii.gz", "--suffix", ".nii.gz")
    lab.run(*options, "--produces", "runs/{stem}_*", *command(lab, "runs/{stem}_seg.nii.gz"))
    assert results(lab) == {"a.nii.gz": "A", "a_b.nii.gz": "AB", "c.nii.gz": "C"}
    lab.out = lab.path / "without"
    assert "--produces says what to take" in lab.run(*options, *command(lab, "runs/{stem}.x"), code=1).stderr


def test_a_result_may_be_a_folder_or_a_link_and_suffix_chooses_among_several(lab):
    lab.inputs({"a.wav": "sound"})
    lab.run("--suffix", ".srt", "--", "sh", "-c", "cd {out_dir}; echo 1 >a.txt; ln -s {in_dir}/a.wav a.srt")
    assert results(lab) == {"a.txt": "1\n", "a.wav.srt": "sound"} and not (lab.out / "a.wav.srt").is_symlink()
    lab.out = lab.path / "folders"
    lab.run("--expect", "*.pdb", "--", "sh", "-c", "ls {in_dir}; mkdir {out_dir}/a; echo 1 >{out_dir}/a/best.pdb")
    assert lab.outputs() == ["a.wav/best.pdb"]


def test_a_log_is_not_taken_for_a_skipped_items_result(lab):
    lab.inputs({"a.wav": "sound", "b.wav": "noise"})
    lab.run("--suffix", ".srt", "--", "sh", "-c", "ls {in_dir}; cd {out_dir}; touch a.log a.srt b.log", code=1)
    assert (lab.outputs(), list(lab.failures())) == (["a.log", "a.wav.srt"], ["b.wav"])


def test_nothing_of_an_interrupted_run_is_published(lab):
    lab.inputs({"a.dat": "fine", "b.dat": "hold"})
    run = lab.start(*command(lab))
    until(lambda: "held" in lab.notes())
    run.signal(signal.SIGTERM)
    run.wait(143)
    assert (lab.files(), lab.drafts()) == ([], [])
    lab.open_gate()
    assert "give --suffix .out" in lab.run(*command(lab)).stderr
    assert results(lab) == {"a.dat": "FINE", "b.dat": "HOLD"}


def test_a_command_takes_either_folders_or_one_item(lab):
    lab.inputs({"a.txt": "text"})
    lab.run("--", "sh", "-c", 'in_dir=x; echo ${in_dir} ${out_dir} >"$1"', "{in}", "{out}")
    assert results(lab) == {"a.txt": "x\n"}
    assert "takes both" in lab.run("--", "ls", "{in_dir}", "{out_dir}", "{out}", code=2).error
    assert "takes both" in lab.run("--", "ls", "{in_dir}", code=2).error
    assert "is for a command with" in lab.run("--produces", "{stem}.x", "--", "cat", code=2).error


@pytest.mark.parametrize(
    ("one", "other", "collide"),
    [
        ("a.jpg", "A.png", True),
        ("a.jpg", "a.b.jpg", True),
        ("a.nii.gz", "a.json", True),
        ("a.jpg", "a_1.jpg", True),
        ("a.jpg", "ab.jpg", False),
        ("a.jpg", "a1.jpg", False),
        ("1.2.3.dcm", "1.2.4.dcm", False),
        ("*.jpg", "a.jpg", False),
    ],
)
def test_which_names_collide(one, other, collide):
    first, second = (ResultNames(name, None, "") for name in (one, other))
    assert first.collides_with(second) == second.collides_with(first) == collide
