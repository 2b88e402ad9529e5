"""Silero's voice activity detector, with the weights of its makers' package.

That package runs it through torch, which takes seconds to import, or through ONNX Runtime, whose two builds overwrite
each other. The network is five convolutions and an LSTM, so NumPy runs it here.
"""

import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardrun.errors import missing_extra
from shardrun.inputs.decode.audio import Samples

RATE, FRAME = 16000, 512
"""It judges 512 samples at a time, which is 32 ms."""
_CONTEXT = 64
_RUN, _WARM_UP = 128, 64
"""The LSTM starts afresh for every 128 frames, 64 frames before them, so that many such runs take each step at once."""
BLOCK = 16 * _RUN * FRAME
_STRIDES = (1, 2, 2, 1)
_USUAL_PEAK, _MOST_GAIN = 0.5, 100.0


class VoiceDetector:
    def __init__(self) -> None:
        if not (package := importlib.util.find_spec("silero_vad")) or not package.origin:
            raise missing_extra("Whisper", "hf")
        from safetensors.numpy import load_file

        self._weights = load_file(Path(package.origin).with_name("data") / "silero_vad_16k.safetensors")

    def judge(self, blocks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        """Yield a sound as rows of one frame each, with the chance that each row is speech."""
        before = np.zeros(_CONTEXT + _WARM_UP * FRAME, np.float32)
        for block in _regrouped(blocks):
            sound = np.concatenate([before, block])
            before = sound[-len(before) :]
            gain = _USUAL_PEAK / max(float(np.ptp(sound)) / 2, _USUAL_PEAK / _MOST_GAIN)  # it misses very quiet speech
            yield block.reshape(-1, FRAME), self._recur(self._features(sound * gain))

    def _features(self, sound: Samples) -> Samples:
        weights = self._weights
        frames = np.pad(sliding_window_view(sound, _CONTEXT + FRAME)[::FRAME], ((0, 0), (0, _CONTEXT)), "reflect")
        real, imaginary = np.split(_convolve(frames[..., None], weights["stft_conv.weight"], 128), 2, axis=-1)
        values = np.sqrt(real * real + imaginary * imaginary)
        for layer, stride in enumerate(_STRIDES, 1):
            values = _convolve(np.pad(values, ((0, 0), (1, 1), (0, 0))), weights[f"conv{layer}.weight"], stride)
            values = np.maximum(values + weights[f"conv{layer}.bias"], 0)
        return np.asarray(values[:, 0] @ weights["lstm_cell.weight_ih"].T)

    def _recur(self, features: Samples) -> Samples:
        """Return a chance for each frame after the first warm-up."""
        weights, count = self._weights, len(features) - _WARM_UP
        features = features + (weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"])
        starts, recurrent = np.arange(0, count, _RUN), weights["lstm_cell.weight_hh"].T.copy()
        states = [cell := np.zeros((len(starts), len(recurrent)), np.float32)]
        for step in range(_WARM_UP + min(count, _RUN)):
            gates = features.take(starts + step, axis=0, mode="clip") + states[-1] @ recurrent
            takes, keeps, _, shows = _sigmoid(gates := gates.reshape(len(starts), 4, -1).swapaxes(0, 1))
            cell = keeps * cell + takes * np.tanh(gates[2])
            states.append(shows * np.tanh(cell))
        outputs = np.maximum(np.stack(states[1 + _WARM_UP :], axis=1), 0) @ weights["final_conv.weight"].ravel()
        return _sigmoid(outputs.ravel()[:count] + weights["final_conv.bias"])


def _regrouped(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Yield whole blocks, however the decoder groups the samples, and then the rest, filled up to a whole frame."""
    rest = np.empty(0, np.float32)
    for block in blocks:
        *whole, rest = np.split(both := np.concatenate([rest, block]), range(BLOCK, len(both) + 1, BLOCK))
        yield from whole
    if len(rest):
        yield np.pad(rest, (0, -len(rest) % FRAME))


def _convolve(values: Samples, kernel: Samples, stride: int) -> Samples:
    """Convolve frames x steps x channels with a kernel of outputs x channels x steps."""
    patches = sliding_window_view(values, kernel.shape[2], axis=1)[:, ::stride]
    return np.tensordot(patches, kernel, axes=((2, 3), (1, 2)))


def _sigmoid(values: Samples) -> Samples:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values), np.float32)
