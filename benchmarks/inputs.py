"""Make the benchmarks' inputs."""

import itertools
import os
import random
import re
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

_SHIPPED = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "hubble_deep_field.jpg")
_WEB_SIZES = ((500, 375), (500, 333), (375, 500), (500, 375), (640, 480), (333, 500), (500, 400), (300, 225))
MADE_UP_WORDS = [
    "".join(parts) for parts in itertools.product(map("".join, itertools.product("bdklmnst", "aeo")), repeat=3)
]


def web_photos(folder: Path, given: Path | None) -> list[Path]:
    """The user's JPEGs, or else crops of the photos that scikit-image ships."""
    folder.mkdir()
    if given:
        found = sorted(path for path in given.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if not found:
            raise SystemExit(f"There are no JPEG files in {given}.")
        return [Path(shutil.copyfile(path, folder / f"{at}.jpg")) for at, path in enumerate(found[:6000])]
    chance = random.Random(0)
    for at in range(200):
        image = Image.open(str(files("skimage.data") / _SHIPPED[at % len(_SHIPPED)])).convert("RGB")
        left, top = (chance.uniform(0, side / 4) for side in image.size)
        box = (left, top, left + 0.75 * image.width, top + 0.75 * image.height)
        image.resize((500, 375), Image.Resampling.LANCZOS, box).save(folder / f"{at}.jpg", quality=96)
    return sorted(folder.iterdir())


def made_up_photos(folder: Path) -> list[Path]:
    """JPEGs of web photos' sizes and grain, each with a tint of its own so that no two embed alike."""
    folder.mkdir()
    chance = np.random.default_rng(0)
    for at in range(64):
        width, height = _WEB_SIZES[at % len(_WEB_SIZES)]
        coarse = (chance.random((12, 16, 3)) * chance.uniform(60, 255, 3)).astype(np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize((width, height - at % 5), Image.Resampling.BICUBIC))
        grainy = np.clip(smooth + chance.normal(0, 12, (*smooth.shape[:2], 1)), 0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(folder / f"{at:02}.jpg", quality=95)
    return sorted(folder.iterdir())


def texts(count: int, words: Sequence[str]) -> list[str]:
    """Runs of `words`, in lengths like those of reviews: half have under 35, and one in fifteen over 150.

    No two are equal, since shardrun would compute those once, and its peers twice.
    """
    chance, found = random.Random(0), dict[str, None]()
    while len(found) < count:
        first, length = chance.randrange(len(words) - 400), min(400, 1 + int(chance.lognormvariate(3.5, 1.0)))
        found[" ".join(words[first : first + length])] = None
    return list(found)


def english_words() -> list[str]:
    """The prose of Python's own help."""
    from pydoc_data.topics import topics

    return re.findall(r"[A-Za-z]{2,}", " ".join(topics.values()))


def camera_photos(folder: Path, photos: list[Path]) -> list[Path]:
    """12 megapixels each, with enough grain to give a camera's file size."""
    folder.mkdir()
    grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    for at, photo in enumerate(photos[:: max(1, len(photos) // 20)][:20]):
        pixels = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(folder / f"{at}.jpg", quality=90)
    return sorted(folder.iterdir())


def repeat(folder: Path, originals: list[Path], count: int) -> Path:
    folder.mkdir()
    for at, original in zip(range(count), itertools.cycle(originals)):
        os.link(original, folder / f"{at:07}{original.suffix}")
    return folder


def tiny_files(folder: Path, count: int) -> Path:
    folder.mkdir()
    for at in range(count):
        (folder / f"{at:07}.txt").touch()
    return folder


def free_classifier(path: Path) -> Path:
    """An ONNX classifier of 1,000 classes that costs next to nothing: it looks at the image's mean colour."""
    from onnx import TensorProto, helper, numpy_helper, save

    weights = np.random.default_rng(0).normal(0, 2, (3, 1000)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("GlobalAveragePool", ["x"], ["pooled"]),
            helper.make_node("Flatten", ["pooled"], ["colour"]),
            helper.make_node("MatMul", ["colour", "weights"], ["y"]),
        ],
        "free",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 224, 224])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 1000])],
        [numpy_helper.from_array(weights, "weights")],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
