"""Tasks, options and refusals of `hf:` models, on small models saved by the tests."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from shardrun import Item
from shardrun.errors import ItemError, UsageError
from shardrun.formats.encode import encode
from shardrun.inputs.decode.audio import read_audio
from shardrun.models.base import Placement
from shardrun.models.hf import files as hf_files
from shardrun.models.hf import load as hf_model
from tests.models.hf.support import (
    SMALL,
    WORDS,
    build,
    build_plain,
    library,
    run,
    save_photos,
    save_small,
    save_small_bert,
    tone,
    write_json,
    write_wav,
)

TEXTS = ["a good film", "bad", "a bad bad bad film a"]


@pytest.fixture
def photos(tmp_path):
    return save_photos(tmp_path)


def scores(predictions):
    return {one["label"]: float(one["score"]) for one in predictions}


def assert_classifies_alike(results, expected):
    assert [scores(one["predictions"]) for one in results] == [pytest.approx(scores(one), abs=1e-4) for one in expected]


@pytest.mark.parametrize(
    "config",
    [{}, {"num_labels": 1}, {"problem_type": "multi_label_classification"}, {"problem_type": "regression"}],
)
def test_scores_follow_the_kind_of_problem(tmp_path, config):
    folder = save_small_bert(tmp_path, **config)
    expected = library("text-classification", folder)(TEXTS, top_k=None)
    assert_classifies_alike(run(build_plain(folder) if config else build(folder), TEXTS), expected)


def test_a_batch_is_one_call_of_the_model_and_can_be_tried_again(bert):
    handler = build(bert, top_k=1)
    sizes = []
    handler.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    batch = [handler.load(text) for text in TEXTS]
    assert handler.predict(batch) == handler.predict(batch)
    assert sizes == [3, 3]
    assert len(handler.predict(batch)[0]["predictions"]) == 1


def test_long_text_is_cut_with_a_notice_even_if_the_tokenizer_states_no_limit(bert, caplog):
    handler = build(bert)
    whole = run(handler, ["good " * 14])
    assert not caplog.records
    assert run(handler, ["good " * 14 + "bad " * 100_000]) == whole
    (record,) = caplog.records
    assert record.once
    assert "16 tokens" in record.getMessage()


def test_files_and_rows_are_the_same_text(bert, tmp_path):
    (tmp_path / "a.txt").write_bytes("a good film\r\n".encode("utf-16"))
    items = ["a good film", Item(tmp_path / "a.txt"), {"id": "1", " Review": "a good film"}]
    handler = build(bert, column="review")
    tokens = handler.reader.tokenise([handler.load(item) for item in items])
    assert [each["input_ids"] for each in tokens] == [[2, 5, 6, 8, 3]] * 3


def test_a_missing_or_unstated_column_lists_the_columns(bert):
    with pytest.raises(UsageError, match=r"(?s)-o column=NAME.*'id', 'text'"):
        build(bert).load({"id": "1", "text": "good"})
    with pytest.raises(ItemError, match=r"(?s)Did you mean 'text'.*'id', 'text'"):
        build(bert, column="txet").load({"id": "1", "text": "good"})


def test_a_cell_that_is_missing_or_is_not_text_is_an_error_for_its_row(bert):
    handler = build(bert)
    causes = [(None, "null"), (float("nan"), "NaN"), (float("-inf"), "-Infinity"), (True, "true"), (b"a", "bytes")]
    causes += [(["a"], "list"), ({"a": "b"}, "dict"), ("", "empty"), (" \t", "empty"), ("a\ud83d", r"\\ud83d")]
    for cell, cause in causes:
        with pytest.raises(ItemError, match=f"^This row.*{cause}"):
            handler.load({"text": cell})
    for row in ({}, None, float("nan"), ["a"], "\udcff"):
        with pytest.raises(ItemError, match=r"^This row"):
            handler.load(row)
    assert [handler.reader.read({"text": cell})[0] for cell in ("nan", 1984, 1.5, "😀")] == ["nan", "1984", "1.5", "😀"]


def test_precision_is_float32_unless_asked_however_the_weights_were_saved(tmp_path):
    folder = save_small_bert(tmp_path / "full")
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).half().save_pretrained(folder)
    full, config = build_plain(folder), build_plain(folder, precision="bf16")
    assert (full.model.dtype, config.model.dtype) == (torch.float32, torch.bfloat16)
    assert config.runtime.endswith("bfloat16")
    expected = scores(run(full, TEXTS)[0]["predictions"])
    assert scores(run(config, TEXTS)[0]["predictions"]) == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_answers(bert):
    expected = [one["predictions"] for one in run(build(bert), TEXTS)]
    assert_classifies_alike(run(build(bert, compile=True), TEXTS), expected)


def declare(folder, pooling, *more):
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more)]
    write_json(folder / "modules.json", [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in steps])
    write_json(folder / "1_Pooling/config.json", pooling)


def token_vectors(folder, text):
    return torch.tensor(library("feature-extraction", folder)(text)[0])


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda tokens: tokens[0]),
        ({"pooling_mode_max_tokens": True}, lambda tokens: tokens.amax(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda tokens: tokens.sum(0) / 3**0.5),
        ({"pooling_mode_weightedmean_tokens": True}, lambda tokens: torch.tensor([1.0, 2, 3]) @ tokens / 6),
        ({"pooling_mode": "lasttoken"}, lambda tokens: tokens[-1]),
        ({"pooling_mode": ["cls", "mean"]}, lambda tokens: torch.cat([tokens[0], tokens.mean(0)])),
    ],
)
def test_embedding_uses_the_declared_pooling_and_ignores_padding(tmp_path, pooling, pool):
    declare(save_small_bert(tmp_path, "BertForMaskedLM"), pooling)
    np.testing.assert_allclose(run(build_plain(tmp_path), TEXTS)[1], pool(token_vectors(tmp_path, "bad")), atol=1e-4)


def test_embedding_applies_the_declared_prompt_and_dense_layer(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": False}
    declare(save_small_bert(tmp_path, "BertModel"), pooling, "Dense", "Normalize")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"q": "query "}, "default_prompt_name": "q"})
    write_json(tmp_path / "2_Dense/config.json", {"in_features": 16, "out_features": 4, "bias": False})
    weight = torch.randn(4, 16) / 4
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    expected = torch.tanh(weight @ token_vectors(tmp_path, "query bad")[2:].mean(0))
    np.testing.assert_allclose(run(build_plain(tmp_path), TEXTS)[1], expected / expected.norm(), atol=1e-4)


def test_undeclared_pooling_is_the_mean_with_a_notice(bert, caplog):
    vector = run(build(bert, "embed"), TEXTS)[1]
    assert "declares no pooling" in caplog.text
    np.testing.assert_allclose(vector, token_vectors(bert, "bad").mean(0), atol=1e-4)


def test_an_image_classifier_embeds_without_a_random_pooler(tmp_path, photos):
    folder = save_small(tmp_path / "vit", "ViTForImageClassification", **SMALL, image_size=32)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    paths = [str(photo.path) for photo in photos]
    assert_classifies_alike(run(build(folder), photos), library("image-classification", folder)(paths))
    tokens = np.array(library("image-feature-extraction", folder)(paths))
    np.testing.assert_allclose(run(build(folder, "embed"), photos), tokens[:, 0, 0], atol=1e-4)


def test_clip_embeds_images_in_its_shared_space(tmp_path, photos):
    halves = {"text_config": SMALL, "vision_config": {**SMALL, "image_size": 32}}
    folder = save_small(tmp_path / "clip", "CLIPModel", **halves, projection_dim=6)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(folder)
    inputs = processor([Image.open(photo.path) for photo in photos], return_tensors="pt")
    expected = transformers.CLIPModel.from_pretrained(folder)(torch.tensor([[1]]), **inputs).image_embeds.detach()
    np.testing.assert_allclose(run(build(folder, normalize=True), photos), expected, atol=1e-4)


def test_segmentation_is_a_class_map_of_each_inputs_size(tmp_path, photos):
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    folder = save_small(tmp_path / "segformer", "SegformerForSemanticSegmentation", **sizes, num_labels=5)
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
    handler = build(folder)
    for photo, classes in zip(photos, run(handler, photos), strict=True):
        assert encode(classes, handler.suffix).startswith(b"\x89PNG")
        for region in library("image-segmentation", folder)(str(photo.path)):
            assert np.mean((classes == int(region["label"][-1])) == (np.array(region["mask"]) > 0)) > 0.99


@pytest.mark.parametrize("masked", [False, True])
def test_sounds_of_different_lengths_are_classified_as_each_is_alone(tmp_path, masked):
    layers = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    norm = "layer" if masked else "group"
    folder = save_small(
        tmp_path / "net", "Wav2Vec2ForSequenceClassification", **SMALL, **layers, feat_extract_norm=norm
    )
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    items = [write_wav(tmp_path / f"{seconds}.wav", tone(seconds, 44100), 44100) for seconds in (0.6, 0.9)]
    handler = build(folder)
    assert (handler.load(items[0]).shape == handler.load(items[1]).shape) == masked
    pipe = library("audio-classification", folder)
    assert_classifies_alike(run(handler, items), [pipe(read_audio(item, 16000)) for item in items])


def cut_off(handler, items):
    loaded = [handler.load(item) for item in items]
    for each in loaded:
        handler.predict([each])
    return [each.is_cut_off for each in loaded]


def test_a_classifier_that_hears_only_the_start_says_so(tmp_path, caplog):
    folder = save_small(tmp_path / "ast", "ASTForAudioClassification", **SMALL, max_length=100)
    transformers.ASTFeatureExtractor(max_length=100).save_pretrained(folder)
    short, long = (
        write_wav(tmp_path / f"{name}.wav", tone(at, 16000), 16000) for name, at in (("short", 0.5), ("long", 2))
    )
    assert cut_off(build(folder), [short, long]) == [False, True]
    assert "long.wav is longer than the 1 s" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "task", "options"),
    [
        ("BertForMaskedLM", "fill-mask", {}),
        ("BertForTokenClassification", "token-classification", {}),
        ("BertForSequenceClassification", "zero-shot-classification", {"candidate_labels": ["good", "bad"]}),
    ],
)
def test_other_text_pipelines_are_the_librarys(tmp_path, architecture, task, options):
    def rounded(results):
        return json.loads(encode(results, ".json"), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))

    texts = [f"[MASK] {text}" for text in TEXTS]
    handler = build(save_small_bert(tmp_path, architecture), **options)
    assert handler.task == task
    pipe = library(task, tmp_path)
    expected = [pipe(text, **options) for text in texts]
    for count in (1, 3):
        assert json.loads(encode(run(handler, texts[:count]), ".json")) == rounded(expected[:count])
    assert run(handler, ["[MASK] " + "good " * 100])[0]


def test_a_chat_model_keeps_its_template_when_the_text_is_cut(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_small_bert(tmp_path / "bert"))
    tokenizer.chat_template = "user {{ messages[0].content }} bot"
    folder = save_small(tmp_path / "gpt", "GPT2LMHeadModel", **SMALL, vocab_size=len(WORDS), n_positions=16)
    tokenizer.save_pretrained(folder)
    handler = build(folder, max_new_tokens=4)
    words = [WORDS[token] for token in handler.load("good " * 50).tensors["input_ids"]]
    assert words == ["user", *["good"] * 8, "bot"]
    assert run(handler, [*TEXTS, "good " * 50]) == [run(handler, [text])[0] for text in [*TEXTS, "good " * 50]]


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save_small_bert(tmp_path / "own", "BertModel")
    (folder / "own.py").write_text(
        f"from transformers import BertConfig, BertModel\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(BertConfig):\n    model_type = 'own'\n"
        "class OwnModel(BertModel):\n    config_class = OwnConfig\n"
    )
    own = {"architectures": ["OwnModel"], "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    write_json(folder / "config.json", {**hf_files.read_json(folder / "config.json"), **own, "model_type": "own"})
    with pytest.raises(UsageError, match="-o trust_remote_code=true"):
        build(folder)
    assert not (tmp_path / "ran").exists()
    assert run(build(folder, trust_remote_code=True), TEXTS)[0].shape == (16,)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("clasify", {}, "Did you mean 'classify'"),
        ("segment", {}, "cannot do segment.\nUse --task classify; or --task embed"),
        ("fill-mask", {}, "was not trained for fill-mask"),
        (None, {"topk": 1}, "Did you mean 'top_k'"),
        (None, {"precision": "int8"}, "fp32, fp16, bf16"),
        (None, {"max_length": 99}, "at most 16"),
        (None, {"encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_a_wrong_task_or_option_is_refused_with_the_fix(bert, task, options, message):
    with pytest.raises(UsageError, match=message):
        build(bert, task, **options)


def test_a_broken_folder_is_refused_with_the_cause(tmp_path):
    with pytest.raises(UsageError, match="neither a folder nor a name"):
        build(tmp_path / "missing")
    with pytest.raises(UsageError, match=r"needs config\.json"):
        build(tmp_path)
    save_small(tmp_path, "BertModel", **SMALL)
    with pytest.raises(UsageError, match="tokenizer"):
        build(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match="does not load"):
        build(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_an_unusable_gpu_is_never_a_silent_cpu_run(bert):
    with pytest.raises(UsageError, match="--gpus none"):
        hf_model.build(str(bert), None, {}, Placement(device="cuda:0"))


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"shardrun\[hf\]"):
        build("owner/name")


def test_one_format_of_the_weights_is_downloaded():
    small = ["config.json", "spiece.model", "1_Pooling/config.json", "model.safetensors.index.json"]
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    others = ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "onnx/config.json", "consolidated.safetensors"]
    assert hf_files._wanted("a/b", small + others + shards) == shards + small
    assert hf_files._wanted("a/b", ["config.json", *others]) == ["pytorch_model.bin", "config.json"]


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("XLNetForSequenceClassification", {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 16}),
        ("ConvBertForSequenceClassification", {**SMALL, "embedding_size": 16}),
    ],
)
def test_a_model_that_masks_cannot_hide_padding_from_gets_none(tmp_path, bert, architecture, config):
    save_small(tmp_path, architecture, vocab_size=len(WORDS), pad_token_id=0, **config)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path)
    expected = library("text-classification", tmp_path, top_k=None)(TEXTS)
    assert_classifies_alike(run(build_plain(tmp_path), TEXTS), expected)


def save_small_wav2vec(folder, architecture, norm, **config):
    layers = {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (10, 8), "num_conv_pos_embeddings": 16}
    save_small(folder, architecture, **SMALL, **layers, vocab_size=len(WORDS), feat_extract_norm=norm, **config)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(folder)
    return [write_wav(folder / f"{n}.wav", tone(n / 16000, 16000, n / 7), 16000) for n in (2100, 4000)]


def test_a_sound_model_that_normalises_over_time_gets_no_padding_though_it_takes_a_mask(tmp_path):
    sounds = save_small_wav2vec(tmp_path, "Wav2Vec2ForSequenceClassification", "group", problem_type="regression")
    handler = build(tmp_path)
    assert_classifies_alike(run(handler, sounds), [run(handler, [sound])[0]["predictions"] for sound in sounds])


def test_padding_is_not_transcribed(tmp_path):
    sounds = save_small_wav2vec(tmp_path, "Wav2Vec2ForCTC", "layer")
    write_json(tmp_path / "vocab.json", {letter: at for at, letter in enumerate(["<pad>", "<unk>", *"|ABCDEFGHI"])})
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    handler = build(tmp_path, timestamps=True)
    assert run(handler, sounds) == [run(handler, [sound])[0] for sound in sounds]


def test_generation_warns_of_a_column_in_its_prefix_and_marks_what_it_cut_off(tmp_path, caplog):
    folder = save_small(tmp_path / "gpt", "GPT2LMHeadModel", **SMALL, vocab_size=len(WORDS), n_positions=32)
    save_small_bert(tmp_path / "bert")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "bert").save_pretrained(folder)
    handler = build(folder, prompt="{title} ", max_new_tokens=3)
    assert "{title} is not filled in. --model llm:NAME" in caplog.text
    assert cut_off(handler, TEXTS) == [True] * 3
    handler.model.generation_config.eos_token_id = list(range(len(WORDS)))
    assert cut_off(handler, ["good", "good " * 40]) == [False, True]


@pytest.mark.parametrize("task", ["classify", "embed", "token-classification"])
def test_a_text_that_is_cut_to_fit_is_marked(tmp_path, task):
    architecture = "BertForTokenClassification" if task == "token-classification" else "BertForSequenceClassification"
    handler = build(save_small_bert(tmp_path, architecture), task, max_length=6)
    assert cut_off(handler, ["good " * 4, "good " * 5, "good" + " " * 600 + "film"]) == [False, True, True]
