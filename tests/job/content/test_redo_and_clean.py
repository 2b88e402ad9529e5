"""What `redo` removes is really computed again, what it sets aside can return, and only `clean` deletes that."""

import pytest

from tests.job.content.file_jobs import done, job, snapshot  # noqa: F401
from tests.runner.threads import run  # noqa: F401


def edit_and_undo(job):
    for text in ("acorn", "apple"):
        job.write({"a.txt": text})
        job.run()


AFTERWARDS = {
    "nothing": lambda job: None,
    "a copy of IN": lambda job: job.copy_inputs(),
    "clean": lambda job: job.command("clean", "-y"),
    "a run over other inputs": lambda job: job.run(include="b.txt"),
}


@pytest.mark.parametrize("then", AFTERWARDS)
def test_what_redo_removes_is_computed_again_although_it_was_once_set_aside(done, then):
    edit_and_undo(done)
    done.command("redo", "--match", "a.txt", "-y")
    AFTERWARDS[then](done)
    assert done.run() == ["a.txt"]
    done.assert_current()


def test_undoing_an_edit_after_redo_brings_no_old_result_back(done):
    done.write({"a.txt": "acorn"})
    done.run()
    done.command("redo", "--match", "a.txt", "-y")
    done.write({"a.txt": "apple"})
    assert done.run() == ["a.txt"]


@pytest.mark.parametrize("then", ["nothing", "a copy of IN"])
def test_what_redo_removes_is_not_taken_from_another_job(lab, done, then):
    other, lab.out = str(lab.out), lab.path / "second"
    assert done.run(reuse=other) == []
    done.command("redo", "--match", "a.txt", "-y")
    AFTERWARDS[then](done)
    assert done.run(reuse=other) == ["a.txt"]


def test_the_result_that_replaced_a_redone_one_is_the_one_that_returns(lab, job):
    lab.handler("def work(path): return os.urandom(8).hex()")
    job.write({"a.txt": "apple"})
    job.run()
    edit_and_undo(job)
    job.command("redo", "--match", "a.txt", "-y")
    job.run()
    second = lab.result("a.txt")
    edit_and_undo(job)
    assert (lab.result("a.txt"), job.summary.reused) == (second, 1)


def test_an_orphan_is_set_aside_and_returns_with_its_input(lab, done):
    away = (lab.inp / "a.txt").rename(lab.path / "away")
    assert (done.run(), len(lab.outputs())) == ([], 3)
    assert "Set aside 1 output" in done.command("redo", "--orphans", "-y")
    done.assert_current()
    away.rename(lab.inp / "a.txt")
    assert (done.run(), done.summary.reused) == ([], 1)
    done.assert_current()


def test_an_orphan_is_not_the_result_of_a_new_input_of_its_name(lab, done):
    (lab.inp / "a.txt").unlink()
    done.run()
    done.write({"a.txt": "acorn"})
    assert done.run() == ["a.txt"]
    done.assert_current()


def test_an_empty_folder_is_taken_for_a_disk_that_is_not_mounted(lab, done):
    (lab.inp / "sub/c.txt").unlink()
    assert "not mounted" in done.command("redo", "--orphans", "-y")
    assert len(lab.outputs()) == 3
    assert "Set aside 1 output" in done.command("redo", "--orphans", "--match", "sub", "-y")


def test_clean_says_the_size_and_asks_first(lab, done):
    assert "Nothing has been set aside" in done.command("clean")
    done.write({"a.txt": "acorn", "b.txt": "basil"})
    done.run()
    size, before = sum(map(len, done.aside())), snapshot(lab.out)
    for typed in ("n\n", None):
        said = done.command("clean", code=2, typed=typed)
        assert f"2 outputs, {size} bytes" in said and "--yes" in said
    assert snapshot(lab.out) == before
    done.command("clean", typed="y\n")
    assert done.aside() == []
    done.assert_current()


def test_after_clean_the_job_still_knows_its_inputs_and_has_lost_only_what_was_aside(lab, done):
    done.write({"a.txt": "acorn"})
    done.run()
    done.command("clean", "-y")
    before = snapshot(lab.out)
    done.run()
    assert snapshot(lab.out) == before
    done.copy_inputs()
    done.write({"a.txt": "apple", "b.txt": "basil"})
    assert done.run() == ["a.txt", "b.txt"]
    done.assert_current()


def test_clean_refuses_a_folder_that_is_no_job(lab, job):
    lab.out.mkdir()
    assert str(lab.out) in job.command("clean", "-y", code=2)
    assert list(lab.out.iterdir()) == []
