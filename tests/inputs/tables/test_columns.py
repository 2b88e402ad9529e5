"""Dotted names, which reach into a cell."""

import pytest

from shardrun.errors import ItemError
from shardrun.inputs.tables.columns import cell_in, find_columns, require_fields, with_fields


@pytest.mark.parametrize(
    "row",
    [
        {"a": {"b": {"c": 1}}},
        {"A": {"B.c": 1}},
        {"a.b": {"c": 1}},
        {"a": '{"b": {"c": 1}}'},
        {"a": {"b": {"c": 2}}, "a.b.c": 1},
        {"a": {"b": {"c": 2}}, "A.B.C": 1},
    ],
)
def test_a_field_is_found_and_a_column_of_that_name_wins(row):
    assert cell_in(row, "a.b.c") == 1


def test_lists_are_numbered_and_a_pair_may_be_two_fields():
    row = {"result": {"answers": [{"text": "x"}, {"text": "y"}]}, "q": "?"}
    for wanted in ("q,result.answers.1.text", ["q", "result.answers.1.text"]):
        cells = with_fields(row, wanted)
        assert [cells[name] for name in find_columns(cells, wanted)] == ["?", "y"]


@pytest.mark.parametrize("cell", [None, "text", "[" * 9999, 5, {"c": 1}, []], ids=range(6))
def test_a_cell_without_the_field_is_an_error(cell):
    with pytest.raises(ItemError, match=r"no column 'a\.b'"):
        cell_in({"a": cell}, "a.b")


def test_a_name_is_wrong_only_if_no_row_has_it():
    rows = [{"a": None}, {"a": {"text": 1, "n": 2}}, {"a": {"late": 1}}]
    require_fields(rows, "a.late", has_header=True)
    with pytest.raises(ItemError, match=r"Did you mean 'a\.text'"):
        require_fields(rows, "a.txt", has_header=True)
