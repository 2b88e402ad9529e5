import itertools
import random

import numpy as np
import pytest

from shardrun.models.hf import speech

RATE = 100


@pytest.mark.parametrize("seed", range(30))
def test_every_sentence_of_an_hour_is_heard_once_and_whole_a_stretch_at_a_time(seed, monkeypatch):
    """Each sample holds its own time, so that a stand-in for the model knows which sentences a stretch has."""
    chance, clock = random.Random(seed), np.arange(3600 * RATE, dtype=np.float32) / RATE
    steps = (chance.randint(1, 24) if at % 2 else chance.choice([0, 0, 1, 5, 400]) for at in range(900))
    times = list(itertools.accumulate(steps))
    sentences = [(start, end) for start, end in zip(times[::2], times[1::2], strict=True) if end <= 3600]
    monkeypatch.setattr(speech, "stream_audio", lambda *_: iter(np.split(clock, 120)))
    recording = speech._Recording(None, RATE)
    while len(recording.samples):
        first = round(float(recording.samples[0]))
        length = len(recording.samples) / RATE
        assert length < speech.STRETCH_SECONDS + 31
        heard = [(start - first, end - first) for start, end in sentences if first < end and start < first + length]
        recording.advance([{"timestamp": (max(start, 0), end if end <= length else None)} for start, end in heard])
    assert [chunk["timestamp"] for chunk in recording.chunks] == sentences


def test_cues_stay_in_order_and_within_the_recording():
    chunks = [{"timestamp": times, "text": "x"} for times in ((0.0, 2.0), (1.0, 30.0), (3.0, None))]
    assert list(speech._cues({"chunks": chunks}, 4.5)) == [(0, 2, "x"), (2, 4.5, "x"), (4.5, 4.5, "x")]
