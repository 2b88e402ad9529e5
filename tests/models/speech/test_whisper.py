"""The handler's own logic, on an engine that says what a test tells it to."""

import io
import shutil

import numpy as np
import pytest

from shardrun.errors import UsageError
from shardrun.formats.encode import encode
from shardrun.models.hf.files import read_json
from shardrun.models.options import Options
from shardrun.models.speech import guards
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.engine import Hypothesis, WhisperEngine
from shardrun.models.speech.wanted import SPEECH_OPTIONS, Wanted, read_wanted
from shardrun.models.speech.whisper import Whisper
from tests.models.hf.support import build, write_json
from tests.models.speech.support import recording, transcribe


def plainly(seconds):
    return Hypothesis(list(range(round(2 * seconds))), -0.2, 0.0)


class Scripted(WhisperEngine):
    """A window's encoding is its length. One of under 25 s is in German, and any other in French."""

    runtime = "scripted"

    def __init__(self, says):
        self.says, self.encoded, self.prompts = says, [], []

    def encode(self, spectrograms):
        self.encoded += (seconds := [np.flatnonzero(each.max(0) > each.min())[-1] / 100 for each in spectrograms])
        return seconds

    def languages(self, encoded):
        return ["de" if seconds < 25 else "fr" for seconds in encoded]

    def decode(self, encoded, prompts, beams):
        self.prompts += prompts
        return list(map(self.says, encoded))

    def align(self, encoded, prompts, texts, steps):
        return [np.linspace(0, n, len(text) + 1).astype(int).tolist() for text, n in zip(texts, steps, strict=True)]


@pytest.fixture(scope="module")
def folder(small_whisper):
    return WhisperFolder("hf:small", small_whisper, False)


@pytest.fixture
def scripted(folder):
    def make(says=plainly, suffix=".json", **wanted):
        handler = Whisper(folder, engine := Scripted(says), Wanted(**wanted))
        handler.suffix = suffix
        return handler, engine

    return make


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Its first window is full, and its second short."""
    return recording(tmp_path_factory.mktemp("long") / "a.wav", 35, 28, 100, 6)


def test_a_recording_has_the_language_of_its_first_speech_which_is_encoded_once(scripted, folder, long, tmp_path):
    handler, engine = scripted(translates=True)
    results = transcribe(handler, [long, recording(tmp_path / "b.wav", 0, 5)])
    assert [each["language"] for each in results] == ["fr", "de"] and len(engine.encoded) == 3
    names = {number: token for token, number in folder.ids.items()}
    assert [[names[token] for token in prompt[1:3]] for prompt in engine.prompts] == [
        [f"<|{code}|>", "<|translate|>"] for code in ("fr", "fr", "de")
    ]


def test_a_resumed_recording_has_the_same_language_though_its_first_window_is_done(scripted, long):
    handler, _ = scripted()
    _, second = handler.cutter.cut(long, "a.wav")
    assert handler.predict([handler.load(second.subject)])[0]["language"] == "fr"


def test_each_suffix_gives_the_same_words_with_times_on_the_files_clock(scripted, long):
    def result(**how):
        return transcribe(scripted(language="en", **how)[0], [long])[0]

    plain, words, cues = result(), result(timestamps="word"), result(timestamps="cue")
    assert list(plain) == ["text", "language"] and result(suffix=".txt") == plain["text"].strip() + "\n"
    for each in (words, cues):
        assert "".join(chunk["text"] for chunk in each["chunks"]) == each["text"] == plain["text"]
        times = [time for chunk in each["chunks"] for time in chunk["timestamp"]]
        assert times == sorted(times) and all(34.6 < time < 63.4 or 162.6 < time < 169.1 for time in times)
    assert len(words["chunks"]) == len(plain["text"].split()) > 4 * len(cues["chunks"])
    assert result(suffix=".srt").startswith("1\n00:00:3") and result(suffix=".srt").count("-->") == len(cues["chunks"])
    assert result(suffix=".vtt", timestamps="word").count("-->") == len(words["chunks"])


def test_silence_has_no_words_in_any_format(scripted, tmp_path):
    muted = recording(tmp_path / "a.wav", 3)
    results = {kind: transcribe(scripted(suffix=f".{kind}")[0], [muted])[0] for kind in ("json", "txt", "srt", "npz")}
    assert np.load(io.BytesIO(encode(results.pop("npz"), ".npz")))["text"] == ""
    assert results == {"json": {"text": "", "language": None}, "txt": "\n", "srt": ""}


@pytest.mark.parametrize(
    "wrong",
    [list(range(224)), [*range(10), *[7, 8, 9] * 20], [5, 6]],
    ids=["never ends", "loops", "passes over most"],
)
def test_a_doubtful_window_is_heard_again_in_pieces(scripted, long, wrong):
    handler, engine = scripted(lambda s: Hypothesis(wrong, -0.1, 0) if s > 8.1 else plainly(s), timestamps="word")
    (result,) = transcribe(handler, [long])
    pieces = engine.encoded[2:]
    assert len(pieces) >= 4 and sum(pieces) == pytest.approx(engine.encoded[0], abs=1)
    assert len(result["chunks"]) == sum(len(plainly(seconds).tokens) for seconds in engine.encoded[1:])
    assert (starts := [word["timestamp"][0] for word in result["chunks"]]) == sorted(starts)


def test_a_short_windows_endless_loop_is_cut_and_its_words_from_noise_are_dropped(scripted, tmp_path):
    def text(*heard):
        return transcribe(scripted(lambda _: Hypothesis(*heard))[0], [recording(tmp_path / "a.wav", 0, 3)])[0]["text"]

    assert text([1, 2, *[3, 4] * 111], -0.1, 0) == " w1 w2 w3 w4"
    assert text([3] * 4, -0.1, 0.9) == text([3] * 4, -2, 0.1) == " w3" * 4
    assert text([3] * 4, -2, 0.9) == ""


def test_a_text_that_says_one_thing_twice_is_not_doubted():
    assert not guards.is_doubtful([*range(30), *range(15), *range(100, 130)], 28, 224)


def wanted(folder, **values):
    return read_wanted(folder, Options(values, SPEECH_OPTIONS, "m"))


def test_options(folder):
    assert wanted(folder) == Wanted(None, False, 5, None)
    assert wanted(folder, language="German", translate=True, num_beams=1, timestamps=True) == Wanted(
        "de", True, 1, "cue"
    )
    assert wanted(folder, timestamps="word").timestamps == "word"
    for values, message in (({"language": "elvish"}, "such as en"), ({"timestamps": "x"}, "true, false or word")):
        with pytest.raises(UsageError, match=message):
            wanted(folder, **values)


def test_a_fine_tuned_models_own_settings_hold(small_whisper, tmp_path):
    def with_rules(**rules):
        write_json(file, read_json(small_whisper / file.name) | rules)
        return WhisperFolder("m", tmp_path, False)

    shutil.copytree(small_whisper, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    file = tmp_path / "generation_config.json"
    assert wanted(with_rules(language="<|hi|>", task="translate")) == Wanted("hi", True)
    assert wanted(with_rules(forced_decoder_ids=[[1, 50261], [2, 50359]])) == Wanted("de", False)
    assert with_rules(alignment_heads=[[9, 0]]).alignment_heads == [(1, 0), (1, 1)]
    english = with_rules(is_multilingual=False)
    assert wanted(english).language == "en" and len(english.prompt("en", False)) == 2
    with pytest.raises(UsageError, match="multilingual"):
        wanted(english, translate=True)
    for name in ("tokenizer.json", "vocab.json"):
        (tmp_path / name).unlink()
    with pytest.raises(UsageError, match="has no tokenizer"):
        with_rules()


def test_a_model_that_lacks_weights_is_refused(small_whisper, tmp_path):
    shutil.copytree(small_whisper, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"decoder_layers": 3})
    with pytest.raises(UsageError, match="has no weights for"):
        build(tmp_path, fast_paths=False)
