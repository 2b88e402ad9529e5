"""The parts that a `PartsHandler` yields."""

import numpy as np
import pytest
from PIL import Image

from shardrun import ItemError, UsageError, read_image, read_text
from shardrun.cutters.own import OwnParts


def cut(*pairs):
    return list(OwnParts(lambda whole: pairs).cut(None, "a"))


def test_parts_are_numbered_and_their_fields_can_be_stored():
    (first, text), (second, data) = cut(({"x": np.int64(3)}, "é"), ({}, b"\xff"))
    assert (first, type(first["x"]), second) == ({"part": 0, "x": 3}, int, {"part": 1})
    assert (text.name, read_text(text), data.open().read()) == ("a, part 0", "é", b"\xff")


@pytest.mark.parametrize("content", [np.full((2, 3), 7, np.uint8), Image.new("L", (3, 2), 7)], ids=["array", "image"])
def test_an_array_or_an_image_is_read_as_an_image_and_as_a_png(content):
    [(_, item)] = cut(({}, content))
    assert item.content is content
    assert read_image(item).getpixel((2, 1)) == (7, 7, 7)
    assert Image.open(item.open()).format == "PNG"


def test_a_function_is_called_only_when_its_part_is_read():
    calls = []
    [(_, item)] = cut(({}, lambda: calls.append(1) or "late"))
    assert calls == []
    assert (read_text(item), calls) == ("late", [1])


def test_other_content_is_not_an_image():
    [(_, item)] = cut(({}, [1, 2]))
    with pytest.raises(ItemError, match=r"a, part 0 is a list, not an image\. Take it from item\.content"):
        read_image(item)


@pytest.mark.parametrize(
    ("pair", "message"),
    [("text", "pairs"), (("text", {}), "pairs"), (({}, 1, 2), "pairs"), (({"result": 1}, ""), "a field 'result'")],
)
def test_what_is_no_part_ends_the_run(pair, message):
    with pytest.raises(UsageError, match=message):
        cut(pair)


def test_a_part_is_found_by_all_its_fields():
    cutter = OwnParts(lambda whole: (({"at": 5}, word) for word in whole.split()))
    assert read_text(cutter.find("a b c", "t", {"row": 0, "part": 1, "at": 5, "result": 2}).subject) == "b"
    assert cutter.find("a b c", "t", {"part": 1, "at": 6}) is cutter.find("a", "t", {"part": 1, "at": 5}) is None
