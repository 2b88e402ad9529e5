"""Whatever a refusal advises must then work, for every kind of model."""

import re
import shlex
from functools import partial

import pytest
import transformers

from shardrun import ItemError, UsageError
from shardrun.models.hf import tasks
from tests.models.hf.support import (
    SMALL,
    WORDS,
    build_plain,
    run,
    save_photos,
    save_small,
    save_small_bert,
    save_small_clip,
    save_small_depth,
    tone,
    with_images,
    write_wav,
)


def text_model(architecture, **config):
    def save(folder):
        save_small(folder, architecture, vocab_size=len(WORDS), **config)
        transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)

    return save


def image_model(architecture, **config):
    return lambda folder: with_images(save_small(folder, architecture, **config))


def sound_model(folder):
    layers = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    save_small(folder, "Wav2Vec2ForSequenceClassification", **SMALL, **layers)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def bert_model(architecture="BertForSequenceClassification", **config):
    return partial(save_small_bert, architecture=architecture, **config)


VIT = {**SMALL, "image_size": 32}
ENDS_AT_ONCE = {"eos_token_id": list(range(len(WORDS)))}
T5 = {"d_model": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
KINDS = {
    "classifier": (bert_model(), "classify embed"),
    "cross-encoder": (
        bert_model(num_labels=1, sentence_transformers={"activation_fn": "torch.nn.Sigmoid"}),
        "classify embed",
    ),
    "nli": (bert_model(id2label={0: "neutral", 1: "entailment"}), "classify zero-shot-classification embed"),
    "masked": (bert_model("BertForMaskedLM"), "fill-mask embed"),
    "tagger": (bert_model("BertForTokenClassification"), "token-classification embed"),
    "answerer": (bert_model("BertForQuestionAnswering"), "embed"),
    "encoder": (bert_model("BertModel"), "embed"),
    "decoder": (text_model("GPT2LMHeadModel", **SMALL, **ENDS_AT_ONCE), "text-generation embed"),
    "translator": (text_model("T5ForConditionalGeneration", **T5, **ENDS_AT_ONCE), "text-generation embed"),
    "vit": (image_model("ViTForImageClassification", **VIT), "classify embed"),
    "pretraining": (image_model("ViTForMaskedImageModeling", **VIT), "embed"),
    "clip": (save_small_clip, "classify embed"),
    "half of clip": (partial(save_small_clip, architecture="CLIPForImageClassification"), "classify"),
    "depth": (save_small_depth, "depth-estimation"),
    "sound": (sound_model, "classify"),
}


def follow(folder, advice):
    """Do as one piece of advice says, on an item of the kind that the model then takes."""
    task, *words = shlex.split(advice)
    handler = build_plain(folder, task, **dict(word.split("=") for word in words if "=" in word))
    if "*.txt" in handler.include:
        item = {"FIRST": "good", "SECOND": "bad"} if "--split" in words else "a [MASK] film"
    else:
        item = (
            save_photos(folder)[0] if "*.png" in handler.include else write_wav(folder / "a.wav", tone(1, 8000), 8000)
        )
    assert len(run(handler, [item])[0]) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_every_task_that_a_refusal_advises_works(tmp_path, kind):
    save, expected = KINDS[kind]
    save(folder := tmp_path / "m")
    advised = set()
    for wanted in (None, "embedd", "clasify", *dict.fromkeys(task.title for task in tasks.TASKS)):
        try:
            build_plain(folder, wanted)
        except UsageError as error:
            advised |= set(re.findall(r"--task ([^;.]+)[;.]", str(error)))
            assert set(re.findall(r"Did you mean '(.+)'", str(error))) <= set(expected.split())
    assert {advice.split()[0] for advice in advised} == set(expected.split())
    for advice in advised:
        follow(folder, advice)


@pytest.mark.parametrize("kind", ["masked", "vit", "sound"])
def test_labels_for_a_model_that_takes_none_are_not_answered_with_another_task(tmp_path, kind):
    KINDS[kind][0](tmp_path)
    with pytest.raises(UsageError, match=r"cannot take -o candidate_labels, which is for NLI"):
        build_plain(tmp_path, candidate_labels="a,b")


def test_a_large_model_is_not_loaded_for_the_sake_of_advice(bert, monkeypatch):
    monkeypatch.setattr(tasks, "LARGEST", 0)
    monkeypatch.setattr(tasks, "_load", lambda *_: pytest.fail("it was loaded"))
    with pytest.raises(UsageError, match=r"Use --task classify; or write a handler\."):
        build_plain(bert, "segment")


def test_a_text_with_no_mask_is_told_of_a_task_that_takes_it(tmp_path):
    with pytest.raises(ItemError, match="use --task embed") as caught:
        build_plain(save_small_bert(tmp_path, "BertForMaskedLM")).load("a film")
    follow(tmp_path, re.findall(r"--task (\w+)", str(caught.value))[0])


def test_a_chat_model_that_sees_no_images_is_not_advised_for_captions(tmp_path):
    KINDS["decoder"][0](tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(UsageError, match="llm:HuggingFaceTB/SmolVLM"):
        build_plain(tmp_path, "caption")
