"""What `shardrun.map` takes, and what the model then gets. With `debug`, it runs in this process."""

import datetime
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import shardrun
from tests.services.web import Web

ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": None}, {"id": 3, "text": "é\n"}]
DAY = datetime.datetime(2020, 1, 2)


def seen(data, **options):
    return shardrun.map(data, model=repr, debug=True, **options)


def dataset():
    import datasets

    return datasets.Dataset.from_list([ROWS[2], {"id": 9, "text": ""}, *ROWS[:2]]).select([2, 3, 0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: iter(ROWS),
        lambda: pd.DataFrame(ROWS, index=[5, 5, 0]),
        lambda: pd.DataFrame(ROWS).astype(object),
        lambda: pd.DataFrame(ROWS).convert_dtypes(),
        lambda: pd.DataFrame(ROWS).astype({"text": "category"}),
        lambda: pl.DataFrame(ROWS),
        lambda: pa.Table.from_pylist(ROWS),
        lambda: pa.RecordBatch.from_pylist(ROWS),
        dataset,
    ],
)
def test_every_kind_of_table_gives_the_same_rows(make):
    assert seen(make()) == list(map(repr, ROWS))


@pytest.mark.parametrize("make", [list, tuple, pd.Series, pd.Index, pl.Series, pa.array, np.array])
def test_a_list_or_a_column_gives_its_values(make):
    assert seen(make(["b", "", " a\n"])) == ["'b'", "''", "' a\\n'"]


@pytest.mark.parametrize(
    "values",
    [[1, "1", 1.5, True, None, 2**70, "\udc80"], [{"a": 1}, {"b": 2.5}, {"a": [1, "x"]}, None], [[1, 2], [], {}]],
)
def test_mixed_values_keep_their_types(values):
    assert seen(values) == list(map(repr, values))
    rows = [repr({"n": 0, "cell": each}) for each in values]
    assert seen(pd.DataFrame({"n": 0, "cell": pd.Series(values, dtype=object)})) == rows
    assert seen(pl.DataFrame({"n": 0, "cell": pl.Series(values, dtype=pl.Object)})) == rows


def test_what_is_missing_arrives_as_none():
    frame = pd.DataFrame({"x": [np.nan], "when": [pd.NaT], "any": pd.Series([pd.NA], dtype=object)})
    assert seen(frame) == [repr({"x": None, "when": None, "any": None})]
    assert seen([np.nan, None]) == seen(pd.Series([np.nan, None])) == ["None", "None"]
    assert seen([pd.NaT, pd.NA, np.float32("nan"), [np.nan]]) == ["None", "None", "None", "[None]"]


def test_a_lone_pair_is_a_row():
    assert seen([("query", "passage")]) == ["['query', 'passage']"]


def test_bins_and_an_index_of_several_levels_arrive_as_they_are_shown():
    assert seen(pd.DataFrame({"age": pd.cut([5, 99], [0, 18])})) == [repr({"age": "(0, 18]"}), repr({"age": None})]
    assert seen(pd.MultiIndex.from_tuples([(1, "a")])) == ["[1, 'a']"]


def test_numpys_numbers_do_not_make_one_row_take_after_another(capsys):
    rows = [{"n": np.int64(1), "tags": {"x": 1}}, {"n": np.float32(2.5), "tags": {"y": np.arange(2)}}]
    assert seen(rows) == [repr({"n": 1, "tags": {"x": 1}}), repr({"n": 2.5, "tags": {"y": [0, 1]}})]
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "last"),
    [
        ([DAY.date(), DAY.replace(hour=5)], "2020-01-02T05:00:00"),
        ([DAY, DAY.replace(tzinfo=datetime.UTC)], "2020-01-02T00:00:00+00:00"),
        ([DAY.date(), 5], 5),
    ],
)
def test_a_cell_is_not_cut_to_the_type_of_the_first(cells, last, capsys):
    assert seen([{"when": each} for each in cells])[1] == repr({"when": last})
    assert "its cells are of different types" in capsys.readouterr().err


@pytest.mark.parametrize("values", [[DAY], pd.Series([DAY]), np.array([DAY], "M8[ns]")])
def test_a_list_of_dates_becomes_text_with_a_warning(values, capsys):
    assert seen(values) == [repr(DAY.isoformat())]
    assert "only a table's columns keep their types" in capsys.readouterr().err


def test_typed_columns_arrive_typed_under_names_that_are_text():
    frame = pd.DataFrame([[DAY, b"\0", pd.Period("2020-01"), 1, np.arange(2)]], columns=[0, ("a", 1), "p", "p", "v"])
    assert seen(frame) == [repr({"0": DAY, "('a', 1)": b"\0", "p": "2020-01", "p_4": 1, "v": [0, 1]})]


def test_dates_beside_a_mixed_column_become_text_with_a_warning(capsys):
    frame = pd.DataFrame({"when": DAY, "cell": [1, "a"]})
    assert seen(frame)[1] == repr({"when": DAY.isoformat(), "cell": "a"})
    assert "The column 'cell' has no type that Parquet holds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("in/", {}, "use shardrun.run"),
        ({"text": ["a"]}, {}, "and not a dict"),
        ({"a"}, {}, "and not a set"),
        (pl.LazyFrame(ROWS), {}, "and not a LazyFrame"),
        (pd.DataFrame(index=[0]), {}, "no columns"),
        (["a", object()], {}, "Row 1 is <object"),
        ([1.0, float("inf")], {}, "only a table's columns keep their types.\nRow 1 is inf"),
        (pd.DataFrame({"cell": [object()]}), {}, "The column 'cell' has no type"),
        (pd.DataFrame({"cell": ["a", b"b"]}), {}, "cells are of different types"),
        (ROWS, {"errors": "ignore"}, 'errors can be "raise" or "null"'),
        (ROWS, {"include": "*.txt"}, "--include does not go with shardrun.map"),
        (ROWS, {"no_wait": True}, "--no-wait does not go with shardrun.map"),
        (ROWS, {"follow": True}, "--follow"),
        (ROWS, {"recompute": True}, "need out="),
        (ROWS, {"pack": 2}, "does not go with --pack"),
        (ROWS, {"accept_change": True}, "need out="),
        (ROWS, {"pages": True}, "needs from_="),
        (ROWS, {"from_": "txet"}, "Did you mean 'text'"),
        ([], {"modle": 1}, "Did you mean 'model'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(data, options, message):
    with pytest.raises(shardrun.UsageError, match=message):
        seen(data, **options)


def test_no_rows_give_no_results_and_leave_no_folder():
    frame = pd.DataFrame(ROWS)[:0]
    assert seen([]) == seen(frame) == []
    assert seen(frame, flat=True).index.equals(frame.index)
    assert list(Path().iterdir()) == []


def test_run_points_to_map():
    for data in (ROWS, pd.DataFrame(ROWS)):
        with pytest.raises(shardrun.UsageError, match=r"use shardrun\.map"):
            shardrun.run(data, "out", model=repr)


def test_a_star_import_leaves_the_built_in_map():
    exec("from shardrun import *", names := {})
    assert "map" not in names


def width(path):
    return Image.open(path).width


def png(wide):
    Image.new("RGB", (wide, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_paths_bytes_and_images_are_files():
    Path("a.png").write_bytes(png(3))
    files = [Path("a.png"), png(4), Image.new("L", (5, 1)), Image.new("CMYK", (6, 1)), None]
    options = {"model": width, "debug": True}
    assert shardrun.map(files[:4], **options) == [3, 4, 5, 6]
    assert shardrun.map(pd.DataFrame({"Photo": files[:4]}), from_="photo", **options) == [3, 4, 5, 6]
    assert shardrun.map(files, model=width, errors="null") == [3, 4, 5, 6, None]
    for data in (["a.png"], pl.DataFrame({"path": ["a.png"]}), [{"path": {"bytes": None, "path": "a.png"}}]):
        assert shardrun.map(data, from_="path", **options) == [3]


def test_a_path_keeps_the_space_that_it_begins_with():
    Path("a.png").write_bytes(png(3))
    Path(" a.png").write_bytes(png(4))
    assert shardrun.map([Path(" a.png")], model=width, debug=True) == [4]


def test_urls_are_fetched_once():
    with Web(lambda request: png(int(request.path[1:]))) as web:
        for widths in ([3, 4], [5, 4]):
            assert shardrun.map([f"{web.url}/{each}" for each in widths], model=width, from_="url") == widths
    assert sorted(path for path, _ in web.asked) == ["/3", "/4", "/5"]


def test_the_images_of_a_dataset_are_files():
    import datasets

    photos = datasets.Dataset.from_dict({"image": [Image.new("RGB", (wide, 2)) for wide in (3, 4)]})
    assert shardrun.map(photos, model=width, from_="image", debug=True) == [3, 4]


def test_a_file_that_is_edited_is_computed_again():
    for wide in (3, 4):
        Path("a.png").write_bytes(png(wide))
        assert shardrun.map([Path("a.png")], model=width, debug=True) == [wide]
