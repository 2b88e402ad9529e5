import io
import random
import re

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from shardrun import Item, ItemError, read_image
from shardrun.inputs.decode import libjpeg
from shardrun.inputs.decode.images import MAX_PIXELS
from shardrun.inputs.decode.jpeg import read_jpeg
from shardrun.models.vision.preprocess import Preprocess

pytest.importorskip("simplejpeg")


def jpeg(size=(90, 60), mode="RGB", **how):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).convert(mode).save(
        data := io.BytesIO(), "JPEG", **how
    )
    return data.getvalue()


def exif(orientation):
    (tags := Image.Exif())[274] = orientation
    return tags


@pytest.fixture
def stored(tmp_path):
    def store(data):
        (tmp_path / "a.JPG").write_bytes(data)
        return Item(tmp_path / "a.JPG")

    return store


def assert_as_pillow_gives(item, at_least=None):
    with Image.open(item.path) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        expected = ImageOps.exif_transpose(image).convert("RGB")
    np.testing.assert_array_equal(read_jpeg(item, MAX_PIXELS, at_least)[:, :, :3], expected)
    np.testing.assert_array_equal(read_image(item, at_least=at_least), expected)


@pytest.mark.parametrize("seed", range(24))
def test_any_ordinary_photo_has_the_pixels_that_pillow_gives(stored, seed):
    chance = random.Random(seed)
    size, mode = (chance.randint(17, 400), chance.randint(17, 400)), chance.choice(["RGB", "RGB", "L"])
    how = {"progressive": chance.random() < 0.3} | ({"subsampling": chance.randrange(3)} if mode == "RGB" else {})
    how |= {"exif": exif(seed // 2 % 8 + 1)} if seed % 2 else {}
    assert_as_pillow_gives(stored(jpeg(size, mode, **how)), chance.choice([None, 16, 40, 100]))


def test_an_orientation_is_found_wherever_it_is(stored):
    turned = jpeg(exif=exif(6))
    late = turned[:2] + (b"\xff\xfe\xea\x62" + b"c" * 60_000) * 2 + turned[2:]
    after_fill_bytes = turned.replace(b"\xff\xe1", b"\xff\xff\xff\xe1", 1)
    for data in (late, after_fill_bytes, jpeg(xmp=b'<x tiff:Orientation="6"/>')):
        assert read_jpeg(stored(data), MAX_PIXELS).shape == (90, 60, 4)


@pytest.mark.parametrize("data", [b"", b"<html>", jpeg()[:-200], jpeg(mode="CMYK"), jpeg((200, 200))], ids=range(5))
def test_anything_else_is_left_to_pillow(stored, data):
    assert read_jpeg(stored(data), max_pixels=10_000) is None


def test_a_damaged_file_is_never_read_where_pillow_would_refuse_it(stored):
    chance, whole, accepted = random.Random(0), jpeg(exif=exif(3)), 0
    for _ in range(200):
        (data := bytearray(whole))[chance.randrange(len(whole))] = chance.randrange(256)
        if (ours := read_jpeg(item := stored(data), MAX_PIXELS)) is not None:
            accepted += 1
            try:
                assert ours.shape[1::-1] == read_image(item).size
            except ItemError:
                pytest.fail(f"Pillow refuses {bytes(data)!r}")
    assert accepted > 20


@pytest.mark.parametrize(
    "stated",
    [
        Preprocess(),
        Preprocess((32, 32)),
        Preprocess((128, 128)),
        Preprocess((32, 32), interpolation="box"),
        Preprocess((32, 32), (0.5, 0.4, 0.3), crop_mode="border"),
    ],
)
def test_the_padding_never_reaches_a_model(stored, stated):
    item = stored(jpeg())
    np.testing.assert_array_equal(stated.apply(read_jpeg(item, MAX_PIXELS)), stated.apply(np.asarray(read_image(item))))


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def with_odd_scan_header(data):
    return data.replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1)


HARMLESS = {
    "stray bytes in the header": lambda data: data.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    "zeros before the end": lambda data: data[:-2] + bytes(300) + data[-2:],
    "a video after the end": lambda data: data + b"ftypmp42\xff\xda\0\4" * 99,
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    "unused scan fields": with_odd_scan_header,
    "short ICC segment": lambda data: data[:2] + segment(0xE2, b"ICC_PROFILE\0") + data[2:],
    "short Photoshop segment": lambda data: data[:2] + segment(0xED, b"Photoshop 3.0\x008BIM\4\4") + data[2:],
    "short Adobe segment": lambda data: data[:2] + segment(0xEE, b"Adobe") + data[2:],
    "a thumbnail": lambda data: data[:2] + segment(0xE5, jpeg((8, 8))) + data[2:],
}
KINDS = [{}, {"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("quirk", HARMLESS)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_whole_picture_is_read_upright_and_in_silence_whatever_is_around_it(quirk, kind, caplog):
    whole = jpeg(exif=exif(6), **kind)
    expected = Image.open(io.BytesIO(whole)).convert("RGB").transpose(Image.Transpose.ROTATE_270)
    np.testing.assert_array_equal(read_image(HARMLESS[quirk](whole)), expected)
    assert not caplog.records


@pytest.mark.parametrize("at_least", [None, 7])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_data_lost_inside_is_refused_at_any_size_and_behind_any_harmless_warning(stored, kind, at_least):
    whole = jpeg(**kind)
    damaged = whole[:-100] + whole[-2:]
    for data in (damaged, *(quirk(damaged) for name, quirk in HARMLESS.items() if "zeros" not in name)):
        item = stored(data)
        assert read_jpeg(item, MAX_PIXELS, at_least) is None
        with pytest.raises(ItemError, match=r"a\.JPG is cut off or damaged \(Corrupt JPEG data"):
            read_image(item, at_least=at_least)


def test_a_zeroed_stretch_is_named_whether_it_leaves_too_few_bytes_or_too_many(stored, caplog):
    whole, seen = jpeg((200, 200), quality=95), []
    for start, length in [*((start, 512) for start in range(700, len(whole) - 600, 400)), (700, len(whole) - 702)]:
        caplog.clear()
        try:
            read_image(stored(whole[:start] + bytes(length) + whole[start + length :]))
            seen.append("notice" if "a.JPG may be damaged" in caplog.text else "nothing")
        except ItemError:
            seen.append("refused")
    assert seen.count("nothing") <= len(seen) // 10  # by chance, the bytes can come out even
    assert seen[-1] != "nothing"


def test_other_bytes_before_the_end_get_a_notice_and_the_picture_is_kept(stored, caplog):
    whole = jpeg()
    np.testing.assert_array_equal(read_image(stored(whole[:-2] + b"camera data" * 9 + whole[-2:])), read_image(whole))
    assert "a.JPG may be damaged" in caplog.text


@pytest.fixture(params=["simplejpeg", "Pillow alone"])
def either_decoder(request, monkeypatch):
    if request.param == "Pillow alone":
        monkeypatch.setattr(libjpeg, "simplejpeg", None)
        monkeypatch.setattr(libjpeg, "IS_INSTALLED", False)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_picture_that_lacks_only_its_end_marker_is_whole(kind, either_decoder, caplog):
    for width in range(60, 66):
        whole = jpeg((width, 40), xmp=b'<x tiff:Orientation="6"/>', **kind)
        for ending in (b"", b"\xff", bytes(99), b"\xff" * 99, jpeg()):
            np.testing.assert_array_equal(read_image(whole[:-2] + ending), read_image(whole))
    assert not caplog.records


def scans_of(data):
    return [found.start() for found in re.finditer(b"\xff\xda", data)]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_progressive_picture_that_lacks_any_scan_is_refused(stored, mode, either_decoder):
    whole = jpeg(mode=mode, progressive=True)
    for start in scans_of(whole):
        end = re.compile(b"\xff[\xc4\xda\xd9]").search(whole, start + 2).start()
        for data in (whole[:start], whole[:start] + whole[-2:], whole[:start] + whole[end:]):
            item = stored(data)
            assert read_jpeg(item, MAX_PIXELS) is None
            with pytest.raises(ItemError, match=r"a\.JPG is cut off"):
                read_image(item)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_last_scan_that_is_cut_short_is_refused_whatever_follows_or_warns_first(kind, either_decoder):
    chance, whole = random.Random(0), jpeg(**kind)
    last = scans_of(whole)[-1]
    for _ in range(5):
        cut = whole[: chance.randrange(last + 20, len(whole) - 20)]
        for data in (cut, cut + whole[-2:], cut + bytes(9999), cut[:last] + b"junk" * 9 + cut[last:]):
            with pytest.raises(ItemError, match="cut off"):
                read_image(data)


def test_a_lost_restart_interval_is_refused(either_decoder):
    whole = jpeg(restart_marker_rows=1)
    second, third = whole.rindex(b"\xff\xd0"), whole.rindex(b"\xff\xd1")
    for data in (whole[:second] + whole[third:], whole[: third - 50] + whole[third:], whole[:third] + whole[-2:]):
        with pytest.raises(ItemError, match="cut off"):
            read_image(data)


def test_a_subsampling_that_simplejpeg_does_not_take_is_checked_too():
    # Four blocks in a column take as many bytes as four in a square.
    rare = jpeg((64, 64), subsampling=2).replace(b"\3\1\x22\0", b"\3\1\x14\0", 1)
    np.testing.assert_array_equal(read_image(rare), Image.open(io.BytesIO(rare)))
    with pytest.raises(ItemError, match="premature end"):
        read_image(rare[:-100] + rare[-2:])


def test_a_handler_can_ask_pillow_for_what_is_left(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert read_image(jpeg()[:-100] + b"\xff\xd9").size == read_image(jpeg()[:-100]).size == (90, 60)


def test_without_simplejpeg_whole_files_are_read_and_cut_off_ones_refused(stored, monkeypatch):
    whole = np.asarray(read_image(jpeg()))
    monkeypatch.setattr(libjpeg, "simplejpeg", None)
    monkeypatch.setattr(libjpeg, "IS_INSTALLED", False)
    assert read_jpeg(stored(jpeg()), MAX_PIXELS) is None
    for quirk in HARMLESS.values():
        np.testing.assert_array_equal(read_image(quirk(jpeg())), whole)
    with pytest.raises(ItemError, match="cut off"):
        read_image(jpeg()[:-100])
