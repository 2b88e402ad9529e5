import io
import pickle
import zlib

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import Image

from benchmarks.media import pdf
from shardrun import Item, ItemError, read_image, read_text
from shardrun.cutters.pages import Pages
from shardrun.inputs.items import BytesItem


def pages_of(data, dpi=150, start=0):
    return [item for _, item in Pages(dpi).cut(BytesItem("a.pdf", data), "a.pdf", start)]


def test_a_page_is_text_an_image_or_a_png_file_as_it_is_asked_for(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf([f"Page {at}" for at in range(1, 131)]))
    parts = list(Pages(150).cut(Item(path), "a.pdf", 60))
    assert [(line, read_text(item)) for line, item in parts] == [({"page": at}, f"Page {at}") for at in range(61, 131)]
    page = parts[0].subject
    assert (image := read_image(page)).size == (1275, 1650)
    assert image.getextrema()[0][0] < 50 and image.getpixel((1000, 1000)) == (255, 255, 255)
    assert page.path.suffix == ".png" and Image.open(page.path).tobytes() == image.tobytes()
    assert read_image(pickle.loads(pickle.dumps(page))).tobytes() == image.tobytes()
    page.forget()


def test_colours_and_a_pages_rotation_are_kept():
    Image.new("RGB", (72, 144), "red").save(file := io.BytesIO(), "PDF")
    document = pypdfium2.PdfDocument(file.getvalue())
    document[0].set_rotation(90)
    document.save(file := io.BytesIO())
    document.close()
    image = read_image(pages_of(file.getvalue(), dpi=36)[0])
    assert (image.size, image.getpixel((9, 9))) == ((72, 36), pytest.approx((255, 0, 0), abs=3))


def test_a_page_with_nothing_on_it_is_called_blank():
    with pytest.raises(ItemError, match=r"a\.pdf, page 2 has no text: it is blank"):
        read_text(pages_of(pdf(["One", ""]))[1])


def test_a_page_past_the_pixel_limit_is_not_drawn(monkeypatch):
    monkeypatch.delattr(pypdfium2.PdfPage, "render")
    with pytest.raises(ItemError, match="page 1 would be 30000 x 30000 at --dpi 150, more than the limit"):
        read_image(pages_of(pdf(["Huge"], (14400, 14400)))[0])


WHOLE = pdf(["One", "Two"])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pdf(["Secret"], is_encrypted=True), "is encrypted"),
        (WHOLE[:-200], "is cut off"),
        (WHOLE + b"9 0 obj\n<< /An /Update", "is cut off"),
        (b"", "is empty"),
        (b"<html>Please log in</html>", "is not a PDF"),
        (b"%PDF-1.4\nnothing\n%%EOF", "is damaged"),
    ],
)
def test_a_bad_file_fails_by_name(data, words):
    with pytest.raises(ItemError, match=rf"a\.pdf {words}"):
        pages_of(data)


@pytest.mark.parametrize("data", [WHOLE + bytes(5000), b"\xef\xbb\xbf\r\n" + WHOLE])
def test_litter_around_a_pdf_does_no_harm(data):
    assert list(map(read_text, pages_of(data))) == ["One", "Two"]


FONTS = {
    "Plain": "/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding",
    "Mapped": "/Subtype/Type1/BaseFont/Helvetica/ToUnicode 5 0 R",
    "Numbers": "/Subtype/Type0/BaseFont/Any/Encoding/Identity-H/DescendantFonts[<</Subtype/CIDFontType2/BaseFont/Any"
    "/DW 500/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>>>]",
    "Bitmap": "/Subtype/Type3/FontMatrix[.001 0 0 .001 0 0]/FontBBox[0 0 0 0]/FirstChar 0/Widths[" + "500 " * 128 + "]"
    "/CharProcs<</blob 6 0 R>>/Encoding<</Differences[0" + "/blob" * 128 + "]>>",
}
TURNS = {0: "1 0 0 1 0 0", 90: "0 1 -1 0 400 0", 180: "-1 0 0 -1 400 400", 270: "0 -1 1 0 0 400"}


def stream(data, keys=""):
    return f"<<{keys}/Length {len(data)}>>stream\n{data}\nendstream"


def sheet(content, page="", notes="", parent="", root="", extra="null", is_packed=False):
    """Write a PDF of one square page. `extra` is object 7, and `is_packed` compresses the page's dictionary."""
    fonts = "".join(f"/{name}<</Type/Font{font}>>" for name, font in FONTS.items())
    page = f"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Annots[{notes}]{page}>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{root}>>",
        f"<</Type/Pages/Count 1/Kids[3 0 R]/MediaBox[0 0 400 400]/Resources<</Font<<{fonts}>>/XObject<</X 7 0 R>>>>"
        f"{parent}>>",
        "null" if is_packed else page,
        stream(content),
        stream("5 beginbfchar <41> <D83DDE00> <42> <FB01> <43> <00AD> <44> <E123> <45> <5C71> endbfchar"),
        stream("500 0 0 0 400 600 d1 0 0 400 600 re f"),
        extra,
        stream(zlib.compress(f"3 0 {page}".encode()).decode("latin-1"), "/Type/ObjStm/N 1/First 4/Filter/FlateDecode"),
    ]
    file, rows = "%PDF-1.7\n", "\0" * 5
    for number, each in enumerate(objects, 1):
        rows += "\2\0\x08\0\0" if is_packed and number == 3 else f"\1{len(file).to_bytes(2).decode('latin-1')}\0\0"
        file += f"{number} 0 obj\n{each}\nendobj\n"
    table = stream(rows, "/Type/XRef/Size 9/W[1 2 2]/Root 1 0 R")
    return f"{file}9 0 obj\n{table}\nendobj\nstartxref\n{len(file)}\n%%EOF".encode("latin-1")


def put(text, x=20, y=370, font="Plain"):
    lines = (f"<{line.encode('utf-16-be' if font == 'Numbers' else 'latin-1').hex()}>" for line in text.split("\n"))
    return f"BT /{font} 10 Tf 15 TL {x} {y} Td {' Tj T* '.join(lines)} Tj ET\n"


def text_of(content, **rest):
    return read_text(pages_of(sheet(content, **rest))[0])


def field(keys, x=70, y=366, width=80):
    return f"<</Subtype/Widget/Rect[{x} {y} {x + width} {y + 14}]/T(at {x} {y})/DA(/Helv 9 Tf){keys}>>"


TABLE = put("40\n1003\n7") + put("total", y=300) + put("owed", x=90, y=300)


@pytest.mark.parametrize("rotation", TURNS)
@pytest.mark.parametrize("turn", TURNS)
def test_text_and_fields_read_alike_however_the_page_and_its_content_are_turned(turn, rotation):
    box = pypdfium2.PdfMatrix(*map(int, TURNS[turn].split())).on_rect(45, 296, 85, 310)
    note = f"<</Subtype/FreeText/Contents(now)/Rect[{' '.join(map(str, box))}]>>"
    content = f"{TURNS[turn]} cm {TABLE}{put('Off the page', x=500)}"
    page = pages_of(sheet(content, notes=note, parent=f"/Rotate {rotation}"), dpi=36)[0]
    drawn = read_image(page)
    assert read_text(page) == read_text(page) == "40\n1003\n7\ntotal now owed"
    assert read_image(page) == drawn


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_text_in_two_directions_keeps_the_files_order(turn):
    turned = f"q {TURNS[turn]} cm {TABLE} Q "
    assert text_of(put("A\nB", 200, 200) + turned + put("C", 200, 150)) == "A\nB\n40\n1003\n7\ntotal owed\nC"


def test_a_page_that_is_turned_inside_another_keeps_its_ligatures():
    content = (
        f"{TURNS[180]} cm .2 0 0 .2 0 0 cm /Span<</ActualText(fi)>>BDC {put('X', 900, 390)} EMC {put('t', 907, 390)}"
    )
    inner = stream(content + TABLE, "/Subtype/Form/BBox[0 0 400 400]")
    assert text_of(f"{TURNS[270]} cm /X Do", extra=inner).split() == ["fit", "40", "1003", "7", "total", "owed"]


def test_a_column_of_digits_is_no_vertical_writing_but_a_column_of_ideographs_is():
    assert text_of(put("4\n0\n7")) == "4\n0\n7"
    assert text_of(put("E\nE\nE", font="Mapped")) == "\u5c71" * 3


def test_text_that_is_upright_by_a_negative_size_is_not_turned():
    assert text_of("BT /Plain -10 Tf -1 0 0 -1 20 99 Tm (one) Tj -50 0 Td (two) Tj ET") == "one two"


@pytest.mark.parametrize("where", ["page", "parent"])
def test_text_outside_the_crop_box_is_left_out(where):
    content = put(f"left{' ' * 99}right\nnext") + put("below", y=50) + put("last", y=300)
    assert text_of(content, **{where: "/CropBox[0 200 200 400]"}) == "left\nnext\nlast"


@pytest.mark.parametrize(
    ("printed", "read"),
    [
        ("inter-\nnational", "international"),
        ("inter\xad\nnational", "international"),
        ("form W-\n2 of Anne-\nMarie", "form W-\n2 of Anne-\nMarie"),
        ("an e-\nmail", "an e-\nmail"),
        ("long-term or long-\nterm", "long-term or long-\nterm"),
        ("10-\n12", "10-\n12"),
        ("state-of-\nthe-art", "state-of-\nthe-art"),
        ("anna-\nlena@example.org", "anna-\nlena@example.org"),
    ],
)
def test_only_the_hyphen_of_a_split_word_is_removed(printed, read):
    assert text_of(put(printed)) == read


def test_arabic_whose_glyphs_have_actual_text_is_read_from_the_right():
    word = "\u0645\u0631\u062d\u0628"
    glyphs = "".join(f"/Span<</ActualText<FEFF{ord(letter):04X}>>>BDC (n) Tj EMC 6 0 Td " for letter in reversed(word))
    assert text_of(f"BT /Plain 10 Tf 20 370 Td {glyphs}ET") == word


def test_a_row_of_icons_on_a_short_page_is_no_glyph_numbers():
    assert text_of(put("\2" * 5, font="Numbers") + put("Great product, would buy", y=300)).endswith("would buy")


def test_emoji_ligatures_and_visible_soft_hyphens_are_read():
    assert text_of(put("A Bx reCuse", font="Mapped")) == "\U0001f600 fix re-use"


BOX = "/FT/Btn/AP<</N<</Yes 6 0 R/Off 6 0 R>>>>"
OPTIONS = "/FT/Ch/Opt[[(NO)(Norway)][(PE)(Peru)]]"


@pytest.mark.parametrize("root", ["/AcroForm<</Fields[]>>", ""])
@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ("/FT/Tx/V(Oslo)", " Oslo"),
        ("/FT/Tx/V(Oslo)/AP<</N 6 0 R>>", " Oslo"),
        ("/FT/Tx/V<FEFF0416000DD83DDE00>/Ff 4096", " \u0416\n\U0001f600"),
        ("/FT/Tx/Parent 7 0 R", " Lima"),
        (f"{OPTIONS}/Ff 131072/V(PE)", " Peru"),
        (f"{OPTIONS}/Ff 393216/V(Mali)", " Mali"),
        (f"{OPTIONS}/Ff 2097152/V[(NO)(PE)]/I[0 1]", " Norway, Peru"),
        (f"{BOX}/V/Yes/AS/Yes", " [x]"),
        (f"{BOX}/V/Off/AS/Off", " [ ]"),
        (f"{BOX}/Ff 32768/V/Yes/AS/Yes", " [x]"),
        ("/Subtype/FreeText/Contents(Oslo)", " Oslo"),
        ("/Subtype/Text/Contents(A closed comment)", ""),
        ("/FT/Tx", ""),
        ("/FT/Tx/V(Hidden)/F 2", ""),
        ("/FT/Tx/V(For printers)/F 36", ""),
        ("/FT/Tx/V(A password)/Ff 8192", ""),
        ("/FT/Tx/V(No size)/Rect[0 0 0 0]", ""),
        ("/FT/Tx/V(Off the page)/Rect[500 0 600 20]", ""),
    ],
)
def test_a_field_is_read_as_it_is_shown(keys, shown, root):
    parent = "<</FT/Tx/T(city)/V(Lima)>>"
    assert text_of(put("City:\nEnd"), notes=field(keys), root=root, extra=parent) == f"City:{shown}\nEnd"


@pytest.mark.parametrize("font", ["Plain", "Bitmap"])
def test_a_field_is_read_beside_its_label(font):
    labels = [
        ("agree", 40, 370),
        ("refuse", 140, 370),
        ("full name:", 20, 340),
        ("your street", 20, 310),
        ("end", 20, 99),
    ]
    notes = [
        field("/FT/Tx/V(Elm Road)", 20, 285),
        field("/FT/Tx/V(Kim)", 200, 336),
        field(f"{BOX}/AS/Off", 122, width=14),
        field(f"{BOX}/AS/Yes", 20, width=14),
    ]
    text = text_of("".join(put(*label, font) for label in labels), notes="".join(notes))
    assert text == "[x] agree [ ] refuse\nfull name: Kim\nyour street\nElm Road\nend"


def test_fields_are_a_pages_whole_text_only_if_nothing_else_is_drawn():
    assert text_of("", notes=field("/FT/Tx/V(Kim)")) == "Kim"
    with pytest.raises(ItemError, match="may be a scan"):
        text_of("400 0 0 400 0 0 cm BI /W 1/H 1/BPC 8/CS/G ID x EI", notes=field("/FT/Tx/V(Kim)"))


PROSE = "Rain fell on the harbour all night, and no boat left."


@pytest.mark.parametrize(
    "content",
    [
        put("".join(chr(ord(each) - 29) for each in PROSE), font="Numbers"),
        put("".join(chr(ord(each) - 29) for each in PROSE.replace(" ", "")), font="Numbers") + put(PROSE, y=99),
        put("".join(chr(1 + PROSE.index(each)) for each in PROSE), font="Bitmap"),
        put("DDDD DDD", font="Mapped"),
    ],
    ids=["all", "half", "in order of use", "private use"],
)
def test_glyph_numbers_fail_by_name_and_the_page_can_still_be_drawn(content):
    page = pages_of(sheet(content), dpi=18)[0]
    with pytest.raises(ItemError, match=r"a\.pdf, page 1 has glyph numbers for text"):
        read_text(page)
    assert read_image(page).size == (100, 100)


@pytest.mark.parametrize("font", ["Numbers", "Bitmap"])
@pytest.mark.parametrize("text", [PROSE, PROSE.upper(), PROSE.replace(" ", "")])
def test_a_font_with_no_map_is_read_if_its_codes_are_ascii(font, text):
    assert text_of(put(text, font=font)) == text


def test_unknown_bullets_are_marked_and_fail_nothing():
    content = "".join(put("\2", y=y, font="Numbers") + put("ok", 40, y) for y in (300, 280))
    assert text_of(content) == "\ufffd ok\n\ufffd ok"


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("unit", "side"), [("3", 300), ("0.5", 50), ("7 0 R", 200), ("0", 100)])
def test_a_page_is_drawn_in_its_own_unit(unit, side, is_packed):
    data = sheet("200 0 200 400 re f", f"/UserUnit {unit}", extra="2", is_packed=is_packed)
    image = read_image(pages_of(data, dpi=18)[0])
    assert (image.size, np.asarray(image).mean()) == ((side, side), pytest.approx(127, abs=3))


def test_a_page_is_not_copied_for_a_unit_that_the_file_never_names(monkeypatch):
    monkeypatch.delattr(pypdfium2.PdfDocument, "import_pages")
    assert read_image(pages_of(sheet("", is_packed=True), dpi=18)[0]).size == (100, 100)


ATTACHED, XFA = "/Names<</EmbeddedFiles<</Names[(a)<</F(a)/EF<</F 6 0 R>>>>]>>>>", "/AcroForm<</Fields[]/XFA 6 0 R>>"


@pytest.mark.parametrize(
    ("root", "cover", "kind"),
    [(ATTACHED, "/Collection<<>>", "a portfolio"), (XFA, "/NeedsRendering true", "an XFA form")],
)
def test_a_cover_fails_by_name_and_a_real_page_with_the_same_baggage_is_read(root, cover, kind, caplog):
    with pytest.raises(ItemError, match=rf"a\.pdf is {kind}: its page is only a cover"):
        pages_of(sheet(put("Please wait"), root=root + cover))
    assert (text_of(put("Real"), root=root), caplog.text) == ("Real", "")


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate"])
def test_a_tiff_has_pages_too(compression, caplog):
    first, *others = (Image.new("L", (20 + at, 10), 50 * at) for at in range(3))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others, compression=compression)
    images = map(read_image, pages_of(file.getvalue()))
    assert [(each.width, each.getpixel((0, 0))[0]) for each in images] == [(20, 0), (21, 50), (22, 100)]
    assert not caplog.text
    with pytest.raises(ItemError, match="cut off"):
        pages_of(file.getvalue()[: len(file.getvalue()) // 2])


def test_a_tiffs_thumbnail_is_no_page():
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        for side, kind in ((30, 0), (3, 1), (40, 0)):
            tiff.write(np.zeros((side, side), np.uint8), subfiletype=kind, metadata=None)
    assert [read_image(page).width for page in pages_of(file.getvalue())] == [30, 40]
