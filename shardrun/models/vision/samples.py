"""Read a file into a network's input: an image is preprocessed, a `.npy` or `.npz` goes in as it is."""

import io
import zipfile
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode.images import MAX_PIXELS, read_image
from shardrun.inputs.decode.jpeg import read_jpeg
from shardrun.item import Item
from shardrun.models.network import MAX_UNRESIZED_PIXELS, Array, Encoding, Network, Port, Resizing, Sample, describe
from shardrun.models.options import Options
from shardrun.models.vision.preprocess import Preprocess
from shardrun.models.vision.resampling import resize_part, trimmed

OPTIONS = ("max_pixels", "value_range", "fast_decode")
_MAX_UNRESIZED_SIDE = 512
"""The longest side that is left to the device, since a batch is uploaded padded to its largest image."""


def takes_images(network: Network) -> bool:
    shape = network.inputs[0].shape
    return len(network.inputs) == 1 and (
        shape is None or (len(shape) == 4 and bool({shape[1], shape[3]} & {1, 3, None}))
    )


def is_channels_last(network: Network, options: Options) -> bool:
    """Whether the model takes batch x height x width x channels."""
    shape = network.inputs[0].shape
    declared = shape is not None and len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
    return options.choice("layout", ("nchw", "nhwc"), "nhwc" if declared else "nchw") == "nhwc"


class ImageReader:
    """Decodes images straight to the model's crop, as uint8."""

    def __init__(self, network: Network, preprocess: Preprocess, options: Options) -> None:
        port, channels_last = network.inputs[0], is_channels_last(network, options)
        shape = port.shape or (None,) * 4
        height, width, channels = shape[1:] if channels_last else (*shape[2:], shape[1])
        if channels not in (None, 1, 3):
            raise UsageError(f"{network.name} takes {describe(shape)}, which -o layout reads as {channels} channels.")
        if channels is None and shape[1 if channels_last else 3] == 3:
            raise options.invalid("layout", f"left out, since {network.name} takes {describe(shape)}")
        self.preprocess = preprocess
        self.channels = channels or 3
        self.fixed_size = (height, width)
        """The height and width that the model requires, each None if it is dynamic."""
        self.encoding = _encoding(network, preprocess, options, self.channels, channels_last)
        self.resizes_on_device = False
        """Whether the device resizes those photos that suit it."""
        self._max_pixels = options.integer("max_pixels", MAX_PIXELS)
        self._value_range = read_value_range(options)
        self._at_least = None
        if options.flag("fast_decode", False):
            if preprocess.scaled_size is None:
                raise UsageError(
                    "-o fast_decode shrinks images, and this run keeps them at their own size. Leave it out."
                )
            self._at_least = max(preprocess.scaled_size)

    def fits(self, size: tuple[int, ...]) -> bool:
        return _fits(size[:2], self.fixed_size)

    def read(self, item: Item) -> Sample:
        pixels = read_jpeg(item, self._max_pixels, self._at_least) if self.channels == 3 else None
        if pixels is None:
            image = read_image(
                item, max_pixels=self._max_pixels, at_least=self._at_least, value_range=self._value_range
            )
            pixels = np.asarray(image.convert("L") if self.channels == 1 else image)
        return (self.resizes_on_device and self.unresized(pixels)) or self.prepared(pixels)

    def prepared(self, pixels: Array) -> Sample:
        ready = self.preprocess.apply(pixels)
        return Sample((ready if ready.ndim == 3 else ready[:, :, None],), self.encoding, image_size=pixels.shape[:2])

    def unresized(self, pixels: Array) -> Sample | None:
        """Return a decoded JPEG as a sample for the device to resize, or None if it is too large for that to pay."""
        (height, width), size, interpolation = pixels.shape[:2], self.preprocess.size, self.preprocess.interpolation
        if size is None or pixels.shape[2:] != (self.channels + 1,) or height * width > MAX_UNRESIZED_PIXELS:
            return None
        if (box := self.preprocess.box(height, width)) is None:
            return None
        part, box = trimmed(pixels, box, size[::-1], interpolation)
        if max(part.shape) > _MAX_UNRESIZED_SIDE:
            return None
        return Sample((part,), self.encoding, image_size=(height, width), resizing=Resizing(box, size, interpolation))

    def example(self, size: tuple[int, int], seed: int = 0) -> Sample:
        """A synthetic image that has been preprocessed to `size`, for trying the model. Each seed gives another."""
        rows, columns, channels = (axis.astype(np.uint8) for axis in np.ogrid[: size[0], : size[1], : self.channels])
        pixels = rows * np.uint8((7 + seed) % 256) + columns * (3 + channels) + rows // 4 * (columns // 4)
        darkening = (np.uint8(seed % 64) >> 2 * channels) & 3  # a tint, so that even pooled features differ
        return Sample((pixels >> darkening,), self.encoding, image_size=size)


def resized(sample: Sample) -> Sample:
    """Do a pending resize on the host."""
    if sample.resizing is None:
        return sample
    box, size, interpolation = sample.resizing
    return replace(sample, arrays=(resize_part(sample.arrays[0], box, size[::-1], interpolation),), resizing=None)


def _encoding(network: Network, preprocess: Preprocess, options: Options, channels: int, last: bool) -> Encoding:
    dtype = network.inputs[0].dtype
    if dtype is not None and dtype.kind != "f":
        if not np.can_cast(np.uint8, dtype):
            raise UsageError(f"{network.name} takes {dtype} values, which cannot hold pixels. Feed it .npy files.")
        options.refuse(("mean", "std"), f"does not apply: {network.name} takes {dtype} pixels, and scales them itself")
        return Encoding((1.0,) * channels, (0.0,) * channels, last)
    if preprocess.mean is None or preprocess.std is None:
        raise UsageError(
            f"{network.name} needs both -o mean and -o std, for pixels that run from 0 to 1.\n"
            "Give both (mean=0 and std=1 change nothing), or -o preprocess=imagenet, or -o preprocess=timm:NAME."
        )
    if {len(preprocess.mean), len(preprocess.std)} - {1, channels}:
        wanted = "1 channel" if channels == 1 else f"{channels} channels"
        raise UsageError(
            f"{network.name} takes {wanted}, but mean is {preprocess.mean} and std is {preprocess.std}.\n"
            "Give -o mean and -o std one number each, or one for each channel."
        )
    mean, std = np.broadcast_to(preprocess.mean, channels), np.broadcast_to(preprocess.std, channels)
    return Encoding(tuple((1 / (255 * std)).tolist()), tuple((-mean / std).tolist()), last)


def read_value_range(options: Options) -> tuple[float, float] | None:
    values = options.numbers("value_range", None)
    if values is None:
        return None
    if len(values) != 2 or values[0] >= values[1]:
        raise options.invalid("value_range", "BLACK,WHITE, with black below white")
    return values[0], values[1]


def is_array_file(item: Item) -> bool:
    return item.name.lower().endswith((".npy", ".npz"))


def read_arrays(item: Item, network: Network, *, keep_batch: bool) -> Sample:
    """Read a `.npy` or `.npz`. A batch axis of its own must have length one and is removed, unless `keep_batch`."""
    arrays = _match(item.name, _load(item), network)
    pairs = list(zip(arrays, network.inputs, strict=True))
    batched = all(port.shape is not None and array.ndim == len(port.shape) for array, port in pairs)
    if batched and keep_batch:
        return Sample(tuple(_cast(item.name, array, port) for array, port in pairs), batched=True)
    if batched and all(array.shape[:1] == (1,) for array in arrays):
        pairs = [(array[0], port) for array, port in pairs]
    for array, port in pairs:
        if port.shape is not None and not _fits(array.shape, port.shape[1:]):
            raise ItemError(
                f"{item.name} holds {describe(array.shape)}, and for one item the input {port.name!r} of "
                f"{network.name} takes {describe(port.shape[1:])}."
            )
    return Sample(tuple(_cast(item.name, array, port) for array, port in pairs))


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, have) for want, have in zip(wanted, shape, strict=True))


def _load(item: Item) -> dict[str, Array]:
    data = item.read_bytes()
    if not data.startswith((b"\x93NUMPY", b"PK")):
        raise ItemError(f"{item.name} is not a NumPy file. Write it with numpy.save or numpy.savez.")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else {name: np.asarray(loaded[name]) for name in loaded}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise ItemError(f"{item.name} holds Python objects, which are never unpickled. Save numbers.") from None
        raise ItemError(f"{item.name} is cut off or damaged ({error}). Copy or save it again.") from error


def _match(name: str, arrays: dict[str, Array], network: Network) -> list[Array]:
    wanted = [port.name for port in network.inputs]
    if len(arrays) == len(wanted) == 1:
        return list(arrays.values())
    if not arrays.keys() >= set(wanted):
        raise ItemError(
            f"{network.name} takes {', '.join(wanted)}, and {name} holds {', '.join(arrays) or 'no named arrays'}.\n"
            f"Save it with numpy.savez(file, {', '.join(f'{key}=...' for key in wanted)})."
        )
    return [arrays[key] for key in wanted]


def _cast(name: str, array: Array, port: Port) -> Array:
    """Cast an array to its input's bit width. Integers are refused for floats, since they are probably raw pixels."""
    dtype: np.dtype[Any] = port.dtype or (np.dtype(np.float32) if array.dtype.kind == "f" else array.dtype)
    if dtype.kind == "U" == array.dtype.kind:
        return array
    kinds = {array.dtype.kind, dtype.kind}
    if len(kinds) == 1 or kinds == {"i", "u"}:
        cast = np.asarray(array, dtype.newbyteorder("="))
        if dtype.kind not in "iu" or np.array_equal(cast, array):
            return cast
    raise ItemError(
        f"{name} holds {array.dtype} values, and the input {port.name!r} takes {dtype}.\n"
        "Arrays are fed as they are, so save them the way the model takes them."
    )
