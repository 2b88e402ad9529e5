import pytest

from shardrun.errors import UsageError
from shardrun.models.options import Options


def given(value):
    return Options({"key": value}, ["key"], "model")


def test_unknown_option_suggests_the_nearest_and_lists_the_rest():
    with pytest.raises(
        UsageError, match=r"m\.onnx has no option 'topk'. Did you mean 'top_k'\?\nIt takes: size, top_k"
    ):
        Options({"topk": 3}, ["top_k", "size"], "m.onnx")


@pytest.mark.parametrize("value", ["0.5,0.25,1", "0.5, 0.25, 1", "[0.5, 0.25, 1]", [0.5, 0.25, 1], (0.5, "0.25", 1)])
def test_numbers_read_the_same_from_a_flag_and_from_a_list(value):
    assert given(value).numbers("key", None) == (0.5, 0.25, 1.0)


@pytest.mark.parametrize(("value", "size"), [(8, (8, 8)), ("4x6", (4, 6)), ("4,6", (4, 6)), ([4, 6], (4, 6))])
def test_size_is_height_then_width(value, size):
    assert given(value).size("key", None) == size


def test_large_count_may_be_written_with_an_exponent():
    assert given(1e9).integer("key", None) == 10**9


@pytest.mark.parametrize(
    ("reader", "value"),
    [
        ("integer", 0),
        ("integer", 2.5),
        ("integer", True),
        ("number", "nan"),
        ("numbers", "1,,2"),
        ("size", "3x224x224"),
        ("size", -1),
        ("flag", "maybe"),
    ],
)
def test_wrong_value_is_named(reader, value):
    with pytest.raises(UsageError, match=f"-o key={value}: key must be"):
        getattr(given(value), reader)("key", None)
