"""The four published workloads, as an expert writes them for any framework: a batch of a table's rows at a time.

Each returns for every row a list of its answers, each after the number of its frame or page.
"""

import http.client
import io
import itertools
import wave
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from benchmarks.peers.work import Timm

RESNET, MINILM, WHISPER = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
CHUNK = 256
_BATCH = 16


class Urls:
    rows = _BATCH

    def __init__(self, _: str) -> None:
        self._model, self._connection = Timm(RESNET, "cpu", 1), None

    def _download(self, url: str) -> Any:
        self._connection = self._connection or http.client.HTTPConnection(urlsplit(url).netloc)
        self._connection.request("GET", urlsplit(url).path)
        return io.BytesIO(self._connection.getresponse().read())

    def __call__(self, urls: list[str]) -> list[list[Any]]:
        return [[(None, each)] for each in self._model.predict([self._model.load(self._download(url)) for url in urls])]


class Videos:
    rows = 1

    def __init__(self, _: str) -> None:
        self._model = Timm(RESNET, "cpu", 1)

    def __call__(self, paths: list[str]) -> list[list[Any]]:
        return [list(enumerate(self._labels(path))) for path in paths]

    def _labels(self, path: str) -> Iterator[Any]:
        import av
        from PIL import Image

        with av.open(path) as container:
            reformatter, frames = av.video.reformatter.VideoReformatter(), container.decode(video=0)
            while some := list(itertools.islice(frames, _BATCH)):
                pixels = (reformatter.reformat(each, format="rgb24", threads=1).to_ndarray() for each in some)
                yield from self._model.predict([self._model.transform(Image.fromarray(each)) for each in pixels])


class Pdfs:
    rows = 4

    def __init__(self, folder: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(1)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = transformers.AutoModel.from_pretrained(folder).eval()

    def _chunks(self, text: str) -> Iterator[tuple[int, str]]:
        """Cut where shardrun does, so that the answers can be compared. It first tokenises six characters a token."""
        begin, room = 0, CHUNK - 2
        while begin < len(text):
            for window in (text[begin : begin + 6 * room], text[begin:]):
                offsets = self._tokenizer(window, add_special_tokens=False, return_offsets_mapping=True)
                if len(starts := [start for start, _ in offsets["offset_mapping"]]) > room:
                    window = window[: max(at for at in starts[: room + 1] if window[at - 1].isspace())]
                    break
            yield begin, window
            begin += len(window)

    def __call__(self, paths: list[str]) -> list[list[Any]]:
        import pypdfium2
        import torch

        answers, chunks = [dict[Any, Any]() for _ in paths], []
        for path, own in zip(paths, answers, strict=True):
            for number, page in enumerate(pypdfium2.PdfDocument(path), 1):
                text = page.get_textpage().get_text_bounded().replace("\r\n", "\n")
                chunks += [(own, (number, start), chunk) for start, chunk in self._chunks(text)]
        chunks.sort(key=lambda chunk: len(chunk[2]))
        for some in (chunks[at : at + _BATCH // 2] for at in range(0, len(chunks), _BATCH // 2)):
            inputs = self._tokenizer([text for _, _, text in some], padding=True, return_tensors="pt")
            with torch.inference_mode():
                tokens = self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            for (own, place, _), vector in zip(some, torch.nn.functional.normalize(tokens.sum(1)), strict=True):
                own[place] = vector.numpy()
        return [[(page, own[page, start]) for page, start in sorted(own)] for own in answers]


class Clips:
    rows = 8

    def __init__(self, folder: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(1)
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()

    def __call__(self, cells: list[bytes]) -> list[list[Any]]:
        import numpy as np
        import torch

        sounds = []
        for cell in cells:
            with wave.open(io.BytesIO(cell)) as file:
                sounds.append(np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768))
        features = self._processor(sounds, sampling_rate=16000, return_tensors="pt").input_features
        with torch.inference_mode():
            tokens = self._model.generate(features, language="en", num_beams=1)
        return [[(None, {"text": text})] for text in self._processor.batch_decode(tokens, skip_special_tokens=True)]


WORKLOADS = {"urls": Urls, "pdfs": Pdfs, "videos": Videos, "clips": Clips}
