import os
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from shardrun.errors import ItemError, UsageError
from shardrun.models.base import Placement
from shardrun.models.torch import load as torch_file
from tests.models.vision_files import MEAN, STD, array_file, assert_classified_as, picture, pixels, results

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

STATED = {"size": 16, "mean": MEAN, "std": STD}


class Net(nn.Module):
    def __init__(self, view=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.5))
        self.body[1].running_mean.normal_()
        self.body[1].running_var.uniform_(0.1, 0.3)
        self.head, self.view = nn.Linear(4 * 7 * 7, 6), view

    def forward(self, x):
        x = self.body(x)
        return self.head(x.view(x.shape[0], -1) if self.view else x.flatten(1))


def export(path, net, batch=2, axis=None):
    shapes = None if axis is None else ({0: axis},)
    torch.export.save(torch.export.export(net, (torch.zeros(batch, 3, 16, 16),), dynamic_shapes=shapes), path)


SAVERS = {
    "free.pt2": lambda path, net: export(path, net, axis=torch.export.Dim("n")),
    "auto.pt2": lambda path, net: export(path, net, axis=torch.export.Dim.AUTO),
    "bounded.pt2": lambda path, net: export(path, net, 3, torch.export.Dim("n", min=3, max=4)),
    "one.pt2": lambda path, net: export(path, net, 1),
    "four.pt2": lambda path, net: export(path, net, 4),
    "traced.pt": lambda path, net: torch.jit.trace(net, torch.zeros(1, 3, 16, 16)).save(path),
    "training.pt": lambda path, net: torch.jit.script(net).train().save(path),
    "frozen.pt": lambda path, net: torch.jit.freeze(torch.jit.script(net)).save(path),
}


def build(path, task=None, **options):
    return torch_file.build(str(path), task, options, Placement())


@pytest.fixture
def photos(tmp_path):
    return [picture(tmp_path / f"{seed}.png", 16, 16, seed) for seed in range(5)]


def assert_like_torch(handler, photos, tolerance=1e-4):
    values = torch.tensor(np.stack([(pixels(item) / 255 - MEAN) / STD for item in photos]), dtype=torch.float32)
    expected = Net().eval()(values.permute(0, 3, 1, 2)).softmax(1).detach().numpy()
    for result, scores in zip(results(handler, *photos), expected, strict=True):
        assert_classified_as(result, scores, tolerance)


@pytest.mark.parametrize("name", SAVERS)
def test_saved_model_gives_what_torch_gives(tmp_path, photos, name):
    SAVERS[name](tmp_path / name, Net().eval())
    handler = build(tmp_path / name, **STATED)
    assert handler.task == "classify"
    assert handler.network.channels_last or name == "frozen.pt"
    assert_like_torch(handler, photos)
    assert_like_torch(handler, photos[:1])


def test_exported_batch_norm_is_folded(tmp_path):
    export(tmp_path / "m.pt2", Net().eval())
    assert "batch_norm" not in build(tmp_path / "m.pt2", **STATED).network.module.code


def test_model_that_depends_on_memory_order_runs_as_it_was_saved(tmp_path, photos):
    torch.jit.script(Net(view=True).eval()).save(tmp_path / "m.pt")
    handler = build(tmp_path / "m.pt", **STATED)
    assert not handler.network.channels_last
    assert_like_torch(handler, photos)


@pytest.mark.parametrize(
    ("name", "precision", "shown"),
    [("free.pt2", "bf16", "bfloat16"), ("traced.pt", "fp16", "float16"), ("traced.pt", "bf16", "bfloat16")],
)
def test_half_precision_stays_close(tmp_path, photos, name, precision, shown):
    SAVERS[name](tmp_path / name, Net().eval())
    full, half = (build(tmp_path / name, "embed", **STATED, precision=each) for each in ("fp32", precision))
    assert half.runtime.endswith(f", {shown}")
    for _ in range(3):  # TorchScript optimises a model only after it has run a few times.
        assert 1e-5 < abs(np.stack(results(full, *photos)) - results(half, *photos)).max() < 0.05


@pytest.mark.parametrize("name", ["m.pt2", "m.pt"])
def test_model_saved_in_half_precision_is_fed_halves(tmp_path, photos, name):
    net, example = Net().eval().half(), torch.zeros(1, 3, 16, 16).half()
    if name == "m.pt":
        torch.jit.trace(net, example).save(tmp_path / name)
    else:
        torch.export.save(torch.export.export(net, (example,)), tmp_path / name)
    assert_like_torch(build(tmp_path / name, **STATED, top_k=1), photos, 0.01)


@pytest.mark.slow
def test_compiled_model_gives_what_torch_gives(tmp_path, photos):
    SAVERS["free.pt2"](tmp_path / "m.pt2", Net().eval())
    handler = build(tmp_path / "m.pt2", **STATED, compile=True)
    assert handler.runtime.endswith("compiled")
    assert_like_torch(handler, photos)


class Pair(nn.Module):
    def forward(self, left, right):
        return {"sum": left + right, "difference": left.sub_(right)}


@pytest.mark.parametrize("name", ["m.pt2", "m.pt"])
def test_several_inputs_and_outputs_go_by_name_and_loaded_items_are_not_changed(tmp_path, name):
    if name == "m.pt":
        torch.jit.script(Pair()).save(tmp_path / name)
    else:
        program = torch.export.export(Pair(), (torch.zeros(1, 2),), {"right": torch.ones(1, 2)})
        torch.export.save(program, tmp_path / name)
    handler = build(tmp_path / name, "raw")
    sample = handler.load(array_file(tmp_path / "a.npz", right=[1.0, 2.0], left=[10.0, 20.0]))
    for _ in range(2):
        (result,) = handler.predict([sample])
        assert {key: value.tolist() for key, value in result.items()} == {"sum": [11, 22], "difference": [9, 18]}


class Telltale:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("name", ["m.pt", "m.pt2"])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_is_refused_and_never_opened(tmp_path, name, zipped):
    torch.save({"weight": Telltale(tmp_path / "opened")}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UsageError, match=r"state dict or a pickled module.*\n.*-o checkpoint="):
        build(tmp_path / name, **STATED)
    assert not (tmp_path / "opened").exists()


def test_export_in_training_mode_is_refused(tmp_path):
    export(tmp_path / "m.pt2", Net())
    with pytest.raises(UsageError, match="training mode"):
        build(tmp_path / "m.pt2", **STATED)


def test_unusable_file_or_options_stop_the_run_before_any_item(tmp_path):
    path = tmp_path / "m.pt"
    with pytest.raises(UsageError, match="no model file"):
        build(path)
    SAVERS["traced.pt"](path, Net().eval())
    with pytest.raises(UsageError, match="-o preprocess=imagenet"):
        build(path)
    with pytest.raises(UsageError, match=r"trial image of 224 x 224: .*cannot be multiplied"):
        build(path, preprocess="imagenet")
    with pytest.raises(UsageError, match=r"export a \.pt2"):
        build(path, **STATED, compile=True)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UsageError, match="cut off"):
        build(path)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm2d(3)])
def test_trace_in_training_mode_is_refused(tmp_path, layer):
    torch.jit.trace(nn.Sequential(layer), torch.zeros(1, 3, 16, 16), check_trace=False).save(tmp_path / "net.pt")
    with pytest.raises(UsageError, match="traced in training mode"):
        build(tmp_path / "net.pt", "raw", **STATED)


def test_export_from_a_gpu_that_the_worker_lacks_says_so(tmp_path):
    export(tmp_path / "cpu.pt2", Net().eval())
    with zipfile.ZipFile(tmp_path / "cpu.pt2") as source, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"cpu", "index": null', b'"cuda", "index": 1'))
    with pytest.raises(UsageError, match=r"exported on cuda:1.*\n.*model\.cpu\(\)"):
        build(tmp_path / "gpu.pt2", **STATED)


def test_no_memory_to_load_an_export_is_left_to_the_worker(tmp_path, monkeypatch):
    def load(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    export(tmp_path / "net.pt2", Net().eval())
    monkeypatch.setattr("torch.export.pt2_archive._package.load_pt2", load)
    with pytest.raises(torch.OutOfMemoryError):
        build(tmp_path / "net.pt2", **STATED)


def unchanged(tmp_path, task, *arrays):
    """The results of a model that gives back its input."""
    torch.jit.script(nn.Identity()).save(tmp_path / "same.pt")
    items = [array_file(tmp_path / f"{at}.npy", np.array(array, np.float32)) for at, array in enumerate(arrays)]
    return results(build(tmp_path / "same.pt", task), *items)


def test_logits_that_happen_to_sum_to_one_still_get_a_softmax(tmp_path):
    _, result = unchanged(tmp_path, "classify", [-2, 3], [0.9, 0.1])
    assert result["predictions"][0]["score"] == pytest.approx(0.68997, abs=1e-4)


@pytest.mark.parametrize("task", ["embed", "segment"])
def test_output_that_is_not_a_number_fails_the_item(tmp_path, task):
    with pytest.raises(ItemError, match="NaN"):
        unchanged(tmp_path, task, np.full((2, 4, 4), np.nan))
