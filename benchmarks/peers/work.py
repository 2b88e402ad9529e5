"""The work itself, as an expert writes it for any framework: batched, in inference mode, one thread a process."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Work(Protocol):
    batch: int

    def load(self, path: str) -> Any: ...

    def predict(self, loaded: Any) -> list[Any]: ...


class Job(NamedTuple):
    work: str
    """"timm:NAME", "onnx:FILE", "nothing", or "shardrun:" and the JSON of a model with its options."""
    source: str
    out: str
    processes: int
    gpus: int

    @classmethod
    def from_arguments(cls) -> "Job":
        work, source, out, processes = sys.argv[1:]
        os.makedirs(out, exist_ok=True)
        return cls(work, source, out, int(processes), int(os.environ.get("BENCH_GPUS", "0")))

    @property
    def batch(self) -> int:
        return 1024 if self.work == "nothing" else 64 if self.gpus else 16

    def paths(self) -> list[str]:
        return [entry.path for entry in os.scandir(self.source)]

    def output(self, path: str) -> str:
        return os.path.join(self.out, os.path.basename(path) + ".json")

    def write(self, paths: list[str], results: list[Any]) -> None:
        for path, result in zip(paths, results, strict=True):
            with open(self.output(path), "w") as file:
                file.write(json.dumps(result))

    def open(self, threads: int = 1) -> Work:
        kind, _, name = self.work.partition(":")
        kinds = {"timm": Timm, "onnx": Onnx, "nothing": Nothing, "shardrun": Borrowed}
        work: Work = kinds[kind](name, "cuda:0" if self.gpus else "cpu", threads)
        work.batch = work.batch or self.batch
        return work

    def do(self, work: Work, paths: list[str]) -> None:
        self.write(paths, work.predict([work.load(path) for path in paths]))


def _predictions(indices: list[list[int]], scores: list[list[float]], labels: list[str]) -> list[Any]:
    return [
        {"predictions": [{"index": i, "label": labels[i], "score": score} for i, score in zip(*row, strict=True)]}
        for row in zip(indices, scores, strict=True)
    ]


class Timm:
    """Batch norm folded in, channels last, and on a CPU batches that stay in the cache."""

    batch = 0

    def __init__(self, name: str, device: str, threads: int) -> None:
        import timm
        import torch
        from torch.fx.experimental.optimization import fuse

        torch.set_num_threads(threads)
        self._device = device
        self._net = timm.create_model(name, pretrained=True).eval().to(device)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self._net))
        self._net = fuse(self._net).to(memory_format=torch.channels_last)
        names = timm.data.ImageNetInfo()
        self._labels = [names.index_to_description(index) for index in range(1000)]

    def load(self, path: str) -> Any:
        from PIL import Image

        return self.transform(Image.open(path).convert("RGB"))

    def predict(self, loaded: Any) -> list[Any]:
        import torch

        with torch.inference_mode():
            batch = loaded if torch.is_tensor(loaded) else torch.stack(loaded)
            batch = batch.to(self._device, non_blocking=True, memory_format=torch.channels_last)
            parts = batch.split(4) if self._device == "cpu" else [batch]
            best = torch.cat(list(map(self._net, parts))).softmax(1).topk(5)
        return _predictions(best.indices.tolist(), best.values.tolist(), self._labels)


class Onnx:
    """ImageNet's preprocessing with Pillow and NumPy, so that no process pays for importing torch."""

    batch = 0

    def __init__(self, file: str, device: str, threads: int) -> None:
        import numpy as np
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        if device != "cpu":
            onnxruntime.preload_dlls()
        provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
        self._session = onnxruntime.InferenceSession(file, options, providers=[provider])
        mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[:, :, None, None]
        self._scale, self._offset = 1 / (255 * std), -mean / std
        self._labels = [str(index) for index in range(1000)]

    def load(self, path: str) -> Any:
        import numpy as np
        from PIL import Image

        image = Image.open(path).convert("RGB")
        width, height = (256 * side // min(image.size) for side in image.size)
        left, top = round((width - 224) / 2), round((height - 224) / 2)
        crop = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
        return np.asarray(crop).transpose(2, 0, 1).astype(np.float32, order="C") * self._scale + self._offset

    def predict(self, loaded: Any) -> list[Any]:
        import numpy as np

        logits = self._session.run(None, {"x": np.asarray(loaded)})[0]
        scores = np.exp(logits - logits.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
        best = np.argsort(-scores, 1)[:, :5]
        return _predictions(best.tolist(), np.take_along_axis(scores, best, 1).tolist(), self._labels)


class Nothing:
    batch = 0

    def __init__(self, name: str, device: str, threads: int) -> None:
        pass

    def load(self, path: str) -> Any:
        return 0

    def predict(self, loaded: Any) -> list[Any]:
        return [{}] * len(loaded)


class Borrowed:
    """shardrun's own built-in model, to tell what its models gain from what its runner costs."""

    def __init__(self, described: str, device: str, threads: int) -> None:
        from shardrun.models.base import Placement
        from shardrun.models.loading import load_handler
        from shardrun.models.spec import parse_model

        model, options = json.loads(described)
        self._handler = load_handler(parse_model(model, None, options), Placement(device, threads))
        self.batch = self._handler.batch_size or 0

    def load(self, path: str) -> Any:
        from shardrun import Item

        return self._handler.load(Item(Path(path)))

    def predict(self, loaded: Any) -> list[Any]:
        return list(self._handler.predict(loaded))
