import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from PIL import Image

from shardrun.errors import ItemError, UsageError
from shardrun.item import Item
from shardrun.models import faults
from shardrun.models.base import Placement
from shardrun.models.onnx import load as onnx_model
from shardrun.models.onnx import runtime as onnx_runtime
from shardrun.models.vision import fast_paths
from tests.models.vision_files import (
    MEAN,
    PLAIN,
    STD,
    array_file,
    assert_classified_as,
    class_weights,
    node,
    onnx_classifier,
    onnx_file,
    picture,
    pixels,
    results,
    softmax,
    tensor,
)

STATED = {"size": 32, "mean": MEAN, "std": STD}


def build(path, task=None, **options):
    return onnx_model.build(str(path), task, options, Placement())


def identity(path, shape, kind=TensorProto.FLOAT):
    return onnx_file(path, [node("Identity", "x", "y")], [tensor("x", shape, kind)], [tensor("y", shape, kind)])


@pytest.fixture
def photos(tmp_path):
    return [picture(tmp_path / f"{seed}.png", 32, 32, seed) for seed in range(5)]


@pytest.fixture
def model(tmp_path):
    return onnx_classifier(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"shape": (1, 3, 32, 32)},
        {"shape": (4, 3, 32, 32)},
        {"shape": ("n", 3, "h", "w")},
        {"shape": ("n", 32, 32, 3)},
        {"kind": TensorProto.FLOAT16},
        {"softmax": True},
        {"side_file": True},
    ],
    ids=str,
)
def test_every_form_of_a_classifier_gives_the_same_answers(tmp_path, photos, form):
    handler = build(onnx_classifier(tmp_path / "m.onnx", **form), **STATED)
    assert (handler.task, handler.suffix, handler.device) == ("classify", ".json", "cpu")
    assert handler.runtime.endswith("CPUExecutionProvider")
    for item, result in zip(photos, results(handler, *photos), strict=True):
        colour = ((pixels(item) / 255 - MEAN) / STD).mean((0, 1))
        assert_classified_as(result, softmax(colour @ class_weights()), 1e-3)


@pytest.mark.parametrize("shape", [("n", 3, 32, 32), ("n", 32, 32, 3)])
def test_uint8_model_gets_pixels_as_they_are(tmp_path, photos, shape):
    path = onnx_classifier(tmp_path / "m.onnx", shape, TensorProto.UINT8)
    (result,) = results(build(path), photos[0])
    assert_classified_as(result, softmax((pixels(photos[0]) / 255).mean((0, 1)) @ class_weights()))
    with pytest.raises(ItemError, match=r"big\.png is 60 x 80.*\n.*-o size"):
        build(path).load(picture(tmp_path / "big.png"))
    with pytest.raises(UsageError, match="scales them itself"):
        build(path, mean=0.5)


def test_one_channel_model_gets_grey(tmp_path, photos):
    (result,) = results(build(identity(tmp_path / "m.onnx", ("n", 1, 32, 32)), "raw", mean=0.5, std=0.25), photos[0])
    grey = np.asarray(Image.open(photos[0].path).convert("L"))
    np.testing.assert_allclose(result["y"][0], (grey / 255 - 0.5) / 0.25, atol=1e-5)


def test_results_and_loaded_items_survive_the_next_batch(tmp_path, photos):
    shape = ("n", 3, 32, 32)
    handler = build(onnx_file(tmp_path / "m.onnx", [], [tensor("x", shape)], [tensor("x", shape)]), "raw", **PLAIN)
    first, second = handler.load(photos[0]), handler.load(photos[1])
    answers = [handler.predict([sample])[0]["x"] for sample in (first, second, first, second)]
    for answer in answers[::2]:
        np.testing.assert_allclose(answer.transpose(1, 2, 0), pixels(photos[0]) / 255, atol=1e-6)


def test_embedding_is_a_float32_vector(tmp_path, photos):
    ports = [tensor("x", ("n", 3, 32, 32), TensorProto.FLOAT16)], [tensor("y", ("n", 3, 1, 1), TensorProto.FLOAT16)]
    handler = build(onnx_file(tmp_path / "m.onnx", [node("GlobalAveragePool", "x", "y")], *ports), "embed", **PLAIN)
    (vector,) = results(handler, photos[0])
    assert (handler.suffix, vector.dtype, vector.shape) == (".npy", np.float32, (3,))
    np.testing.assert_allclose(vector, pixels(photos[0]).mean((0, 1)) / 255, atol=1e-3)


def test_preprocessing_is_never_guessed(model, photos):
    with pytest.raises(UsageError, match="-o preprocess=imagenet"):
        build(model).load(photos[0])
    with pytest.raises(UsageError, match="needs both -o mean and -o std"):
        build(model, size=32)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (None, {"preprocess": "imagenet"}, "takes images of 32 x 32, and would be given 224 x 224"),
        (None, STATED | {"mean": "0.1,0.2"}, "takes 3 channels"),
        (None, STATED | {"tile": 16}, "tile does not apply to the task classify"),
        (None, STATED | {"layout": "nhwc"}, "reads as 32 channels"),
        (None, STATED | {"precision": "fp16"}, "no option 'precision'"),
        ("classify", STATED | {"output": "z"}, "no output 'z'.\nIt has: y"),
        ("segment", STATED, "not scores for each pixel"),
        ("clasify", {}, "Did you mean 'classify'"),
    ],
)
def test_mismatch_stops_the_run_before_any_item(model, task, options, message):
    with pytest.raises(UsageError, match=message):
        build(model, task, **options)


def test_missing_or_damaged_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"m\.onnx could not be loaded: .*exist"):
        build(tmp_path / "m.onnx")
    onnx_classifier(tmp_path / "m.onnx", side_file=True)
    (tmp_path / "m.onnx.data").unlink()
    with pytest.raises(UsageError, match=r"m\.onnx\.data"):
        build(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_text("version https://git-lfs")
    with pytest.raises(UsageError, match=r"m\.onnx could not be loaded: Protobuf parsing failed"):
        build(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeffa\r\nb\r\nc\r\nd\r\ne\r\nf\r\né\r\n".encode("utf-16-le")),
        ("labels.json", '["a", "b", "c", "d", "e", "f", "é"]'.encode()),
        ("labels.json", '{"6": "é", "0": "a", "1": "b", "2": "c", "3": "d", "4": "e", "5": "f"}'.encode()),
    ],
)
def test_labels_come_from_a_file(tmp_path, model, photos, name, content):
    (tmp_path / name).write_bytes(content)
    (result,) = results(build(model, **STATED, labels=tmp_path / name, top_k=100), photos[0])
    assert {each["index"]: each["label"] for each in result["predictions"]} == dict(enumerate("abcdefé"))


@pytest.mark.parametrize(("text", "message"), [("a\nb\n", "7 classes, and there are 2"), ("a\n\nb", "Line 2 .* blank")])
def test_labels_that_cannot_line_up_are_refused(tmp_path, model, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        build(model, **STATED, labels=tmp_path / "labels.txt")


def test_imagenet_names_need_imagenet_preprocessing_but_not_torch(tmp_path, photos):
    path = onnx_classifier(tmp_path / "m.onnx", ("n", 3, "h", "w"), classes=1000)
    best = results(build(path, **STATED), photos[0])[0]["predictions"][0]
    assert best["label"] == str(best["index"])
    script = (
        "import sys; from shardrun.models import base; from shardrun.models.onnx import load;"
        "handler = load.build(sys.argv[1], None, {'preprocess': 'imagenet'}, base.Placement());"
        "print(handler.labels[281], {'torch', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "tabby set()\n"


def test_single_score_needs_its_activation_stated(tmp_path):
    path, item = identity(tmp_path / "m.onnx", ("n", 1)), array_file(tmp_path / "a.npy", [2.0])
    with pytest.raises(UsageError, match="activation=sigmoid"):
        results(build(path), item)
    assert_classified_as(results(build(path, activation="sigmoid"), item)[0], np.array([0.880797]))
    assert_classified_as(results(build(path, activation="none"), item)[0], np.array([2.0]))


def test_nan_scores_fail_the_item(tmp_path):
    with pytest.raises(ItemError, match="NaN"):
        results(build(identity(tmp_path / "m.onnx", ("n", 2))), array_file(tmp_path / "a.npy", [1, np.nan]))


def test_image_options_reach_the_decoder(tmp_path):
    path, photo = identity(tmp_path / "m.onnx", ("n", 3, 32, 32)), picture(tmp_path / "a.jpg", 600, 800)
    exact, fast = (build(path, "raw", **STATED, fast_decode=flag).load(photo) for flag in (False, True))
    assert (exact.image_size, fast.image_size) == ((600, 800), (75, 100))
    assert abs(exact.arrays[0].astype(int) - fast.arrays[0]).mean() < 2
    with pytest.raises(ItemError, match="limit of 1,000 pixels"):
        build(path, "raw", **STATED, max_pixels=1000).load(photo)
    Image.fromarray(np.full((32, 32), 2, np.float32)).save(tmp_path / "a.tif")
    assert (build(path, "raw", **STATED, value_range="0,10").load(Item(tmp_path / "a.tif")).arrays[0] == 51).all()


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 3, 32, 32)])
def test_array_is_fed_as_it_is(tmp_path, model, shape):
    array = np.random.default_rng(0).normal(0, 5, shape)
    (result,) = results(build(model, **STATED), array_file(tmp_path / "a.npy", array))
    assert_classified_as(result, softmax(array.reshape(3, -1).mean(1) @ class_weights()))


def test_array_never_shares_a_batch_with_an_image(tmp_path, photos):
    handler = build(onnx_classifier(tmp_path / "m.onnx", ("n", 32, 32, 3), TensorProto.UINT8))
    array = array_file(tmp_path / "a.npy", pixels(photos[0]))
    assert handler.load(photos[0]).shape == handler.load(photos[1]).shape != handler.load(array).shape


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((32, 32, 3)), "holds 32 x 32 x 3, .* takes 3 x 32 x 32"),
        (np.zeros((3, 32, 32), np.uint8), "holds uint8 values"),
        (np.array([{}]), "never unpickled"),
    ],
)
def test_unfit_array_fails_by_name(tmp_path, model, array, message):
    with pytest.raises(ItemError, match=rf"a\.npy .*{message}"):
        build(model).load(array_file(tmp_path / "a.npy", array))


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_cut_off_array_fails_by_name(tmp_path, model, kept):
    for item in (array_file(tmp_path / "a.npy", np.zeros(99)), array_file(tmp_path / "a.npz", x=np.zeros(99))):
        item.path.write_bytes(item.read_bytes()[:kept])
        with pytest.raises(ItemError, match=item.name):
            build(model).load(item)


def test_several_inputs_and_outputs_go_by_name(tmp_path):
    ports = [tensor(name, ("n", "k"), TensorProto.INT32) for name in ("a", "b", "sum", "difference")]
    nodes = [node("Add", "a b", "sum"), node("Sub", "a b", "difference")]
    handler = build(onnx_file(tmp_path / "m.onnx", nodes, ports[:2], ports[2:]))
    assert (handler.task, handler.suffix, handler.include) == ("raw", ".npz", ("*.npy", "*.npz"))
    items = [array_file(tmp_path / f"{n}.npz", b=[1, 2], a=[n, 10]) for n in (5, 6)]
    assert [{name: array.tolist() for name, array in result.items()} for result in results(handler, *items)] == [
        {"sum": [6, 12], "difference": [4, 8]},
        {"sum": [7, 12], "difference": [5, 8]},
    ]
    (whole,) = results(handler, array_file(tmp_path / "w.npz", a=[[1], [2]], b=[[10], [20]]))
    assert whole["sum"].tolist() == [[11], [22]]
    with pytest.raises(ItemError, match=r"takes a, b, and x\.npz holds a, c"):
        handler.load(array_file(tmp_path / "x.npz", a=[1], c=[1]))
    with pytest.raises(ItemError, match="takes int32"):
        handler.load(array_file(tmp_path / "x.npz", a=[2**40], b=[1]))


def test_output_without_a_batch_axis_is_not_shared_among_items(tmp_path):
    nodes = [node("NonZero", "x", "where"), node("Transpose", "where", "found")]
    ports = [tensor("x", ("n", 4))], [tensor("found", ("k", 2), TensorProto.INT64)]
    handler = build(onnx_file(tmp_path / "m.onnx", nodes, *ports))
    items = [array_file(tmp_path / f"{n}.npy", row) for n, row in enumerate(([0, 1.0, 0, 0], [1.0, 0, 0, 1.0]))]
    assert [result["found"].tolist() for result in results(handler, *items)] == [[[0, 1]], [[0, 0], [0, 3]]]


def test_running_out_of_memory_reaches_the_worker(tmp_path):
    ports = [tensor("x", ("n", 1))], [tensor("y", ("n", "k"))]
    path = onnx_file(tmp_path / "m.onnx", [node("Expand", "x huge", "y")], *ports, huge=np.array([1, 2**46]))
    with pytest.raises(Exception, match="allocate") as caught:
        results(build(path, "raw"), array_file(tmp_path / "a.npy", [1.0]))
    assert faults.is_out_of_memory(caught.value)


def test_session_keeps_to_its_threads_and_memory(model):
    settings = onnx_runtime.open_session(model, Placement(threads=2))[0].get_session_options()
    assert settings.intra_op_num_threads == 2
    assert settings.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert onnx_runtime.cuda_settings(Placement("cuda:0", memory_bytes=2**30))["gpu_mem_limit"] == str(2**30)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without a GPU")
def test_fallback_to_the_cpu_is_an_error(model, capfd):
    with pytest.raises(UsageError, match=r"cannot use the GPU: .*\n.*--gpus none"):
        onnx_model.build(model, None, {}, Placement("cuda:0"))
    assert capfd.readouterr().err == ""


def test_cpu_wheel_on_a_gpu_names_the_fix(model, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UsageError, match=r"force-reinstall onnxruntime-gpu.*--gpus none"):
        onnx_model.build(model, None, {}, Placement("cuda:0"))


def test_a_broken_gpu_is_not_blamed_on_the_installation(model, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA failure 214: uncorrectable ECC error encountered")

    monkeypatch.setattr("onnxruntime.InferenceSession", fail)
    with pytest.raises(RuntimeError, match="ECC"):
        build(model, "raw")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a builder whose models take the GPU's paths on the CPU's provider, and a record of their runs."""
    runs, real_open, real_run = [], onnx_runtime.open_session, onnx_runtime.run

    def run(session, outputs, feed, shrink):
        (value,) = feed.values()
        is_array = isinstance(value, np.ndarray)
        runs.append((len(value) if is_array else value.shape()[0], "host" if is_array else "device", shrink))
        return real_run(session, outputs, feed, shrink)

    monkeypatch.setattr(onnx_runtime, "open_session", lambda path, _: real_open(path, Placement()))
    monkeypatch.setattr(onnx_runtime, "run", run)
    monkeypatch.setattr(fast_paths, "_timed_gain", lambda *_: 2.0)
    return lambda path, **options: onnx_model.build(str(path), "raw", STATED | options, Placement("cuda:0")), runs


@pytest.mark.parametrize("shape", [("n", 3, 32, 32), ("n", 32, 32, 3), (4, 3, 32, 32)])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_on_a_gpu_pixels_are_normalised_there(tmp_path, photos, as_on_a_gpu, shape, kind):
    path, (on_gpu, runs) = onnx_classifier(tmp_path / "m.onnx", shape, kind), as_on_a_gpu
    expected = [each["y"] for each in results(build(path, "raw", **STATED), *photos)]
    handler = on_gpu(path)
    assert handler.fast_paths == ["normalising on the GPU"]
    np.testing.assert_allclose([each["y"] for each in results(handler, *photos)], expected, atol=2e-3)
    assert runs[-1][1] == "device"
    assert on_gpu(path, fast_paths=False).fast_paths == []


def test_on_a_gpu_a_short_batch_is_padded_to_a_planned_size_until_memory_runs_out(model, photos, as_on_a_gpu):
    on_gpu, runs = as_on_a_gpu
    handler = on_gpu(model, fast_paths=False)
    sample = handler.load(photos[0])
    runs.clear()
    assert [len(handler.predict([sample] * count)) for count in (8, 5, 1, 6, 6)] == [8, 5, 1, 6, 6]
    handler.free_memory()
    assert [len(handler.predict([sample] * count)) for count in (4, 3)] == [4, 3]
    assert [count for count, *_ in runs] == [8, 8, 1, 8, 6, 4, 4]
    assert [shrink for *_, shrink in runs] == [False] * 5 + [True, False]
