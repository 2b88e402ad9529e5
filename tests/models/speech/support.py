"""What the tests of speech share."""

import json
import shutil

import numpy as np
import pytest

from benchmarks.media import babble, write_sound
from shardrun import Item

TINY = "openai/whisper-tiny"
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def recording(path, *seconds, seed=0):
    """Write stretches of silence and of made-up speech in turn."""
    stretches = [
        babble(each, seed + at) if at % 2 else np.zeros(round(16000 * each)) for at, each in enumerate(seconds)
    ]
    return Item(write_sound(path, np.concatenate(stretches)))


def transcribe(handler, items):
    """Return each recording's result as a worker makes it, with all their windows in one batch."""
    parts = [(item, part) for item in items for part in handler.cutter.cut(item, item.name)]
    results = json.loads(
        json.dumps(handler.predict([handler.load(part.subject) for _, part in parts]) if parts else [])
    )
    lines = [(item, part.line, result) for (item, part), result in zip(parts, results, strict=True)]
    return [handler.joined((line, result) for own, line, result in lines if own is item) for item in items]
