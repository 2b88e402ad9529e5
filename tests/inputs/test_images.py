import errno
import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shardrun import Item
from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode.images import read_image

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public test images are not here")

# Four flat colours, so that every turn and flip differs and lossy formats keep it.
SCENE = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8)
SCENE = SCENE.repeat(16, 0).repeat(32, 1)
STORED = {
    1: SCENE,
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.swapaxes(0, 1),
    6: np.rot90(SCENE),
    7: SCENE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(SCENE, -1),
}


def saved(image, kind, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def png(width, height, depth, colour_type, rows, **chunks):
    parts = {"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    tagged = [tag.encode() + content for tag, content in parts.items()]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in tagged)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def assert_shows(image, expected):
    assert (image.mode, image.size) == ("RGB", (expected.shape[1], expected.shape[0]))
    assert np.abs(np.asarray(image, float) - expected).mean() < 5


def greys(data, **options):
    return np.asarray(read_image(data, **options))[0, :, 0].tolist()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_upright_and_stays_so(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    image = read_image(saved(STORED[orientation], kind, exif=exif))
    assert_shows(image, SCENE)
    assert_shows(ImageOps.exif_transpose(image), SCENE)


def test_damaged_exif_does_not_cost_the_photo():
    assert_shows(read_image(saved(SCENE, "JPEG", exif=b"Exif\0\0nonsense")), SCENE)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("RGB", "BMP"), ("RGB", "PPM")],
)
def test_grey_palette_and_cmyk_become_rgb(mode, kind):
    image = Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_shows(read_image(saved(image, kind)), np.asarray(image)[..., None] if mode == "L" else SCENE)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(3, 1, 8, 6, [bytes([0, 0, 0, 0, 0, 0, 0, 128, 0, 0, 0, 255])]), [255, 127, 0]),
        (png(2, 1, 8, 4, [bytes([9, 0, 9, 255])]), [255, 9]),
        (png(2, 1, 8, 3, [b"\0\1"], PLTE=bytes([9] * 6), tRNS=b"\0"), [255, 9]),
        (png(2, 1, 8, 2, [bytes([7, 7, 7, 9, 9, 9])], tRNS=b"\0\7" * 3), [255, 9]),
        (png(2, 1, 4, 0, [b"\x12"], tRNS=b"\0\1"), [255, 34]),
        (png(2, 1, 16, 0, [b"\x40\x01\x40\x40"], tRNS=b"\x40\x01"), [255, 64]),
        (png(2, 1, 16, 2, [b"\x40\x01" * 3 + b"\x01\x01" * 3], tRNS=b"\x40\x01" * 3), [255, 1]),
    ],
    ids=["RGBA", "grey and alpha", "palette", "colour key", "4-bit key", "16-bit key", "48-bit key"],
)
def test_transparency_is_laid_over_white(data, expected):
    assert greys(data) == expected


def test_16_bits_are_scaled_not_clipped(caplog):
    ramp = np.array([[0, 257, 32896, 65535]], np.uint16)
    pgm = b"P5 4 1 65535\n" + ramp.astype(">u2").tobytes()
    inverted = tiff(65535 - ramp, photometric="miniswhite")
    for data in (saved(ramp, "PNG"), tiff(ramp), tiff(ramp, byteorder=">"), tiff(np.dstack([ramp] * 3)), pgm, inverted):
        assert greys(data) == [0, 1, 128, 255]
    assert not caplog.records


def test_12_bit_data_in_a_16_bit_file_gets_a_notice_and_a_fix(caplog):
    data = saved(np.array([[0, 4095]], np.uint16), "PNG")
    assert greys(data, value_range=(0, 4095)) == [0, 255]
    assert not caplog.records
    assert greys(data) == [0, 16]
    assert "value_range" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "int16", "int32"])
def test_float_and_signed_images_need_their_range(dtype):
    data = tiff(np.array([[-20, -10, 0, 40, 90]], dtype))
    with pytest.raises(ItemError, match=r"(?s)from -20 to 90.*-o value_range="):
        read_image(data)
    assert greys(data, value_range=(-10, 40)) == [0, 0, 51, 255, 255]


def test_12_bit_colour_keeps_its_low_bits(caplog):
    ramp = np.array([0, 17, 2048, 4095], ">u2")
    colour, opaque = ramp.repeat(3).reshape(1, 4, 3), np.full((1, 4, 1), 65535, ">u2")
    rows = {2: colour, 4: np.dstack([colour[..., :1], opaque]), 6: np.dstack([colour, opaque])}
    files = [png(4, 1, 16, kind, [row.astype(">u2").tobytes()]) for kind, row in rows.items()]
    for data in (*files, tiff(colour, photometric="rgb"), tiff(colour, photometric="rgb", compression="lzw")):
        caplog.clear()
        assert greys(data, value_range=(0, 4095)) == [0, 1, 128, 255]
        assert not caplog.records
        assert greys(data) == [0, 0, 8, 16]
        assert "value_range" in caplog.text


def test_missing_values_in_a_float_image_are_black():
    assert greys(tiff(np.array([[np.nan, np.inf, 0.2]], "float32")), value_range=(0, 1)) == [0, 255, 51]


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP", "MPO"])
def test_the_first_frame_is_used_with_a_notice_unless_it_is_a_phones_photo(kind, caplog):
    assert_shows(read_image(saved(SCENE, kind, save_all=True, append_images=[Image.fromarray(255 - SCENE)])), SCENE)
    assert [record.once for record in caplog.records] == ([] if kind == "MPO" else [True])


def test_heic_is_upright_and_names_its_extra_when_that_is_missing(monkeypatch):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = 6
    stored = np.ascontiguousarray(STORED[6])
    pillow_heif.encode("RGB", (32, 64), stored.tobytes(), buffer, quality=90, exif=exif.tobytes())
    assert_shows(read_image(buffer.getvalue()), SCENE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [kind for kind in Image.ID if kind != "HEIF"])
    with pytest.raises(ItemError, match=r"shardrun\[heic\]"):
        read_image(buffer.getvalue())


def test_every_kind_of_source_is_read_by_its_content_not_its_name(tmp_path):
    class Remote(Item):
        def open(self):
            return io.BytesIO(data)

    data, path = saved(SCENE, "PNG"), tmp_path / "a.jpg"
    path.write_bytes(data)
    with path.open("rb") as file, subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        for source in (path, str(path), data, file, cat.stdout, Item(path), Remote("nowhere")):
            assert_shows(read_image(source), SCENE)
        assert not file.closed


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an image: it begins with b'<html>"),
        (saved(SCENE, "JPEG")[:20], "is cut off"),
        (saved(SCENE, "JPEG")[:-40], "is cut off"),
        (saved(SCENE, "PNG")[:-60], "is cut off"),
        (saved(SCENE, "EPS"), "is PostScript"),
        (png(20_000, 20_000, 8, 0, []), "is 20000 x 20000, more than the limit"),
        (png(10**6, 10**6, 8, 0, []), "has more than the limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_fails_by_name(tmp_path, data, cause):
    (tmp_path / "copy").write_bytes(data)
    with pytest.raises(ItemError, match=f"^cats/a.jpg {cause}"):
        read_image(Item(tmp_path / "copy", "cats/a.jpg"))


def test_the_pixel_limit_is_the_callers_and_not_pillows():
    assert read_image(saved(SCENE, "PNG"), max_pixels=32 * 64).size == (64, 32)
    with pytest.raises(ItemError, match="-o max_pixels"):
        read_image(saved(SCENE, "PNG"), max_pixels=32 * 64 - 1)
    with pytest.raises(ItemError, match="cut off"):  # so it got as far as decoding 190 megapixels
        read_image(png(19_000, 10_000, 1, 0, [])[:-20])


def test_failing_storage_is_not_blamed_on_the_image():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        read_image(Failing())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "BMP", "WEBP"]), st.integers(0, 150), st.binary(max_size=6))
def test_a_damaged_file_is_an_image_or_an_item_error(kind, place, noise):
    data = bytearray(saved(SCENE, kind))
    data[place : place + len(noise)] = noise
    try:
        assert read_image(bytes(data), max_pixels=10**6).mode == "RGB"
    except ItemError as error:
        assert str(error).startswith("The image ")


@pytest.mark.parametrize(
    ("at_least", "size"), [(1, (8, 4)), (8, (16, 8)), (9, (32, 16)), (17, (64, 32)), (99, (64, 32))]
)
def test_jpeg_is_shrunk_in_the_decoder_but_never_below_at_least(at_least, size):
    assert read_image(saved(SCENE, "JPEG"), at_least=at_least).size == size


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_missing_library_is_not_the_files_fault(kind, monkeypatch):
    data = saved(SCENE, kind)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    monkeypatch.delitem(sys.modules, "shardrun.inputs.decode.tiff", raising=False)
    with pytest.raises(UsageError, match="imagecodecs"):
        read_image(data)


def test_pillow_is_imported_on_first_use_which_many_threads_may_share():
    code = """
import sys, concurrent.futures
from shardrun.inputs.decode.images import read_image
assert not {"PIL", "numpy"} & set(sys.modules)
sys.setswitchinterval(1e-6)
data = sys.stdin.buffer.read()
assert {image.size for image in concurrent.futures.ThreadPoolExecutor(16).map(read_image, [data] * 64)} == {(64, 32)}
assert not {"imagecodecs", "tifffile"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], input=saved(SCENE, "WEBP")).returncode == 0


@needs_data
def test_public_photos_in_every_orientation_look_alike():
    upright = np.asarray(Image.open(DATA / "orientation/Landscape_1.jpg"))
    for orientation in STORED:
        assert_shows(read_image(DATA / f"orientation/Landscape_{orientation}.jpg"), upright)


@needs_data
def test_pngsuite_matches_its_reference_bitmaps():
    paths = sorted(DATA.glob("pngsuite/*.png"))
    assert paths
    for path in paths:
        reference = np.asarray(Image.open(path.with_suffix(".bmp")).convert("RGBA"), float)
        over_white = 255 - (255 - reference[..., :3]) * reference[..., 3:] / 255
        assert np.abs(np.asarray(read_image(path)) - over_white).max() <= 1, path.name
