import argparse
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from shardrun.errors import UsageError
from tests.models.timm.support import build
from tests.models.vision_files import picture, results


def favouring(best, classes=3):
    """Weights whose answer is `best` for any image."""
    state = timm.create_model("test_resnet", num_classes=classes).state_dict()
    return state | {"fc.weight": state["fc.weight"] * 0, "fc.bias": torch.eye(classes)[best]}


RIGHT, OTHER = favouring(1), favouring(2)


def under(prefix, state=RIGHT):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def answer(tmp_path):
    def run(content, name="a.ckpt", **options):
        (save_file if name.endswith(".safetensors") else torch.save)(content, tmp_path / name)
        handler = build("test_resnet", checkpoint=tmp_path / name, size=32, fast_paths=False, **options)
        return results(handler, picture(tmp_path / "a.png"))[0]["predictions"][0]["index"]

    return run


class Settings(dict):
    pass


OPTIMISER = {"state": {0: {"step": torch.tensor(1.0), "exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
WRAPPED = {
    "Lightning": {"state_dict": under("model."), "optimizer_states": [OPTIMISER], "hyper_parameters": Settings(a=1)},
    "a loop": {"epoch": 3, "net": RIGHT, "optimizer": OPTIMISER, "loss": torch.tensor(0.3)},
    "DataParallel": under("module."),
    "compiled": {"model_state_dict": under("_orig_mod.module.")},
    "compiled in part": {key.replace("layer1.", "layer1._orig_mod."): value for key, value in RIGHT.items()},
    "averaged": {"n_averaged": torch.tensor(4)} | under("module."),
    "deep": {"state": {"models": [under("net.backbone.")]}},
    "twice the same": {"best": RIGHT, "last": under("module.")},
    "no counters": {key: value for key, value in RIGHT.items() if "num_batches" not in key},
    "other objects": {"w": RIGHT, "args": argparse.Namespace(out=Path("a")), "best": np.float64(1), "seen": np.ones(2)},
}


@pytest.mark.parametrize("wrapping", WRAPPED)
def test_weights_are_found_however_they_are_wrapped(answer, wrapping, caplog):
    assert answer(WRAPPED[wrapping]) == 1
    assert not caplog.records


def test_safetensors_may_have_a_prefix_too(answer):
    assert answer(under("model."), "a.safetensors") == 1


def test_timms_own_checkpoint_gives_its_ema_weights_and_says_so(answer, caplog):
    content = {"state_dict": OTHER, "state_dict_ema": under("module.")}
    assert answer(content) == 1
    assert "state_dict_ema is used" in caplog.text
    assert answer(content, checkpoint_key="state_dict") == 2


@pytest.mark.parametrize(
    ("content", "first", "second"),
    [
        ({"state_dict": under("net.") | under("ema.module.", OTHER)}, "state_dict.net", "state_dict.ema"),
        ({"student": RIGHT, "teacher": favouring(2, classes=5)}, "student", "teacher"),
        (RIGHT | under("ema.", OTHER), ".", "ema"),
    ],
)
def test_several_sets_of_weights_are_refused_until_one_is_chosen(answer, content, first, second, caplog):
    with pytest.raises(UsageError, match=f"several sets of weights: {first}, {second}.\n.*-o checkpoint_key"):
        answer(content)
    assert (answer(content, checkpoint_key=first), answer(content, checkpoint_key=second)) == (1, 2)
    assert not caplog.records
    with pytest.raises(UsageError, match=f"no weights at 'x'.\nIt has them at: {first}, {second}"):
        answer(content, checkpoint_key="x")


def test_layers_outside_the_model_are_named_and_layers_inside_it_are_refused(answer, caplog):
    assert answer(under("model.") | {"scale.weight": torch.ones(3)}) == 1
    assert "not used: scale.weight" in caplog.text
    with pytest.raises(UsageError, match=r"does not fit.*Unexpected key.*layer1\.1\.conv1"):
        answer(under("model.", RIGHT | {"layer1.1.conv1.weight": torch.ones(3)}))
    with pytest.raises(UsageError, match=r'does not fit.*Missing key\(s\) in state_dict: "bn1.bias"'):
        answer({"net": under("model.", {key: value for key, value in RIGHT.items() if key != "bn1.bias"})})


@pytest.mark.parametrize("function", [os.mkdir, logging.FileHandler])
def test_nothing_that_a_checkpoint_names_is_called(answer, tmp_path, function):
    class Call:
        def __reduce__(self):
            return function, (tmp_path / "called",)

    if function is os.mkdir:  # torch refuses any mention of `os`
        with pytest.raises(UsageError, match="never unpickled"):
            answer({"model": RIGHT, "extra": Call()})
    else:
        assert answer({"model": RIGHT, "extra": Call()}) == 1
    assert not (tmp_path / "called").exists()


def test_a_pickled_module_is_refused(answer):
    with pytest.raises(UsageError, match="never unpickled"):
        answer({"model": torch.nn.Linear(2, 2)})
