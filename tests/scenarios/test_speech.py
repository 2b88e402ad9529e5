"""Whisper through the real command."""

import json
import re

import numpy as np
import pytest

import shardrun
from shardrun.inputs.decode.audio import read_audio
from tests.models.hf.support import STORY, needs_ffmpeg, speak, start_late, write_wav
from tests.models.speech.support import TINY, needs_espeak

pytestmark = [pytest.mark.slow, needs_espeak]
MODEL = ("--model", f"hf:{TINY}")


@needs_ffmpeg
def test_subtitles_are_on_a_videos_clock_and_silence_has_none(lab):
    lab.inp.mkdir()
    start_late(speak(lab.path / "a.wav", "The weather is very nice today."), lab.inp / "late.mkv", 8)
    write_wav(lab.inp / "muted.wav", np.zeros(160_000), 16000)
    run = lab.run(*MODEL, "--suffix", ".srt", "--include", "*.mkv", "--include", "*.wav")
    cue = r"1\n00:00:0(7,9\d|8,[012]\d)\d --> 00:00:(09|10),\d{3}\n.* today\.\n\n"
    assert re.fullmatch(cue, (lab.out / "late.mkv.srt").read_text())
    assert (lab.out / "muted.wav.srt").read_text() == "" and not re.search("late.mkv|muted.wav", run.stderr)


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


def test_a_table_of_recordings_gets_a_line_with_each_ones_transcript(lab):
    lab.inputs({"a.csv": "audio\nsaid.wav\nmuted.wav\n"})
    speak(lab.inp / "said.wav", "The weather is very nice today.")
    write_wav(lab.inp / "muted.wav", np.zeros(16_000), 16000)
    lab.run(*MODEL, "--split", 5, "--header", 1, "--from", "audio", "--include", "*.csv")
    said, muted = (line["result"] for line in shardrun.results(lab.out))
    assert "today" in said["text"] and muted == {"text": "", "language": None}
