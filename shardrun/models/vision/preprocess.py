"""Image preprocessing: resize, crop and normalise. It is stated by the model or by the user, never guessed."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from shardrun.errors import UsageError
from shardrun.models.network import Array, Box
from shardrun.models.options import Options
from shardrun.models.vision.resampling import as_image, resize_part, unpadded

OPTIONS = ("preprocess", "size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
HINT = "State that with -o preprocess=imagenet, -o preprocess=timm:NAME, or -o size=224 -o mean=R,G,B -o std=R,G,B."

_CROP_MODES = ("center", "squash", "border")
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_HARD_EDGED = ("nearest", "box")
"""With these filters rounding picks between two pixels, so the whole image is resized, to round as timm does."""
_LARGEST_WHOLE = 2**24
"""The most pixels to which a whole image is resized. A thin strip could come to billions."""


@dataclass(frozen=True)
class Preprocess:
    """The fields mean what they mean in timm. Sizes are height, then width."""

    size: tuple[int, int] | None = None
    """None keeps each image at its own size."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    imagenet: bool = False
    """The model is said to come from ImageNet, so its classes may be given ImageNet's names."""

    @cached_property
    def scaled_size(self) -> tuple[int, int] | None:
        """What the image is scaled to cover (or, with a border, to fit) before its middle is cut out."""
        if self.size is None:
            return None
        return math.floor(self.size[0] / self.crop_pct), math.floor(self.size[1] / self.crop_pct)

    def background(self, channels: int) -> tuple[int, ...]:
        """The colour that normalises to zero."""
        mean = self.mean or (0.0,)
        return tuple(min(max(round(255 * value), 0), 255) for value in mean * (channels // len(mean)))

    def apply(self, pixels: Array) -> Array:
        """`pixels` are grey, RGB, or RGB with a byte of padding, which the result leaves out. It may be a view."""
        if self.size is None:
            return unpadded(pixels)
        height, width = self.size
        if box := self.box(*pixels.shape[:2]):
            return resize_part(pixels, box, (width, height), self.interpolation)
        full_height, full_width = self._resized(*pixels.shape[:2])
        image = as_image(pixels).resize((full_width, full_height), Image.Resampling[self.interpolation.upper()])
        canvas = Image.new(image.mode, (width, height), self.background(1 if pixels.ndim == 2 else 3))
        canvas.paste(image, (-_margin(full_width, width), -_margin(full_height, height)))
        return unpadded(np.asarray(canvas))

    @cached_property
    def box(self) -> Callable[[int, int], Box | None]:
        """`_box` with a cache, since photos come in few sizes."""
        return lru_cache(4096)(self._box)

    def _box(self, own_height: int, own_width: int) -> Box | None:
        """The part of an image that the crop keeps, unless the whole image has to be resized.

        Resizing only that part samples the same points as resizing it all, in less time.
        """
        assert self.size is not None
        (height, width), (full_height, full_width) = self.size, self._resized(own_height, own_width)
        hard_edged = self.interpolation in _HARD_EDGED and full_height * full_width <= _LARGEST_WHOLE
        if full_height < height or full_width < width or hard_edged:
            return None
        top, left = _margin(full_height, height), _margin(full_width, width)
        x0, x1 = left * own_width / full_width, (left + width) * own_width / full_width
        y0, y1 = top * own_height / full_height, (top + height) * own_height / full_height
        return x0, y0, x1, y1

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """The size of the whole image after scaling, rounded as timm and torchvision round it."""
        assert self.scaled_size is not None
        to_height, to_width = self.scaled_size
        if self.crop_mode == "squash":
            return to_height, to_width
        if self.crop_mode == "center" and to_height == to_width:
            shorter = min(height, width)
            return to_height * height // shorter, to_width * width // shorter
        ratio = (max if self.crop_mode == "border" else min)(height / to_height, width / to_width)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)


IMAGENET = Preprocess((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), crop_pct=0.875, imagenet=True)


def from_timm(config: Mapping[str, Any]) -> Preprocess:
    """Read a timm model's `pretrained_cfg`. Like timm, it falls back on ImageNet's figures and a bicubic filter."""
    _, height, width = config.get("input_size") or (3, 224, 224)
    interpolation = config.get("interpolation")
    return Preprocess(
        size=(height, width),
        mean=tuple(config["mean"]) if config.get("mean") else IMAGENET.mean,
        std=tuple(config["std"]) if config.get("std") else IMAGENET.std,
        crop_pct=config.get("crop_pct") or IMAGENET.crop_pct,
        crop_mode=config.get("crop_mode") or "center",
        interpolation=interpolation if interpolation in _FILTERS else "bicubic",
        imagenet=not (config.get("label_names") or config.get("label_descriptions")),
    )


def read(options: Options, own: Preprocess | None) -> Preprocess | None:
    """Override the model's `own` preprocessing with the options. Return None if there is neither."""
    base = _preset(options) if "preprocess" in options else own
    if base is None and not any(key in options for key in OPTIONS):
        return None
    base = base or Preprocess()
    stated = replace(
        base,
        size=options.size("size", base.size),
        mean=options.numbers("mean", base.mean),
        std=options.numbers("std", base.std),
        crop_pct=options.number("crop_pct", base.crop_pct),
        crop_mode=options.choice("crop_mode", _CROP_MODES, base.crop_mode),
        interpolation=options.choice("interpolation", _FILTERS, base.interpolation),
    )
    if stated.size is None:
        options.refuse(("crop_pct", "crop_mode", "interpolation"), "has no effect without -o size")
    if "crop_pct" in options and not 0 < stated.crop_pct <= 2:
        raise options.invalid("crop_pct", "the part of the image that is kept, such as 0.875")
    if stated.std and min(stated.std) <= 0:
        raise options.invalid("std", "above zero")
    if "mean" in options and stated.mean and max(stated.mean) > 1:
        raise options.invalid("mean", "for pixels that run from 0 to 1, so divide it and std by 255")
    return stated


def _preset(options: Options) -> Preprocess:
    name = options.text("preprocess", "")
    if name.lower() == "imagenet":
        return IMAGENET
    if not name.startswith("timm:"):
        raise options.invalid("preprocess", "imagenet or timm:NAME")
    return from_timm(_timm_config(name.removeprefix("timm:")))


def _timm_config(name: str) -> Mapping[str, Any]:
    """Return a timm model's configuration, from the hub if possible: importing timm takes each worker seconds."""
    from shardrun.models import hub

    on_hub = name.startswith(("hf-hub:", "hf_hub:"))
    if on_hub or "." in name:  # Only timm itself knows which weights a name without a tag stands for.
        try:
            config = json.loads(
                hub.file(name.partition(":")[2] if on_hub else f"timm/{name}", "config.json").read_bytes()
            )
        except UsageError:
            if on_hub:
                raise
        else:
            return {**config, **config.get("pretrained_cfg", {})}
    from shardrun.models.timm.weights import registered

    return registered(name)


def _margin(whole: int, kept: int) -> int:
    """Where a centred crop starts; negative if the image is smaller than the crop."""
    return round((whole - kept) / 2) if whole >= kept else -((kept - whole) // 2)
