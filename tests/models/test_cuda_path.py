"""Every kind of built-in torch model on fake CUDA tensors, against its own answers on the CPU."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from shardrun.errors import DeviceError, HalfPrecisionError, ItemError
from shardrun.models.base import Placement
from shardrun.models.hf import load as hf_model
from shardrun.models.network import Resizing, Sample
from shardrun.models.timm import load as timm_model
from shardrun.models.torch import load as torch_file
from shardrun.models.torch import programs, tuning
from shardrun.models.torch.graphs import Graph
from shardrun.models.torch.precision import cast_weights
from shardrun.models.torch.resize import FILTERS, resize_images
from shardrun.models.torch.transfer import Transfers
from shardrun.models.vision import fast_paths, samples
from shardrun.models.vision.preprocess import Preprocess
from shardrun.models.vision.resampling import trimmed
from tests.models.hf.support import (
    SMALL,
    run,
    save_small,
    save_small_bert,
    save_small_clip,
    save_small_depth,
    write_json,
)
from tests.models.torch.test_load import SAVERS, STATED, Net, export
from tests.models.vision_files import PLAIN, picture
from tests.services.fake_cuda import cuda  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")

GPU, CPU = Placement("cuda:0"), Placement()
BOTH, EXPORTED = ["CUDA graphs", "resizing on the GPU"], "exported graph"
TEXTS = ["a good film", "bad", "a bad film a good film a good film", "good good", "film " * 40]


@pytest.fixture(autouse=True)
def _small_trials(monkeypatch):
    monkeypatch.setattr(tuning, "_GRAPH_SIZES", (8,))
    monkeypatch.setattr(tuning, "_LONG_BATCH", 1e9)
    monkeypatch.setattr(tuning, "_PHOTO_SHAPES", ((45, 60), (60, 40)))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs of many sizes, one too large to be resized on the device, and a PNG."""
    folder = tmp_path_factory.mktemp("photos")
    shapes = [(40, 60), (90, 50), (33, 33), (20, 28), (64, 200), (700, 700)]
    return [*(picture(folder / f"{at}.jpg", *shape, at) for at, shape in enumerate(shapes)), picture(folder / "a.png")]


@pytest.fixture
def resnet(tiny_resnet):
    return lambda placement, task=None, **options: timm_model.build(tiny_resnet, task, options, placement)


def numbers(results):
    """Each result's values in one row, with a classifier's scores in the order of their classes."""
    if isinstance(results[0], dict) and "predictions" in results[0]:
        results = [[each["score"] for each in sorted(one["predictions"], key=lambda p: p["index"])] for one in results]
    return np.array([np.ravel(next(iter(each.values())) if isinstance(each, dict) else each) for each in results])


def assert_alike(on_gpu, on_cpu, items, tolerance=2e-3):
    got, expected = numbers(run(on_gpu, items)), numbers(run(on_cpu, items))
    np.testing.assert_allclose(got, expected, atol=tolerance * abs(expected).max())
    nearest = abs(got[:, None] - expected[None]).sum(2).argmin(1)
    assert tolerance > 2e-3 or nearest.tolist() == list(range(len(items)))


@pytest.mark.parametrize(("task", "options"), [(None, {"top_k": 9}), ("raw", {})])
def test_timm_gives_the_cpus_answers_on_its_fast_paths(cuda, resnet, photos, task, options):
    handler = resnet(GPU, task, **options)
    assert (handler.fast_paths, handler.overlaps, handler.first_batch) == ([EXPORTED, *BOTH], True, 32)
    assert [bool(handler.load(item).resizing) for item in photos] == [True] * 5 + [False] * 2
    cuda.forget()
    assert_alike(handler, resnet(CPU, task, **options), photos)
    assert (cuda.calls["replay"], cuda.calls["conv2d"], cuda.calls["wait"]) == (2, 0, 0)


def test_one_option_turns_the_fast_paths_off(cuda, resnet, photos):
    handler = resnet(GPU, "embed", fast_paths=False)
    assert_alike(handler, resnet(CPU, "embed"), photos)
    assert (handler.fast_paths, cuda.calls["replay"], cuda.calls["bmm"]) == ([], 0, 0)


@pytest.mark.parametrize("count", [1, 200])
def test_a_batch_crosses_the_bus_once_as_bytes_and_only_the_best_classes_come_back(cuda, resnet, photos, count):
    handler = resnet(GPU, fast_paths=False, top_k=2)
    batch = [handler.load(photos[0])] * count
    cuda.forget()
    assert len(handler.predict(batch)) == count
    assert cuda.uploads == [((count, 3, 32, 32), torch.uint8)]
    assert {shape for shape, _ in cuda.downloads} == {(count, 2), (count,)}
    assert cuda.calls["wait"] == 0


def test_a_batch_in_flight_keeps_its_answers_when_the_same_graph_runs_again(cuda, resnet, photos):
    handler = resnet(GPU, "embed")
    batches = [[handler.load(item)] for item in photos[:3]]
    expected = [handler.predict(batch) for batch in batches]
    waits = [handler.start(batch) for batch in batches]
    np.testing.assert_array_equal([wait() for wait in waits], expected)
    assert not np.array_equal(expected[0], expected[1])


def test_a_graph_that_gives_old_answers_is_not_used(cuda, resnet, photos, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    with caplog.at_level(logging.DEBUG, "shardrun"):
        handler = resnet(GPU, "embed")
    assert handler.fast_paths == [EXPORTED, "resizing on the GPU"]
    assert "Not using CUDA graphs: its answers differ" in caplog.text
    assert_alike(handler, resnet(CPU, "embed"), photos)


def test_resizing_that_gives_other_pixels_is_not_used(cuda, resnet, photos, monkeypatch):
    monkeypatch.setitem(FILTERS, "bicubic", FILTERS["bilinear"])
    handler = resnet(GPU, "embed", interpolation="bicubic")
    assert handler.fast_paths == [EXPORTED, "CUDA graphs"]
    assert handler.load(photos[0]).resizing is None


def test_a_neighbour_that_spoils_the_timing_costs_no_fast_path(cuda, resnet, monkeypatch):
    """The copy in half precision is loaded beside busy workers, and must take the samples that the first one loads."""
    monkeypatch.setattr(fast_paths, "_timed_gain", lambda *_: 0.5)
    assert resnet(GPU, precision="fp16").fast_paths == [EXPORTED, *BOTH]


@pytest.mark.parametrize(("long_batch", "sizes"), [(1e9, [2, 4]), (0, [2])])
def test_graphs_stop_at_the_first_batch_that_takes_long(cuda, resnet, monkeypatch, long_batch, sizes):
    monkeypatch.setattr(tuning, "_GRAPH_SIZES", (2, 4))
    monkeypatch.setattr(tuning, "_LONG_BATCH", long_batch)
    assert [size for *_, size in resnet(GPU).network.graphs] == sizes


def test_fused_convolutions_show_an_overflow_that_their_relu_would_hide(cuda):
    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Flatten()
    model, images = nn.Sequential(*layers).eval().requires_grad_(False), torch.ones(2, 3, 2, 2)
    layers[0].weight.fill_(1), layers[2].weight.copy_(torch.tensor([1, -1, 1, -0.5])[:, None, None])
    program = programs.load(programs.export(model, [(images,)], [(1, None)]), "cuda:0", lambda: model, tuned=True)
    cast_weights(program, torch.float16)
    cuda.forget()
    torch.testing.assert_close(program(images.to("cuda:0")).cpu().float(), model(images), atol=0.01, rtol=0)
    assert (cuda.calls["cudnn_convolution_relu"], cuda.calls["conv2d"]) == (2, 0)
    assert program((30_000 * images).to("cuda:0")).cpu().isnan().all()


def test_graphs_stop_at_the_size_that_runs_out_of_memory_and_are_given_up_when_a_batch_does(
    cuda, resnet, photos, monkeypatch
):
    def fault(name, args):
        if "conv" in name and len(args[0]) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    cuda.fault = fault
    monkeypatch.setattr(tuning, "_GRAPH_SIZES", (2, 8, 12, 16))
    handler = resnet(GPU, "embed")
    assert [count for *_, count in handler.network.graphs] == [2, 8]
    handler.free_memory()
    cuda.forget()
    assert_alike(handler, resnet(CPU, "embed"), photos)
    assert cuda.calls["replay"] == 0


def test_a_trial_that_breaks_the_context_is_not_passed_over(cuda, resnet, monkeypatch):
    def capture(*_):
        cuda.sticky = "CUDA error: an illegal memory access was encountered"
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    monkeypatch.setattr(Graph, "__init__", capture)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        resnet(GPU)


def test_another_copy_of_the_model_takes_images_that_were_left_to_the_gpu(cuda, resnet, photos):
    sample, on_cpu = resnet(GPU, "embed").load(photos[0]), resnet(CPU, "embed")
    assert sample.resizing
    np.testing.assert_allclose(on_cpu.predict([sample]), run(on_cpu, photos[:1]), atol=1e-3)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_resizing_on_the_device_gives_pillows_pixels_for_any_shapes(interpolation):
    chance = np.random.default_rng(0)
    for mode in ["center", "squash"] * 4:
        size = tuple(map(int, chance.integers(4, 70, 2)))
        stated = Preprocess(size, crop_pct=chance.choice([1, 0.875]), crop_mode=mode, interpolation=interpolation)
        batch = []
        for shape in chance.integers(5, 300, (6, 2)):
            if box := stated.box(*shape):
                part, box = trimmed(chance.integers(0, 256, (*shape, 4), np.uint8), box, size[::-1], interpolation)
                batch.append(Sample((part,), resizing=Resizing(box, size, interpolation)))
        ours = resize_images(batch, Transfers("cpu")).permute(0, 2, 3, 1).numpy().astype(int)
        difference = abs(ours - np.stack([samples.resized(sample).arrays[0] for sample in batch]))
        assert difference.max() <= 2 and difference.mean() < 0.05, stated


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_casts_no_weights_in_a_call(cuda, resnet, photos, precision, dtype):
    handler = resnet(GPU, "embed", precision=precision, fast_paths=False)
    batch = [handler.load(photos[0])] * 3
    cuda.forget()
    handler.predict(batch)
    assert [shape for shape, kind in cuda.casts if kind == dtype] == [(3, 3, 32, 32)]
    assert_alike(resnet(GPU, "embed", precision=precision), resnet(CPU, "embed"), photos, 0.05)


def test_bfloat16_is_refused_where_it_would_be_emulated(cuda, resnet, bert):
    cuda.has_bfloat16 = False
    with pytest.raises(DeviceError, match="Fake GPU has no bfloat16"):
        resnet(GPU, precision="bf16")
    with pytest.raises(DeviceError, match="Fake GPU has no bfloat16"):
        hf_model.build(str(bert), None, {"precision": "bf16"}, GPU)


def test_a_foreign_cudnn_is_named_at_the_start(cuda, resnet, monkeypatch, bert):
    def fault(name, args):
        if name.startswith("conv"):
            raise RuntimeError("GET was unable to find an engine to execute this computation")

    cuda.fault = fault
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/cuda/lib64")
    with pytest.raises(DeviceError, match=r"convolution fails with: GET was unable.*\n.*LD_LIBRARY_PATH"):
        resnet(GPU)
    assert hf_model.build(str(bert), None, {}, GPU).task == "classify"  # it needs no cuDNN


def test_a_card_that_fails_the_trial_is_quoted_by_the_errors_first_line(cuda, resnet):
    def fault(name, args):
        if name == "linear":
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")

    cuda.fault = fault
    with pytest.raises(DeviceError, match="32 x 32: CUDA error: no kernel image is available\nCheck"):
        resnet(GPU)


def from_file(path, placement, task="embed", **options):
    return torch_file.build(str(path), task, STATED | options, placement)


@pytest.mark.parametrize("name", ["bounded.pt2", "four.pt2", "traced.pt", "frozen.pt"])
def test_saved_models_give_the_cpus_answers(cuda, tmp_path, photos, name):
    SAVERS[name](path := tmp_path / name, Net().eval())
    handler, on_cpu = from_file(path, GPU), from_file(path, CPU, fast_paths=False)
    assert handler.fast_paths == BOTH
    assert_alike(handler, on_cpu, photos, 0.01)
    assert_alike(from_file(path, GPU, precision="fp16"), on_cpu, photos, 0.02)


class Widens(Net):
    def forward(self, x):
        return self.head(self.body(x).float().flatten(1))


def test_an_export_that_calls_float_runs_in_half_precision(cuda, tmp_path, photos):
    export(path := tmp_path / "m.pt2", Widens().eval(), axis=torch.export.Dim("n"))
    exact = from_file(path, CPU, fast_paths=False)
    for placement in (GPU, CPU):
        assert_alike(from_file(path, placement, precision="fp16"), exact, photos, 0.02)


class Masks(nn.Module):
    """Its norm has a weight of three axes, one class is ruled out, and its second output is of no use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.head = nn.LayerNorm([3, 16, 16]), nn.Linear(768, 4)
        self.register_buffer("mask", torch.tensor([0, -torch.inf, 0, 0]))

    def forward(self, x):
        return self.head(self.norm(x).flatten(1)) + self.mask, x.mean((1, 2, 3)) * torch.inf


def test_half_precision_leaves_norms_alone_and_minds_only_the_scores_that_are_used(cuda, tmp_path, photos):
    export(path := tmp_path / "m.pt2", Masks().eval(), axis=torch.export.Dim("n"))
    exact = from_file(path, CPU, "classify", fast_paths=False)
    for placement in (GPU, CPU):
        assert_alike(from_file(path, placement, "classify", precision="fp16"), exact, photos, 0.02)


@pytest.mark.parametrize(("gain", "sizes"), [(2.0, [2, 12, 12, 13]), (1.1, [1, 3, 12, 13])])
def test_a_batch_is_padded_to_a_graphs_size_only_where_that_pays(cuda, resnet, photos, monkeypatch, gain, sizes):
    monkeypatch.setattr(fast_paths, "_timed_gain", lambda *_: gain)
    monkeypatch.setattr(tuning, "_GRAPH_SIZES", (2, 12))
    handler = resnet(GPU)
    sample = handler.load(photos[0])
    assert [len(handler.network.pad_batch([sample] * count, handler.reduce)) for count in (1, 3, 11, 13)] == sizes


def test_a_capture_that_fails_is_ended_in_torchs_allocator(cuda, resnet):
    def fault(name, args):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    cuda.fault = fault
    assert (resnet(GPU).fast_paths, cuda.calls["end"]) == ([EXPORTED, "resizing on the GPU"], 1)


class Positions(nn.Module):
    def forward(self, x):
        return x.mean((1, 2)) + torch.arange(16, device=x.device)


def test_a_trace_from_a_cpu_makes_its_own_tensors_on_the_gpu(cuda, tmp_path, photos):
    torch.jit.trace(nn.Sequential(Positions()), torch.zeros(1, 3, 16, 16)).save(path := tmp_path / "m.pt")
    assert_alike(from_file(path, GPU), from_file(path, CPU), photos)


class Branches(nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) * (2.0 if bool(x.mean() > 0) else -3.0)


def test_a_model_that_branches_on_its_values_gets_no_graph(cuda, tmp_path, photos):
    torch.jit.script(Branches()).save(path := tmp_path / "m.pt")
    handler = from_file(path, GPU)
    assert handler.fast_paths == ["resizing on the GPU"]
    for item in photos:
        assert_alike(handler, from_file(path, CPU), [item], 0.02)


def save_segmenter(path, scale=1.0):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 5, 3, 2, 1)).eval()
    net[0].bias.data[3] = 0.1 * scale
    torch.jit.script(net).save(path)
    return str(path)


@pytest.mark.parametrize("options", [{}, {"tile": 32}, {"size": 24}, {"pad_to": 16}])
def test_segment_gives_the_cpus_classes_and_fetches_bytes(cuda, tmp_path, photos, options):
    path = save_segmenter(tmp_path / "m.pt")
    on_gpu, on_cpu = (torch_file.build(path, "segment", PLAIN | options, each) for each in (GPU, CPU))
    cuda.forget()
    for got, expected in zip(run(on_gpu, photos[:5]), run(on_cpu, photos[:5]), strict=True):
        assert (got == expected).mean() > 0.999
    assert {dtype for _, dtype in cuda.downloads} == {torch.uint8, torch.bool}
    assert cuda.calls["wait"] <= 1  # for the mean and deviation, once


def test_segment_sees_a_nan_in_any_class(cuda, tmp_path, photos):
    path = save_segmenter(tmp_path / "m.pt", float("nan"))
    for placement in (GPU, CPU):
        with pytest.raises(ItemError, match="NaN"):
            run(torch_file.build(path, "segment", PLAIN, placement), photos[:1])


@pytest.mark.parametrize("task", ["embed", "raw", "segment"])
def test_an_overflow_in_half_precision_asks_for_float32(cuda, tmp_path, photos, task):
    path = save_segmenter(tmp_path / "m.pt", 1e7)
    handler = torch_file.build(path, task, PLAIN | {"size": 16, "precision": "fp16"}, GPU)
    with pytest.raises(HalfPrecisionError):
        run(handler, photos[:1])


def from_hub(folder, placement, task=None, **options):
    return hf_model.build(str(folder), task, options, placement)


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_hf_text_gives_the_cpus_answers(cuda, bert, task):
    handler, on_cpu = from_hub(bert, GPU, task), from_hub(bert, CPU, task)
    assert (handler.overlaps, handler.half_precision, handler.fast_paths) == (True, "fp16", [EXPORTED])
    assert_alike(handler, on_cpu, TEXTS)
    half = from_hub(bert, GPU, task, precision="fp16", fast_paths=task == "classify")
    assert_alike(half, on_cpu, TEXTS, 0.05)


def test_hf_in_half_precision_keeps_off_cudnns_attention(cuda, bert):
    torch.backends.cuda.enable_cudnn_sdp(True)
    from_hub(bert, GPU, precision="fp16", fast_paths=False)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def save_segformer(folder, architecture):
    sizes = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    save_small(folder, architecture, **sizes, patch_sizes=[3], strides=[2], mlp_ratios=[1], num_labels=4)
    settings = {"image_processor_type": "SegformerImageProcessor", "size": {"height": 16, "width": 16}}
    write_json(folder / "preprocessor_config.json", settings)
    return folder


def test_hf_images_give_the_cpus_answers(cuda, tmp_path, photos):
    folder = save_segformer(tmp_path / "a", "SegformerForImageClassification")
    assert_alike(from_hub(folder, GPU), from_hub(folder, CPU), photos)
    folder = save_segformer(tmp_path / "b", "SegformerForSemanticSegmentation")
    on_gpu, on_cpu = from_hub(folder, GPU), from_hub(folder, CPU)
    for got, expected in zip(run(on_gpu, photos), run(on_cpu, photos), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert on_gpu.load(photos[0]).nbytes == 3 * 16 * 16 * 4


def test_hf_pairs_clip_and_depth_give_the_cpus_answers(cuda, bert, tmp_path, photos):
    clip, pairs = save_small_clip(tmp_path / "a", "SiglipModel"), [{"a": text, "b": "good"} for text in TEXTS]
    for folder, options, items in (
        (bert, {"column": "a,b"}, pairs),
        (clip, {"column": "a"}, pairs),
        (clip, {"candidate_labels": "good,bad"}, photos),
        (save_small_depth(tmp_path / "b"), {}, photos[:1]),
    ):
        assert_alike(from_hub(folder, GPU, **options), from_hub(folder, CPU, **options), items)


@pytest.mark.parametrize(("precision", "error"), [("fp32", ItemError), ("fp16", HalfPrecisionError)])
def test_hf_tasks_that_decode_their_logits_see_a_nan(cuda, tmp_path, photos, precision, error):
    segmenter = from_hub(save_segformer(tmp_path / "a", "SegformerForSemanticSegmentation"), GPU, precision=precision)
    tagger = from_hub(save_small_bert(tmp_path / "b", "BertForTokenClassification"), GPU, precision=precision)
    for handler, head, item in ((segmenter, "decode_head.classifier", photos[0]), (tagger, "classifier", "a film")):
        assert len(run(handler, [item])) == 1
        handler.model.get_submodule(head).bias.data[1] = torch.nan
        with pytest.raises(error, match="not a number") as caught:
            run(handler, [item])
        assert type(caught.value) is error


def test_hf_generation_gives_the_cpus_text(cuda, tmp_path):
    folder = save_small_bert(tmp_path, "BertLMHeadModel", is_decoder=True)
    on_gpu, on_cpu = (from_hub(folder, each, max_new_tokens=4) for each in (GPU, CPU))
    assert run(on_gpu, TEXTS[:3]) == run(on_cpu, TEXTS[:3])


def save_detector(folder):
    save_small(folder, "YolosForObjectDetection", **SMALL, image_size=[32, 32], num_detection_tokens=4)
    settings = {"image_processor_type": "YolosImageProcessor", "size": {"height": 32, "width": 32}}
    write_json(folder / "preprocessor_config.json", settings)
    return folder


@pytest.mark.parametrize("kind", ["timm", "timm embed", "pt2", "segment", "text", "detect", "hf segment"])
def test_each_tasks_measure_sees_the_slight_difference_of_float16(cuda, resnet, bert, tmp_path, photos, kind):
    task, items = "embed" if "embed" in kind else None, TEXTS if "text" in kind else photos[:5]
    if kind == "pt2":
        SAVERS["free.pt2"](path := tmp_path / "m.pt2", Net().eval())
    build = {
        "timm": lambda: partial(resnet, GPU, task, top_k=None if task else 1),
        "pt2": lambda: partial(from_file, path, GPU),
        "segment": lambda: partial(from_file, save_segmenter(tmp_path / "m.pt"), GPU, "segment"),
        "text": lambda: partial(from_hub, bert, GPU, "classify"),
        "detect": lambda: partial(from_hub, save_detector(tmp_path), GPU, threshold=0.1),
        "hf segment": lambda: partial(from_hub, save_segformer(tmp_path, "SegformerForSemanticSegmentation"), GPU),
    }[kind.removesuffix(" embed")]()
    exact = build()
    half = build(precision=exact.half_precision)
    pairs = zip(run(exact, items), run(half, items), strict=True)
    errors = [exact.measure.compare(*pair).error for pair in pairs]
    assert (exact.half_precision, half.half_precision) == ("fp16", None)
    assert max(errors) < 0.02 and (max(errors) > 0 or "segment" in kind)


def test_auto_tries_nothing_for_raw_outputs_or_without_tensor_cores_or_when_told_not_to(cuda, resnet):
    assert resnet(GPU, "raw").measure is None
    assert [resnet(GPU, **each).half_precision for each in ({"precision": "fp32"}, {"fast_paths": False})] == [None] * 2
    cuda.capability = (6, 1)
    assert resnet(GPU).half_precision == ""


def test_one_label_still_comes_with_its_lead_over_the_next(resnet, photos):
    (one,), (two,) = (run(resnet(CPU, top_k=count, activation="none"), photos[:1]) for count in (1, 2))
    best, second = (each["score"] for each in two["predictions"])
    assert (one["predictions"], one.lead) == (two["predictions"][:1], pytest.approx(best - second, abs=1e-5))
