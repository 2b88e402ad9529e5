import io
import pickle

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import Image

from benchmarks.media import pdf
from shardrun import Item, ItemError, read_image, read_text
from shardrun.inputs.cut.pages import Pages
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


def test_a_page_with_no_text_may_be_a_scan():
    with pytest.raises(ItemError, match=r"a\.pdf, page 2 has no text.*may be a scan"):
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
