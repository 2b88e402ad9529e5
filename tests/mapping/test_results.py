"""What `shardrun.map` returns, also where rows fail or the run stops early."""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardrun
from tests.services.buckets import azure_server, bucket, gcs_server, s3_server  # noqa: F401


def scores(row):
    labels = [{"label": "short", "score": 1 / len(row["text"])}, {"label": "long", "score": 0.4}]
    return {"size": {"letters": len(row["text"])}, "predictions": labels if row["text"] != "-" else []}


@pytest.mark.parametrize(
    "index", [[2, 0, 1], ["a", "a", "b"], pd.MultiIndex.from_tuples([(1, "b"), (0, "a"), (1, "b")], names=["x", "y"])]
)
def test_flat_has_the_best_prediction_of_each_row_on_its_index(index):
    frame = pd.DataFrame({"text": ["a", "-", "abcd"]}, index)
    flat = shardrun.map(frame, model=scores, flat=True, debug=True)
    wanted = {"size.letters": [1, 1, 4], "label": ["short", None, "long"], "score": [1.0, None, 0.4]}
    pd.testing.assert_frame_equal(flat, pd.DataFrame(wanted, frame.index))
    frame["label"] = flat["label"]
    assert list(frame["label"].fillna("")) == ["short", "", "long"]


def test_flat_keeps_a_rank_that_is_the_results_own():
    flat = shardrun.map(pd.Series([7], ["a"]), model=lambda value: {"rank": value}, flat=True, debug=True)
    assert flat.to_dict() == {"rank": {"a": 7}}


@pytest.mark.parametrize(
    "model",
    [
        lambda n: np.full((2, 2), n, np.float16),
        lambda n: {"vector": np.arange(n), "name": str(n)},
        lambda n: [n, 0.5, None, (1, "a"), {"x": np.float32(n)}][n % 5],
    ],
)
def test_results_are_alike_when_fresh_kept_and_reused(model):
    fresh, kept, reused = (shardrun.map(rows, model=model, debug=True) for rows in (range(9), range(9), range(9)[::-2]))
    assert repr(fresh) == repr(kept) and repr(fresh[::-2]) == repr(reused)


def flaky(row):
    with open("calls.log", "a") as file:
        file.write(f"{row['n']}\n")
    if row["n"] % 10 == 3 and not os.path.exists("mended"):
        raise ValueError("three")
    return row["n"]


@pytest.mark.parametrize("out", [None, "out"])
def test_failed_rows_are_named_and_a_later_call_tries_only_those(out):
    frame = pd.DataFrame({"n": range(20)}, [f"r{at}" for at in range(20)])
    options = {"model": flaky, "out": out, "retries": 0}
    with pytest.raises(shardrun.ItemError, match=r"2 of 20 rows failed.\nRows 3, 13 \(index 'r3', 'r13'\): .*: three"):
        shardrun.map(frame, **options)
    flat = shardrun.map(frame, errors="null", flat=True, **options)
    assert list(flat.index[flat["result"].isna()]) == ["r3", "r13"]
    Path("mended").touch()
    Path("calls.log").unlink()
    assert shardrun.map(frame, **options) == list(range(20))
    assert sorted(Path("calls.log").read_text().split()) == ["13", "3"]


def test_a_model_that_fails_on_every_row_raises_with_its_error_even_for_null():
    with pytest.raises(shardrun.UsageError, match=r"Every item tried has failed.*ZeroDivisionError"):
        shardrun.map(range(100), model=lambda n: 1 / 0, errors="null")


def test_a_call_says_nothing_of_its_table_or_of_commands(capsys):
    options = {"model": lambda n: 1 / (n % 2), "errors": "null", "out": "out"}
    hidden = ("Planning the pieces", "is ready", "rows.jsonl has", "shardrun status")
    for size in (30, 32):
        shardrun.map(range(size), **options)
        said = capsys.readouterr().err
        assert f"{size // 2} failed" in said and not any(each in said for each in hidden)
    shardrun.map(range(1, 30), verbose=True, **options)
    said = capsys.readouterr().err
    assert all(each in said for each in hidden)


def test_flat_does_not_round_a_long_integer_beside_a_null():
    flat = shardrun.map([2**60 + 1, None], model=lambda n: {"id": n}, flat=True, debug=True)
    assert flat["id"].tolist() == [2**60 + 1, None]


def test_a_limit_gives_none_for_the_rest():
    some = shardrun.map(range(100), model=repr, limit=3)
    assert 3 <= sum(each is not None for each in some) < 100
    assert all(each in (None, str(at)) for at, each in enumerate(some))


def test_running_out_of_time_raises():
    with pytest.raises(shardrun.UnfinishedError, match="--max-time"):
        shardrun.map([100], model=time.sleep, max_time=0.5)


def words(item):
    for at, word in enumerate(item.read_bytes().decode().split()):
        yield {"start": at}, word


def test_a_row_that_is_cut_has_a_list_of_its_parts():
    data, options = [b"a bb", b" ", b"1 ccc"], {"cut": words, "errors": "null"}
    first = [{"start": 0, "part": 0, "result": 1}, {"start": 1, "part": 1, "result": 2}]
    model = lambda word: 1 / 0 if (text := word.read_text()) == "1" else len(text)  # noqa: E731
    assert shardrun.map(data, model=model, **options) == [first, [], None]
    assert shardrun.map(data[:2], model=model, flat=True, **options).to_dict("list") == {"parts": [first, []]}


def test_results_that_are_files_come_as_paths_that_last():
    tables = [["b"], *(["a", "b"] * times for times in range(1, 7))]
    paths = [shardrun.map(rows, model=lambda text: text * 2, suffix=".txt", debug=True) for rows in tables]
    assert [Path(path).read_text().strip() for path in (*paths[0], *paths[1])] == ["bb", "aa", "bb"]


def test_out_is_an_ordinary_job_that_follows_its_table():
    for rows in (["a", "bb"], pd.DataFrame({"text": ["ccc"]}), ["bb", "dddd", "a"]):
        results = shardrun.map(rows, model=len, out="out", debug=True)
        assert [each["result"] for each in shardrun.results("out")] == results
    assert results == [2, 4, 1] and shardrun.status("out")["complete"]
    with pytest.raises(shardrun.UsageError, match="--recompute"):
        shardrun.map(rows, model=str.upper, out="out", debug=True)
    assert shardrun.map(rows, model=str.upper, out="out", recompute=True, debug=True) == ["BB", "DDDD", "A"]
    assert os.listdir() == ["out"]


def test_out_may_be_in_a_bucket(bucket):
    for rows in (["a", "bb"], ["ccc", "a"], ["ccc", "a"]):
        assert shardrun.map(rows, model=len, out=f"{bucket.url}/out") == list(map(len, rows))
    assert os.listdir() == []


def letters(item):
    return (({"at": at}, letter) for at, letter in enumerate(item.read_bytes().decode()))


def test_a_sample_gives_its_rows_and_none_for_the_others():
    some = shardrun.map(list(range(50)), model=lambda n: 2 * n, sample=5, debug=True)
    assert len(given := {at: each for at, each in enumerate(some) if each is not None}) == 5
    assert given == {at: 2 * at for at in given}
    options = {"model": lambda path: path.read_text(), "cut": letters, "split": 25, "debug": True}
    cut = shardrun.map([b"ab%d" % at for at in range(50)], sample=5, **options)
    texts = {at: "".join(part["result"] for part in parts) for at, parts in enumerate(cut) if parts}
    assert len(texts) == 5 and texts == {at: f"ab{at}" for at in texts}


def test_larger_samples_and_then_all_rows_ask_for_each_row_once(engine):
    options, texts = {"model": "llm:m", "endpoint": engine.url, "debug": True}, [f"text {at}" for at in range(60)]
    for size in (5, 20, None):
        found = shardrun.map(texts, sample=size, flat=True, **options)["text"].dropna()
        assert len(found) == len(engine.asked) == (size or 60)
        assert all(answer.startswith(f"{texts[at]} #") for at, answer in found.items())


def test_a_budget_stops_a_call_and_a_higher_one_goes_on(engine):
    options = {"model": "llm:m", "endpoint": engine.url, "option": {"max_tokens": 5}}
    with pytest.raises(shardrun.UnfinishedError, match="--budget"):
        shardrun.map(texts := [f"text {at}" for at in range(100)], budget=600, **options)
    assert 0 < len(engine.asked) <= 60
    assert None not in shardrun.map(texts, budget="2k", **options) and len(engine.asked) == 100
