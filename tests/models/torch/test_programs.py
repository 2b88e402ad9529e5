"""Exported graphs, and the cache that they are kept in."""

import itertools
import logging
import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tokenizers.pre_tokenizers import PreTokenizer
from torch import nn

from shardrun.models.base import Placement
from shardrun.models.hf import exported as exported_hf
from shardrun.models.torch import cache, layers, programs
from shardrun.models.torch import load as torch_file
from shardrun.util.logs import log
from tests.models.hf import support as hf
from tests.models.timm import test_load as timm_tests
from tests.models.torch.test_load import STATED, export
from tests.models.vision_files import picture, results

pytestmark = pytest.mark.usefixtures("empty_cache")

TEXTS = ["a good film", "bad", "a bad film a good film a good film", "Good, GOOD!", "film " * 40]


def counting(value):
    made = []
    return made, lambda: made.append(1) or value


def test_a_value_is_made_once_and_its_warnings_are_said_each_time(caplog):
    made = []

    def make():
        made.append(log.warning("Mind %s.", "this"))
        return {"values": torch.ones(3)}

    assert [cache.kept("a", make, [])["values"].tolist() for _ in range(2)] == [[1, 1, 1]] * 2
    assert (len(made), [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]) == (
        1,
        ["Mind this."] * 2,
    )


def test_an_edit_of_the_library_outdates_what_was_made_with_it(tmp_path, monkeypatch):
    (file := tmp_path / "forked_library.py").write_text("layers = 1")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("forked_library")
    made, make = counting(1)
    cache.kept("a", make, ["forked_library"]), cache.kept("a", make, ["forked_library"])
    file.write_text("layers = 22")
    assert (len(made), cache.kept("a", make, ["forked_library"]), len(made)) == (1, 1, 2)


def test_a_damaged_entry_is_made_again(empty_cache):
    made, make = counting("value")
    cache.kept("a", make, [])
    for path in empty_cache.glob("*/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert (cache.kept("a", make, []), len(made)) == ("value", 2)


def test_a_folder_that_others_could_write_to_is_neither_read_nor_written(empty_cache):
    cache.keep("a", "planted")
    (folder := next(empty_cache.iterdir())).chmod(0o777)
    before = list(folder.iterdir())
    assert (cache.recall("a"), cache.kept("b", lambda: "made", []), list(folder.iterdir())) == (None, "made", before)


def test_the_least_recently_used_entries_make_room(monkeypatch):
    monkeypatch.setattr(cache, "ROOM", 3_500_000)
    for at, key in enumerate("abc"):
        cache.keep(key, torch.zeros(250_000))
        os.utime(cache._path(key), (at, at))
    cache.recall("a")
    cache.keep("d", torch.zeros(250_000))
    assert [key for key in "abcd" if cache.recall(key) is None] == ["b"]


class Branches(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on

    def forward(self, x):
        return x * 2 if self.on(x) else x


@pytest.mark.parametrize("on", [lambda x: x.sum() > 0, lambda x: len(x) > 100, lambda x: len(x) == 1])
def test_a_model_that_branches_on_its_input_is_not_exported_and_prints_nothing(on, capfd):
    assert programs.export(Branches(on), [(torch.ones(2, 3),), (torch.ones(1, 3),)], [(1, None)]) is None
    assert capfd.readouterr() == ("", "")


def test_a_shape_that_it_was_not_exported_for_goes_to_the_original():
    exported = programs.export(nn.ReLU(), [(torch.ones(2, 3),)], [(1, 8)])
    loads, original = counting(lambda values: "the original's")
    program = programs.load(exported, "cpu", original, tuned=True)
    assert (program(-torch.ones(8, 3)).sum(), loads) == (0, [])
    assert [program(torch.ones(shape)) for shape in ((9, 3), (2, 4), (2, 3, 1))] == ["the original's"] * 3
    assert loads == [1]


class Aliases(nn.Module):
    """Its convolution's input is changed before the sum, to which fusing moves the convolution."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        y = self.convolution(x := x.clone())
        return y + x.relu_()


def test_a_rewrite_that_changes_the_answer_is_not_used():
    exported = programs.export(Aliases().eval(), [(torch.randn(2, 3, 4, 4),)], [(1, None)])
    assert programs.load(exported, "cpu", Aliases, tuned=False) and not programs.load(
        exported, "cpu", Aliases, tuned=True
    )


@pytest.fixture
def never_plain(monkeypatch):
    """Layers are tuned at once, and the method tried last counts as the fastest."""
    ticks = itertools.count(0, -1)
    monkeypatch.setattr(layers, "_CALLS_BEFORE_TUNING", 1)
    monkeypatch.setattr(layers, "_seconds", lambda call: next(ticks))


@pytest.mark.parametrize(
    ("name", "size"), [("resnet10t", 64), ("test_efficientnet", 32), ("test_vit", 32), ("test_convnext", 32)]
)
def test_timm_gives_the_same_vectors_by_every_fast_path(tmp_path, never_plain, name, size):
    torch.save(
        timm_tests.trained(name, **{"img_size": size} if "vit" in name else {}).state_dict(), path := tmp_path / "a.pth"
    )
    fast, plain = (timm_tests.build(name, "embed", checkpoint=path, size=size, fast_paths=on) for on in (True, False))
    photos = [picture(tmp_path / f"{at}.png", 70, 90, at) for at in range(5)]
    got, expected = (np.array(results(each, *photos)) for each in (fast, plain))
    np.testing.assert_allclose(got, expected, atol=2e-4 * abs(expected).max())
    assert "batch_norm" not in fast.network.module.graph.code and "oneDNN" in layers._chosen.values()


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_what_was_chosen_in_float32_is_not_used_in_bfloat16(tmp_path, never_plain, name):
    photos = [picture(tmp_path / f"{at}.png", 70, 90, at) for at in range(2)]
    handlers = (timm_tests.build(name, "embed", pretrained=False, size=64, precision=each) for each in ("fp32", "bf16"))
    exact, half = (np.array(results(each, *photos)) for each in handlers)
    assert 0 < abs(half - exact).max() < 0.05 * abs(exact).max()


class Attends(nn.Module):
    def forward(self, x):
        heads = x.reshape(x.shape[0], 24, 4, 8).contiguous().transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.transpose(1, 2).contiguous().view(x.shape[0], 24, 32).mean(1)


def test_a_pt2_takes_the_layout_of_any_method(tmp_path, never_plain):
    export(path := tmp_path / "m.pt2", Attends(), axis=torch.export.Dim("n"))
    fast, plain = (
        torch_file.build(str(path), "embed", STATED | {"fast_paths": on}, Placement()) for on in (True, False)
    )
    photo = picture(tmp_path / "a.png")
    np.testing.assert_allclose(results(fast, photo), results(plain, photo), atol=1e-4)
    assert "Attention" in str(fast.network.module) and "products" in layers._chosen.values()


def test_an_example_that_does_not_fit_is_left_to_the_worker(monkeypatch):
    exported = programs.export(nn.Linear(3, 3), [(torch.ones(2, 3),)], [(1, None)])
    monkeypatch.setattr(layers.Layer, "forward", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    assert exported and programs.load(exported, "cpu", nn.Identity, tuned=True) is None


def test_a_tokenizer_with_a_step_in_python_stays_the_librarys(tmp_path):
    class Step:
        def pre_tokenize(self, text):
            pass

    tokenizer = hf.build(hf.save_small_bert(tmp_path / "m"), fast_paths=False).reader.tokenizer
    assert exported_hf._describe(tokenizer, list(tokenizer("a")))
    tokenizer.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(Step())
    assert exported_hf._describe(tokenizer, list(tokenizer("a"))) is None


def test_other_weights_in_the_same_file_are_not_taken_for_the_cached_ones(tmp_path):
    model, photo, vectors = timm_tests.trained("test_resnet"), picture(tmp_path / "a.png"), []
    for _ in range(2):
        model.bn1.bias.data += 1
        torch.save(model.state_dict(), tmp_path / "a.pth")
        os.utime(tmp_path / "a.pth", (0, 0))
        vectors += results(timm_tests.build("test_resnet", "embed", checkpoint=tmp_path / "a.pth", size=32), photo)
    assert not np.allclose(*vectors)


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_hf_gives_the_same_results_by_every_fast_path(tmp_path, never_plain, task):
    folder = hf.save_small_bert(tmp_path / "m")
    fast, plain = (hf.build(folder, task, fast_paths=on) for on in (True, False))
    assert fast.fast_paths == ["exported graph"] and type(fast.reader.tokenizer) is not type(plain.reader.tokenizer)
    for got, expected in zip(hf.run(fast, TEXTS), hf.run(plain, TEXTS), strict=True):
        if task == "classify":
            assert got["predictions"] == [
                each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected["predictions"]
            ]
        else:
            np.testing.assert_allclose(got, expected, atol=1e-4)
    assert {"oneDNN", "products"} <= set(layers._chosen.values())


def test_edited_settings_are_not_taken_for_the_cached_ones(tmp_path):
    folder = hf.save_small_bert(tmp_path / "m", id2label={0: "no", 1: "yes"})
    hf.build(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"no"', '"ne"'))
    assert {each["label"] for each in hf.run(hf.build(folder), TEXTS)[0]["predictions"]} == {"ne", "yes"}


LATER = """
import sys
from shardrun.models.base import Placement
from shardrun.models.hf import load as hf
from shardrun.models.timm import load as timm
hf.build(sys.argv[1], None, {}, Placement()), timm.build("test_resnet", None, {"pretrained": False}, Placement())
print(sorted({"timm", "transformers", "torch._dynamo"} & sys.modules.keys()))
"""


def test_a_later_worker_imports_neither_library(tmp_path, empty_cache):
    hf.build(folder := hf.save_small_bert(tmp_path / "m")), timm_tests.build("test_resnet", pretrained=False)
    environment = os.environ | {"TMPDIR": str(empty_cache)}
    assert subprocess.check_output([sys.executable, "-c", LATER, folder], env=environment, text=True) == "[]\n"
