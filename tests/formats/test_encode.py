import dataclasses
import datetime
import enum
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from shardrun import Item
from shardrun.errors import ItemError
from shardrun.formats.encode import encode, to_json


@dataclasses.dataclass
class Box:
    corners: np.ndarray


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": [1, 2.5, None, True, ("b",)]}, {"a": [1, 2.5, None, True, ["b"]]}),
        ([np.float32(0.5), np.int64(3), np.bool_(True), np.str_("a"), np.longdouble(2)], [0.5, 3, True, "a", 2]),
        (np.eye(2, dtype=np.float16), [[1, 0], [0, 1]]),
        (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True), [0.5]),
        ({np.int64(1): 1, torch.tensor(2): 2, Path("a"): 3, None: 4}, {"1": 1, "2": 2, "a": 3, "null": 4}),
        ([Path("a/b"), Item("/tmp/copy", "cats/a.jpg"), Colour.RED], ["a/b", "cats/a.jpg", "red"]),
        (Box(np.array([1, 2])), {"corners": [1, 2]}),
        ([{"b", "c", "a"}, {1, "a"}, range(2)], [["a", "b", "c"], ["a", 1], [0, 1]]),
        ([datetime.date(2020, 1, 2), np.datetime64("2020-01-02T03:04")], ["2020-01-02", "2020-01-02T03:04"]),
    ],
)
def test_json_takes_what_models_return(value, expected):
    assert json.loads(encode(value, ".json")) == expected


def test_json_is_one_readable_line():
    assert encode({"word": "café\n世界\u2028"}, ".json") == '{"word": "café\\n世界\\u2028"}\n'.encode()
    assert to_json([1]) == "[1]"


def test_a_name_that_is_not_utf8_survives():
    name = os.fsdecode(b"caf\xe9\\\xff.jpg")
    assert json.loads(encode({name: name}, ".json").decode()) == {name: name}
    assert encode(name, ".txt") == b"caf\xe9\\\xff.jpg"


def test_nan_and_infinity_become_null_with_one_notice(caplog):
    assert to_json([float("nan"), np.array([np.inf, 1]), torch.tensor(-torch.inf)]) == "[null, [null, 1.0], null]"
    assert {(record.msg, record.once) for record in caplog.records} == {(caplog.records[0].msg, True)}


def test_npy_keeps_type_and_shape_and_widens_only_what_numpy_lacks():
    for value, dtype in [
        (np.ones((2, 3), np.int16), "int16"),
        (torch.ones(2, 3, requires_grad=True), "float32"),
        (torch.ones(2, 3, dtype=torch.float16), "float16"),
        ([torch.ones(3, dtype=torch.bfloat16)] * 2, "float32"),
    ]:
        array = np.load(io.BytesIO(encode(value, ".npy")))
        assert (array.dtype, array.tolist()) == (dtype, [[1] * 3] * 2)


def test_npz_takes_any_names():
    arrays = np.load(io.BytesIO(encode({"file": np.arange(2), "allow_pickle": torch.ones(1), "a/b": 3}, ".npz")))
    assert {name: arrays[name].tolist() for name in arrays} == {"file": [0, 1], "allow_pickle": [1], "a/b": 3}


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (np.array([[True, False]]), "uint8", [[1, 0]]),
        (torch.tensor([[0, 255]]), "uint8", [[0, 255]]),
        (np.array([[0, 256]]), "uint16", [[0, 256]]),
        (np.array([[0, 1]], np.uint16), "uint16", [[0, 1]]),
        (np.array([[[1, 2, 3]]], np.uint8), "uint8", [[[1, 2, 3]]]),
        (np.ones((1, 2, 5), int), "uint8", [[1] * 5] * 2),
        (Image.new("RGB", (1, 1), "red"), "uint8", [[[255, 0, 0]]]),
        (Image.new("I", (1, 1), 300), "uint16", [[300]]),
    ],
)
def test_png_keeps_every_value(value, dtype, expected):
    pixels = np.asarray(Image.open(io.BytesIO(encode(value, ".png"))))
    assert (pixels.dtype, pixels.tolist()) == (dtype, expected)


def test_the_last_extension_decides_in_any_case_and_bytes_pass_through():
    assert encode("é", "_words.v2.TXT") == "é".encode()
    assert encode(b"\xff", ".json") == encode(bytearray(b"\xff"), ".wav") == b"\xff"


def test_a_result_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ItemError, match="contains itself"):
        encode(loop, ".json")


@pytest.mark.parametrize(
    ("value", "suffix", "cause"),
    [
        ({"a": object()}, ".json", "type object"),
        ({"a": b"x"}, ".json", "type bytes"),
        ({(1, 2): 3}, ".json", "dict key"),
        ({np.int64(1): 1, "1": 2}, ".json", "two keys"),
        ({"a": 1}, ".npy", "use .npz"),
        (None, ".npy", "None"),
        ([[1], [1, 2]], ".npy", "different lengths"),
        (np.ones(1), ".npz", "dict of arrays"),
        ({"a": {"b": 1}}, ".npz", "'a' in an .npz"),
        ({"a": 1}, ".txt", "Return a string"),
        (np.ones((2, 2)), ".png", "float64"),
        (np.array([[-1, 3]]), ".png", "from -1 to 3"),
        (np.array([[65536]]), ".png", "0 to 65535"),
        (np.full((2, 2, 3), 256), ".png", "0 to 255"),
        (np.ones((3, 8, 8), np.uint8), ".png", "channels last"),
        (Image.new("CMYK", (1, 1)), ".png", "CMYK"),
        ("text", ".wav", "Return bytes"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_fix_and_never_pickled(value, suffix, cause):
    with pytest.raises(ItemError, match=rf"(?s){cause}.*save\(result, item, path\)"):
        encode(value, suffix)


def test_plain_results_import_nothing_heavy():
    code = """
import pathlib, sys
from shardrun.formats.encode import encode
encode({"a": pathlib.Path("b")}, ".json")
assert not {"numpy", "PIL"} & set(sys.modules)
encode([[1]], ".png")
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_series_keeps_its_names():
    import pandas

    assert to_json(pandas.Series({"size": 3, "kind": "cat"})) == '{"size": 3, "kind": "cat"}'
    assert to_json(pandas.Series([1.5, 2.0])) == "[1.5, 2.0]"
