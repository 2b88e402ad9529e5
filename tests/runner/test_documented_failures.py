"""A case for each row of each table in docs/failures.md, in its order."""

import errno
import itertools
import os
import shutil
import signal

import pytest

from shardrun import Handler, UnfinishedError, UsageError
from shardrun.job.protocol import layout, local_lock
from shardrun.job.protocol.heartbeat import Beat
from shardrun.storage import posix, retrying
from tests.lab import ROOT
from tests.runner.pool import Pool, named
from tests.runner.threads import run  # noqa: F401

COVERED = []


def row(start):
    COVERED.append(start)
    return lambda test: test


def test_every_row_has_a_case():
    lines = (ROOT / "docs/failures.md").read_text().splitlines()
    pairs = itertools.pairwise([*lines, ""])
    rows = [line[2:] for line, after in pairs if line[:2] == "| " and "| --- |" not in (line[:7], after[:7])]
    assert [each for each in rows if not each.startswith(tuple(COVERED))] == []
    assert [start for start in COVERED if not any(each.startswith(start) for each in rows)] == []


def echo(path):
    if "bad" in path.name:
        raise ValueError("no good")
    return {"text": path.read_text()}


@row("0 |")
def test_exit_0_is_for_a_whole_job_or_a_share_that_went_well(lab, run):
    names = lab.inputs(6)
    share = run(echo, limit=2)
    assert (share.exit_code, share.done, share.stopped_by) == (0, 2, "--limit")
    assert run(echo).exit_code == 0
    lab.assert_complete(names)


@row("1 |")
def test_exit_1_is_for_a_settled_job_with_failures(lab, run):
    lab.inputs(["a", "bad", "c"])
    assert run(echo).exit_code == 1
    assert (lab.outputs(), list(lab.failures()), lab.status()["complete"]) == (["a.json", "c.json"], ["bad"], True)


@row("2 |")
def test_exit_2_is_for_a_run_that_can_do_nothing(lab, run):
    lab.inputs([f"bad{at}" for at in range(30)])
    with pytest.raises(UsageError, match=r"Every item tried has failed.*no good"):
        run(echo)
    with pytest.raises(UsageError, match="leave none"):
        run(echo, include="*.jpg")
    assert lab.files() == []


@row("75 |")
def test_exit_75_is_for_work_that_is_left(lab, run):
    names = lab.inputs(6)
    assert run(echo, max_time=0.001).exit_code == 75
    run(echo)
    lab.assert_complete(names)


@row("130, 143 |")
@row("stopped as above")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_releases_the_claims(lab, run, number, code):
    lab.inputs(200)
    summary = run(lambda path: path.name == "00003.txt" and os.kill(os.getpid(), number))
    assert (summary.exit_code, summary.stopped_by, lab.placeholders()) == (code, number.name, [])


class Batches(Handler):
    batch_size = 4

    def __init__(self, fault):
        self.fault = fault

    def predict(self, batch):
        names = [path.name for path in batch]
        if self.fault == "memory" and len(batch) > 1:
            raise MemoryError
        if self.fault == "raises" and "00009.txt" in names:
            raise ValueError("unlucky")
        return [name for name in names if (self.fault, name) != ("too few", "00009.txt")]


@row("A batch raises")
@pytest.mark.parametrize("fault", ["raises", "too few"])
def test_a_failed_batch_costs_only_its_bad_item(lab, run, fault):
    names = lab.inputs(20)
    run(Batches, option={"fault": fault})
    assert list(lab.failures()) == [names.pop(9)]
    assert [lab.result(name) for name in names] == names


@row("A worker segfaults")
@pytest.mark.parametrize("retries", [0, 1, 2])
def test_a_crash_is_blamed_on_the_item_that_repeats_it_alone(retries):
    with Pool([*named(good=9), "crash-0", *named(changing=9)], retries=retries).run() as pool:
        assert (list(pool.failures), len(pool.done)) == (["crash-0"], 18)
        assert "SIGSEGV" in pool.failures["crash-0"].error
        assert pool.runs["crash-0"] == 1 + 1 + retries  # once among others


@row("One call of `load`")
def test_a_timeout_is_blamed_like_a_crash():
    with Pool([*named(good=9), "hang-0", *named(changing=9)], timeout=2.0).run() as pool:
        assert (list(pool.failures), len(pool.done), pool.runs["hang-0"]) == (["hang-0"], 18, 3)
        assert pool.failures["hang-0"].error == "Timed out: predict took longer than --timeout 2s"


@row("Without `--timeout`")
def test_a_far_slower_call_gets_one_warning(caplog):
    with Pool(["good-0", "hang-0"]) as pool:
        pool.run(until=lambda: pool.runs["hang-0"]).wait(4)
        assert caplog.messages == []
        pool.wait(2), pool.wait(2)
        assert [message[:45] for message in caplog.messages] == ["hang-0 (or its batch) has been in predict for"]
        assert len(pool.living) == len(pool.workers) == 1


@row("The GPU runs out of memory")
def test_lack_of_memory_fails_no_item_and_a_sticky_error_only_its_own(lab, run):
    lab.inputs(20)
    assert run(Batches, option={"fault": "memory"}).exit_code == 0
    with Pool([*named(good=9), "sticky-0", *named(changing=9)]).run() as pool:
        assert (list(pool.failures), len(pool.done)) == (["sticky-0"], 18)


@row("An item's error speaks of")
@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EIO, "Input/output error", "/elsewhere"),
        RuntimeError("cannot parse 'CUDA error: out of memory, illegal address'"),
    ],
)
@pytest.mark.parametrize("stage", ["predict", "save", "pack"])
def test_an_items_words_are_no_evidence_about_the_machine(lab, run, error, stage):
    class Quotes(Handler):
        def predict(self, batch):
            if stage != "save" and any(path.name == "bad" for path in batch):
                raise error
            return [1] * len(batch)

    class Saves(Quotes):
        def save(self, result, item, path):
            path.write_text("1")
            if item.name == "bad":
                raise error

    lab.inputs(["a", "bad", "c"])
    assert run(Saves if stage == "save" else Quotes, pack=3 if stage == "pack" else None).exit_code == 1
    assert {name: each["error"] for name, each in lab.failures().items()} == {"bad": f"{type(error).__name__}: {error}"}


@row("A result cannot be written")
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_result_that_no_file_can_hold_costs_only_its_row(lab, run, suffix):
    lab.inputs({"t.txt": "".join(f"{at}\n" for at in range(6))})
    summary = run(lambda row: 10**5000 if row in "04" else 1, split=3, suffix=suffix)
    assert (summary.exit_code, summary.done, summary.failed) == (1, 4, 2)
    assert [each["row"] for each in lab.status()["failures"]] == [0, 4]


@row("passes |")
def test_a_streak_is_recorded_once_a_canary_passes():
    with Pool(named(bad=50), done_before=["good-0"]).run() as pool:
        assert (len(pool.failures), pool.done, len(pool.workers)) == (50, [], 1)
        assert pool.runs["good-0"] == 3


@row("fails, but passes in a new process")
def test_an_item_that_breaks_its_process_is_the_only_failure():
    with Pool(["good-a", "poison-0", *named(good=40)]).run() as pool:
        assert (list(pool.failures), len(pool.done)) == (["poison-0"], 41)


@row("fails |")
@pytest.mark.parametrize("how", ["raises", "crashes", "unloadable"])
def test_a_broken_gpu_is_retired_and_blames_no_item(how):
    with Pool(named(good=300), gpus=2, done_before=["good-a"]) as pool:
        pool.machines["gpu1"] = how
        assert (len(pool.run().done), pool.failures, pool.error) == (300, {}, None)
    with Pool(named(good=300), gpus=2, done_before=["good-a"]) as pool:
        pool.machines = {"gpu0": how, "gpu1": how}
        assert (type(pool.run().error), pool.failures) == (UsageError if how == "unloadable" else UnfinishedError, {})


@row("OUT is full")
def test_a_full_disk_blames_no_item_whatever_the_handler_calls_it(lab, run, monkeypatch):
    def write_draft(self, draft, data):
        if full.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, draft, data)

    class Saves(Handler):
        def predict(self, batch):
            return [full.touch() for _ in batch]

        def save(self, result, item, path):
            raise RuntimeError("unexpected pos 64 vs 0")

    real, full = posix.PosixStorage.write_draft, lab.path / "full"
    monkeypatch.setattr(posix.PosixStorage, "write_draft", write_draft)
    monkeypatch.setattr(retrying, "_PAUSES", ())
    lab.inputs(3)
    with pytest.raises(UnfinishedError, match="No space left"):
        run(Saves)
    assert lab.files() == []


@row("IN is unmounted")
@pytest.mark.parametrize("leaves_a_mount_point", [False, True])
@pytest.mark.parametrize("options", [{}, {"pack": 7}, {"split": 7}])
def test_in_going_away_blames_no_item(lab, run, options, leaves_a_mount_point):
    def work(given):
        text = given if isinstance(given, str) else given.read_text()
        if text == "10" and not gate.exists():
            gate.touch()
            source.rename(away)
            if leaves_a_mount_point:
                source.mkdir()
        return text

    source, away, gate = lab.inp, lab.path / "away", lab.path / "gate"
    lines = [str(at) for at in range(200)]
    lab.inputs({"t.txt": "\n".join(lines)} if "split" in options else {f"{at:0>3}": at for at in lines})
    with pytest.raises(UnfinishedError, match="IN has gone away"):
        run(work, **options)
    assert (lab.status()["failures"], lab.placeholders()) == ([], [])
    shutil.rmtree(source, ignore_errors=True)
    away.rename(source)
    assert run(work, **options).exit_code == 0


@row("One input is removed")
def test_one_input_going_away_is_that_items_failure(lab, run):
    lab.inputs(["a", "b", "c"])
    assert run(lambda path: path.with_name("b").unlink(missing_ok=True)).exit_code == 1
    assert lab.failures()["b"]["error"] == "b is no longer in IN."


def leave_a_claim(lab, run, stale_after):
    """A job whose last item is held by a runner that never beats again."""
    names = lab.inputs(["a"])
    run(echo)
    names += lab.inputs(["b"])
    (lab.out / layout.heartbeat("lost")).write_bytes(Beat("lost", stale_after).encode())
    (lab.out / layout.placeholder("b.json")).write_text("lost\n")
    return names


@row("was killed, and the next run is on the same machine")
def test_a_free_lock_makes_claims_stale_at_once(lab, run, monkeypatch):
    monkeypatch.setattr(local_lock, "_folder", lambda: lab.path)
    names = leave_a_claim(lab, run, stale_after=3600)
    local_lock._path("lost").touch()
    run(echo)
    lab.assert_complete(names)


@row("was killed or lost on another machine")
@pytest.mark.parametrize(("stale_after", "max_time", "code"), [(3600, 1.5, 75), (1, None, 0)])
def test_a_silent_runners_claims_are_taken_only_after_its_timeout(lab, run, stale_after, max_time, code):
    leave_a_claim(lab, run, stale_after)
    assert run(echo, max_time=max_time).exit_code == code
    assert ("b.json" in lab.outputs()) == (code == 0)
