"""The two engines agree with each other, and with Transformers' own way of running the model."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from shardrun.errors import HalfPrecisionError
from shardrun.inputs.decode.audio import read_audio
from shardrun.models.base import Placement
from shardrun.models.hf import load
from shardrun.models.speech.beams import beam_search
from tests.models.hf.support import build, library, speak
from tests.models.speech.support import TINY, needs_espeak, recording, transcribe
from tests.services.fake_cuda import cuda  # noqa: F401


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [recording(folder / f"{at}.wav", at, 2 + 2 * at, seed=at) for at in range(3)]


@pytest.fixture(scope="module")
def on_torch(small_whisper, clips):
    return transcribe(build(small_whisper, fast_paths=False, timestamps="word"), clips)


def assert_alike(got, expected):
    assert [(each["text"], each["language"]) for each in got] == [(each["text"], each["language"]) for each in expected]
    times = [[word["timestamp"] for each in side for word in each["chunks"]] for side in (got, expected)]
    assert (abs(np.subtract(*times)) < 0.05).mean() > 0.9


def test_torch_with_one_beam_writes_what_the_library_does(small_whisper, clips):
    handler, pipe = (
        build(small_whisper, fast_paths=False, num_beams=1),
        library("automatic-speech-recognition", small_whisper),
    )
    sounds = [part.subject.speech.samples.ravel() for clip in clips for part in handler.cutter.cut(clip, "a")]
    # In Transformers 5.0, calling the pipeline itself fails for Whisper.
    heard = [pipe.feature_extractor(sound, sampling_rate=16000, return_tensors="pt") for sound in sounds]
    tokens = [pipe.model.generate(each.input_features, num_beams=1, task="transcribe")[0] for each in heard]
    expected = [pipe.tokenizer.decode(each, skip_special_tokens=True) for each in tokens]
    assert [each["text"] for each in transcribe(handler, clips)] == expected and len(set(expected)) == 3


def test_ctranslate2_writes_what_torch_does_on_any_number_of_threads(small_whisper, clips, on_torch):
    handler = build(small_whisper, precision="fp32", timestamps="word")
    assert handler.runtime.endswith("float32") and "ctranslate2" in handler.runtime
    for threads in (1, 2, 9):
        handler.set_threads(threads)
        assert_alike(transcribe(handler, clips), on_torch)
    shares = iter([1, 1, 3, 16])
    handler.between_steps = lambda: handler.set_threads(next(shares, 2))  # as the worker does within a batch
    assert_alike(transcribe(handler, clips), on_torch)
    assert next(shares, None) is None


def test_a_converted_model_is_loaded_without_torch_or_transformers(small_whisper):
    build(small_whisper, precision="fp32")
    code = (
        "import sys; from shardrun.models.hf import load; from shardrun.models.base import Placement; "
        "load.build(sys.argv[1], None, {'precision': 'fp32'}, Placement()); "
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, small_whisper], text=True) == "set()\n"


def test_a_gpu_writes_what_the_cpu_does_and_takes_float16_unless_told(cuda, small_whisper, clips, on_torch):
    def on_gpu(**options):
        return load.build(str(small_whisper), None, options, Placement("cuda:0"))

    assert_alike(transcribe(on_gpu(precision="fp32", timestamps="word"), clips[:2]), on_torch[:2])
    (half,) = transcribe(handler := on_gpu(timestamps="word"), clips[:1])
    pairs = zip(half["chunks"], on_torch[0]["chunks"], strict=True)
    assert np.mean([one["text"] == other["text"] for one, other in pairs]) > 0.8
    assert handler.runtime.endswith("float16") and on_gpu(fast_paths=False).runtime.endswith("float32")


def test_the_beams_and_the_compiler_that_are_asked_for_are_used(small_whisper, clips, on_torch, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *args, **more: calls.append(f) or f(*args, **more))
    greedy = transcribe(build(small_whisper, compile=True, num_beams=1), clips)
    assert calls and [each["text"] for each in greedy] != [each["text"] for each in on_torch]


def test_an_overflow_in_half_precision_is_not_written_as_words(small_whisper, clips):
    handler = build(small_whisper, precision="bf16")
    handler._engine._model.get_decoder().layer_norm.bias.data[0] = torch.inf
    with pytest.raises(HalfPrecisionError):
        transcribe(handler, clips[:1])


def test_windows_that_end_early_are_dropped_on_a_gpu_and_the_others_go_on_unchanged(cuda, small_whisper, clips):
    """This model ends all its texts at once, so a word that only two of them have is made the end."""
    handler = load.build(str(small_whisper), None, {"precision": "fp32"}, Placement("cuda:0"))
    engine, whisper = handler._engine, handler._whisper
    windows = [part.subject for clip in clips for part in handler.cutter.cut(clip, "a")]
    encoded, prompts = (
        engine.encode([handler.load(each).spectrogram for each in windows]),
        [whisper.prompt("en", False)],
    )
    first, *others = (each.tokens for each in engine.decode(encoded, prompts * 3, 1))
    whisper.end, whisper.most_tokens = next(t for t in others[0] if t in others[1] and t not in first), 32
    together = [each.tokens for each in engine.decode(encoded, prompts * 3, 1)]
    assert together[0] == first and [each[: each.index(whisper.end)] for each in others] == together[1:]


@pytest.mark.parametrize("seed", range(5))
def test_a_windows_beams_do_not_depend_on_the_others_in_its_batch(seed):
    """Each window has a table of the next token's chances by the last two. Token 0 ends a text."""
    tables = (2 * torch.randn(7, 12, 12, 12, generator=torch.Generator().manual_seed(seed))).log_softmax(3)

    def search(windows, beams):
        owners, last = torch.tensor(windows), torch.ones(len(windows), dtype=torch.long)

        def step(tokens, rows, kept):
            nonlocal owners, last
            owners, before, last = owners[rows], last[rows], tokens
            return tables[owners, before, tokens]

        return beam_search(tables[owners, 1, 1], step, beams, 0, 15)

    for beams in (1, 3):
        found = search(list(range(7)), beams)
        assert found == [search([window], beams)[0] for window in range(7)]
        for table, (tokens, score) in zip(tables, found, strict=True):
            path = [1, 1, *tokens, 0][:17]
            total = sum(float(table[tuple(path[at : at + 3])]) for at in range(len(path) - 2))
            assert 0 not in tokens and score == pytest.approx(total / max(1, len(tokens)), abs=1e-4)


@pytest.mark.slow
@needs_espeak
def test_the_engines_agree_on_real_weights_and_int8_hears_as_well(tmp_path):
    said = ["The weather is very nice today.", "Good morning, and welcome to the news. Our team won the game."]
    items = [speak(tmp_path / f"{at}.wav", text) for at, text in enumerate(said)]
    exact = transcribe(build(TINY, precision="fp32", timestamps="word"), items)
    assert_alike(transcribe(build(TINY, fast_paths=False, timestamps="word"), items), exact)
    handler = build(TINY)
    first, second = transcribe(handler, items)
    assert handler.runtime.endswith("int8") and "today" in first["text"] and "morning" in second["text"]
    assert exact[1]["chunks"][-1]["timestamp"][1] == pytest.approx(len(read_audio(items[1], 16000)) / 16000, abs=0.8)
