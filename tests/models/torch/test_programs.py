"""Exported graphs, and the cache that they are kept in."""

import itertools
import json
import logging
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from timm import create_model
from timm.layers import ScaledStdConv2d
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from timm.models.convnext import ConvNeXtBlock
from tokenizers.pre_tokenizers import PreTokenizer
from torch import nn

from shardrun.models.base import Placement
from shardrun.models.hf import exported as exported_hf
from shardrun.models.hf.files import read_json
from shardrun.models.torch import cache, layers, programs
from shardrun.models.torch import load as torch_file
from shardrun.util.logs import log
from tests.models.hf import support as hf
from tests.models.timm import support as timm
from tests.models.torch.test_load import STATED, export
from tests.models.vision_files import picture, results

needs_free_lengths = pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot export transformers")

TEXTS = ["a good film", "bad", "a bad film a good film a good film", "Good, GOOD!", "film " * 40]


def counting(value):
    made = []
    return made, lambda: made.append(1) or value


def test_a_value_is_made_once_and_its_warnings_are_said_each_time(empty_cache, caplog):
    made = []

    def make():
        made.append(log.warning("Mind %s.", "this"))
        return {"values": torch.ones(3)}

    assert [cache.kept("a", make, [])["values"].tolist() for _ in range(2)] == [[1, 1, 1]] * 2
    assert (len(made), [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]) == (
        1,
        ["Mind this."] * 2,
    )


def test_an_edit_of_the_library_outdates_what_was_made_with_it(empty_cache, tmp_path, monkeypatch):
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


def test_a_file_is_written_once_and_again_if_it_is_damaged_or_too_large_to_keep(empty_cache, monkeypatch):
    written = []

    def kept(key):
        return cache.kept_file(key, lambda file: written.append(file.write(b"[1, 2]")), json.load)

    assert (kept("a"), kept("a"), len(written)) == ([1, 2], [1, 2], 1)
    cache._path("a").write_bytes(b"[1,")
    assert (kept("a"), kept("a"), len(written)) == ([1, 2], [1, 2], 2)
    monkeypatch.setattr(cache, "ROOM", 5)
    assert (kept("b"), kept("b"), kept("a"), len(written)) == ([1, 2], [1, 2], [1, 2], 4)


def test_the_least_recently_used_entries_make_room(empty_cache, monkeypatch):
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
    """Layers are tuned at once, and the method tried last counts as the fastest. No other test sees that choice."""
    ticks = itertools.count(0, -1)
    monkeypatch.setattr(layers, "_chosen", {})
    monkeypatch.setattr(layers, "cache", Mock(recall=lambda key: None))
    monkeypatch.setattr(layers, "_CALLS_BEFORE_TUNING", 1)
    monkeypatch.setattr(layers, "_seconds", lambda call: next(ticks))


@pytest.mark.parametrize(
    ("fixture", "method"), [("tiny_resnet", "Winograd"), pytest.param("tiny_vit", "products", marks=needs_free_lengths)]
)
def test_timm_gives_the_same_scores_by_every_fast_path_in_either_precision(
    request, tmp_path, never_plain, fixture, method
):
    photos = [picture(tmp_path / f"{at}.png", 70, 90, at) for at in range(5)]

    def scores(**options):
        handler = timm.build(request.getfixturevalue(fixture), top_k=9, activation="none", **options)
        found = (sorted(each["predictions"], key=lambda one: one["index"]) for each in results(handler, *photos))
        return handler, np.array([[one["score"] for one in each] for each in found])

    (_, expected), (fast, got) = scores(fast_paths=False), scores()
    np.testing.assert_allclose(got, expected, atol=2e-4 * abs(expected).max())
    assert "batch_norm" not in fast.network.module.graph.code and {"oneDNN", method} <= set(layers._chosen.values())
    _, half = scores(precision="bf16")  # what was chosen in float32 must not be used for it
    assert 0 < abs(half - got).max() < 0.05 * abs(got).max()


def test_the_blocks_of_efficientnet_convnext_and_nfnet_survive_every_rewrite(never_plain):
    torch.manual_seed(0)
    blocks = nn.Sequential(
        InvertedResidual(8, 8, exp_ratio=2, act_layer=nn.SiLU, se_layer=SqueezeExcite),
        ConvNeXtBlock(8, ls_init_value=1.0),
        ScaledStdConv2d(8, 8, 3),  # its weights go through a batch norm that must not be folded
    )
    model, images = timm.with_trained_norms(blocks), torch.randn(5, 8, 9, 9).to(memory_format=torch.channels_last)
    program = programs.load(programs.export(model, [(images[:2],)], [(1, None)]), "cpu", Mock(), tuned=True)
    with torch.inference_mode():
        torch.testing.assert_close(program(images), expected := model(images), rtol=0, atol=2e-4 * expected.abs().max())
    assert program.graph.code.count("aten.batch_norm") == 1 and "oneDNN" in layers._chosen.values()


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


def test_a_tokenizer_with_a_step_in_python_stays_the_librarys(bert):
    class Step:
        def pre_tokenize(self, text):
            pass

    tokenizer = hf.build(bert, fast_paths=False).reader.tokenizer
    assert exported_hf._describe(tokenizer, list(tokenizer("a")))
    tokenizer.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(Step())
    assert exported_hf._describe(tokenizer, list(tokenizer("a"))) is None


def test_other_weights_in_the_same_file_are_not_taken_for_the_cached_ones(tmp_path, tiny_resnet):
    state, photo, vectors = create_model(tiny_resnet).state_dict(), picture(tmp_path / "a.png"), []
    for _ in range(2):
        state["bn1.bias"] += 1
        torch.save(state, tmp_path / "a.pth")
        os.utime(tmp_path / "a.pth", (0, 0))
        vectors += results(timm.build(tiny_resnet, "embed", checkpoint=tmp_path / "a.pth"), photo)
    assert not np.allclose(*vectors)


@needs_free_lengths
@pytest.mark.parametrize("task", ["classify", "embed"])
def test_hf_gives_the_same_results_by_every_fast_path(bert, never_plain, task):
    fast, plain = (hf.build(bert, task, fast_paths=on) for on in (True, False))
    assert fast.fast_paths == ["exported graph"] and type(fast.reader.tokenizer) is not type(plain.reader.tokenizer)
    for got, expected in zip(hf.run(fast, TEXTS), hf.run(plain, TEXTS), strict=True):
        if task == "classify":
            assert got["predictions"] == [
                each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected["predictions"]
            ]
        else:
            np.testing.assert_allclose(got, expected, atol=1e-4)
    assert {"oneDNN", "products"} <= set(layers._chosen.values())


def test_edited_settings_are_not_taken_for_the_cached_ones(bert, tmp_path):
    hf.build(folder := shutil.copytree(bert, tmp_path / "m"))
    edits = {"id2label": {0: "no", 1: "yes"}, "label2id": None, "problem_type": "regression"}
    hf.write_json(folder / "config.json", read_json(folder / "config.json") | edits)
    fast, plain = (hf.run(hf.build(folder, fast_paths=on), TEXTS)[0]["predictions"] for on in (True, False))
    assert {each["label"] for each in fast} == {"no", "yes"}
    assert [each["score"] for each in fast] == pytest.approx([each["score"] for each in plain], abs=1e-4)


LATER = """
import sys
from shardrun.models.base import Placement
from shardrun.models.hf import load as hf
from shardrun.models.timm import load as timm
hf.build(sys.argv[1], None, {}, Placement()), timm.build(sys.argv[2], None, {}, Placement())
print(sorted({"timm", "transformers", "torch._dynamo"} & sys.modules.keys()))
"""


@needs_free_lengths
def test_a_later_worker_imports_neither_library(bert, tiny_resnet):
    hf.build(bert), timm.build(tiny_resnet)
    assert subprocess.check_output([sys.executable, "-c", LATER, bert, tiny_resnet], text=True) == "[]\n"
