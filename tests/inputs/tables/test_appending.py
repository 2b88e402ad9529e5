"""A table that grows is read as if it had been planned whole."""

import io
import random

import pytest

from shardrun.inputs.tables import NotAppendedError, TableOptions, extend_text, is_intact, plan_table, read_rows

ROWS = {
    "t.csv": ["1,plain", '2,"two\nlines"', '3,"a ""quote"""', "4,café", "", "5,too,many"],
    "t.tsv": ["1\tplain", "2\tcafé", "", "3\ta, b"],
    "t.jsonl": ['{"id": 1}', '"café"', "", "[1, 2]"],
    "t.txt": ["plain", "", "café", " "],
}
HEADS = {"t.csv": ["id,text", "0,a"], "t.tsv": ["id\ttext", "0\ta"], "t.jsonl": ["{}"], "t.txt": ["first"]}


def rows_of(data, name, table, start=0):
    rows = (row for at in range(len(table.pieces)) for row in read_rows(io.BytesIO(data), name, table, at, (), start))
    return [(number, repr(row)) for number, (_, row) in rows]


def grow(name, before, after):
    options = TableOptions()
    return extend_text(io.BytesIO(after), name, plan_table(io.BytesIO(before), name, 2, options), 2, options)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("seed", range(10))
def test_any_appended_rows_continue_the_table(name, seed):
    chance = random.Random(seed)
    ending, encoding = chance.choice(["\n", "\r\n", "\r"]), chance.choice(["utf-8", "utf-8-sig", "utf-16"])
    options, size = TableOptions(header=1 if name in ("t.csv", "t.tsv") else None), chance.randint(1, 4)
    lines, table = list(HEADS[name]), None
    for _ in range(4):
        lines += [*chance.choices(ROWS[name], k=chance.randrange(5)), ROWS[name][0]]
        data = (ending.join(lines) + chance.choice(["", ending])).encode(encoding)
        whole, earlier = plan_table(io.BytesIO(data), name, size, options), table.pieces if table else []
        table = extend_text(io.BytesIO(data), name, table, size, options) if table else whole
        assert rows_of(data, name, table) == rows_of(data, name, whole)
        assert table.pieces[: len(earlier)] == earlier
        assert all(is_intact(io.BytesIO(data), table, piece) for piece in table.pieces)
    firsts = {piece.first_row for piece in table.pieces}
    assert rows_of(data, name, table, start=1) == [row for row in rows_of(data, name, table) if row[0] not in firsts]


def test_new_rows_decide_the_encoding_only_of_a_table_that_was_ascii():
    new = "2,Müller aß in Köln große Würste für fünf Bären\n".encode("cp1252") * 5
    ascii_only, utf8 = b"id,text\n1,plain\n", "id,text\n1,café\n".encode()
    assert "Müller" in rows_of(ascii_only + new, "t.csv", grow("t.csv", ascii_only, ascii_only + new))[1][1]
    assert "café" in rows_of(utf8 + new, "t.csv", grow("t.csv", utf8, utf8 + new))[0][1]


def test_a_stray_quote_is_plain_text_only_if_no_earlier_row_was_quoted():
    new, bare, quoted = b'2\t"so he said\n', b"id\ttext\n1\ta\n", b'id\ttext\n1\t"a"\n'
    assert '"so he said' in rows_of(bare + new, "t.tsv", grow("t.tsv", bare, bare + new))[1][1]
    with pytest.raises(NotAppendedError, match="line 3"):
        grow("t.tsv", quoted, quoted + new)


def test_only_the_piece_with_the_edited_row_is_not_intact():
    data = b"a\nb\nc\nd\n"
    table = plan_table(io.BytesIO(data), "t.txt", 2, TableOptions())
    assert [is_intact(io.BytesIO(data.replace(b"c", b"C")), table, piece) for piece in table.pieces] == [True, False]
