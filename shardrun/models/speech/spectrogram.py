"""Whisper's input: the logarithm of a mel spectrogram, with a column for every 10 ms."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardrun.inputs.decode.audio import Samples
from shardrun.models.speech.voice import RATE

HOP = 160
_WIDTH = 400
_KNEE, _MELS_AT_THE_KNEE, _LOG_STEP = 1000, 15, np.log(6.4) / 27
"""Slaney's mel scale is linear up to 1,000 Hz, and logarithmic above."""


class Spectrogram:
    def __init__(self, bands: int, columns: int) -> None:
        self._columns, self._taper = columns, np.hanning(_WIDTH + 1)[:-1].astype(np.float32)
        mels = np.linspace(0, _MELS_AT_THE_KNEE + np.log(RATE / 2 / _KNEE) / _LOG_STEP, bands + 2) - _MELS_AT_THE_KNEE
        edges = _KNEE * np.where(mels < 0, 1 + mels / _MELS_AT_THE_KNEE, np.exp(_LOG_STEP * mels))
        hertz = np.fft.rfftfreq(_WIDTH, 1 / RATE)
        triangles = [np.interp(hertz, three, (0, 2 / np.ptp(three), 0)) for three in sliding_window_view(edges, 3)]
        self._filters = np.array(triangles, np.float32)

    def __call__(self, samples: Samples) -> Samples:
        """Return bands x columns, as if silence followed the samples."""
        samples = samples / max(1, abs(samples).max())  # some programs write 16-bit values into a WAV file of floats
        sound = np.pad(np.pad(samples, (0, _WIDTH))[: self._columns * HOP], _WIDTH // 2, "reflect")
        spectra = np.fft.rfft(sliding_window_view(sound, _WIDTH)[::HOP][: self._columns] * self._taper)
        levels = np.full((len(self._filters), self._columns), -10, np.float32)
        levels[:, : len(spectra)] = np.log10(np.maximum(self._filters @ (spectra.real**2 + spectra.imag**2).T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4)
