"""3 x 3 convolutions on a CPU by Winograd's F(4 x 4, 3 x 3), which takes a quarter of the multiplications.

cuDNN does this on a GPU. On a CPU torch convolves directly, at the processor's peak, so only less arithmetic is faster.
The method and its matrices are from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).

Each 6 x 6 patch of the image becomes 36 sums of its pixels. Each of those is multiplied by a matrix of transformed
weights, and sums of the 36 products are a 4 x 4 tile of the result. With the channels last a pixel is a row, and
`embedding_bag` adds up weighted rows in one pass, so nothing is padded, gathered or transposed.
"""

import functools
from typing import NamedTuple

import torch
from torch import nn

_PATCH_TO_SUMS = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TO_FACTORS = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # in 24ths
_PRODUCTS_TO_TILE = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_IN_EVERY_PIXEL = 6 * 1 + 1
"""The product that each pixel of a tile takes exactly once, so that it can carry the bias."""

_MIN_CHANNELS = 64
"""With fewer, the sums cost more than the multiplications save."""
_MIN_TILES = 16
"""With fewer, the time goes into reading the transformed weights, which are four times as large."""
_SIDES = range(6, 129)
"""Tiles cover a smaller image badly, and the lists of rows for a larger one take too much memory."""
_TILES_AT_ONCE = 256
"""For each thread. The sums and products of this many stay in the cache."""


def suits(weight: torch.Tensor, images: torch.Tensor) -> bool:
    """Whether it may gain, for a convolution with a stride, a padding and a dilation of one, in one group."""
    if images.ndim != 4 or weight.shape[2:] != (3, 3) or not weight.dtype == images.dtype == torch.float32:
        return False
    count, _, height, width = images.shape
    has_tiles = height in _SIDES and width in _SIDES and count * _tiles(height) * _tiles(width) >= _MIN_TILES
    return has_tiles and min(weight.shape[:2]) >= _MIN_CHANNELS


def factors(weight: torch.Tensor) -> torch.Tensor:
    """The transformed weights: 36 x input channels x output channels."""
    along = torch.tensor(_KERNEL_TO_FACTORS) / 24
    return (torch.kron(along, along) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)


def convolve(images: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Give what a direct convolution gives, to within about 1e-5 of the largest value. `weights` are `factors`."""
    count, _, height, width = images.shape
    step = max(1, _TILES_AT_ONCE * torch.get_num_threads() // (_tiles(height) * _tiles(width)))
    parts = [_convolve(part, weights, bias) for part in images.permute(0, 2, 3, 1).tensor_split(-(-count // step))]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).permute(0, 3, 1, 2)


def _convolve(images: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    count, height, width, channels = images.shape
    to_sums, to_pixels = _plan(count, height, width)
    sums = to_sums.of(images.reshape(-1, channels).contiguous())
    products = torch.bmm(sums.view(-1, 36, channels).transpose(0, 1), weights)
    if bias is not None:
        products[_IN_EVERY_PIXEL] += bias
    return to_pixels.of(products.flatten(0, 1)).view(count, height, width, -1)


class _Sums(NamedTuple):
    """Weighted sums of a matrix's rows: the rows and weights of all the sums in turn, and where each sum starts."""

    rows: torch.Tensor
    weights: torch.Tensor
    starts: torch.Tensor

    @classmethod
    def from_terms(cls, rows: torch.Tensor, weights: torch.Tensor) -> "_Sums":
        """The last two axes hold the terms of one sum. Those without weight are left out."""
        terms = torch.broadcast_tensors(rows, weights)  # type: ignore[no-untyped-call]
        rows, weights = (each.flatten(-2).flatten(0, -2) for each in terms)
        kept = weights != 0
        lengths = kept.sum(1)
        return cls(rows[kept].int(), weights[kept].float(), (lengths.cumsum(0) - lengths).int())

    def repeated(self, count: int, step: int) -> "_Sums":
        """The same sums for each of `count` images, whose rows lie `step` apart."""
        image = torch.arange(count, dtype=torch.int32)[:, None]
        rows, starts = self.rows + image * step, self.starts + image * len(self.rows)
        return _Sums(rows.flatten(), self.weights.repeat(count), starts.flatten())

    def of(self, matrix: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding_bag(self.rows, matrix, self.starts, mode="sum", per_sample_weights=self.weights)


@functools.lru_cache(64)
def _plan(count: int, height: int, width: int) -> tuple[_Sums, _Sums]:
    """From pixels to sums, in the order image, tile, sum; and from products, as product, image, tile, to pixels."""
    to_sums, to_pixels = _plan_for_one(height, width)
    tiles = _tiles(height) * _tiles(width)
    to_pixels = to_pixels._replace(rows=to_pixels.rows // tiles * count * tiles + to_pixels.rows % tiles)
    return to_sums.repeated(count, height * width), to_pixels.repeated(count, tiles)


@functools.lru_cache(16)
def _plan_for_one(height: int, width: int) -> tuple[_Sums, _Sums]:
    down, across = _tiles(height), _tiles(width)

    tile_y, tile_x, sum_y, sum_x, dy, dx = _grid(down, across, 6, 6, 6, 6)
    y, x, matrix = 4 * tile_y + dy - 1, 4 * tile_x + dx - 1, torch.tensor(_PATCH_TO_SUMS)
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)  # the padding is zero, so it adds nothing
    to_sums = _Sums.from_terms(y * width + x, matrix[sum_y, dy] * matrix[sum_x, dx] * inside)

    (y, x, sum_y, sum_x), matrix = _grid(height, width, 6, 6), torch.tensor(_PRODUCTS_TO_TILE)
    rows = ((6 * sum_y + sum_x) * down + y // 4) * across + x // 4
    return to_sums, _Sums.from_terms(rows, matrix[y % 4, sum_y] * matrix[x % 4, sum_x])


def _grid(*lengths: int) -> list[torch.Tensor]:
    """Count up to each length along an axis of its own, so that arithmetic on the counts gives every combination."""
    return [torch.arange(length).view(-1, *[1] * (len(lengths) - 1 - axis)) for axis, length in enumerate(lengths)]


def _tiles(length: int) -> int:
    return -(-length // 4)
