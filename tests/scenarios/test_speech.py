"""Whisper through the real command."""

import json
import re
import signal

import numpy as np
import pytest

import shardrun
from benchmarks.media import babble, write_sound
from shardrun.inputs.decode.audio import read_audio
from tests.lab import until
from tests.models.hf.support import STORY, needs_ffmpeg, speak, start_late, write_wav
from tests.models.speech.support import TINY, needs_espeak, recording

pytestmark = pytest.mark.slow
MODEL = ("--model", f"hf:{TINY}")


@needs_ffmpeg
@needs_espeak
def test_subtitles_are_on_a_videos_clock_and_silence_has_none(lab):
    lab.inp.mkdir()
    start_late(speak(lab.path / "a.wav", "The weather is very nice today."), lab.inp / "late.mkv", 8)
    write_wav(lab.inp / "muted.wav", np.zeros(160_000), 16000)
    run = lab.run(*MODEL, "--suffix", ".srt", "--include", "*.mkv", "--include", "*.wav")
    cue = r"1\n00:00:0(7,9\d|8,[012]\d)\d --> 00:00:(09|10),\d{3}\n.* today\.\n\n"
    assert re.fullmatch(cue, (lab.out / "late.mkv.srt").read_text())
    assert (lab.out / "muted.wav.srt").read_text() == "" and not re.search("late.mkv|muted.wav", run.stderr)


@needs_espeak
def test_a_long_recording_has_each_sentence_once_at_its_time_and_the_language_of_its_speech(lab):
    lab.inp.mkdir()
    said = re.findall(r"\w.*?\.", STORY)
    sounds = [np.pad(read_audio(speak(lab.path / "x.wav", each), 16000), (0, 128_000))[:128_000] for each in said]
    write_wav(lab.inp / "a.wav", np.pad(0.9 * np.concatenate(sounds), (35 * 16000, 0)), 16000)
    lab.run(*MODEL, "-o", "timestamps=true", "-o", "precision=fp32")
    result = json.loads((lab.out / "a.wav.json").read_text())
    starts = [cue["timestamp"][0] for cue in result["chunks"]]
    assert starts == pytest.approx([35 + 8 * at for at in range(len(said))], abs=0.4)
    assert result["language"] == "en" and "morning" in result["text"] and "computer" in result["text"]


def test_a_pack_a_table_a_users_cut_and_empty_placeholders_give_each_recordings_own_transcript(lab, small_whisper):
    lab.inputs({"all.csv": "audio\nlong.wav\nmuted.wav\nshort.wav\n"})
    for name, seconds in {"long": (1, 28, 9, 28, 9, 28, 9, 5), "muted": (2,), "short": (0, 4)}.items():
        recording(lab.inp / f"{name}.wav", *seconds)
    (lab.path / "cut.py").write_text("def whole(item):\n    yield {}, item.read_bytes()\n")

    def results(out, *options):
        lab.command(
            lab.inp, out, "--model", f"hf:{small_whisper}", "-o", "precision=fp32", "-o", "num_beams=1", *options
        )
        return [
            line["result"] for line in sorted(shardrun.results(lab.path / out), key=lambda line: line.get("item", ""))
        ]

    long, muted, short = plain = results("plain")
    assert muted == {"text": "", "language": None} and len(long["text"].split()) == 4 * len(short["text"].split()) > 0
    assert results("table", "--split", 5, "--header", 1, "--from", "audio", "--include", "*.csv") == plain
    assert results("pack", "--pack", 2) == results("cut", "--cut", "cut.py:whole", "--include", "*.wav") == plain
    assert results("empty", "--placeholder", "empty") == plain


def test_a_stopped_recording_goes_on_without_hearing_its_finished_windows_again(lab, small_whisper):
    lab.inp.mkdir()
    write_sound(lab.inp / "a.wav", np.tile(np.pad(babble(27), (0, 16000)), 40))
    options = ("--model", f"hf:{small_whisper}", "-o", "precision=fp32", "--batch-size", 2, "--suffix", ".txt")
    run = lab.start_checkpointing(*options)
    until(lab.checkpoints)
    run.signal(signal.SIGTERM)
    run.wait(None)
    assert not lab.outputs()
    saved = 0
    for file in (lab.out / name for name in lab.checkpoints()):
        text = file.read_text().replace('"start": 0.0,', '"start": 0.032,')  # as if another CPU had cut the first
        file.write_text(text.replace('"text": " ', '"text": " kept-'))
        saved += text.count('"text": ')
    lab.run(*options)
    lab.command(lab.inp, "afresh", *options)
    resumed = (lab.out / "a.wav.txt").read_text()
    assert resumed.replace("kept-", "") == (lab.path / "afresh/a.wav.txt").read_text()
    assert resumed.count("kept-") == saved - 1 > 0 and not resumed.startswith("kept-")
