import codecs
import gzip
import random

import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode.text import decode_text, detect_encoding, lookup_encoding

TEXTS = {
    "ascii": "photos/a.jpg\nphotos/b.jpg\n",
    "french": "Le café où j’étais l’été dernier coûtait 5 €, « déjà\xa0»…\n",  # noqa: RUF001
    "german": "Die Größe der Bäume: „süß“, 20 °C, 3 m².\n",
    "spanish": "¿Qué pasó? ¡Mañana, informação!\n",
    "russian": "Привет, как дела у тебя сегодня?\n",  # noqa: RUF001
    "greek": "Καλημέρα κόσμε\n",
    "polish": "Zażółć gęślą jaźń, była piękna książka.\n",
    "japanese": "こんにちは、世界。\n今日はいい天気です。\n",
    "chinese": "上海的天气很好\n我们一起去公园\n",
    "korean": "안녕하세요 세계\n",
    "turkish": "Bugün hava çok güzel, dışarı çıkıp yürüyüş yapacağız.\n",  # noqa: RUF001
    "hebrew": "שלום, מה שלומך היום?\n",
    "arabic": "مرحبا، كيف حالك اليوم؟\n",
    "lithuanian": "Ačiū už puikų priėmimą, šiandien graži diena.\n",
    "vietnamese": "Tôi đi chơi vơ\u0301i ba\u0323n, hôm nay trơ\u0300i râ\u0301t đe\u0323p.\n",
    "thai": "สวัสดีครับ วันนี้อากาศดีมาก\n",
    "emoji": "good 🙂\n",
}
WINDOWS = {"polish": "cp1250", "russian": "cp1251", "greek": "cp1253", "turkish": "cp1254", "hebrew": "cp1255"}
WINDOWS |= {"arabic": "cp1256", "lithuanian": "cp1257", "vietnamese": "cp1258", "thai": "cp874"}
UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_is_read_with_or_without_a_mark_and_with_any_line_end(encoding, mark, caplog):
    for text in TEXTS.values():
        for line_end in ("\n", "\r\n", "\r"):
            assert decode_text((mark + text.replace("\n", line_end)).encode(encoding), "a.txt") == text
    assert bool(caplog.records) == (not mark and encoding != "utf-8")


@pytest.mark.parametrize("text", ["é", "café", "à", "£5", "naïve\n", "x" * 300_000 + "é"], ids=range(6))
def test_utf8_with_one_accent_stays_utf8(text, caplog):
    assert decode_text(text.encode(), "a.txt") == text
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in (TEXTS["french"], TEXTS["german"], TEXTS["spanish"], "café", "José García")),
        *((text, "cp1252") for text in ("São Paulo", "Zoë", "§ 5 gilt", "Niccolò", "£5", "Tromsø")),
        *((TEXTS[language], encoding) for language, encoding in WINDOWS.items()),
        *((TEXTS["japanese"], encoding) for encoding in ("cp932", "euc_jis_2004", "iso2022_jp_2")),
        (TEXTS["chinese"], "gb18030"),
        (TEXTS["korean"], "cp949"),
    ],
)
@pytest.mark.parametrize("start", ["", "12,0.5,Smith,open\n" * 2000], ids=["short", "long"])
def test_a_code_page_is_read_with_a_notice_that_names_it(start, text, encoding, caplog):
    assert decode_text((start + text).encode(encoding), "a.txt", fix="pass -x") == start + text
    assert caplog.messages == [f"a.txt is read as {encoding}, which is a guess. If that is wrong, pass -x."]


@pytest.mark.parametrize(("language", "encoding"), [("french", "mac-roman"), ("russian", "koi8-r")])
def test_other_code_pages_get_a_notice_and_can_be_stated(language, encoding, caplog):
    data = TEXTS[language].encode(encoding)
    assert decode_text(data, "a.txt", encoding) == TEXTS[language]
    assert not caplog.records
    decode_text(data, "a.txt")
    assert "which is a guess" in caplog.text


def test_a_few_names_among_english_text_decide_the_code_page():
    names = ["Łukasz", "Wiśniewska", "Błażej", "Dąbrowski", "Małgorzata"]
    text = "".join(f"{name},The order came late but the box was fine and so was all that it held\n" for name in names)
    assert decode_text(text.encode("cp1250"), "a.txt") == text


@pytest.mark.parametrize("language", sorted(TEXTS.keys() - {"ascii"}))
@pytest.mark.parametrize("bad", [b"\xe9", b"\x92", b"\xc3"])
def test_utf8_with_a_bad_byte_is_not_taken_for_a_code_page(language, bad):
    with pytest.raises(ItemError, match="not valid utf-8 on line 1"):
        decode_text(b"it" + bad + b" " + TEXTS[language].encode(), "a.txt")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (codecs.BOM_UTF8 + b"th\xe9\n", "utf-8 on line 1"),
        (TEXTS["french"].encode("cp1252") + "thé\n".encode(), "utf-8 on line 1"),
        ("thé\n".encode() + TEXTS["french"].encode("cp1252"), "utf-8 on line 2"),
        *(("a.jpg\n".encode("utf-16") + line, "utf-16 on line 2") for line in (b"b.jpg\n", b"bb.jpg\r\n", b"3,a\n")),
        ("a\n".encode("utf-16") + b"b.jpg\n" + "c\n".encode("utf-16-le"), "utf-16 on line 2"),
        ("\ufeffa\n".encode("utf-16-be") + b"b.jpg\n", "utf-16 on line 2"),
        (b"a.jpg\n" * 99 + "b.jpg\n".encode("utf-16-le"), "on line 100"),
    ],
    ids=range(9),
)
def test_a_file_of_two_encodings_fails_with_the_line(data, cause):
    with pytest.raises(ItemError, match=cause):
        decode_text(data, "a.txt")


@pytest.mark.parametrize("text", ["海上\n马上一起", "ਮੈਂ ਘਰ ਜਾ ਰਿਹਾ ਹਾਂ", "હું ઘરે છું", "ഞാൻ ഊണ്", "わあ( ՞ਊ ՞)", "♡ੈ\n"])
def test_utf16_whose_bytes_resemble_8_bit_lines_is_read(text):
    assert decode_text(text.encode("utf-16"), "a.txt") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a.jpg\n".encode("utf-16")[:-1], "not valid utf-16 on line 1"),
        ("café\ncafé".encode()[:-1], "not valid utf-8 on line 2"),
        (b"a.jpg\0b.jpg\0", "not plain text"),
        (b"photos/a.jpg\n" * 9 + b"photos/b.jpg\0", "line 10 has a NUL"),
        (gzip.compress(random.Random(0).randbytes(2000), mtime=0), "gzip"),
        (random.Random(0).randbytes(2000), "not plain text"),
    ],
    ids=range(6),
)
def test_cut_off_and_binary_files_are_refused_with_the_cause(data, cause):
    with pytest.raises(ItemError, match=rf"^a\.txt .*{cause}.*save it as UTF-8"):
        decode_text(data, "a.txt")


def test_a_stray_control_character_in_ascii_needs_no_notice(caplog):
    assert decode_text(b"a,b\n" * 50 + b"\x08x", "a.txt") == "a,b\n" * 50 + "\x08x"
    assert decode_text(b"a\r\n\x1a", "a.txt") == "a\n\x1a"
    assert not caplog.records


def test_empty_joined_and_coloured_files_are_text():
    assert decode_text(b"", "a.txt") == ""
    assert decode_text("a\n".encode("utf-8-sig") * 2, "a.txt") == "a\na\n"
    assert decode_text(b"\x1b[1mbold\x1b[0m\f", "a.txt") == "\x1b[1mbold\x1b[0m\f"


def test_a_stated_encoding_is_strict_and_yields_to_a_mark():
    assert decode_text("é".encode("utf-8-sig"), "a.txt", "cp1251") == "é"
    with pytest.raises(ItemError, match="not valid utf-8 on line 2"):
        decode_text(b"a\n\xe9\n", "a.txt", "utf-8")
    with pytest.raises(UsageError, match="not a text encoding"):
        lookup_encoding("klingon", "-o encoding")


@pytest.mark.parametrize("encoding", [*UNICODE, "utf-8-sig", "utf-16", "utf-32"])
def test_a_sample_may_end_inside_a_character(encoding):
    data = ("id,text\n1,é🙂世\n" * 5).encode(encoding)
    assert {detect_encoding(data[:end], "a.csv") for end in range(len(data) - 20, len(data))} == {encoding}
