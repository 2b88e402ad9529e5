"""Finding speech, and cutting it into windows."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest

from benchmarks.media import babble, write_sound
from shardrun import Item
from shardrun.models.speech import voice, windows
from shardrun.models.speech.spectrogram import Spectrogram
from shardrun.models.speech.windows import FRAME_SECONDS, SoundFrame, Speech, Windows, pack, without_silence
from tests.models.speech.support import recording

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:path is deprecated")


def chances_in(blocks):
    return np.concatenate([chances for _, chances in voice.VoiceDetector().judge(blocks)])


def frames_with(chances):
    return [SoundFrame(at * FRAME_SECONDS, chance, np.array([at])) for at, chance in enumerate(chances)]


def cut(item):
    return list(Windows(30).cut(item, item.name))


def test_the_detector_gives_what_its_makers_code_gives():
    import torch

    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # importing it sets one
    sound = np.pad(babble(2.5), (8000, 16000))
    sound /= np.ptp(sound)  # the level to which it would be brought
    expected = load_silero_vad().audio_forward(torch.from_numpy(np.pad(sound, (64 * 512, 0))), 16000)[0, 64:]
    np.testing.assert_allclose(chances_in([sound]), expected, atol=2e-3)
    assert expected.max() > 0.8 and expected[-1] < 0.1


def test_the_chances_do_not_depend_on_how_the_decoder_groups_the_samples():
    sound = np.tile(babble(7), 10)
    np.testing.assert_array_equal(chances_in(np.split(sound, [5, 70_001, voice.BLOCK])), chances_in([sound]))


@pytest.mark.parametrize("seed", range(20))
def test_all_speech_is_in_one_window_each_and_a_window_ends_in_a_pause_if_it_has_one(seed):
    chance = random.Random(seed)
    runs = [(chance.choice([3, 40, 150, 300, 2500]), chance.choice([8, 15, 21, 400])) for _ in range(25)]
    chances = np.array([c for said, pause in runs for c in [0.9] * said + [0.02] * pause][: -chance.randint(1, 30)])
    packed = list(pack(without_silence(frames_with(chances)), 30))
    kept = np.concatenate([each.samples.ravel() for each in packed])
    near = np.convolve(np.convolve(chances > 0.5, np.ones(3), "same") == 3, np.ones(23), "same") > 0
    assert (np.diff(kept) > 0).all() and near[kept].all() and set(np.flatnonzero(near & (chances > 0.5))) <= set(kept)
    assert all(each.seconds <= 30 and each.chances.max() > 0.5 for each in packed)
    for one, other in itertools.pairwise(packed):
        second_half = np.concatenate([one.chances, other.chances])[475:930]
        assert one.seconds > 14.9 and (one.chances[-1] < 0.5 or (second_half < 0.5).sum() < 8)


def test_chances_that_differ_in_their_last_digits_give_the_same_windows():
    chances = np.random.default_rng(0).beta(0.5, 0.2, 3000).repeat(6)
    cuts = [[(w.start, w.end) for w in pack(without_silence(frames_with(chances + e)), 30)] for e in (0, 1e-6, -1e-6)]
    assert cuts[0] == cuts[1] == cuts[2] and len(cuts[0]) > 10


def test_a_click_is_not_speech():
    assert list(without_silence(frames_with([0] * 20 + [0.9] * 2 + [0] * 20))) == []


def test_a_word_is_timed_on_the_files_clock_without_the_pause_beside_it():
    speech = Speech(without_silence(frames_with([0] * 100 + [0.9] * 50 + [0] * 1000 + [0.9] * 50)))
    assert speech.on_the_clock(0, 1) == [3.2, 3.88]
    assert speech.on_the_clock(1.8, 3) == [36.8, 37.24]  # it begins before the silence that was left out
    assert speech.on_the_clock(9, 9) == [38.4, 38.4]


def test_windows_hold_the_speech_of_a_recording_however_quiet(tmp_path):
    item = recording(tmp_path / "a.wav", 40, 20, 60, 20, 5)
    first, second = (part.line for part in cut(item))
    assert (first["start"], second["end"]) == (pytest.approx(39.8, abs=0.4), pytest.approx(140.2, abs=0.6))
    (quiet,) = cut(Item(write_sound(tmp_path / "b.wav", babble(10) / 200)))
    assert quiet.subject.speech.seconds > 9


def test_silence_and_noise_give_no_windows_and_only_the_noise_a_notice(tmp_path, caplog):
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, 80_000)
    assert cut(recording(tmp_path / "muted.wav", 10)) == cut(Item(write_sound(tmp_path / "noise.wav", noise))) == []
    assert [record.getMessage()[:34] for record in caplog.records] == ["noise.wav has sound but no speech "]


def test_memory_does_not_grow_with_a_recordings_length(monkeypatch):
    block, cutter, peaks = np.pad(babble(2), (0, 14 * 16000)), Windows(30), []
    for count in (20, 80):
        monkeypatch.setattr(windows, "stream_audio", lambda *_, count=count: itertools.repeat(block, count))
        tracemalloc.start()
        assert sum(1 for _ in cutter.cut(Item("a.wav"), "a.wav")) >= count // 20
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.15 * peaks[0]


@pytest.mark.parametrize(("bands", "count"), [(80, 50_000), (128, 480_000)])
def test_the_spectrogram_is_the_librarys(bands, count):
    from transformers import WhisperFeatureExtractor

    sound = np.resize(babble(2), count)
    (expected,) = WhisperFeatureExtractor(feature_size=bands)(sound, sampling_rate=16000).input_features
    np.testing.assert_allclose(Spectrogram(bands, 3000)(sound), expected, atol=1e-3)
    np.testing.assert_allclose(Spectrogram(bands, 3000)(sound * 32768), expected, atol=0.2)
