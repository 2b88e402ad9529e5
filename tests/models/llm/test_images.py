import base64
import io

import numpy as np
import pytest
from PIL import Image

from shardrun import Item, read_image
from shardrun.models.llm.images import data_url


def sent(path, size=None):
    head, _, data = data_url(Item(path), size, 10**8).partition(";base64,")
    return head, base64.b64decode(data)


def noise(mode):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)).convert(mode)


@pytest.mark.parametrize(("name", "kind"), [("a.jpg", "jpeg"), ("a.png", "png")])
def test_a_plain_image_goes_as_it_is(tmp_path, name, kind):
    noise("RGB").save(path := tmp_path / name)
    assert sent(path) == (f"data:image/{kind}", path.read_bytes())


@pytest.mark.parametrize(
    ("name", "mode", "orientation"), [("a.png", "RGBA", 1), ("a.png", "RGB", 3), ("a.tif", "L", 6), ("a.gif", "P", 1)]
)
def test_any_other_shows_what_read_image_shows(tmp_path, name, mode, orientation):
    (exif := Image.Exif())[274] = orientation
    noise(mode).save(path := tmp_path / name, exif=exif)
    head, data = sent(path)
    image = Image.open(io.BytesIO(data))
    assert (head, image.tobytes(), dict(image.getexif())) == ("data:image/png", read_image(path).tobytes(), {})


@pytest.mark.parametrize(("size", "expected"), [(150, (150, 100)), (5000, (1200, 800))])
def test_size_shrinks_the_longer_side(tmp_path, size, expected):
    noise("RGB").resize((1200, 800)).save(path := tmp_path / "a.jpg")
    assert Image.open(io.BytesIO(sent(path, size)[1])).size == expected
