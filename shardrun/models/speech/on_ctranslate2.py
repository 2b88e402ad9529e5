"""Whisper on a CPU, through CTranslate2."""

import ctypes
import itertools
import json
import multiprocessing
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import ctranslate2
import numpy as np
from ctranslate2 import StorageView

from shardrun.inputs.decode.audio import Samples
from shardrun.models.hf import files
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.engine import SMOOTHING, Hypothesis, WhisperEngine
from shardrun.models.torch import cache

_BATCH_BYTES, _LARGEST_BATCH, _USUAL_GROUP = 3 * 2**29, 8, 4
"""One thread gains little by decoding more than four windows together, and a run that is to stop waits for a batch."""
_LOOK_EVERY = 0.1
_TRIM_EVERY = 3
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)

Result = TypeVar("Result")


class CTranslate2Engine(WhisperEngine):
    """Threads are quicker with a window each than with a share of every matrix, so a batch is dealt out to *lanes*."""

    def __init__(self, whisper: WhisperFolder, weights: str, precision: str, threads: int) -> None:
        self.runtime = f"ctranslate2 {ctranslate2.__version__}, {precision}"
        self.batch_size = max(1, min(_LARGEST_BATCH, _BATCH_BYTES // whisper.bytes_to_decode))
        self._whisper, self._pool = whisper, ThreadPoolExecutor(self.batch_size)
        self._model: Any = None
        self._batches = itertools.count(1)
        self._lanes = self._threads_each = 0
        key = "whisper", weights, files.settings_digests(whisper.folder), precision, ctranslate2.__version__
        self._converted = cache.kept_file(key, lambda file: _write(whisper, precision, file), zipfile.ZipFile)
        self.set_threads(threads)

    def set_threads(self, count: int) -> None:
        each = -(-count // self.batch_size)
        self._lanes = count // each
        if each == self._threads_each and self._lanes <= self._model.num_workers:
            return
        whisper, self._model, self._threads_each = self._whisper, None, each
        rules = {"suppress_ids": whisper.suppressed, "suppress_ids_begin": whisper.suppressed_first}
        config = {**rules, "lang_ids": sorted(whisper.languages), "alignment_heads": whisper.alignment_heads}
        content = {name: self._converted.read(name) for name in self._converted.namelist()}
        content["config.json"] = json.dumps(config).encode()
        self._model = ctranslate2.models.Whisper("", inter_threads=self._lanes, intra_threads=each, files=content)

    def encode(self, spectrograms: list[Samples]) -> list[Any]:
        """Windows are encoded one at a time, since one already fills the CPU's cache."""
        if not next(self._batches) % _TRIM_EVERY:  # or the holes that batches leave in glibc's heaps would add up
            _trim_heap(0)
        return self._each(lambda model, one: np.array(model.encode(_stacked([one])))[0], spectrograms)

    def languages(self, encoded: list[Any]) -> list[str]:
        return self._each(lambda model, one: model.detect_language(_stacked([one]))[0][0][0][2:-2], encoded)

    def decode(self, encoded: list[Any], prompts: list[list[int]], beams: int) -> list[Hypothesis]:
        limit = 2 * self._whisper.most_tokens  # it leaves half for a prompt
        settings = {"beam_size": beams, "max_length": limit, "return_scores": True, "return_no_speech_prob": True}

        def search(model: Any, some: slice) -> Any:
            return model.generate(_stacked(encoded[some]), prompts[some], **settings)

        size = -(-len(encoded) // max(self._lanes, round(len(encoded) / _USUAL_GROUP)))
        found = itertools.chain(*self._each(search, [slice(at, at + size) for at in range(0, len(encoded), size)]))
        return [Hypothesis(each.sequences_ids[0], each.scores[0], each.no_speech_prob) for each in found]

    def align(
        self, encoded: list[Any], prompts: list[list[int]], texts: list[list[int]], steps: list[int]
    ) -> list[list[int]]:
        def starts(model: Any, at: int) -> list[int]:
            given = _stacked([encoded[at]]), prompts[at][:-1], [texts[at]], 2 * steps[at]
            path = model.align(*given, median_filter_width=SMOOTHING)[0].alignments
            first = dict(reversed(path))
            return [first[token] for token in range(len(texts[at]) + 1)]

        return self._each(starts, range(len(encoded)))

    def _each(self, function: Callable[[Any, Any], Result], values: Iterable[Any]) -> list[Result]:
        """Call the function with the model and each value, in the first lane that is free.

        A batch takes many seconds, so the lanes follow the worker's share of the cores while it runs.
        """
        waiting, started = deque(values), list[Future[Result]]()
        while (running := [each for each in started if not each.done()]) or waiting:
            if self.between_steps:
                self.between_steps()
            if waiting and len(running) < self._lanes:
                started.append(self._pool.submit(function, self._model, waiting.popleft()))
            else:
                wait(running, _LOOK_EVERY, FIRST_COMPLETED)
        return [each.result() for each in started]


def _stacked(arrays: list[Samples]) -> Any:
    return StorageView.from_array(np.stack(arrays))


def _write(whisper: WhisperFolder, precision: str, file: BinaryIO) -> None:
    """Another process converts the model, so that this one holds neither torch nor a second copy of the weights."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(file, "w") as archive:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_convert, whisper.name, whisper.folder, precision, Path(scratch, "model")).result()
        for name in ("model.bin", "vocabulary.json"):
            archive.write(Path(scratch, "model", name), name)


def _convert(name: str, folder: Path, precision: str, to: Path) -> None:
    import torch

    from shardrun.models.speech.on_torch import load_whisper

    model = load_whisper(WhisperFolder(name, folder, trusted=False), torch.float32)
    converter = ctranslate2.converters.TransformersConverter(str(folder))
    converter.load_model = lambda *_, **__: model  # its own would make up any weights that are missing
    converter.convert(str(to), quantization=precision)
