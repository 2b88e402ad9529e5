"""Published models give what the library gives on the same input."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
import transformers
from PIL import Image

from shardrun import Item
from shardrun.formats.encode import to_json
from shardrun.inputs.decode.audio import read_audio
from shardrun.models.hf import files as hf_files
from tests.models.hf.support import MINILM, SST2, STORY, build, library, needs_ffmpeg, run, speak, start_late

TEXTS = ["A wonderful, moving film.", "Dull.", "I wanted my money back after ten minutes.", "Très bien, café 🙂"]
LONG = "What a lovely day it was. " * 200
PHOTOS = [Path(skimage.data_dir, name) for name in ("chelsea.png", "astronaut.png", "coffee.png")]
CAN_SPEAK = shutil.which("espeak-ng") is not None


@pytest.fixture(scope="module")
def minilm():
    return build(MINILM)


@pytest.mark.slow
def test_sst2_classifies_a_padded_batch_as_the_library_does_one_by_one():
    sst2, texts = build(SST2), [*TEXTS, LONG]
    expected = library("text-classification", SST2)(texts, top_k=None, truncation=True)
    results = run(sst2, texts)
    assert (sst2.task, sst2.suffix, sst2.include, len(sst2.weights)) == ("classify", ".json", ("*.txt",), 64)
    assert results[0]["predictions"][0] == {"index": 1, "label": "POSITIVE", "score": pytest.approx(1, abs=0.01)}
    for result, wanted in zip(results, expected, strict=True):
        assert [(one["label"], one["score"]) for one in result["predictions"]] == [
            (one["label"], pytest.approx(one["score"], abs=1e-5)) for one in wanted
        ]


def test_many_threads_tokenize_short_and_long_texts_at_once(minilm):
    texts = [TEXTS[0], LONG] * 100
    with ThreadPoolExecutor(8) as pool:
        lengths = [len(one.tensors["input_ids"]) for one in pool.map(minilm.reader.load, texts)]
    assert lengths == [8, 256] * 100


def test_minilm_is_pooled_cut_and_normalised_as_it_declares(minilm):
    folder = hf_files.locate(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    assert (minilm.task, minilm.suffix, minilm.include, len(minilm.weights)) == ("embed", ".npy", ("*.txt",), 64)
    for text, vector in zip([*TEXTS, LONG], run(minilm, [*TEXTS, LONG]), strict=True):
        with torch.no_grad():
            mean = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt"))[0][0].mean(0)
        assert vector.dtype == np.float32
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-5)


def test_a_cached_model_is_found_without_asking_the_hub(monkeypatch):
    hf_files.locate(MINILM)
    monkeypatch.setattr(hf_files, "_from_hub", lambda *_: pytest.fail("the hub was asked"))
    assert (hf_files.locate(MINILM) / "1_Pooling/config.json").is_file()
    assert (hf_files.locate(MINILM) / "vocab.txt").is_file()


@pytest.mark.slow
def test_a_download_is_quiet_and_is_all_that_an_offline_run_needs(tmp_path):
    def python(code, **variables):
        environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), **variables}
        start = "import sys; from shardrun.models import base, loading, spec; "
        done = subprocess.run([sys.executable, "-c", start + code], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    download = f"loading.download(spec.parse_model('hf:{MINILM}', None, {{}})); print('torch' in sys.modules)"
    assert python(download) == "False\n"
    embed = "from shardrun.models.hf import load; "
    embed += f"h = load.build({MINILM!r}, None, {{}}, base.Placement()); print(h.predict([h.load('a')])[0].shape)"
    assert python(embed, HF_HUB_OFFLINE="1") == "(384,)\n"


@pytest.mark.slow
def test_detr_finds_what_the_library_finds(tmp_path):
    Image.open(PHOTOS[0]).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored.png")
    photos = [*PHOTOS[:2], tmp_path / "mirrored.png"]
    results = run(build("facebook/detr-resnet-50"), [Item(photo) for photo in photos])
    assert "cat" in [found["label"] for found in results[0]]
    expected = library("object-detection", "facebook/detr-resnet-50")([str(photo) for photo in photos])
    assert results == [
        [
            {**one, "score": pytest.approx(one["score"], abs=1e-3), "box": pytest.approx(one["box"], abs=1)}
            for one in photo
        ]
        for photo in expected
    ]


@pytest.mark.slow
def test_resnet_classifies_photos_as_the_library_does():
    results = run(build("microsoft/resnet-50"), [Item(photo) for photo in PHOTOS])
    expected = library("image-classification", "microsoft/resnet-50")([str(photo) for photo in PHOTOS])
    assert [[(one["label"], one["score"]) for one in result["predictions"]] for result in results] == [
        [(one["label"], pytest.approx(one["score"], abs=1e-4)) for one in photo] for photo in expected
    ]


@pytest.mark.slow
def test_dinov2_embeds_photos_as_the_library_does():
    results = run(build("facebook/dinov2-small"), [Item(photo) for photo in PHOTOS])
    expected = library("image-feature-extraction", "facebook/dinov2-small")([str(one) for one in PHOTOS], pool=True)
    np.testing.assert_allclose(results, np.array(expected)[:, 0], atol=1e-3)


@pytest.mark.slow
def test_a_ctc_model_is_not_fed_padding_and_hears_long_recordings_in_pieces(tmp_path):
    items = [speak(tmp_path / "a.wav", "Good morning."), speak(tmp_path / "b.wav", "Good morning to you.")]
    long = speak(tmp_path / "long.wav", STORY)
    assert len(read_audio(long, 16000)) > 31 * 16000
    pipe = library("automatic-speech-recognition", "facebook/wav2vec2-base-960h")
    expected = [pipe(read_audio(item, 16000)) for item in items] + [pipe(read_audio(long, 16000), chunk_length_s=30)]
    assert run(build("facebook/wav2vec2-base-960h"), [*items, long]) == expected


@pytest.mark.slow
@needs_ffmpeg
@pytest.mark.skipif(not CAN_SPEAK, reason="needs espeak-ng")
def test_a_ctc_models_words_are_on_the_files_clock(tmp_path):
    item = start_late(speak(tmp_path / "a.wav", "Good morning."), tmp_path / "a.mkv", 8)
    (result,) = run(build("facebook/wav2vec2-base-960h", timestamps="word"), [item])
    assert result["chunks"] and all(8 <= time < 10 for word in result["chunks"] for time in word["timestamp"])


@pytest.mark.slow
def test_named_entities_are_the_librarys():
    texts = ["Ada Lovelace lived in London.", "Nothing here.", "Siemens is in Munich, not in Paris."]
    results = run(build("dslim/bert-base-NER", aggregation_strategy="simple"), texts)
    expected = library("ner", "dslim/bert-base-NER", aggregation_strategy="simple")(texts)
    assert results == [[{**one, "score": pytest.approx(one["score"], abs=1e-4)} for one in text] for text in expected]
    assert '"word": "London"' in to_json(results)


@pytest.mark.slow
def test_gpt2_continues_a_padded_batch_as_the_library_does_one_by_one():
    texts = ["The capital of France is", "Once upon a time, in a land far, far away, there"]
    pipe = library("text-generation", "distilbert/distilgpt2")
    expected = [pipe(text, max_new_tokens=8, do_sample=False, return_full_text=False)[0] for text in texts]
    assert run(build("distilbert/distilgpt2", max_new_tokens=8), texts) == expected


@pytest.mark.slow
def test_t5_translates():
    handler = build("google-t5/t5-small", "translation", prompt="translate English to German: ")
    results = run(handler, ["The house is wonderful.", "Thank you."])
    assert results[0] == {"generated_text": "Das Haus ist wunderbar."}
    assert "Dank" in results[1]["generated_text"]
