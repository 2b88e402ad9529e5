import datetime
import io
import random
import re
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.formats.column_types import decode_types
from shardrun.inputs.tables import TableOptions, plan_table, read_piece, read_rows, workbook
from tests.inputs.tables import helper
from tests.inputs.tables.helper import error_of, workbook_of

ROWS = [["id", "text"], [1, "one"], [2, "two"], [3, "three"]]
READ = [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}, {"id": 3, "text": "three"}]
SAMPLES = Path(__file__).parent / "workbooks"


def read(data, name="t.xlsx", **options):
    return helper.read(data, name, **options)


def rewritten(data, old, new):
    """Change the first sheet's XML, to get what other programs write."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, re.sub(old, new, content) if name.endswith("sheet1.xml") else content)
    return file.getvalue()


def test_each_cell_is_the_value_that_a_person_sees():
    cells = ["007", 7.0, 1.5, 1e20, True, None, " two\nlines\t", '"', datetime.date(2024, 2, 29), datetime.time(3, 4)]
    cells += [datetime.datetime(2024, 2, 29, 3, 4, 5), datetime.timedelta(hours=30), -2]
    cells += [datetime.date(1850, 3, 1), datetime.datetime(1850, 3, 1, 18, 30)]
    found = [row["value"] for row in read(workbook_of([["id", "value"], *enumerate(cells)]))]
    assert found == cells
    assert [type(each) for each in found[:5]] == [str, int, float, float, bool]


@pytest.mark.parametrize("suffix", ["xls", "ods"])
def test_other_kinds_of_workbook_are_read_alike(suffix):
    assert read((SAMPLES / f"rows.{suffix}").read_bytes(), f"t.{suffix}") == READ


def test_the_content_decides_and_not_the_name():
    assert read(workbook_of(ROWS), "t.csv") == READ
    assert read("id\ttext\n1\tone\n", "export.xls", delimiter="tab") == [{"id": "1", "text": "one"}]


def test_titles_empty_rows_and_margins_are_no_rows(caplog):
    rows = [[], [None, "Sales in March"], [], *([None, *row] for row in (*ROWS[:2], [], [" "], *ROWS[2:]))]
    assert read(workbook_of(rows, lambda sheet: sheet.merge_cells("B2:C2"))) == READ
    assert "the header is taken to be line 4" in caplog.text
    assert read(workbook_of(rows), header=4) == READ


def test_a_first_row_of_data_is_not_taken_for_the_header():
    with pytest.raises(UsageError, match="--header 0"):
        read(workbook_of(ROWS[1:]))
    assert read(workbook_of(ROWS[1:]), header=0)[0] == {"column1": 1, "column2": "one"}


def test_no_cell_is_lost_to_a_repeated_or_missing_name():
    rows = [["price", "price", None, "unit\nprice"], *[[1, 2, 3, 4]] * 300, [1, 2, 3, 4, "a late note"]]
    last = {"price": 1, "price_2": 2, "column3": 3, "unit price": 4, "column5": "a late note"}
    assert read(workbook_of(rows))[-2:] == [last | {"column5": None}, last]


def test_a_second_header_is_no_row():
    assert "line 5: the row repeats the header" in error_of(read(workbook_of(ROWS * 2))[3])
    with pytest.raises(UsageError, match="line 5 is a second header"):
        read(workbook_of([*ROWS, ["text", "id"], ["four", 4]]))


def test_a_merged_value_belongs_to_each_of_its_rows():
    def merge(sheet):
        for cells in ("A1:A2", "B1:B2", "A3:A4"):
            sheet.merge_cells(cells)

    rows = [["team", "name"], [], ["red", "Ann"], [None, "Bo"], [None, "Cy"]]
    assert [row["team"] for row in read(workbook_of(rows, merge))] == ["red", "red", None]


def test_leading_zeros_that_a_format_shows_are_kept():
    def pad(sheet):
        for cell in ("AB2", "AB3", "AB4"):
            sheet[cell].number_format = "00000"

    rows = [[*[None] * 26, *row] for row in (["n", "zip"], [1, 501], [2, 90210], [3, None], [4, 7])]
    assert [row["zip"] for row in read(workbook_of(rows, pad))] == ["00501", "90210", None, 7]


def test_a_format_with_hyphens_keeps_its_zeros_too():
    def pad(sheet):
        sheet["A2"].number_format = sheet["A3"].number_format = r"00000\-0000"

    found = read(workbook_of([["zip"], [21340001], [12345678901]], pad))
    assert [row["zip"] for row in found] == ["02134-0001", "1234567-8901"]


def test_an_error_is_null_with_a_notice_and_still_a_row(caplog):
    found = read(workbook_of([["text"], ["a"], ["#N/A"], ["=A2"], ["b"]]))
    assert [row["text"] for row in found] == ["a", None, None, "b"]
    assert "has errors, such as #N/A in A3" in caplog.text


@pytest.mark.parametrize(
    ("stored", "values"),
    [(rb"<v/>", [None, None]), (b"", [None, None]), (rb"<v>0</v>", [None, None]), (rb"<v>\2</v>", [0, 4])],
)
def test_a_formula_has_its_stored_value_or_else_is_null_with_a_notice(stored, values, caplog):
    data = workbook_of([["n", "sum"], [1, "=0"], [2, "=4"]])
    data = rewritten(data, rb"(<f>(\d)</f>)<v\s*(?:/>|></v>)", rb"\1" + stored)
    assert [row["sum"] for row in read(data)] == values
    assert ("formulas that were never computed, such as in B2" in caplog.text) == (None in values)


def with_sheets(**states):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, state in states.items():
        (sheet := book.create_sheet(name)).sheet_state = state
        sheet.append(["sheet"])
        sheet.append([name])
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_sheet_is_chosen_only_if_no_other_could_be_meant():
    assert read(with_sheets(Lists="hidden", Data="visible", Secret="veryHidden")) == [{"sheet": "Data"}]
    assert read(with_sheets()) == []
    both = with_sheets(Spring="visible", Autumn="visible", Lists="hidden")
    with pytest.raises(UsageError, match=r"several sheets with data: 'Spring', 'Autumn'\.\nPick one with --sheet"):
        read(both)
    with pytest.raises(UsageError, match=r"no visible sheet with data(?s:.*)'Lists'"):
        read(with_sheets(Lists="hidden"))
    with pytest.raises(UsageError, match=r"no sheet 'Sprig'. Did you mean 'Spring'"):
        read(both, sheet="Sprig")
    assert [read(both, sheet=name)[0]["sheet"] for name in ("autumn", "Lists")] == ["Autumn", "Lists"]


def test_what_is_no_readable_workbook_is_refused_with_the_cause(monkeypatch):
    with pytest.raises(UsageError, match="protected by a password"):
        read((SAMPLES / "password.xlsx").read_bytes())
    for data in (b"", workbook_of(ROWS)[:-100], b"<html><table>", rewritten(workbook_of(ROWS), rb"</row>.*", b"")):
        with pytest.raises(UsageError, match="is no workbook, or is damaged"):
            read(data)
    with pytest.raises(UsageError, match="a time that is too long"):
        read(rewritten(workbook_of([["took"], [datetime.timedelta(days=7)]]), b"<v>7<", b"<v>1e300<"))
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UsageError, match=r"shardrun\[tables\]"):
        read(workbook_of(ROWS))


def test_a_kept_column_has_the_type_that_all_its_cells_share():
    names, day = ["whole", "real", "when", "long", "mixed"], datetime.datetime(2024, 1, 2)
    rows = [names, [1, 1, day, datetime.timedelta(hours=30), 1], ["#N/A", 1.5, day.replace(hour=3), None, "few"]]
    table = plan_table(file := io.BytesIO(workbook_of(rows)), "t.xlsx", 5, TableOptions(), names)
    types = [pa.int64(), pa.float64(), pa.timestamp("us"), pa.duration("us")]
    assert decode_types(table.kept_types) == dict(zip(names, types, strict=False))
    _, (kept, _) = next(read_rows(file, "t.xlsx", table, 0, ["WHEN", "long"]))
    assert kept == {"WHEN": "2024-01-02", "long": "PT108000S"}


def test_a_process_parses_a_sheet_once_for_pieces_in_any_order(monkeypatch):
    chance = random.Random(0)
    numbers = [[n] if chance.random() < 0.8 else [] for n in range(1500)]
    books = [workbook_of([[name], *numbers]) for name in "ab"]
    tables = [helper.plan(data, "t.xlsx", 70) for data in books]
    monkeypatch.setattr(workbook, "_kept", {})
    monkeypatch.setattr(workbook, "_MOST_HELD", 1000)
    files, expected = [helper.Metered(data) for data in books], [row[0] for row in numbers if row]
    for index in chance.sample(range(len(tables[0].pieces)), len(tables[0].pieces)):
        for name, file, table in zip("ab", files, tables, strict=True):
            start = chance.randrange(table.pieces[index].rows)
            found = [(at, row[name]) for at, (_, row) in read_rows(file, "t.xlsx", table, index, (), start)]
            assert found == list(enumerate(expected))[70 * index + start : 70 * index + 70]
    assert [file.fetched for file in files] == list(map(len, books))


def test_another_workbook_is_not_read_by_the_plan(monkeypatch):
    table = helper.plan(workbook_of(ROWS), "t.xlsx")
    monkeypatch.setattr(workbook, "_kept", {})
    with pytest.raises(ItemError, match="has changed"):
        list(read_piece(io.BytesIO(workbook_of(ROWS[:1] + ROWS[:0:-1])), "t.xlsx", table, 0))
