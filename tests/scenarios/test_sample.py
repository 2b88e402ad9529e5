"""`--sample` and `--limit`: some of the rows or files now, and only the others later."""

import json
import random
import zipfile

import pytest

import shardrun
from tests.lab import numbered
from tests.scenarios.own_parts import CUT, WORDS, computed
from tests.services.engine import StandInEngine, answer

ROW = """
def work(row):
    note(row["id"])
    if row["text"] == "bad":
        raise ValueError("no good")
    return row["text"].upper()
"""


def taken(lab):
    """Return what the model was given since the last call, which must hold nothing twice."""
    notes = computed(lab)
    assert len(notes) == len(set(notes))
    return set(notes)


@pytest.fixture
def engine(lab):
    with StandInEngine(lambda asked: answer("ok", prompt_tokens=len(asked.prompt))) as engine:
        lab.env |= {"SHARDRUN_MODEL": "llm:m", "SHARDRUN_ENDPOINT": engine.url, "SHARDRUN_GPUS": None}
        yield engine


def test_samples_of_50_and_100_and_the_full_run_make_a_request_for_each_row(lab, engine):
    texts = [f"{at} {'word ' * (at // 20)}".strip() for at in range(2000)]  # the first rows are the shortest
    lab.inputs({"t.csv": "id,text\n" + "".join(f"{at},{text}\n" for at, text in enumerate(texts))})
    options = ("--split", 100, "-o", "prompt={text}")
    assert "Stopped by --sample: 50 of 2,000 rows done" in lab.run(*options, "--sample", 50).stderr
    assert len(engine.prompts) == 50
    assert {texts[record["row"]] for record in lab.collected("--partial")} == set(engine.prompts)
    assert "not finished" in lab.command("collect", "out", "all.csv", code=2).error
    lab.command("report", "out", "page.html")
    assert any(prompt in (lab.path / "page.html").read_text() for prompt in engine.prompts if len(prompt) > 9)
    lab.run(*options, "--sample", 100)
    again = lab.run(*options, "--sample", 100, "--price", "2,8").stderr
    assert len(engine.prompts) == 100 and "is ready" not in again
    assert "Going by a sample of 100 of 2,000 rows" in again and "At this price, it costs " in again
    same = {"model": "llm:m", "endpoint": engine.url, "split": 100, "option": {"prompt": "{text}"}}
    estimate = shardrun.run(lab.inp, lab.out, **same, sample=100, price=(2, 8)).estimate
    lab.run(*options)
    assert sorted(engine.prompts) == sorted(texts)
    prompts, disk = sum(map(len, texts)), sum((lab.out / name).stat().st_size for name in lab.outputs())
    assert 0.8 * prompts < estimate.prompt_tokens.low < prompts < estimate.prompt_tokens.high < 1.2 * prompts
    assert estimate.cost.low < (2 * prompts + 8 * 3 * 2000) / 1e6 < estimate.cost.high
    assert estimate.bytes.likely == pytest.approx(disk, rel=0.02) and estimate.completion_tokens == (6000,) * 3


def test_an_estimate_goes_by_each_rows_latest_measurement(lab, engine):
    for words in (1, 20):
        lab.inputs({"t.csv": "id,text\n" + "".join(f"{at},{'word ' * words}{at:03}\n" for at in range(200))})
        said = lab.run("--split", 50, "-o", "prompt={text}", "--sample", 10).stderr
    assert "a sample of 10 of 200 rows" in said and "uses 20,600 tokens in prompts" in said


def test_the_rows_do_not_depend_on_the_model_the_pieces_or_the_runners(lab):
    lab.handler(ROW), lab.inputs({"t.csv": numbered(300), "u.csv": "id,text\n" + numbered(100, 300)})
    lab.run("--split", 7, "--sample", 40)
    first = taken(lab)
    lab.handler(ROW.replace("upper", "lower"))
    runs = [lab.start_command("in", "other", "--split", 50, "--sample", 40) for _ in range(3)]
    for run in runs:
        run.wait()
    assert taken(lab) == first and len(first) == 40 and {int(each) >= 300 for each in first} == {True, False}


def test_files_are_drawn_alike_in_packs_and_count_towards_the_job(lab):
    lab.handler()
    names = lab.inputs([f"{at % 3}/{at}.txt" for at in range(60)])
    assert "Going by a sample of 5 of 60 files" in lab.run("--sample", 5).stderr
    five = taken(lab)
    assert (lab.status()["total"], lab.status()["done"], lab.status()["complete"]) == (60, 5, False)
    lab.command("in", "packs", "--pack", 8, "--sample", 5)
    assert taken(lab) == five
    lab.run("--sample", 20)
    assert len(more := taken(lab)) == 15 and not more & five
    assert "Stopped" not in lab.run("--sample", 1000).stderr and len(taken(lab)) == 40
    lab.assert_complete(names)


def test_a_sampled_row_that_fails_is_kept_as_failed_and_can_be_retried(lab):
    lab.handler(ROW), lab.inputs({"t.csv": numbered(200)})
    lab.command("in", "first", "--split", 10, "--sample", 4)
    bad = min(taken(lab))
    lab.inputs({"t.csv": numbered(200).replace(f"{bad},word {bad}\n", f"{bad},bad\n")})
    assert "3 of 200 rows done, 1 failed" in lab.run("--split", 10, "--sample", 4, code=1).stderr
    assert [each["row"] for each in lab.collected("--partial") if "error" in each] == [int(bad)]
    computed(lab), lab.command("retry", "out"), lab.run("--split", 10, "--sample", 4, code=1)
    assert bad in computed(lab)


def test_an_edit_after_a_sample_keeps_its_results(lab):
    lab.handler(ROW), lab.inputs({"t.csv": numbered(100)})
    lab.run("--split", 10, "--sample", 10)
    first = taken(lab)
    lab.inputs({"t.csv": numbered(100).replace("\n", "\n100,new\n", 1)})
    lab.run("--split", 10)
    assert taken(lab) == {str(at) for at in range(101)} - first


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [("--pack", 6, *CUT), ("--split", 6, "--from", "file", *CUT)])
def test_any_order_of_samples_and_limits_computes_each_part_once(lab, options, seed):
    chance = random.Random(seed)
    files = {f"{at}.txt": " ".join(f"w{at}.{part}" for part in range(chance.randint(1, 4))) for at in range(14)}
    lab.handler(WORDS), lab.inputs(files | {"t.csv": "file\n" + "\n".join(files) + "\n"})
    options, done = (*options, "--include", "*.csv" if "--from" in options else "*.txt"), set()
    for flag in chance.sample(["--sample", "--limit"] * 2, 4):
        lab.run(*options, flag, count := chance.randint(1, 4))
        new = taken(lab)
        begun = {word.partition(".")[0] for word in new}
        assert not new & done and (len(begun) <= count if flag == "--sample" else len(begun) == count)
        assert new == {word for at in begun for word in files[f"{at[1:]}.txt"].split()}
        done |= new
        assert sorted(each["result"].lower() for each in lab.collected("--partial")) == sorted(done)
    lab.run(*options)
    words = [word for text in files.values() for word in text.split()]
    assert taken(lab) == set(words) - done
    assert sorted(each["result"].lower() for each in lab.collected()) == sorted(words)


def test_a_file_in_stretches_is_sampled_whole(lab):
    lab.handler(WORDS), lab.inputs({f"{name}.txt": f"{name}1 {name}2 {name}3" for name in "abcd"})
    lab.run(*CUT, "--split", 2, "--suffix", ".md", "--sample", 1)
    (name,) = {word[0] for word in taken(lab)}
    assert (lab.out / f"{name}.txt.md").read_text().split() == [f"{name.upper()}{at}" for at in (1, 2, 3)]


@pytest.mark.parametrize(("limit", "workers"), [(3, 1), (10, 1), (25, 1), (25, 3)])
def test_a_limit_counts_rows_whatever_the_pieces(lab, limit, workers):
    lab.handler(ROW), lab.inputs({"t.csv": numbered(95)})
    for total in (limit, 2 * limit):
        said = lab.run("--split", 10, "--limit", limit, "--workers-per-gpu", workers).stderr
        assert f"{total} of 95 rows done" in said and len(lab.notes()) == total
    lab.run("--split", 10)
    assert len(taken(lab)) == 95


def test_an_archive_takes_a_limit_and_refuses_a_sample(lab):
    lab.handler(), lab.inp.mkdir()
    with zipfile.ZipFile(lab.inp / "a.zip", "w") as archive:
        for at in range(30):
            archive.writestr(f"{at}.txt", json.dumps(at))
    assert "cannot choose among the files of an archive" in lab.run("--pack", 4, "--sample", 3, code=2).error
    lab.run("--pack", 4, "--limit", 10)
    assert len(lab.notes()) == 10
    lab.run("--pack", 4)
    assert len(taken(lab)) == 30
