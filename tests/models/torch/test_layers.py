import itertools
import random

import pytest
import torch
from torch.nn import functional

from shardrun.models.torch import layers, winograd
from shardrun.models.torch.layers import ACTIVATIONS, Attention, Convolution, Linear

pytestmark = pytest.mark.usefixtures("empty_cache")

USUAL = {"padding": [1], "stride": [1], "dilation": [1], "groups": 1}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
has_bfloat16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
DTYPES = [
    torch.float32,
    pytest.param(torch.bfloat16, marks=pytest.mark.skipif(not has_bfloat16, reason="needs AVX-512")),
]


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def assert_every_method_gives(expected, layer, *inputs):
    for name, method in layer.methods(*inputs).items():
        margin = max(5e-5, 4 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
        torch.testing.assert_close(method(*inputs), expected, rtol=0, atol=margin, msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_winograd_gives_what_a_direct_convolution_gives_for_any_shape(seed):
    chance = random.Random(seed)
    weight = torch.randn(chance.randint(1, 70), chance.randint(1, 70), 3, 3)
    bias = torch.randn(len(weight)) if seed % 2 else None
    images = torch.randn(chance.choice((4, 5, 9)), weight.shape[1], chance.randint(6, 40), chance.randint(6, 40))
    if seed % 3:
        images = images.contiguous(memory_format=torch.channels_last)
    expected, got = (
        functional.conv2d(images, weight, bias, 1, 1),
        winograd.convolve(images, winograd.factors(weight), bias),
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=5e-5 * expected.abs().max())


def test_an_image_of_nan_spares_its_neighbours():
    images = torch.randn(6, 8, 7, 7)
    images[2] = torch.nan
    spoiled = winograd.convolve(images, winograd.factors(torch.randn(8, 8, 3, 3)), None).isnan().flatten(1).any(1)
    assert spoiled.tolist() == [False, False, True, False, False, False]


@needs_onednn
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("other", [{}, {"stride": [2, 2]}, {"dilation": [2, 2]}, {"groups": 2}, {"padding": [0, 1]}])
def test_each_method_of_a_convolution_gives_torchs_values(other, dtype):
    geometry = USUAL | other
    weight, bias = torch.randn(64, 64 // geometry["groups"], 3, 3, dtype=dtype), torch.randn(64, dtype=dtype)
    for activation, count in itertools.product((None, *ACTIVATIONS), (2, 3)):
        layer, activate = (
            Convolution(weight, bias, activation, **geometry),
            getattr(functional, activation) if activation else torch.clone,
        )
        images = torch.randn(count, 64, 12, 12, dtype=dtype).contiguous(memory_format=torch.channels_last)
        plain = functional.conv2d(images, weight, bias, **geometry)
        assert ("Winograd" in layer.methods(images)) == (not other and dtype == torch.float32)
        assert_every_method_gives(activate(plain), layer, images)
        if activation in (None, "relu"):
            assert_every_method_gives(activate(plain + (residual := torch.randn_like(plain))), layer, images, residual)


@needs_onednn
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_method_of_a_linear_layer_gives_torchs_values(activation, dtype):
    weight, values = torch.randn(24, 40, dtype=dtype), torch.randn(5, 3, 40, dtype=dtype).transpose(0, 1)
    for bias in (None, torch.randn(24, dtype=dtype)):
        expected = getattr(functional, activation)(functional.linear(values, weight, bias))
        assert_every_method_gives(expected, Linear(weight, bias, activation), values)


@needs_onednn
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [None, 0.3])
def test_each_method_of_attention_gives_torchs_values(scale, dtype):
    query, key, value = (torch.randn(3, 7, 2, 8, dtype=dtype).transpose(1, 2) for _ in range(3))
    allowed = torch.rand(3, 1, 7, 7) < 0.7
    allowed[0, 0, 2] = False
    for mask in (None, allowed, torch.randn(1, 2, 7, 7, dtype=dtype)):
        expected = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        assert_every_method_gives(expected, Attention(scale), query, key, value, mask)


class Choosing(layers.Layer):
    def __init__(self, monkeypatch):
        super().__init__()
        self.ran = []
        seconds = {"plain": 3, "quick": 2, "slow": 4, "wrong": 1}
        monkeypatch.setattr(layers, "_seconds", lambda call: call() is None or seconds[self.ran[-1]])

    def shape(self, values):
        return len(values)

    def methods(self, values):
        def method(name, error=0.0):
            return lambda values: self.ran.append(name) or values + error

        exact = {name: method(name) for name in ("plain", "quick", "slow")}
        return exact | {"wrong": method("wrong", 0.01), "absent": lambda values: torch.ops.nobody.nothing(values)}


def test_the_fastest_method_that_agrees_is_found_once_for_a_machine(monkeypatch):
    layer = Choosing(monkeypatch)
    for _ in range(3):
        layer(torch.ones(4))
    assert layer.ran == ["plain"] * 3
    assert layer(torch.ones(4)).tolist() == [1] * 4 and layer.ran[-1] == "quick"
    layers._chosen.clear()
    (later := Choosing(monkeypatch))(torch.ones(4)), later(torch.ones(5))
    assert later.ran == ["quick", "plain"]


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_inputs_that_could_show_no_difference_settle_nothing(monkeypatch, value):
    layer = Choosing(monkeypatch)
    for _ in range(9):
        layer(torch.full((4,), value))
    assert set(layer.ran) == {"plain"}
