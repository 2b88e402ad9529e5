"""Cut a recording into windows of speech. Its silences are left out, so a window may hold several stretches of it."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardrun.cutters.cutter import Cutter
from shardrun.inputs.decode.audio import Clock, Samples, stream_audio
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.splitter import Part
from shardrun.models.base import require_file
from shardrun.models.speech.voice import BLOCK, FRAME, RATE, VoiceDetector
from shardrun.util.logs import log

FRAME_SECONDS = FRAME / RATE
_SPEECH = 0.3
"""The least chance that counts as speech. A word that is missed is lost, while the model can pass over some noise."""
_SHORTEST = 3
"""Speech lasts at least this many frames, and a click does not."""
_MARGIN = 10
"""The frames that are kept on either side of speech, since its soft ends are not noticed."""
_PAUSE = 7
"""A place to cut is judged by this many frames around it."""
_AUDIBLE = 0.01


class SoundFrame(NamedTuple):
    time: float
    """Where it starts on the file's clock."""
    chance: float
    samples: Samples


class Speech:
    """Frames that are heard together."""

    def __init__(self, frames: Iterable[SoundFrame]) -> None:
        self.times, self.chances, self.samples = map(np.array, zip(*frames, strict=True))
        self.start, self.end = round(float(self.times[0]), 3), round(float(self.times[-1]) + FRAME_SECONDS, 3)
        self.seconds, self.nbytes = len(self.times) * FRAME_SECONDS, self.samples.nbytes

    def pieces(self, seconds: float) -> list["Speech"]:
        return list(pack(map(SoundFrame, self.times, self.chances, self.samples), seconds))

    def on_the_clock(self, start: float, end: float) -> list[float]:
        """Return the file's times of a word, without the pause that the model gives to the word before or after it."""
        first = min(int(start / FRAME_SECONDS), len(self.times) - 1)
        frames = np.arange(first, max(first + 1, min(int(np.ceil(end / FRAME_SECONDS)), len(self.times))))
        if len(spoken := frames[self.chances[frames] >= _SPEECH]):
            frames = spoken
        frames = max(
            np.split(frames, np.flatnonzero(np.diff(self.times[frames]) > _MARGIN * FRAME_SECONDS) + 1), key=len
        )
        times = np.clip([start, end], frames[0] * FRAME_SECONDS, (frames[-1] + 1) * FRAME_SECONDS)
        edges = frames[[0, -1]]
        return [round(time, 2) for time in (times + self.times[edges] - edges * FRAME_SECONDS).tolist()]


@dataclass(eq=False)
class Recording:
    """What the windows of one file share. A resumed run cuts the first again, and so finds the same language."""

    first: Speech
    language: str | None = None


class Window(HeldItem):
    def __init__(self, name: str, speech: Speech, recording: Recording) -> None:
        self.name, self.speech, self.recording, self.nbytes = name, speech, recording, speech.nbytes


class Windows(Cutter):
    name = "window"

    def __init__(self, seconds: float) -> None:
        self._seconds, self._detector = seconds, VoiceDetector()

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        recording, loudest = None, 0.0

        def frames() -> Iterator[SoundFrame]:
            nonlocal loudest
            clock, count = Clock(), 0
            for rows, chances in self._detector.judge(stream_audio(require_file(whole), RATE, BLOCK / RATE, clock)):
                times = clock.time_of((count + np.arange(len(rows))) * FRAME_SECONDS)
                count, loudest = count + len(rows), max(loudest, rows.std(axis=1).max())
                yield from map(SoundFrame, times.tolist(), chances.tolist(), rows)

        for speech in pack(without_silence(frames()), self._seconds):
            recording = recording or Recording(speech)
            window = Window(f"{name}, {speech.start:.1f} to {speech.end:.1f} s", speech, recording)
            yield Part({"start": speech.start, "end": speech.end}, window)
        if not recording and loudest > _AUDIBLE:
            log.warning("%s has sound but no speech that can be found, so its transcript is empty.", name)


def without_silence(frames: Iterable[SoundFrame]) -> Iterator[SoundFrame]:
    """Yield the frames of speech, and their margins."""
    waiting, in_a_row, owed = deque[SoundFrame](maxlen=_MARGIN + _SHORTEST), 0, 0
    for frame in frames:
        waiting.append(frame._replace(samples=frame.samples.copy()))  # or it would keep its whole block in memory
        in_a_row = in_a_row + 1 if frame.chance >= _SPEECH else 0
        owed = _MARGIN + 1 if in_a_row >= _SHORTEST else max(0, owed - 1)
        while owed and waiting:
            yield waiting.popleft()


def pack(frames: Iterable[SoundFrame], seconds: float) -> Iterator[Speech]:
    """Group frames into at most so many seconds each, ending each group in a pause."""
    most, held = int(seconds / FRAME_SECONDS), list[SoundFrame]()
    frames = iter(frames)
    while held := [*held, *itertools.islice(frames, most + _PAUSE - len(held))]:
        chances = [each.chance for each in held]
        count = _best_cut(chances, most) if len(held) > most else len(held)
        if max(chances[:count]) >= _SPEECH:
            yield Speech(held[:count])
        del held[:count]


def _best_cut(chances: list[float], most: int) -> int:
    """Return the middle of the clearest pause in the second half. Of pauses that are about as clear, the last wins."""
    first = most // 2
    levels = (10 * np.convolve(chances, np.full(_PAUSE, 1 / _PAUSE), "same")).astype(int)[first : most + 1]
    start = end = int(np.flatnonzero(levels == levels.min())[-1])
    while start and levels[start - 1] == levels[end]:
        start -= 1
    return first + (start + end) // 2
