"""The same command, after inputs or outputs have changed, does the difference. Workers are threads."""

import json
import os
import shutil

import pytest

import shardrun
from shardrun import UsageError
from shardrun.job.content import file_check
from shardrun.runner.claimer import Claimer
from tests.job.content.file_jobs import SHOUT, TEXTS, done, job, snapshot, swap, wait_for_the_clock  # noqa: F401
from tests.runner.threads import run  # noqa: F401

EVERY_NAME = ["a.txt", "b.txt", "c.txt"]


@pytest.mark.parametrize("how", ["plain", "empty placeholders", "as claimed work"])
def test_only_a_replaced_input_is_computed_and_undoing_that_costs_nothing(lab, job, how, monkeypatch, capsys):
    job.options |= {"placeholder": "empty"} if how == "empty placeholders" else {}
    monkeypatch.setattr(file_check, "FEW_FILES", 0) if how == "as claimed work" else None
    job.write(TEXTS)
    job.run()
    times = (lab.inp / "a.txt").stat()
    job.write({"a.txt": "acorn"})
    os.utime(lab.inp / "a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert job.run() == ["a.txt"]
    said = capsys.readouterr().err
    assert "1 input has changed (a.txt)" in said and "It kept 2, reused 0 and computed 1." in said
    job.assert_current()
    assert [json.loads(text) for text in job.aside()] == ["a.txt APPLE"]
    for text in ("apple", "acorn", "apple"):
        job.write({"a.txt": text})
        assert (job.run(), job.summary.kept, job.summary.reused) == ([], 2, 1)
        job.assert_current()


def test_a_copy_of_in_is_read_once_and_then_a_run_writes_nothing(lab, done):
    done.copy_inputs()
    assert (done.run(), done.aside()) == ([], [])
    before = snapshot(lab.out)
    done.run()
    assert snapshot(lab.out) == before


def test_a_handlers_result_is_not_given_to_another_name(lab, done):
    swap(lab.inp / "a.txt", lab.inp / "b.txt")
    assert done.run() == ["a.txt", "b.txt"]
    done.assert_current()
    (lab.inp / "a.txt").rename(lab.inp / "d.txt")
    assert (done.run(), lab.result("d.txt")) == (["d.txt"], "d.txt BERRY")


def test_folders_of_in_that_are_swapped_are_noticed(lab, job):
    job.write({"x/a.txt": "apple", "y/a.txt": "acorn"})
    job.run()
    swap(lab.inp / "x", lab.inp / "y")
    assert job.run() == ["a.txt", "a.txt"]
    job.assert_current()


def test_a_link_counts_by_what_it_leads_to(lab, done):
    (lab.inp / "link.txt").symlink_to("a.txt")
    done.run()
    (lab.inp / "link.txt").unlink()
    (lab.inp / "link.txt").symlink_to("b.txt")
    assert done.run() == ["link.txt"]
    done.write({"b.txt": "basil"})
    assert done.run() == ["b.txt", "link.txt"]
    done.assert_current()


def test_another_in_with_the_same_names_costs_only_what_differs(lab, done):
    lab.inp = shutil.copytree(lab.inp, lab.path / "other")
    done.write({"b.txt": "basil"})
    assert done.run() == ["b.txt"]
    done.assert_current()


@pytest.mark.parametrize("victim", ["a.txt", "b.txt"], ids=["finished", "in use"])
def test_an_input_that_is_replaced_during_the_run_is_current_at_its_end(lab, job, victim):
    lab.handler(f"""
        def work(path):
            text = path.read_text()
            if path.name == "b.txt" and (HERE / "new").exists():
                while not (HERE / "out/a.txt.json").exists():
                    time.sleep(0.01)
                (HERE / "new").replace(path.with_name({victim!r}))
            return f"{{path.name}} {{text.upper()}}"
    """)
    job.write({"a.txt": "apple"})
    job.run()
    job.write({"b.txt": "berry"})
    (lab.path / "new").write_text("fresh")
    job.run()
    assert lab.result(victim) == f"{victim} FRESH"
    job.assert_current()


def test_an_input_outside_the_selection_waits_for_a_run_that_takes_it(lab, done):
    done.write({"a.txt": "acorn", "b.txt": "basil"})
    assert done.run(include="a.txt") == ["a.txt"]
    assert "b.txt has changed since the job ran" in done.command("status")
    assert done.run() == ["b.txt"]
    done.assert_current()


def test_status_and_collect_say_that_in_has_changed(lab, done, capsys):
    done.copy_inputs()
    assert "changed" not in done.command("status")
    done.write({"a.txt": "acorn"})
    before = snapshot(lab.out)
    warning = "a.txt has changed since the job ran. Run the same command again to do the difference."
    assert warning in done.command("status")
    assert warning in done.command("collect", str(lab.path / "all.jsonl"))
    assert snapshot(lab.out) == before
    done.run()
    assert "changed" not in done.command("status") + done.command("collect", str(lab.path / "next.jsonl"))


def test_a_job_with_results_set_aside_and_not_yet_remade_is_not_complete(lab, done):
    done.write({"a.txt": "acorn", "b.txt": "basil"})
    assert len(done.run(limit=1)) == 1
    assert (lab.status()["complete"], lab.status()["done"]) == (False, 2)
    with pytest.raises(UsageError, match="not finished"):
        shardrun.results(lab.out)


def test_under_drop_extension_a_replaced_input_is_noticed(lab, job):
    job.options["drop_extension"] = True
    job.write({"a.txt": "apple"})
    job.run()
    job.write({"a.txt": "acorn"})
    assert (job.run(), lab.result("a")) == (["a.txt"], "a.txt ACORN")
    job.write({"a.txt": "apple"})
    assert (job.run(), lab.result("a")) == ([], "a.txt APPLE")


def test_under_drop_extension_a_handlers_result_is_not_given_to_another_extension(lab, job):
    job.options["drop_extension"] = True
    job.write({"a.txt": "apple"})
    job.run()
    (lab.inp / "a.txt").rename(lab.inp / "a.md")
    assert (job.run(), lab.result("a")) == (["a.md"], "a.md APPLE")


def test_a_deleted_output_is_computed_again_although_a_copy_is_aside(lab, done):
    for text in ("acorn", "apple"):
        done.write({"a.txt": text})
        done.run()
    (lab.out / "a.txt.json").unlink()
    assert done.run() == ["a.txt"]
    done.assert_current()


def test_once_a_deleted_output_is_made_again_a_run_writes_nothing(lab, done):
    (lab.out / "a.txt.json").unlink()
    done.run()
    before = snapshot(lab.out)
    done.run()
    assert snapshot(lab.out) == before


def test_an_edited_output_is_kept_while_its_input_is_the_same(lab, done):
    (lab.out / "a.txt.json").write_text('"corrected"')
    assert done.run() == []
    done.copy_inputs()
    assert (done.run(), lab.result("a.txt")) == ([], "corrected")
    done.write({"a.txt": "acorn"})
    assert (done.run(), done.aside()) == (["a.txt"], ['"corrected"'])


def test_an_edited_output_that_a_run_has_seen_comes_back_with_its_input(lab, done):
    (lab.out / "a.txt.json").write_text('"corrected"')
    done.copy_inputs()
    done.run()
    done.write({"a.txt": "acorn"})
    assert done.run() == ["a.txt"]
    done.write({"a.txt": "apple"})
    assert (done.run(), lab.result("a.txt")) == ([], "corrected")


@pytest.mark.parametrize("how", ["rewritten", "renamed", "in a renamed folder"])
def test_a_failure_is_forgotten_when_its_input_is_mended(lab, job, how):
    (spare := lab.path / "mended").mkdir()
    (spare / "c.txt").write_text("cocoa")
    job.write({"a.txt": "apple", "sub/c.txt": "wrong"})
    job.run(code=1)
    assert job.run(code=1) == []
    wait_for_the_clock(lab.path)
    if how == "rewritten":
        job.write({"sub/c.txt": "cocoa"})
    elif how == "renamed":
        (spare / "c.txt").replace(lab.inp / "sub/c.txt")
    else:
        swap(lab.inp / "sub", spare)
    assert job.run() == ["c.txt"]
    job.assert_current()


def test_a_failure_that_is_recorded_after_its_input_was_mended_is_forgotten(job, monkeypatch):
    def fail_late(*arguments, fail=Claimer.fail):
        job.write({"b.txt": "berry"})
        wait_for_the_clock(job.lab.path)
        fail(*arguments)

    monkeypatch.setattr(Claimer, "fail", fail_late)
    job.write({"a.txt": "apple", "b.txt": "wrong"})
    assert job.run(retries=0) == ["a.txt", "b.txt", "b.txt"]
    job.assert_current()


def test_an_input_that_turns_bad_has_no_result_until_it_is_put_back(lab, done):
    done.write({"a.txt": "wrong"})
    done.run(code=1)
    assert (list(lab.failures()), "a.txt.json" in lab.outputs()) == (["a.txt"], False)
    done.write({"a.txt": "apple"})
    assert done.run() == []
    done.assert_current()


def test_outputs_with_no_record_are_adopted_if_they_are_newer_than_their_inputs(done):
    done.forget_records()
    assert done.run() == []
    done.copy_inputs()
    done.write({"a.txt": "acorn"})
    assert done.run() == ["a.txt"]


@pytest.mark.parametrize(
    ("flag", "computed", "result"), [("recompute", ["a.txt"], "ACORN"), ("accept_change", [], "APPLE")]
)
def test_an_output_with_no_record_that_is_older_than_its_input_is_a_question(lab, done, flag, computed, result):
    done.forget_records()
    done.write({"a.txt": "acorn"})
    before = done.contents()
    with pytest.raises(UsageError, match=r"(?s)1 input \(a.txt\).*--recompute.*--accept-change"):
        done.run()
    assert done.contents() == before
    assert (done.run(**{flag: True}), lab.result("a.txt")) == (computed, f"a.txt {result}")
    assert done.run() == []


def test_a_file_of_the_users_in_out_is_neither_collected_nor_set_aside(lab, done):
    (lab.out / "notes.json").write_text('"mine"')
    (lab.inp / "a.txt").unlink()
    done.write({"b.txt": "basil"})
    done.run()
    assert "Set aside 1 output" in done.command("redo", "--orphans", "-y")
    done.command("clean", "-y")
    assert [line["item"] for line in shardrun.results(lab.out)] == ["b.txt", "sub/c.txt"]
    assert (lab.out / "notes.json").read_text() == '"mine"'


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2], ids=["new times", "old times"])
def test_a_copy_of_out_knows_all_that_the_original_did(lab, done, copy):
    done.write({"a.txt": "acorn"})
    done.run()
    done.write({"a.txt": "apple", "b.txt": "basil"})
    lab.out = shutil.copytree(lab.out, lab.path / "copy", copy_function=copy)
    assert (done.run(), done.summary.reused) == (["b.txt"], 1)
    done.assert_current()


def test_recompute_makes_everything_with_the_new_model_and_going_back_costs_nothing(done):
    with pytest.raises(UsageError, match=r"(?s)--recompute.*--accept-change|--accept-change.*--recompute"):
        done.run(option={"mark": "!"})
    assert done.run(option={"mark": "!"}, recompute=True) == EVERY_NAME
    done.assert_current("!")
    assert done.run(option={"mark": "!"}, recompute=True) == []
    assert (done.run(recompute=True), done.summary.reused) == ([], 3)
    done.assert_current()


def test_recompute_over_some_inputs_leaves_no_result_of_the_old_model(lab, done):
    assert done.run(option={"mark": "!"}, recompute=True, include="a.txt") == ["a.txt"]
    assert lab.outputs() == ["a.txt.json"]
    assert done.run(option={"mark": "!"}) == ["b.txt", "c.txt"]
    done.assert_current("!")


def test_recompute_tries_failed_inputs_again(lab, job):
    job.write({"a.txt": "apple", "b.txt": "wrong"})
    job.run(code=1)
    lab.handler(SHOUT.replace('"wrong"', '"worse"'))
    assert job.run(recompute=True) == ["a.txt", "b.txt"]
    job.assert_current()


def test_accept_change_does_not_keep_the_output_of_a_changed_input(lab, done):
    done.write({"a.txt": "acorn"})
    assert done.run(option={"mark": "!"}, accept_change=True) == ["a.txt"]
    assert (lab.result("a.txt"), lab.result("b.txt")) == ("a.txt ACORN!", "b.txt BERRY")
    assert len(lab.status()["models"]) == 2
    assert done.run(option={"mark": "!"}, recompute=True) == ["b.txt", "c.txt"]
    done.assert_current("!")
    assert len(lab.status()["models"]) == 1


def test_reuse_takes_results_in_place_and_aside_and_only_reads_the_other_job(lab, done):
    done.write({"a.txt": "acorn"})
    done.run()
    other, lab.out = lab.out, lab.path / "second"
    done.write({"a.txt": "apple", "b.txt": "basil", "d.txt": "cocoa"})
    before = snapshot(other)
    assert (done.run(reuse=str(other)), done.summary.reused) == (["b.txt", "d.txt"], 2)
    done.assert_current()
    assert snapshot(other) == before


def test_reuse_does_not_take_an_output_that_is_no_longer_what_was_recorded(lab, done):
    shutil.copy(lab.out / "b.txt.json", lab.out / "a.txt.json")
    other, lab.out = lab.out, lab.path / "second"
    assert done.run(reuse=str(other)) == ["a.txt"]
    done.assert_current()


def test_reuse_of_another_models_job_is_refused(lab, done):
    other, lab.out = lab.out, lab.path / "second"
    with pytest.raises(UsageError, match="mark"):
        done.run(reuse=str(other), option={"mark": "!"})
