"""Rows take their results from other jobs, from earlier models that come back, and from rows that equal them."""

import json
import os
from pathlib import Path

import pytest

from shardrun import UsageError
from shardrun.runner import runner
from tests.job.content.piece_jobs import LOWER, UPPER, job, llm, prompts, run  # noqa: F401


def with_ids(texts):
    return [{"id": f"id {text}", "text": text} for text in texts]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in Path(folder).rglob("*")}


def forbid_loading(monkeypatch):
    monkeypatch.setattr(runner, "WorkerProcess", lambda *_: pytest.fail("a worker was started"))


@pytest.mark.parametrize("suffix", [None, ".parquet"])
def test_a_new_keep_and_a_new_split_load_no_model_and_only_read_the_other_job(job, monkeypatch, suffix):
    job.write(with_ids("abcdefg"))
    job.run(keep=["text"], suffix=suffix)
    before = snapshot(earlier := job.put_away())
    forbid_loading(monkeypatch)
    assert (job.run(reuse=[earlier], keep=["id"], split=5, suffix=suffix), job.counts) == ([], (0, 7, 0))
    lines = [{"item": "t.csv", "row": at, "id": f"id {x}", "result": x.upper()} for at, x in enumerate("abcdefg")]
    assert job.lines() == lines
    assert job.lab.files() == [f"t.csv/part-0000{at}{suffix or '.jsonl'}" for at in range(2)]
    assert snapshot(earlier) == before


def test_a_merged_table_takes_from_two_jobs_and_then_needs_neither(job):
    job.write("abcd")
    job.run()
    first = job.put_away("first")
    job.write("defg")
    job.run()
    second = job.put_away("second")
    job.write("gfexdcba")
    assert (job.run(reuse=[first, second]), job.results(), job.counts) == (["x"], [*"GFEXDCBA"], (0, 7, 1))
    job.write("abcdefgx")
    assert (job.run(), job.results()) == ([], [*"ABCDEFGX"])


def test_a_job_that_is_begun_takes_the_rest_from_another(job):
    job.write("abcdefgh")
    job.run()
    earlier = job.put_away()
    begun = len(job.run(limit=1))
    assert (job.run(reuse=[earlier]), job.results(), job.counts) == ([], [*"ABCDEFGH"], (begun, 8 - begun, 0))


def test_what_the_other_job_has_set_aside_is_reused_and_its_errors_are_not(job):
    job.write("abc")
    job.run()
    job.write(["d", "bad"])
    job.run(code=1)
    job.lab.open_gate("mended")
    job.write([*"abcd", "bad"])
    assert (job.run(reuse=[job.put_away()]), job.results()) == (["bad"], [*"ABCD", "BAD"])


def test_the_checkpoints_of_an_unfinished_job_are_reused(job):
    job.write(["a", "bad", "c"])
    job.run(code=1)
    job.lab.command("retry", "out")
    job.write("cxa")
    assert (job.run(reuse=[job.put_away()]), job.results()) == (["x"], [*"CXA"])


def test_a_job_of_another_model_is_refused_before_anything_is_written(job):
    job.write("abc")
    job.run()
    earlier = job.put_away()
    job.lab.handler(LOWER)
    with pytest.raises(UsageError, match=r"has no result that this run can use. It was made with another handler\.py"):
        job.run(reuse=[earlier])
    assert job.lab.files() == []


def test_of_a_mixed_job_only_this_models_results_are_reused(job):
    job.write(["Aa", "Bb", "Cc"])
    job.run()
    job.lab.handler(LOWER)
    job.write(["Aa", "Bb", "Cc", "Dd"])
    job.run(accept_change=True)
    assert (job.run(reuse=[job.put_away()]), job.results()) == (["Aa", "Bb", "Cc"], ["aa", "bb", "cc", "dd"])


def test_what_redo_has_removed_is_not_reused_again(job):
    job.write("abcd")
    job.run()
    job.run(reuse=[earlier := job.put_away()])
    job.lab.command("redo", "out", "--match", "*part-00000*", "-y")
    assert job.run(reuse=[earlier]) == [*"abc"]


def test_recompute_makes_every_row_again_and_going_back_costs_nothing(llm):
    llm.write("abcd")
    llm.run()
    first, other = llm.results(), {"prompt": "Say {text}"}
    with pytest.raises(UsageError, match=r"(?s)prompt=\{text\}, and this run has prompt=Say \{text\}.*--recompute"):
        llm.run(option=other)
    assert llm.run(option=other, recompute=True) == prompts(second := llm.results()) == [f"Say {x}" for x in "abcd"]
    assert (llm.run(option=other, recompute=True), llm.counts) == ([], (4, 0, 0))
    assert (llm.run(recompute=True), llm.results(), llm.counts) == ([], first, (0, 4, 0))
    assert [each["options"] for each in llm.lab.status()["models"]] == [{"prompt": "{text}"}]
    llm.write("dcba")
    assert (llm.run(option=other, recompute=True), llm.results()) == ([], second[::-1])


def test_recompute_leaves_no_result_of_the_old_model_in_a_table_that_the_run_left_out(job):
    job.write(["Aa"], "one.csv")
    job.write(["Bb"], "two.csv")
    job.run()
    job.lab.handler(LOWER)
    assert job.run(recompute=True, include=["one.csv"]) == ["Aa"]
    assert (job.run(), job.results()) == (["Bb"], ["aa", "bb"])


def test_recompute_does_not_keep_the_old_models_checkpoints(job):
    job.write(["Aa", "bad", "Cc"])
    job.run(code=1)
    job.lab.command("retry", "out")
    job.lab.open_gate("mended")
    job.lab.handler(LOWER)
    assert (job.run(recompute=True), job.results()) == (["Aa", "Cc", "bad"], ["aa", "bad", "cc"])


def test_an_accepted_mix_stays_on_record_through_an_edit_until_recompute_ends_it(llm):
    llm.write("abc")
    llm.run()
    llm.write("abcde")
    llm.options["option"] = {"prompt": "Say {text}"}
    assert llm.run(accept_change=True) == ["Say d", "Say e"]
    llm.write("edcba")
    assert (llm.run(), prompts(llm.results())) == ([], ["Say e", "Say d", "c", "b", "a"])

    models = json.loads(llm.lab.command("status", "out", "--json").stdout)["models"]
    assert [each["options"]["prompt"] for each in models] == ["{text}", "Say {text}"]
    mix = "some were made with prompt={text}, and some with prompt=Say {text}"
    assert mix in llm.lab.command("collect", "out", "all.jsonl").stderr
    llm.lab.command("report", "out", "report.html")
    assert mix in (llm.lab.path / "report.html").read_text()

    assert llm.run(recompute=True) == ["Say a", "Say b", "Say c"]
    assert (len(llm.lab.status()["models"]), llm.lab.status()["mix"]) == (1, "")


def test_a_mix_whose_old_rows_are_all_gone_is_no_mix(job):
    job.write(["Aa"])
    job.run()
    job.lab.handler(LOWER)
    job.write(["Bb"])
    assert (job.run(accept_change=True), job.results()) == (["Bb"], ["bb"])
    assert len(job.lab.status()["models"]) == 1
    job.lab.handler(UPPER)
    with pytest.raises(UsageError, match="--recompute"):
        job.run()


@pytest.mark.parametrize("suffix", [None, ".parquet"])
def test_a_higher_limit_asks_again_only_for_the_answers_that_were_cut_off(llm, suffix):
    def run(limit, **more):
        return llm.run(option={"prompt": "{text}", "max_tokens": limit}, suffix=suffix, **more)

    def cut_off():
        return [line["row"] for line in llm.lines() if line.get("cut_off")]

    llm.write(["a", "long", "b", "c", "d", "e", "the longest"])
    run(2)
    assert cut_off() == [1, 6]
    assert (run(5), cut_off(), llm.counts) == (["long", "the longest"], [6], (0, 5, 2))
    assert (run(5), llm.counts) == ([], (7, 0, 0))
    assert (run(50), cut_off()) == (["the longest"], [])
    assert (len(llm.lab.status()["models"]), llm.lab.status()["mix"]) == (1, "")
    with pytest.raises(UsageError, match="max_tokens=50, and this run has max_tokens=5"):
        run(5)


@pytest.mark.parametrize("fixed", [{"temperature": 0}, {"seed": 1}])
def test_equal_rows_are_asked_once_where_the_answer_is_fixed(llm, fixed):
    llm.options["option"] |= fixed
    llm.write(with_ids("ab") + [{"id": at, "text": text} for at, text in enumerate("aababca")])
    assert (llm.run(), prompts(llm.results()), len({*llm.results()})) == ([*"abc"], [*"abaababca"], 3)
    llm.write("cccba", "u.csv")
    assert (llm.run(), prompts(llm.results()[9:]), len({*llm.results()})) == ([], [*"cccba"], 3)


def test_equal_rows_are_otherwise_separate_samples_and_stay_so(llm):
    llm.write("aabaaba")
    assert llm.run() == [*"aaaaabb"]
    samples = sorted(llm.results())
    llm.write("bbaaaaa")
    assert (llm.run(), sorted(llm.results())) == ([], samples)
    llm.write("ab")
    assert llm.run() == []
    llm.write("aaaaaabb")
    assert (llm.run(), len({*llm.results()})) == (["a"], 8)
    llm.write("aaaaaabb" + "ab")
    assert (llm.run(), len({*llm.results()})) == ([*"ab"], 10)


def test_a_sample_that_two_jobs_share_is_taken_once(llm):
    llm.write("aa")
    llm.run()
    first = llm.put_away("first")
    llm.run(reuse=[first])
    second = llm.put_away("second")
    llm.write("aaaa")
    assert (llm.run(reuse=[first, second]), len({*llm.results()})) == ([*"aa"], 4)


def test_reuse_refuses_out_itself_and_a_folder_with_no_job(job):
    job.write("a")
    job.run()
    os.symlink(job.lab.out, job.lab.path / "link")
    with pytest.raises(UsageError, match="is OUT itself"):
        job.run(reuse=["link"])
    with pytest.raises(UsageError, match="holds no job"):
        job.run(reuse=["in"])
