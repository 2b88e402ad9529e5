import random

import numpy as np
import pytest

from shardrun.errors import UsageError
from shardrun.formats.export import write_records
from shardrun.formats.flat import MOST_COLUMNS, flatten
from tests.formats.test_export import load

BOX = {"score": 0.5, "label": "cat", "box": {"xmin": 1, "xmax": 2}}


def flat(*results, top=None, **own):
    rows = flatten(({"item": "a", **own, "result": result} for result in results), top)
    return [{name: value for name, value in row.items() if name != "item"} for row in rows]


@pytest.mark.parametrize(
    ("result", "rows"),
    [
        ("text", [{"result": "text"}]),
        (None, [{"result": None}]),
        ([1, 2], [{"result": [1, 2]}]),
        ({}, [{}]),
        ({"a": {"b": {"c": 1}}, "tags": ["x"]}, [{"a.b.c": 1, "tags": ["x"]}]),
        ([BOX], [{"rank": 1, "score": 0.5, "label": "cat", "box.xmin": 1, "box.xmax": 2}]),
        ({"n": 2, "in": {"all": [{"a": 1}, {"a": 2}]}}, [{"n": 2, "rank": 1, "a": 1}, {"n": 2, "rank": 2, "a": 2}]),
        ({"a": [{"x": 1}], "b": [{"x": 2}]}, [{"a": [{"x": 1}], "b": [{"x": 2}]}]),
        ({"a": [{"x": 1}], "notes": []}, [{"notes": [], "rank": 1, "x": 1}]),
        ([{"x": 1}, 2], [{"result": [{"x": 1}, 2]}]),
        ([{"words": [{"x": 1}]}], [{"rank": 1, "words": [{"x": 1}]}]),
        ([], [{"rank": None}]),
        ({"n": 0, "boxes": []}, [{"n": 0, "boxes": []}]),
        ({"text": "a b", "chunks": [{"text": "a"}]}, [{"text": "a b", "rank": 1, "chunks.text": "a"}]),
        (
            {"item": 1, "row": 2, "error": 3, "rank": 4},
            [{"result.item": 1, "result.row": 2, "result.error": 3, "rank": 4}],
        ),
        ([{"rank": 7}], [{"rank": 1, "result.rank": 7}]),
        ({"a.b": 1, "a": {"b": 2}}, [{"a.b": 1, "result.a.b": 2}]),
    ],
)
def test_keys_become_columns_and_a_list_of_dicts_rows(result, rows):
    found = flat(result)
    assert (found, list(map(list, found))) == (rows, list(map(list, rows)))


def test_a_kept_column_keeps_its_name():
    assert flat({"predictions": [{"label": "cat"}]}, label="dog", rank=9) == [
        {"label": "dog", "rank": 9, "result.rank": 1, "result.label": "cat"}
    ]


def test_an_empty_list_and_a_null_take_their_columns_from_later_results():
    empty, null, full = flat({"boxes": [], "at": None}, {"boxes": None}, {"boxes": [BOX], "at": {"x": 1}})
    assert empty == null == dict.fromkeys(["rank", "score", "label", "box.xmin", "box.xmax"])
    assert full["at.x"] == 1
    assert flat({"tags": []}, {"tags": ["x"]}) == [{"tags": []}, {"tags": ["x"]}]
    assert flat({"a": [], "b": [{"x": 1}]}, {"a": [{"x": 1}], "b": []})[0] == {"a": [], "b": [{"x": 1}]}


def test_top_cuts_lists_of_dicts_and_no_others():
    many = [{"x": at} for at in range(3)]
    assert flat({"v": [1, 2, 3], "all": many}, top=1) == [{"v": [1, 2, 3], "rank": 1, "x": 0}]
    assert flat({"a": many, "b": many}, top=2) == [{"a": many[:2], "b": many[:2]}]


def scored(*scores, **more):
    return [{"n": at, "score": score, **more} for at, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("result", "order"),
    [
        (scored(0.2, 0.9, 0.5, box={"xmin": 1}), [1, 2, 0]),
        ({"found": scored(*np.float32([0.2, 0.9, 0.5]))}, [1, 2, 0]),
        (scored(None, -3, float("nan"), -1, "high", -1), [3, 5, 1, 0, 2, 4]),
        ([{"n": 0, "confidence": 1}, {"n": 1, "confidence": 2}], [1, 0]),
        (scored(0.2, 0.9, entity="PER", start=None), [0, 1]),
        ({"text": "a b", "chunks": scored(0.2, 0.9, timestamp=[0, 1])}, [0, 1]),
        (scored(0.2, 0.9, rank=1), [0, 1]),
        ({"text": "", "finish_reason": None, "json": {"steps": scored(2, 9)}}, [0, 1]),
    ],
)
def test_rank_and_top_go_by_score_unless_the_order_means_something(result, order):
    assert [(row["rank"], row["n"]) for row in flat(result)] == list(enumerate(order, 1))
    assert [row["n"] for row in flat(result, top=1)] == order[:1]


def test_lists_that_stay_in_cells_are_reordered_only_by_top():
    both = {"a": scored(1, 2), "b": scored(3, 4)}
    assert flat(both) == [both]
    assert flat(both, top=1) == [{"a": both["a"][1:], "b": both["b"][1:]}]


def test_logprobs_stay_whole_in_a_cell():
    tokens = [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -0.1}]
    assert flat({"text": "ab", "logprobs": {"content": tokens}}, top=1) == [{"text": "ab", "logprobs.content": tokens}]
    legacy = {"logprobs": {"top_logprobs": [{f"token {at}": -1.0} for at in range(2 * MOST_COLUMNS)]}}
    assert len(flat(legacy)) == 1
    rows = flat({"json": [{"n": 0}, {"n": 1}], "logprobs": tokens})
    assert rows == [{"logprobs": tokens, "rank": at + 1, "n": at} for at in range(2)]


def test_no_value_is_lost_whatever_the_keys_are_called():
    names = ["item", "row", "id", "rank", "result", "error", "a", "a.a", "result.a", "result.rank", "result.item", ""]
    for seed in range(500):
        rng, numbers = random.Random(seed), iter(range(1000, 10**6))

        def made(depth, rng=rng, numbers=numbers):
            kind = rng.random() if depth else 1
            if kind < 0.25:
                return [{key: made(depth - 1) for key in rng.sample(names, 2)} for _ in range(rng.randrange(3))]
            return {key: made(depth - 1) for key in rng.sample(names, 3)} if kind < 0.6 else next(numbers)

        results = [made(3) for _ in range(3)]
        rows = list(flatten({"item": "a", "id": "b", "result": result} for result in results))
        assert all((row["item"], row["id"], "error" in row) == ("a", "b", False) for row in rows), seed
        text = str(rows)
        assert [number for number in range(1000, next(numbers)) if str(number) not in text] == [], seed


def test_keys_that_are_data_are_refused_at_the_limit():
    records = iter({"item": "a", "result": {f"word{at}": 1}} for at in range(10 * MOST_COLUMNS))
    with pytest.raises(UsageError, match="without --flat"):
        next(flatten(records))
    assert next(records)["result"] == {f"word{MOST_COLUMNS + 1}": 1}


def test_a_spreadsheet_gets_text_in_every_new_column_and_name(tmp_path):
    records = [{"item": "a", "result": {"=A1": {"b": "=1+1"}, "all": [{"@x": "+cmd", "n": -1}]}}]
    write_records(flatten(records), tmp_path / "all.csv", flat=True)
    assert load(tmp_path / "all.csv") == [
        {"item": "a", "'=A1.b": "'=1+1", "rank": "1", "'@x": "'+cmd", "n": "-1", "error": ""}
    ]


def test_parquet_columns_have_their_values_types(tmp_path):
    records = [{"item": "a", "error": "bad"}, {"item": "b", "result": {"v": np.ones(2, "f4"), "all": [BOX]}}]
    write_records(flatten([*records, {"item": "c", "result": {"all": []}}]), tmp_path / "all.parquet", flat=True)
    failed, found, empty = load(tmp_path / "all.parquet")
    assert list(found.items()) == [
        *{"item": "b", "v": [1, 1], "rank": 1, "score": 0.5, "label": "cat", "box.xmin": 1, "box.xmax": 2}.items(),
        ("error", None),
    ]
    assert (failed, empty) == tuple(dict.fromkeys(found) | own for own in (records[0], {"item": "c"}))
