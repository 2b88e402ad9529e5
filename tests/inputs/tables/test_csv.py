import csv
import io
import random

import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.tables import Table, find_column, read_piece, streams
from tests.inputs.tables.helper import error_of, plan, read

PLAIN = 'id,name,text\n08123,José,"hello, world"\n2,NA,"say ""hi"""\n3,Zoë,plain\n'
ROWS = [
    {"id": "08123", "name": "José", "text": "hello, world"},
    {"id": "2", "name": "NA", "text": 'say "hi"'},
    {"id": "3", "name": "Zoë", "text": "plain"},
]


def saved(**style):
    text = io.StringIO()
    csv.writer(text, **style).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    return text.getvalue()


SAME = {
    **{code: PLAIN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "crlf": saved(),
    "cr": saved(lineterminator="\r"),
    "cr cr lf": saved(lineterminator="\r\r\n"),
    "no last line end": PLAIN.rstrip(),
    "no last line end in utf-16": PLAIN.rstrip().encode("utf-16"),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "all quoted with a mark": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n  \n,,\n") + "\x1a",
    "delimiter after every line": PLAIN.replace("\n", ",\n"),
    "delimiter after rows only": PLAIN.replace("\n", ",\n").replace("text,", "text"),
    "spaces after delimiters": 'id, name, text\n08123, José, "hello, world"\n2, NA, "say ""hi"""\n3, Zoë, plain\n',
    "spaces after names": PLAIN.replace("id,name,text", "id ,name ,text "),
}


@pytest.mark.parametrize("form", SAME)
def test_ordinary_ways_of_saving_read_alike(form):
    assert read(SAME[form]) == ROWS


@pytest.mark.parametrize(
    "above", ["Report\n\n", "Sales report\n", "Report,,\n,,\n", "# a\n# b, c\n", "By,me\nOn,Monday\n\n", "# a,b,c\n\n"]
)
def test_a_title_is_passed_over_with_a_notice(above, caplog):
    assert read(above + PLAIN) == ROWS
    assert f"header is taken to be line {len(above.splitlines()) + 1}" in caplog.text


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("1,a\n2,b\n", "line 1: '1' looks like a value", {"header": 0}, {"column1": "1", "column2": "a"}),
        ("a.jpg,cat\nb.jpg,dog\n", "--header 0", {"header": 0}, {"column1": "a.jpg", "column2": "cat"}),
        ("ok,yes\nfine,yes\ngood,yes\n", "--header 0", {"header": 0}, {"column1": "ok", "column2": "yes"}),
        ("It was a fine film.\nDull\n", "--header 0", {"header": 0}, {"column1": "It was a fine film."}),
        ("land,2020\nPeru,3\n", "--header 1", {"header": 1}, {"land": "Peru", "2020": "3"}),
        ("A,,B\nx,y,z\n1,2,3\n", "header is unclear", {"header": 2}, {"x": "1", "y": "2", "z": "3"}),
        ("My list\n\ntext\na\nb\n", "could be a title", {"header": 3}, {"text": "a"}),
        ("text\nhi, you\nbye, all\n", "--delimiter tab", {"delimiter": "tab"}, {"text": "hi, you"}),
        ("a;b,c\nx;1,5\n", "--delimiter ',' or --delimiter ';'", {"delimiter": ";"}, {"a": "x", "b,c": "1,5"}),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(text, message, options, first):
    with pytest.raises(UsageError, match=r"^t\.csv") as raised:
        plan(text)
    assert message in str(raised.value)
    assert read(text, **options)[0] == first


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('a,b\n1,x\n2,"open\n3,y\n', {}, "line 3: a quote is never closed"),
        ('a,b\n1,"two\nlines"\n2,"open\n3,"y"\n', {}, "line 4: .* run on to line 5"),
        ('a,b\n1,"say \\"hi\\"\nnow"\n2,"x"\n3,"end\\""\n', {}, "doubled quotes"),
        ('{"a":1,"b":2}\n', {}, "name it .jsonl"),
        ("```csv\na,b\n1,2\n```\n", {}, "code fence"),
        (b"PK\x03\x04\x14\0\x06\0\x08\0\xff", {}, "no workbook(?s:.*)zip archive"),
        (random.Random(0).randbytes(5000), {}, "not plain text"),
        ("a,b\nx,こんにちは\n".encode("iso2022_jp"), {}, "iconv"),
        (PLAIN, {"encoding": "cp037"}, "iconv"),
        (PLAIN, {"header": 9}, "no row that starts on line 9"),
        (PLAIN, {"delimiter": "::"}, "one ASCII character"),
        (PLAIN, {"encoding": "klingon"}, "not a text encoding"),
        (PLAIN, {"encoding": "idna"}, "not a text encoding"),
        (PLAIN, {"encoding": "undefined"}, "not a text encoding"),
        (PLAIN, {"encoding": "iso2022_jp"}, "iconv"),
        (PLAIN, {"encoding": "utf-16"}, "is not in utf-16"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(text, options, message):
    with pytest.raises(UsageError, match=message):
        plan(text, **options)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"9,short", "2 fields where the table has 3"),
        (b"9,a,b, c", "4 fields where the table has 3"),
        (b"9,a,b,", "4 fields where the table has 3"),
        (b'9,"Big" Al,x', "a quote is in the middle"),
        (b"\xef\xbb\xbfid,name,text", "repeats the header"),
    ],
)
def test_a_bad_row_spares_its_neighbours(row, cause):
    *before, bad, after = read(PLAIN.encode() + row + b"\n4,a,b\n")
    assert (before, after) == (ROWS, {"id": "4", "name": "a", "text": "b"})
    assert error_of(bad).startswith("t.csv, line 5: ")
    assert cause in error_of(bad)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (",a\n0,x\n1,y\n", [{"column1": "0", "a": "x"}, {"column1": "1", "a": "y"}]),
        ("a,,c\n1,2,3\n", [{"a": "1", "column2": "2", "c": "3"}]),
        ("a,a,a_2\n1,2,3\n", [{"a": "1", "a_2_2": "2", "a_2": "3"}]),
        ("#id,b\n1,x\n#2,y\n", [{"#id": "1", "b": "x"}, {"#id": "#2", "b": "y"}]),
        ("a;b\n1,5;2,5\n3,5;4\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4"}]),
        ("a,tags\n1,x;y\n2,z;w\n", [{"a": "1", "tags": "x;y"}, {"a": "2", "tags": "z;w"}]),
        ('a,b\n 1 ,5" disk\n2,x\0\n', [{"a": " 1 ", "b": '5" disk'}, {"a": "2", "b": "x\0"}]),
        ('text\n"a, b"\n""\nc\n', [{"text": "a, b"}, {"text": ""}, {"text": "c"}]),
        ("# from the shop\ntext\nx\n", [{"text": "x"}]),
        ("a,b\n", []),
        ("", []),
        ("\ufeff\n\n", []),
    ],
)
def test_every_value_arrives_as_typed(text, rows):
    assert read(text) == rows


@pytest.mark.parametrize(
    ("text", "notice"), [("a,b\nname,kg\nx,1\ny,2\n", "line 2 has words"), ("a,b\nx,1\nTotal,1\n", "a total")]
)
def test_units_and_totals_stay_rows_and_are_pointed_out(text, notice, caplog):
    assert len(read(text)) == text.count("\n") - 1
    assert notice in caplog.text


@pytest.mark.parametrize("texts", [['"Hi" he said', '"x"'], ['"open', "b"], ['"open', 'shut"'], ['"x"', 'a 5" disk']])
def test_tabs_without_quoting_keep_their_quotes(texts, caplog):
    data = "id\ttext\n" + "0\tx\n" * 300 + "".join(f"1\t{text}\n" for text in texts)
    assert [row["text"] for row in read(data, "t.tsv", 100)[300:]] == texts
    assert "read as plain text" in caplog.text


@pytest.mark.parametrize("before", [3, 6000])
def test_an_accent_far_into_the_file_decides_its_encoding(before, caplog, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 4096)
    data = ("a,b\n" + "1,x\n" * before + "2,café\n").encode("cp1252")
    assert read(data, rows=before)[-1] == {"a": "2", "b": "café"}
    assert "t.csv is read as cp1252" in caplog.text


EXCEL = {
    "gbk": ("gb18030", [["姓名", "城市", "备注"], ["张伟", "北京", '很好,"满意"'], ["王芳", "上海", "質量不错"]]),
    "cp950": ("big5hkscs", [["姓名", "城市", "備註"], ["許志明", "台北", "開會成功"], ["陳美玲", "高雄", "四個"]]),
    "cp932": ("cp932", [["名前", "商品", "備考"], ["髙橋", "ポット", '①"表"'], ["鈴木", "ソフト", "ポイント|可能"]]),
    "cp949": ("cp949", [["이름", "도시", "비고"], ["김민수", "서울", "좋아요"], ["이영희", "부산", "감사합니다"]]),
    "cp1250": ("cp1250", [["imię", "miasto", "uwagi"], ["Łukasz", "Łódź", "świetnie"], ["Żaneta", "Płock", "źle"]]),
    "cp1251": ("cp1251", [["имя", "город", "отзыв"], ["Иван", "Москва", "да, хорошо"], ["Пётр", "Казань", "плохо"]]),
}


@pytest.mark.parametrize("encoding", EXCEL)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_excels_code_pages_are_read_with_a_notice_unless_stated(encoding, delimiter, caplog):
    guess, (names, *rows) = EXCEL[encoding]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([names, *rows])
    data, expected = text.getvalue().encode(encoding), [dict(zip(names, row, strict=True)) for row in rows]
    assert read(data, rows=1, encoding=encoding) == expected
    assert not caplog.records
    assert read(data, rows=1) == expected
    assert caplog.messages == [f"t.csv is read as {guess}, which is a guess. If that is wrong, pass --encoding NAME."]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
@pytest.mark.parametrize("block", [4096, 4097, 1 << 20])
def test_text_after_a_long_ascii_start_is_read_wherever_blocks_end(encoding, block, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", block)
    data = "a|b\n" + "1|plain words\n" * 2000 + "2|ポイントの表示が可能です\n" * 800
    assert read(data.encode(encoding), rows=700)[2000:] == [{"a": "2", "b": "ポイントの表示が可能です"}] * 800


def test_a_bad_byte_after_the_sample_fails_only_its_row(caplog):
    *good, bad = read(("a,b\n" + "1,café\n" * 3000).encode() + b"2,caf\xe9\n", rows=5000)
    assert good == [{"a": "1", "b": "café"}] * 3000
    assert "line 3002: the row is not valid utf-8" in error_of(bad)
    assert not caplog.records


def test_a_bad_byte_in_the_sample_fails_only_its_row(caplog):
    *good, bad = read(PLAIN.encode() + b"9,\xff\xfe,x\n")
    assert good == ROWS
    assert not caplog.records
    assert "line 5: the row is not valid utf-8" in error_of(bad)


def test_utf16_without_a_mark_gets_a_notice(caplog):
    assert read(PLAIN.encode("utf-16-le")) == ROWS
    assert "t.csv is read as utf-16-le" in caplog.text


def test_rows_padded_with_nuls_are_text():
    data = "id,name\n" + "1,Smith\0\0\n" * 20 + "2,Müller\0\n"
    assert read(data)[-1] == {"id": "2", "name": "Müller\0"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_option(encoding):
    assert read(PLAIN.encode(encoding), encoding="cp1251") == ROWS
    assert read("".encode(encoding)) == []


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-be"])
def test_the_byte_order_need_not_be_stated(encoding):
    assert read(PLAIN.encode(encoding), encoding=encoding[:6]) == ROWS
    assert read(("\ufeff" + PLAIN).encode(encoding)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "iso8859-2", "utf-16-be"])
def test_a_stored_plan_is_read_in_the_encoding_that_it_names(encoding):
    data = "1,é\n".encode(encoding)
    dialect = {"encoding": encoding, "delimiter": ",", "quotes": True, "spaced": False, "padding": 0}
    record = {"format": "csv", "columns": ["a", "b"], "rows": 1, "pieces": [[0, 0, 1, 0, len(data), 1]], "token": ""}
    table = Table.from_record(record | {"dialect": dialect})
    assert list(read_piece(io.BytesIO(data), "t.csv", table, 0)) == [(0, {"a": "1", "b": "é"})]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_the_csv_module_writes_is_read_back(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(streams, "BLOCK", chance.choice([11, 64, 1 << 20]))
    letters = [*'ab ,;\t|\\\'""\n\ré表😀\u2028\u0a0a\u2222', "\r\n"]
    names = ["id", "text", "note", "tag"][: chance.randint(2, 4)]
    cells = lambda: ["".join(chance.choices(letters, k=chance.randint(0, 8))) for _ in names[1:]]  # noqa: E731
    rows = [[str(number), *cells()] for number in range(chance.randint(1, 60))]
    text = io.StringIO()
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=chance.choice(",;\t|"), quoting=quoting).writerows([names, *rows])
    data = text.getvalue()[: chance.choice([None, -2])].encode(
        chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    )
    assert read(data, rows=chance.randint(1, 9)) == [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "header",
    [
        "country,2023,2024",
        "country,2024,2023",
        "2010,2020,country",
        "country,1998,2001,2007",
        "country,2023-11,2023-12",
        "country,1/22/20,1/23/20",
        "country,31.12.2023,31.12.2024",
    ],
)
@pytest.mark.parametrize("above", ["", "Population\n\n"])
def test_years_and_dates_name_columns_of_other_values(header, above):
    names = header.split(",")
    values = [("Peru", "33.7"), ("Chile", ""), ("Fiji", "2011"), ("Mali", "23")]
    rows = [{name: country if name == "country" else value for name in names} for country, value in values]
    assert read(above + header + "\n" + "".join(",".join(row.values()) + "\n" for row in rows)) == rows


@pytest.mark.parametrize(
    "text",
    [
        "Ann,2023,2024\nBob,2019,2021\n",
        "Ann,2023,2024\nBob,,\nEve,NA,2020\n",
        "Ann,2023,2024\n",
        "desk,1850,1999\nlamp,20,35\n",
        "desk,2000,2000\nlamp,20,35\n",
        "1999,2000\n20,35\n",
        "7,2023,2024\n8,20,35\n",
        "Ann,2023-01-05,2023-01-09\nBob,2023-02-01,2023-02-03\n",
    ],
)
def test_years_and_dates_that_may_be_values_are_not_taken_for_names(text):
    with pytest.raises(UsageError, match="--header 0"):
        plan(text)


def test_each_repeated_name_gets_a_notice(caplog):
    assert read("a,b,a, b\n1,2,3,4\n") == [{"a": "1", "b": "2", "a_3": "3", "b_4": "4"}]
    assert [message.split("named ")[1] for message in caplog.messages] == [
        "'a'. One is read as 'a_3'.",
        "'b'. One is read as 'b_4'.",
    ]
    assert len({record.once for record in caplog.records}) == 2


def test_a_column_is_found_in_another_case_but_never_guessed():
    assert find_column(["Text", "text"], "text") == "text"
    assert find_column(["id", " Review  Text"], "review text") == " Review  Text"
    with pytest.raises(ItemError, match="could be 'Text' or 'TEXT'"):
        find_column(["Text", "TEXT"], "text")
    with pytest.raises(ItemError, match="The columns are: 'id', 'body'"):
        find_column(iter(["id", "body"]), "text")


def test_a_gap_under_every_row_does_not_make_the_header_a_title():
    assert read("#id,city\r\r\nann,Rome\r\r\nbob,Oslo\r\r\n")[0] == {"#id": "ann", "city": "Rome"}
    with pytest.raises(UsageError, match="header is unclear"):
        plan("name,,city\r\r\nann,x,Rome\r\r\nbob,y,Oslo\r\r\n")
