import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from shardrun import ItemError, read_image
from tests.inputs.test_images import SCENE, STORED, png, saved

XMP = b"XML:com.adobe.xmp\0\1\0\0\0"


def chunk(kind, body, checksum=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum or zlib.crc32(kind + body))


def with_chunk(data, extra, last=False):
    at = len(data) - 12 if last else 33
    return data[:at] + extra + data[at:]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        pytest.param(chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(3 * 2**20))), id="large profile"),
        pytest.param(chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(3 * 2**20))), id="large text"),
        pytest.param(chunk(b"iTXt", XMP + zlib.compress(b" " * 3 * 2**20)), id="large XMP"),
        pytest.param(chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(2**20))) * 70, id="much text"),
        pytest.param(chunk(b"iCCP", b"p\0\7x"), id="profile of unknown packing"),
        pytest.param(chunk(b"tEXt", b"k\0v", checksum=1), id="bad checksum"),
        pytest.param(chunk(b"pHYs", b"\0"), id="short chunk"),
        pytest.param(chunk(b"eXIf", b"nonsense", checksum=1), id="broken EXIF"),
    ],
)
def test_metadata_never_costs_the_picture_or_its_orientation(extra, last, caplog):
    (exif := Image.Exif())[274] = 6
    data = saved(SCENE, "PNG") if b"eXIf" in extra else saved(STORED[6], "PNG", exif=exif)
    np.testing.assert_array_equal(read_image(with_chunk(data, extra, last)), SCENE)
    assert not caplog.records
    assert (PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES) == (2**20, False)


@pytest.mark.parametrize("alphas", [b"\0", b"\0\xff\xff"], ids=["short", "longer than the palette"])
def test_transparency_survives_bad_metadata(alphas):
    data = png(2, 1, 8, 3, [b"\0\1"], pHYs=b"", PLTE=bytes([9] * 6), tRNS=alphas)
    assert np.asarray(read_image(data))[0, :, 0].tolist() == [255, 9]


def test_only_the_start_of_a_text_bomb_is_unpacked_and_its_orientation_counts():
    packer = zlib.compressobj()
    packed = packer.compress(b'<x tiff:Orientation="6"/>') + packer.flush(zlib.Z_FULL_FLUSH)
    packed += (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)) * 200
    data = with_chunk(saved(STORED[6], "PNG"), chunk(b"iTXt", XMP + packed) * 8)
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(read_image(data), SCENE)
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    finally:
        tracemalloc.stop()


def test_changed_pixels_are_refused():
    start, packed = png(2, 1, 8, 0, [])[:33], zlib.compress(b"\0\5\5", level=0)
    whole = start + chunk(b"IDAT", packed[:-4]) + chunk(b"IDAT", packed[-4:]) + chunk(b"IEND", b"")
    assert read_image(whole).getpixel((1, 0)) == (5, 5, 5)
    with pytest.raises(ItemError, match="damaged"):
        read_image(whole.replace(b"\5\5", b"\5\6"))


ROW = np.random.default_rng(0).bytes(600)
PACKED = zlib.compress((b"\0" + ROW) * 4)


def with_pixels(pixels):
    return png(len(ROW), 4, 8, 0, [])[:33] + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(chunk(b"IDAT", b"\x08\x1d" + PACKED[2:]), id="too small a window"),
        pytest.param(chunk(b"IDAT", PACKED[:-4]), id="no checksum of zlib's"),
        pytest.param(chunk(b"IDAT", PACKED, checksum=1), id="no checksum of the chunk"),
    ],
)
def test_whole_pixels_are_read_although_libpng_refuses_them(pixels):
    assert read_image(with_pixels(pixels)).getchannel(0).tobytes() == ROW * 4


def test_pixels_need_one_checksum():
    for data in (with_pixels(chunk(b"IDAT", PACKED[:-4], checksum=1)), with_pixels(chunk(b"IDAT", PACKED))[:-99]):
        with pytest.raises(ItemError, match="rows are missing, or its pixels do not match their checksum"):
            read_image(data)


def test_a_file_that_is_cut_anywhere_before_its_end_chunk_is_refused():
    whole = png(2, 2, 8, 0, [b"\5\6"] * 2, tEXt=b"k\0v")
    for length in range(8, len(whole) - 12):
        with pytest.raises(ItemError, match="cut off"):
            read_image(whole[:length])
    assert read_image(whole[:-12]).size == (2, 2)


def test_a_handler_can_ask_pillow_for_what_is_left(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert read_image(saved(SCENE, "PNG")[:-30]).getpixel((0, 0)) == (200, 30, 30)


def test_missing_rows_are_refused_and_black_rows_are_not():
    with pytest.raises(ItemError, match="last rows are missing"):
        read_image(png(4, 8, 8, 0, [b"\x80" * 4] * 7))
    assert read_image(png(3, 8, 1, 0, [b"\0"] * 8)).getextrema() == ((0, 0),) * 3


def test_an_interlaced_file_is_read_in_silence_unless_a_pass_is_missing(caplog):
    def black(length):
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 3, 3, 8, 0, 0, 0, 1))
        return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(length))) + chunk(b"IEND", b"")

    assert read_image(black(15)).size == (3, 3)  # nine pixels, in six rows of passes
    assert not caplog.records
    with pytest.raises(ItemError, match="cut off"):
        read_image(black(11))
