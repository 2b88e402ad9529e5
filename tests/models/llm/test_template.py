import datetime
import decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.errors import ItemError
from shardrun.models.llm.template import Template

ROW = {"a": "1", "Review Text": "2", "price ($)": "3", "año": "4", "user.id": "5"}


def fill(text, row=ROW):
    template = Template(text)
    return template.fill(template.cells(row))


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{a}{a} { a }", "11 1"),
        ("{Review Text} {review text} {price ($)} {año} {user.id}", "2 2 3 4 5"),
        ("{PRICE  ($)}", "3"),
        ("{{a}} {{nothing}}", "{a} {nothing}"),
        ('{"k": {"n": {a}}}', '{"k": {"n": 1}}'),
        ('{"k":{a}}', '{"k":1}'),
    ],
)
def test_names_are_filled_in(text, filled):
    assert fill(text) == filled


@pytest.mark.parametrize(
    "text", ["{}", "{", "}{", '{"a": 1}', '{{"a": 1}}', "{a: string}", "{yes|no}", r"\d{3} \d{1,2}", "{\na\n}", "{...}"]
)
def test_other_braces_stay_as_they_are(text):
    assert (fill(text), Template(text).names) == (text, ())


@pytest.mark.parametrize("text", ["{a!r}", "{a:.100}"])
def test_pythons_formats_stay_with_a_warning(text, caplog):
    assert fill(text) == text
    assert "Only {a} is filled in" in caplog.text


@settings(derandomize=True, max_examples=200)
@given(*[st.lists(st.sampled_from(["{", "}", "a", "b", "{a}", "{b}", "\\1", "%s", "\n"])).map("".join)] * 2)
def test_a_cell_is_never_expanded(a, b):
    assert fill("<{a}|{b}>", {"a": a, "b": b}) == f"<{a}|{b}>"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (7, "7"),
        (True, "true"),
        ({"k": ["é"]}, '{"k": ["é"]}'),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (decimal.Decimal("1.10"), "1.10"),
    ],
)
def test_a_value_that_is_not_text_reads_as_people_write_it(value, text):
    assert fill("{a}", {"a": value}) == text


@pytest.mark.parametrize("row", [{}, {"a": None}, {"a": float("nan")}, {"a": b"bytes"}])
def test_a_missing_cell_is_an_error(row):
    with pytest.raises(ItemError, match=r"\{a\}|'a'"):
        fill("{a}", row)
