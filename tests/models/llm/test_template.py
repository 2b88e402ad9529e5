import datetime
import decimal
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.errors import ItemError
from shardrun.models.llm.template import Template

ROW = {"a": "1", "Review Text": "2", "price ($)": "3", "año": "4", "user.id": "5", 'the "best" one': "6"}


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
        ("x^{{2}} {{a+b}} {{#if x}}", "x^{{2}} {{a+b}} {{#if x}}"),
        ('{the "best" one}', "6"),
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


SURVEY = {"text": "1", "Q1: What worries you most?": "2", "price ($)": "3", "sentiment_label": "4"}


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("{Q1: What worries you most}", "Q1: What worries you most?"),
        ("{Q1: what worrys you most?}", "Q1: What worries you most?"),
        ("{price($)}", "price ($)"),
        *((text, "text") for text in ("{text!r}", "{text:.100}", "{$text}", '{"text"}', "{row['text']}", "{text?}")),
        *((text, "text") for text in ("{text | truncate(9)}", "{text[:100]}", "{text.upper()}", "{txt:.100}")),
    ],
)
def test_a_name_that_is_nearly_a_column_is_a_typo(text, meant):
    with pytest.raises(ItemError, match=re.escape(f"Did you mean {{{meant}}}?")):
        fill(text, SURVEY)
    assert fill(f"{{{text}}}", SURVEY) == f"{{{text}}}"


@pytest.mark.parametrize(
    "text",
    ['{"text": ""}', "{'text': ...}", "{sentiment_label: str}", "{text: string}", "{text|image}", "{text, price}"],
)
def test_the_form_of_an_answer_may_name_columns(text):
    assert fill(text, SURVEY) == text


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
