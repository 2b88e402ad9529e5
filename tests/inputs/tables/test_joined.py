"""Rows with another header or encoding are right or are errors, in a file that was joined or that grew."""

import io

import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.tables import NotAppendedError, TableOptions, extend_text, read_piece
from tests.inputs.tables.helper import as_bytes, plan, read

FIRST = "id,text\n1,a fine day\n2,a long wait\n"
ERROR = "an error"


@pytest.fixture(params=["joined", "grown"])
def appended(request):
    """Return a function that reads two parts as one table. An error's row is `ERROR`."""

    def rows(before, after, name="t.csv", **options):
        data = as_bytes(before) + as_bytes(after)
        if request.param == "joined":
            found = read(data, name, **options)
        else:
            begun = plan(before, name, **options)
            table = extend_text(io.BytesIO(data), name, begun, 2, TableOptions(**options))
            assert table.pieces[: len(begun.pieces)] == begun.pieces
            found = [row for at in range(len(table.pieces)) for _, row in read_piece(io.BytesIO(data), name, table, at)]
        return [ERROR if isinstance(row, ItemError) else row for row in found]

    return rows


def texts(rows):
    return [row if row == ERROR else row["text"] for row in rows]


@pytest.mark.parametrize(
    ("before", "header"),
    [
        *((FIRST, header) for header in ("text,id", '"Text", ID', "id,body", "key,text", "id,text,note", "id;text")),
        (FIRST, "\ufeffkey,body"),
        (FIRST + "77,x\n" * 300, "text,id"),
        ("id,text,note\n1,a,b\n", "id,note"),
        ("question,answer\n" + "why,because\n" * 30, "Answer,Question"),
        ("question,answer,topic\nwhy,because,life\n", "question,reply,topic"),
        (",id,text\n0,1,a\n", ",text,id"),
        ("имя,город\nИван,Тверь\n", "Город,Имя"),  # noqa: RUF001
        ("land,2023,2024\nPeru,33.1,33.7\n", "land,2024,2023"),
    ],
    ids=range(14),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_header_with_other_columns_is_refused_with_its_line(appended, before, header, encoding):
    line = before.count("\n") + 1
    with pytest.raises((UsageError, NotAppendedError), match=f"line {line} is a second header"):
        appended(f"\ufeff{before}".encode(encoding), f"{header}\n".encode(encoding), header=1)


@pytest.mark.parametrize(
    ("first", "again"),
    [("id,text", "ID, Text"), (",text", ",text"), ("text,text", "text,text"), ("id,text", '\ufeff"id","text"')],
)
def test_the_same_header_again_is_one_error(appended, first, again):
    rows = appended(f"{first}\n1,a\n", f"{again}\n2,b\n", header=1)
    assert [row if row == ERROR else list(row.values()) for row in rows] == [["1", "a"], ERROR, ["2", "b"]]


def test_a_final_total_gets_a_notice(appended, caplog):
    appended("item,price\ntea,2\n", "Total,2\n")
    assert "looks like a total" in caplog.text


def test_a_lone_columns_name_is_a_value_unless_a_mark_precedes_it(appended):
    assert texts(appended("text\na\n", "text\n\ufefftext\nb\n")) == ["a", "text", ERROR, "b"]


@pytest.mark.parametrize(
    ("before", "row"),
    [
        ("word,kind\ncat,noun\n", "word,noun"),
        ("word,count\ncat,3\n", "word,NA"),
        ("name,age\nAnn,30\n", "Bob,unknown"),
        ("name,value\nage,42\ncity,Rome\n", "name,Bob"),
        ("name,red,green,blue\nAnn,red,,\n", "Bob,red,green,blue"),
        ("name,age,height\nAnn,3,90\n", "Bob,n/a,unknown"),
        (FIRST, "\ufeff3,text"),
        ("name,born,died\nKant,1724,1804\n", "Homer,unknown,unknown"),
        ("name,age,score\nAnn,3,90\n", "Zed,Don't know,Refused"),
        ("word,lemma,pos\ncats,cat,NOUN\n", "word,word,NOUN"),
        ("name,label,type\nage,Age,int\n", "name,Name,string"),
    ],
)
def test_a_row_that_only_resembles_a_header_is_a_row(appended, before, row):
    assert list(appended(before, row + "\n", header=1)[-1].values()) == row.lstrip("\ufeff").split(",")


@pytest.mark.parametrize(
    ("before", "row"),
    [("x,y\n1,2\n", "width,height"), ("question,answer\nwhy,because\n", "question,reply"), (FIRST, "key,body")],
)
def test_a_row_with_one_sign_of_a_header_gets_a_notice(appended, caplog, before, row):
    appended(before, row + "\n", header=1)
    assert f"may be a second header: {row!r}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_second_mark_does_not_hide_a_quote(appended, encoding):
    before, after = ('\ufeff"a"\t"b"\n'.encode(encoding), '\ufeff"c\nd"\t"e"\n'.encode(encoding))
    assert [list(row.values()) for row in appended(before, after, "t.tsv", header=0)] == [["a", "b"], ["c\nd", "e"]]


@pytest.mark.parametrize(
    ("encoding", "old", "new"),
    [
        ("cp1252", "café crème brûlée à Genève", ["déjà vu", "“quoted”", "Wałęsa", "good 🙂", "Привет", "5 °C"]),
        ("cp1250", "Zażółć gęślą jaźń, proszę", ["Łódź", "Dvořák"]),
        ("cp1251", "Сегодня хорошая погода", ["да", "café"]),
        ("gbk", "上海的天气很好我们一起去公园", ["北京", "café"]),
        ("cp932", "今日はいい天気ですね", ["女", "東京"]),
    ],
)
@pytest.mark.parametrize("is_stated", [False, True])
def test_utf8_rows_after_a_code_page_are_read(appended, encoding, old, new, is_stated):
    before = ("id\ttext\n" + f"1\t{old}\n" * 9).encode(encoding)
    after = "".join(f"2\t{text}\n" for text in new)
    assert texts(appended(before, after, "t.tsv", encoding=encoding if is_stated else None)) == [old] * 9 + new


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "女"),
        ("gbk", "谢谢"),
        ("cp1252", "NESCAFÉ®"),
        ("cp1250", "MĘŻCZYZNA"),
        ("cp1251", "Ці"),
        ("cp1251", "Её"),
        ("cp1251", "В№5"),  # noqa: RUF001
        ("cp1252", "café\xa0»"),
        ("cp874", "รถ"),
    ],
)
def test_a_code_pages_row_that_is_valid_utf8_by_chance_stays_as_it_is(encoding, text):
    assert text.encode(encoding).decode() != text
    assert read(f"{text}\n".encode(encoding), "t.txt", encoding=encoding) == [text]


def test_code_page_rows_after_utf8_are_errors(appended):
    rows = appended("id,text\n1,déjà vu à Genève\n", "2,café\n3,plain\n".encode("cp1252"))
    assert texts(rows) == ["déjà vu à Genève", ERROR, "plain"]


def test_code_page_rows_after_an_ascii_start_are_read(appended):
    assert texts(appended(FIRST, "3,Zażółć gęślą jaźń\n".encode("cp1250")))[2:] == ["Zażółć gęślą jaźń"]


def test_a_table_that_grows_in_another_code_page_is_refused():
    before = "id,text\n1,café crème brûlée\n".encode("cp1252")
    grown = io.BytesIO(before + "2,Сегодня очень хорошая погода и мы идём гулять\n".encode("cp1251"))
    with pytest.raises(NotAppendedError, match="look like cp1251, not cp1252"):
        extend_text(grown, "t.csv", plan(before), 2, TableOptions())


@pytest.mark.parametrize("lines", [b"third\n", b"three\r\n", b"third!\r\n", b"third\nfourth\nfifth!\n"])
@pytest.mark.parametrize("then", ["", "last\n"])
def test_8_bit_lines_after_utf16_are_an_error(appended, lines, then):
    rows = appended("one\ntwo\n".encode("utf-16"), lines + then.encode("utf-16-le"), "t.txt")
    assert rows == ["one", "two", ERROR]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_rows_after_8_bit_rows_are_errors(appended, encoding):
    rows = appended(FIRST + "7,plain words\n" * 400, "3,cold\r\n4,warm\r\n".encode(encoding))
    assert set(texts(rows[402:])) == {ERROR}
