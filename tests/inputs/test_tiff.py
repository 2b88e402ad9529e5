import contextlib
import io
import itertools
import logging
import struct
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from shardrun import ItemError, read_image
from tests.inputs.test_images import SCENE, STORED, assert_shows, greys, saved, tiff

LEVELS = np.random.default_rng(0).integers(0, 256, (21, 37, 4))
TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]


def stored(dtype, channels, planar, **layout):
    """A file with the levels over the type's whole range, that range, and the picture that it shows."""
    low, high = (0, 1) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    shown, has_alpha = LEVELS[..., : 3 if channels > 2 else 1], channels in (2, 4)
    samples = low + shown * ((high - low) / 255)
    if has_alpha:
        samples = np.dstack([samples, LEVELS[..., 3] * (high / 255)])
        shown = 255 - (255 - shown) * LEVELS[..., 3:] / 255
    samples = (samples if "float" in dtype else samples.round()).astype(dtype)
    data = tiff(
        (np.moveaxis(samples, 2, 0) if planar else samples).squeeze(),
        photometric="rgb" if channels > 2 else "minisblack",
        planarconfig=None if channels == 1 else "separate" if planar else "contig",
        extrasamples=["unassalpha"] * has_alpha,
        rowsperstrip=8,
        **layout,
    )
    return data, None if dtype in ("uint8", "uint16") else (low, high), shown


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [
        *itertools.product(TYPES, [None]),
        *itertools.product(["uint8", "uint16", "float32"], ["zlib", "lzw"]),
        ("uint16", "packbits"),
        ("int16", "zstd"),
    ],
)
def test_every_layout_shows_what_was_saved(dtype, compression, caplog):
    layouts = itertools.product((1, 2, 3, 4), (False, True), [("<", None), (">", None), (">", (16, 32))])
    for channels, planar, (byteorder, tile) in layouts:
        layout = {"byteorder": byteorder, "tile": tile, "compression": compression, "predictor": compression == "lzw"}
        data, ends, shown = stored(dtype, channels, planar, **layout)
        assert abs(np.asarray(read_image(data, value_range=ends)) - shown).max() <= 2, (channels, planar, layout)
    assert not caplog.records


@pytest.mark.parametrize(
    ("mode", "compression"), [("1", "group4"), ("P", "raw"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("RGBA", "tiff_lzw")]
)
def test_faxes_palettes_and_jpeg_are_read(mode, compression):
    image = Image.fromarray(SCENE).convert(mode)
    assert_shows(read_image(saved(image, "TIFF", compression=compression)), np.asarray(image.convert("RGB")))


def test_packed_12_bit_samples_are_scaled_from_their_own_range():
    data = tiff(np.array([[0x000F, 0xFF80, 0x0000, 0]], ">u2"), byteorder=">")
    assert greys(rewritten(data, BitsPerSample=12, StripByteCounts=6)) == [0, 255, 128, 0]


def test_a_kind_that_neither_library_reads_correctly_fails_by_name():
    palette_and_alpha = rewritten(stored("uint8", 2, True, compression="lzw")[0], PhotometricInterpretation=3)
    for data in (palette_and_alpha, tiff(SCENE.astype("uint16"), photometric="cielab")):
        with pytest.raises(ItemError, match="a kind of TIFF"):
            read_image(data)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("grey", [False, True])
def test_a_deep_image_is_turned_upright_once(compression, grey):
    deep = (STORED[6][..., 0] if grey else STORED[6]).astype("uint16") * 257
    data = tiff(deep, compression=compression, extratags=[(274, "H", 1, 6, True)])
    expected = SCENE[..., [0, 0, 0]] if grey else SCENE
    np.testing.assert_array_equal(read_image(data, value_range=(0, 65535)), expected)


def test_premultiplied_alpha_and_16_bit_cmyk():
    half = np.array([[[0, 0, 0, 0], [64, 64, 64, 128], [9, 9, 9, 255]]], np.uint16) * 257
    assert greys(tiff(half, photometric="rgb", extrasamples=["assocalpha"])) == pytest.approx([255, 191, 9], abs=1)
    inks = np.array([[[65535, 0]], [[0, 0]], [[0, 0]], [[0, 65535]]], np.uint16)
    image = read_image(tiff(inks, photometric="separated", planarconfig="separate"))
    assert np.asarray(image).tolist() == [[[0, 255, 255], [0, 0, 0]]]


def test_further_channels_are_left_out_with_a_notice(caplog):
    bands = np.dstack([SCENE, SCENE])
    image = read_image(tiff(bands, photometric="rgb", planarconfig="contig", extrasamples=[0, 0, 0]))
    np.testing.assert_array_equal(image, SCENE)
    assert "has 6 channels" in caplog.text


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("tag", [(700, "s", 0, "<x/>"), (700, "H", 2, (1, 2)), (34665, "I", 1, 10**7)], ids=str)
@pytest.mark.filterwarnings("ignore")
def test_odd_metadata_does_not_cost_the_picture(tag, compression, caplog):
    data = tiff(SCENE, compression=compression, extratags=[(65000, *tag[1:], True)])
    np.testing.assert_array_equal(read_image(data.replace(b"\xe8\xfd", struct.pack("<H", tag[0]), 1)), SCENE)
    assert not caplog.records
    logging.getLogger("tifffile").warning("from a handler")
    assert "from a handler" in caplog.text


def rewritten(data, **tags):
    with tifffile.TiffFile(file := io.BytesIO(data), mode="r+") as opened:
        for name, value in tags.items():
            opened.pages[0].tags[name].overwrite(value)
    return file.getvalue()


@pytest.mark.parametrize("layout", [{}, {"compression": "zlib"}, {"compression": "lzw"}, {"tile": (16, 16)}], ids=str)
def test_missing_pixels_are_refused(layout):
    data, _, _ = stored("uint16", 3, True, **layout)
    for damaged in (data[:-700], rewritten(data, ImageLength=99), rewritten(data, ImageWidth=74)):
        with pytest.raises(ItemError, match="cut off"):
            read_image(damaged)


@pytest.mark.parametrize("compression", ["zlib", "lzw"])
def test_the_last_strip_may_be_padded_and_no_other_may_be_short(compression):
    data = tiff(SCENE.astype("uint16") * 257, compression=compression, rowsperstrip=8)
    np.testing.assert_array_equal(read_image(rewritten(data, ImageLength=27)), SCENE[:27])
    with pytest.raises(ItemError, match="cut off"):
        read_image(rewritten(data, RowsPerStrip=9, ImageLength=35))


@pytest.mark.parametrize("size", [0, 7])
def test_wrong_sizes_of_uncompressed_strips_do_not_matter(size):
    data, _, shown = stored("uint16", 3, True)
    np.testing.assert_array_equal(read_image(rewritten(data, StripByteCounts=(size,) * 9)), shown)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tile_that_a_sparse_file_leaves_out_is_black(compression):
    tiles = iter([np.full((16, 16), 9, "uint8"), None])
    assert greys(tiff(tiles, shape=(16, 32), dtype="uint8", tile=(16, 16), compression=compression))[15:17] == [9, 0]


def test_an_invalid_planar_configuration_is_the_default_one():
    np.testing.assert_array_equal(read_image(rewritten(tiff(SCENE), PlanarConfiguration=0)), SCENE)


def test_a_changed_bit_in_deflated_pixels_is_noticed():
    data = bytearray(stored("uint8", 3, False, compression="zlib")[0])
    data[-40] ^= 1
    with pytest.raises(ItemError, match="damaged"):
        read_image(bytes(data))


def test_sizes_are_checked_before_anything_is_unpacked():
    data = tiff(SCENE, compression="zlib")
    with pytest.raises(ItemError, match="is 64 x 32, more than the limit"):
        read_image(data, max_pixels=2000)
    with pytest.raises(ItemError, match="samples"):
        read_image(tiff(np.zeros((4, 4, 99), "uint8"), photometric="minisblack", planarconfig="contig"), max_pixels=16)


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits", "lzma", "zstd"])
def test_a_strip_is_never_unpacked_beyond_its_pixels(compression):
    large = tiff(np.zeros((1024, 1024), "uint16"), compression=compression, rowsperstrip=1024)
    bomb = rewritten(large, ImageWidth=4, ImageLength=4)
    with contextlib.suppress(ItemError):
        read_image(bomb)  # so that nothing is imported while memory is traced
    tracemalloc.start()
    try:
        with contextlib.suppress(ItemError):
            read_image(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
