"""Each option, given to each runtime and task, either changes what the handler does or is refused as it loads."""

import contextlib
import hashlib
import json

import numpy as np
import pytest
import timm
import torch
import transformers
from onnx import TensorProto
from PIL import Image

from shardrun import Item
from shardrun.errors import ShardrunError, UsageError
from shardrun.models.base import Placement
from shardrun.models.hf import load as hf_load
from shardrun.models.hf import tasks as hf_tasks
from shardrun.models.onnx import load as onnx_load
from shardrun.models.options import Options
from shardrun.models.registry import RUNTIMES
from shardrun.models.timm import load as timm_load
from shardrun.models.torch import load as torch_load
from shardrun.models.vision import assemble
from tests.models.hf.support import (
    SMALL,
    WORDS,
    save_small,
    save_small_bert,
    save_small_clip,
    save_small_depth,
    tone,
    write_json,
    write_wav,
)
from tests.models.timm.support import save_tiny_resnet
from tests.models.vision_files import array_file, node, onnx_file, picture, tensor

pytestmark = pytest.mark.filterwarnings("ignore")

# A value for each option that is no model's default.
VALUES = {
    "activation": "sigmoid",
    "aggregation_strategy": "simple",
    "candidate_labels": "a,film,bad",
    "chat": False,
    "checkpoint": "one.pth",
    "checkpoint_key": "state_dict",
    "chunk": 9,
    "column": "second",
    "compile": True,
    "crop_mode": "border",
    "crop_pct": 0.5,
    "do_sample": True,
    "encoding": "utf-16-le",
    "fast_decode": True,
    "hypothesis_template": "good {}",
    "interpolation": "nearest",
    "labels": "labels.txt",
    "language": "de",
    "layout": "nhwc",
    "max_length": 5,
    "max_new_tokens": 2,
    "max_pixels": 10,
    "mean": 0.9,
    "multi_label": True,
    "normalize": True,
    "num_beams": 3,
    "output": "second",
    "overlap": 0,
    "pad_to": 7,
    "pooling": "cls",
    "precision": "bf16",
    "preprocess": "imagenet",
    "pretrained": False,
    "prompt": "query ",
    "size": 64,
    "std": 0.05,
    "threshold": 0.9,
    "tile": 32,
    "timestamps": True,
    "translate": True,
    "top_k": 1,
    "value_range": "0,30000",
}
SAME_RESULTS = {"fast_paths", "trust_remote_code"}
NEEDS = {"overlap": {"tile": 32}, "checkpoint_key": {"checkpoint": "two.pth"}}

PIXELS = "max_pixels value_range"
RESIZING = f"{PIXELS} preprocess size mean std crop_pct crop_mode interpolation fast_decode"
TILES = f"{PIXELS} size mean std pad_to tile overlap"
CLASSES, TORCH = "top_k labels activation", "precision compile"
TIMM = f"{RESIZING} {TORCH} checkpoint checkpoint_key pretrained"
TEXT, IMAGE = f"{TORCH} chunk column encoding max_length", f"{TORCH} {PIXELS}"
SIZED, PRESET = {"size": 32, "mean": 0.5, "std": 0.5}, {"preprocess": "imagenet"}

# The model, the task, the options that it needs, and the options that take effect. All others must be refused.
CASES = [
    ("timm", "classify", {}, f"{TIMM} {CLASSES}"),
    ("scores.onnx", "classify", SIZED, f"{RESIZING} {CLASSES} output"),
    ("scores.onnx", "embed", SIZED, f"{RESIZING} output"),
    ("scores.onnx", "raw", SIZED, f"{RESIZING} output"),
    ("grid.onnx", "segment", PRESET, f"{TILES} output"),
    ("chosen.onnx", "segment", PRESET | {"size": 80}, f"{TILES} interpolation"),
    ("rows.onnx", "classify", {}, CLASSES),
    ("rows.onnx", "raw", {}, ""),
    ("scores.pt", "classify", SIZED, f"{RESIZING} {CLASSES} output precision"),
    ("grid.pt", "segment", PRESET | {"size": 80}, f"{TILES} interpolation output precision"),
    ("half.pt", "embed", SIZED, f"{RESIZING} output"),
    ("scores.pt2", "classify", SIZED, TORCH),
    ("BertForSequenceClassification", "text-classification", {}, f"{TEXT} top_k"),
    ("BertModel", "feature-extraction", {}, f"{TEXT} pooling normalize prompt"),
    ("BertForTokenClassification", "token-classification", {}, f"{TEXT} aggregation_strategy"),
    ("BertForMaskedLM", "fill-mask", {}, f"{TEXT} top_k"),
    (
        "BertForSequenceClassification",
        "zero-shot-classification",
        {"candidate_labels": "good,bad", "hypothesis_template": "{}"},
        f"{TEXT} candidate_labels hypothesis_template multi_label",
    ),
    ("gpt", "text-generation", {"max_new_tokens": 8}, f"{TEXT} chat do_sample max_new_tokens num_beams prompt"),
    ("vit", "image-classification", {}, f"{IMAGE} top_k"),
    ("clip", "image-feature-extraction", {}, f"{IMAGE} normalize"),
    ("labeller", "feature-extraction", {}, f"{TEXT} normalize"),
    (
        "labeller",
        "zero-shot-image-classification",
        {"candidate_labels": "good,bad"},
        f"{IMAGE} candidate_labels hypothesis_template top_k",
    ),
    ("depth", "depth-estimation", {}, IMAGE),
    ("yolos", "object-detection", {"threshold": 0.3}, f"{IMAGE} threshold"),
    ("segformer", "image-segmentation", {}, IMAGE),
    ("Wav2Vec2ForSequenceClassification", "audio-classification", {}, f"{TORCH} top_k"),
    ("Wav2Vec2ForCTC", "automatic-speech-recognition", {}, f"{TORCH} timestamps"),
]


class Net(torch.nn.Module):
    def __init__(self, pooled):
        super().__init__()
        self.conv, self.pooled = torch.nn.Conv2d(3, 9, 5, padding=2), pooled

    def forward(self, x):
        y = self.conv(x).relu().mean((2, 3)) if self.pooled else self.conv(x)
        return {"first": y, "second": -y}


def save_vision_files(folder):
    """The layout is read from these models, so the one that `VALUES` gives does not fit them."""
    images, weights = [tensor("x", ("n", 3, "h", "w"))], np.random.default_rng(0).normal(size=(9, 3, 5, 5)).astype("f4")
    conv, negate = node("Conv", "x w", "grid", pads=[2] * 4), node("Neg", "first", "second")
    pool = [node("Relu", "grid", "high"), node("ReduceMean", "high", "first", axes=[2, 3], keepdims=0)]
    for name, nodes, shape in (("scores", pool, ()), ("grid", [node("Identity", "grid", "first")], ("h", "w"))):
        outputs = [tensor(port, ("n", 9, *shape)) for port in ("first", "second")]
        onnx_file(folder / f"{name}.onnx", [conv, *nodes, negate], images, outputs, w=weights)
    chosen = [tensor("y", ("n", 1, "h", "w"), TensorProto.INT64)]
    onnx_file(folder / "chosen.onnx", [conv, node("ArgMax", "grid", "y", axis=1)], images, chosen, w=weights)
    onnx_file(folder / "rows.onnx", [node("Neg", "x", "y")], [tensor("x", ("n", 9))], [tensor("y", ("n", 9))])
    example = torch.zeros(2, 3, 32, 32)
    for name, net in {"scores": Net(True), "grid": Net(False), "half": Net(True).half()}.items():
        torch.jit.trace(net.eval(), example.to(net.conv.weight.dtype), strict=False).save(folder / f"{name}.pt")
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    torch.export.save(torch.export.export(Net(True).eval(), (example,), dynamic_shapes=(free,)), folder / "scores.pt2")
    name = save_tiny_resnet(folder / "timm")
    one, two = (timm.create_model(name) for _ in range(2))
    torch.save(one.state_dict(), folder / "one.pth")
    torch.save({"state_dict": one.state_dict(), "state_dict_ema": two.state_dict()}, folder / "two.pth")


def save_transformers(folder):
    for head in ("ForSequenceClassification", "Model", "ForTokenClassification", "ForMaskedLM"):
        save_small_bert(folder / f"Bert{head}", f"Bert{head}", num_labels=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "BertModel")
    tokenizer.chat_template = "user {{ messages[0].content }} bot"
    save_small(folder / "gpt", "GPT2LMHeadModel", **SMALL, vocab_size=len(WORDS), n_positions=64)
    tokenizer.save_pretrained(folder / "gpt")
    save_small_clip(folder / "labeller")
    save_small_depth(folder / "depth")
    square, halves = {"height": 32, "width": 32}, {"text_config": SMALL, "vision_config": SMALL | {"image_size": 32}}
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    for name, architecture, config, processor, sizes in (
        ("vit", "ViTForImageClassification", SMALL | {"image_size": 32}, "ViT", {"size": square}),
        ("clip", "CLIPModel", halves, "CLIP", {"size": square, "crop_size": square}),
        ("yolos", "YolosForObjectDetection", SMALL | {"image_size": [32, 32]}, "Yolos", {"size": square}),
        ("segformer", "SegformerForSemanticSegmentation", stages, "Segformer", {"size": square}),
    ):
        save_small(folder / name, architecture, **config, num_labels=5)
        getattr(transformers, f"{processor}ImageProcessor")(**sizes).save_pretrained(folder / name)
    layers = {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (10, 8), "num_conv_pos_embeddings": 16}
    for name in ("Wav2Vec2ForSequenceClassification", "Wav2Vec2ForCTC"):
        save_small(folder / name, name, **SMALL, **layers, vocab_size=6)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder / name)
    write_json(folder / name / "vocab.json", {key: at for at, key in enumerate(["<pad>", "<unk>", *"|abc"])})
    transformers.Wav2Vec2CTCTokenizer(folder / name / "vocab.json").save_pretrained(folder / name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    save_vision_files(folder)
    save_transformers(folder)
    picture(folder / "a.jpg", 130, 160)
    Image.fromarray(np.arange(60 * 80, dtype=np.uint16).reshape(60, 80) * 13).save(folder / "deep.png")
    array_file(folder / "a.npy", np.array([1, 3, 2, -4, 0, 5, 6, 7, 8], "f4"))
    write_wav(folder / "a.wav", tone(0.5, 16000), 16000)
    (folder / "a.txt").write_text("a [MASK] good film bad bad a")
    (folder / "labels.txt").write_text("\n".join("rstuvwxyz"))
    return folder


@pytest.fixture
def compiled_calls(monkeypatch):
    """Compiling takes a minute, so this notes the calls of what would have been compiled."""
    calls = []

    def compile(function, **_):
        return lambda *args, **kwargs: calls.append(function) or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", compile)
    return calls


def build(model, task, options):
    loader = onnx_load if ".onnx" in model else torch_load if ".pt" in model else hf_load
    loader, model = (timm_load, "local-dir:timm") if model == "timm" else (loader, model)
    return loader.build(model, task, options | {"fast_paths": False}, Placement())


def behaviour(handler, compiled_calls):
    """The result or the error for each input, the passes through the model, and whether compiled code ran."""
    inputs = [Item(name) for name in ("a.jpg", "deep.png", "a.wav", "a.txt") if f"*{name[-4:]}" in handler.include]
    inputs += [{"first": "a [MASK]", "second": "[MASK] film"}] * ("*.txt" in handler.include)
    seen = [[line for line, _ in handler.cutter.cut("a good film " * 9, "a")]] if handler.cutter else []
    compiled_calls.clear()
    if hasattr(handler, "model"):
        handler.model.register_forward_hook(lambda _, __, out: seen.append((str(out[0].dtype), tuple(out[0].shape))))
    else:
        launch = handler.network.launch
        handler.network.launch = lambda batch, reduce: seen.append(batch[0].arrays[0].shape) or launch(batch, reduce)
    for item in inputs or [Item("a.npy")]:
        torch.manual_seed(0)
        try:
            seen.append(handler.predict([handler.load(item)]))
        except ShardrunError as error:
            seen.append(str(error))
    return json.dumps(seen, default=lambda value: hashlib.sha1(value.tobytes()).hexdigest()), bool(compiled_calls)


@pytest.fixture
def declared(monkeypatch):
    """The options that the models built so far know by name. `Options` itself refuses any other."""
    keys, check = set(), Options.__init__

    def note(self, values, known, owner):
        keys.update(known := list(known))
        check(self, values, known, owner)

    monkeypatch.setattr(Options, "__init__", note)
    return keys


@pytest.mark.parametrize(("model", "task", "needed", "expected"), CASES, ids=[f"{case[0]} {case[1]}" for case in CASES])
def test_each_option_is_applied_or_refused(
    folder, monkeypatch, compiled_calls, declared, model, task, needed, expected
):
    monkeypatch.chdir(folder)
    handler, applied = build(model, task, needed), set()
    plain = behaviour(handler, compiled_calls)
    assert plain == behaviour(build(model, task, needed), compiled_calls)
    if "column" not in expected:
        with pytest.raises(UsageError, match="--split"):
            handler.load({"first": "a row of a table"})
    if model.endswith(".pt2"):  # it is slow to load, and its other options are read by the same code as a .pt's
        declared &= set(TORCH.split())
    for key in sorted(declared - SAME_RESULTS):
        with contextlib.suppress(UsageError):
            others = needed | NEEDS.get(key, {})
            handler = build(model, task, others | {key: VALUES[key]})
            without = behaviour(build(model, task, others), compiled_calls) if key in NEEDS else plain
            if needed.get(key) != VALUES[key]:
                assert behaviour(handler, compiled_calls) != without, f"-o {key} is ignored"
                applied.add(key)
    assert applied == set(expected.split())


def test_the_cases_cover_every_runtime_and_task():
    assert {case[1] for case in CASES} == {*assemble.TASKS, *(task.name for task in hf_tasks.TASKS)}
    assert set(RUNTIMES) == {"timm", "hf", "onnx", "torch", "llm"}  # tests/scenarios/test_llm.py has the last


@pytest.mark.parametrize("model", ["timm", "scores.onnx", "grid.pt", "BertForMaskedLM", "vit", "Wav2Vec2ForCTC"])
def test_each_task_is_performed_or_refused(folder, monkeypatch, model):
    monkeypatch.chdir(folder)
    needed = next(case[2] for case in CASES if case[0] == model)
    names = {name: name for name in (*assemble.TASKS, "nonsense")}
    names |= {task.name: task.built_in or task.name for task in hf_tasks.TASKS}
    performed = []
    for asked, name in names.items():
        with contextlib.suppress(UsageError):
            performed.append((build(model, asked, needed).task, name))
    assert performed
    assert all(task == name for task, name in performed)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("rows.onnx", {"layout": "nhwc"}, "-o layout has no effect on rows.onnx"),
        ("scores.onnx", {"max_pixels": 9}, "does not say how they are prepared"),
        ("half.pt", SIZED | {"precision": "fp32"}, "saved in float16"),
        ("timm", {"checkpoint": "one.pth", "pretrained": True}, "the checkpoint has the weights"),
        ("timm", {"checkpoint_key": "model"}, "without -o checkpoint"),
    ],
)
def test_a_refusal_says_why(folder, monkeypatch, model, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(UsageError, match=message):
        build(model, None, options)
