"""What the checks on a real GPU share: the devices, made-up photos and models, and a fresh folder for each run."""

import contextlib
import os
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from tests.lab import Lab

RESNET = ("--model", "timm:resnet50", "-o", "pretrained=false")
PHOTOS = 32


class Skipped(Exception):
    """The check needs something that this machine lacks."""


def handler(name):
    return "--model", f"{Path(__file__).with_name('handlers.py')}:{name}"


class Bench:
    def __init__(self, folder, devices):
        """Every check but that of pinning uses the first device alone."""
        self.folder, self.devices, self.device = Path(folder), devices, devices[0]
        self._on_cpu = {}

    @contextlib.contextmanager
    def lab(self, gpus=None):
        with Lab(tempfile.mkdtemp(dir=self.folder)) as lab:
            lab.env = {name: None for name in os.environ if name.startswith("SHARDRUN_")}
            lab.env |= {"HF_HUB_OFFLINE": "1", "SHARDRUN_GPUS": gpus or self.device.pin or "none"}
            yield lab

    @cached_property
    def photos(self):
        """JPEGs of a web photo's size and grain, each with a tint of its own so that no two embed alike."""
        random, paths = np.random.default_rng(0), [self.folder / f"{at:02}.jpg" for at in range(PHOTOS)]
        for path in paths:
            coarse = (random.random((12, 16, 3)) * random.uniform(60, 255, 3)).astype(np.uint8)
            smooth = np.asarray(Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC))
            grainy = np.clip(smooth + random.normal(0, 12, (375, 500, 1)), 0, 255).astype(np.uint8)
            Image.fromarray(grainy).save(path, quality=92)
        return paths

    def add_photos(self, lab, count=PHOTOS):
        lab.inp.mkdir(exist_ok=True)
        for at in range(count):
            (lab.inp / f"{at:06}.jpg").symlink_to(self.photos[at % PHOTOS])

    def embed(self, *options, gpus=None):
        """Return the photos' vectors, and the run's log."""
        with self.lab(gpus) as lab:
            self.add_photos(lab)
            log = lab.run("--task", "embed", "-v", *options).stderr
            return np.stack([np.load(lab.out / name) for name in lab.outputs()]), log

    def embed_on_cpu(self, *options):
        if options not in self._on_cpu:
            self._on_cpu[options] = self.embed(*options, gpus="none")[0]
        return self._on_cpu[options]

    @cached_property
    def onnx_model(self):
        """The options for a small convolutional net, which needs 256 bytes for each pixel of an image of any size."""
        try:
            import onnxruntime  # noqa: F401

            from tests.models.vision_files import node, onnx_file, tensor
        except ImportError as error:
            raise Skipped(f"{error.name} is not installed") from None
        nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("GlobalAveragePool", "b", "y")]
        weights = np.random.default_rng(0).normal(0, 0.2, (64, 3, 3, 3)).astype(np.float32)
        inputs, outputs = [tensor("x", ("n", 3, "height", "width"))], [tensor("y", ("n", 64, 1, 1))]
        path = onnx_file(self.folder / "net.onnx", nodes, inputs, outputs, w=weights)
        return "--model", path, "-o", "mean=0.5", "-o", "std=0.5"
