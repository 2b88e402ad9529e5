"""What shardrun is timed against, tuned as an expert would. Each prints the time and its count, until it is killed.

python -m benchmarks.gpu.peers KIND DEVICE PRECISION CORES MODEL IN [ARCHITECTURE SIZE]
"""

import itertools
import json
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch


class Classifier:
    """Channels last, weights in the chosen precision, normalising and top five on the GPU, and cuDNN's own tuning."""

    def __init__(self, device: str, dtype: torch.dtype, weights: str, architecture: str, size: int) -> None:
        import timm

        torch.backends.cudnn.benchmark = True
        model = timm.create_model(architecture, checkpoint_path=weights).eval()
        config = timm.data.resolve_model_data_config(model)
        self.device, self.size, self.scaled = device, size, int(size / config["crop_pct"])
        self.batch = 8 if device == "cpu" else 256
        self._model, self._dtype = model.to(device, dtype, memory_format=torch.channels_last), dtype
        self._mean, self._std = 255 * torch.tensor([config["mean"], config["std"]], device=device)[:, :, None, None]

    def prepare(self, image: torch.Tensor) -> torch.Tensor:
        from torchvision.transforms.v2 import InterpolationMode, functional

        small = functional.resize(image, [self.scaled], InterpolationMode.BICUBIC, antialias=True)
        return functional.center_crop(small, [self.size])

    @torch.inference_mode()
    def start(self, pixels: torch.Tensor) -> Any:
        """Return a function that waits for the scores and the classes."""
        values = (pixels.to(self.device, non_blocking=True) - self._mean) / self._std
        best = self._model(values.to(self._dtype, memory_format=torch.channels_last)).float().softmax(1).topk(5)
        copies, done = [each.to("cpu", non_blocking=True) for each in best], None
        if self.device != "cpu":
            (done := torch.cuda.Event(blocking=True)).record()

        def wait() -> list[Any]:
            if done:
                done.synchronize()
            return [each.tolist() for each in copies]

        return wait


def classify(model: Classifier, batches: Iterable[torch.Tensor], writes: bool) -> Iterator[int]:
    """A thread waits for each batch and writes a file for each image, while the next two are started."""
    names, pending = itertools.count(), list[Future[int]]()

    def finish(wait: Any) -> int:
        scores, classes = wait()
        for row in zip(classes, scores, strict=True) if writes else ():
            with open(f"{next(names)}.json", "w") as file:
                file.write(json.dumps({"predictions": [{"index": i, "score": s} for i, s in zip(*row, strict=True)]}))
        return len(scores)

    with ThreadPoolExecutor(1) as writer:
        for batch in batches:
            pending.append(writer.submit(finish, model.start(batch)))
            if len(pending) > 2:
                yield pending.pop(0).result()


class Files(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, source: str, model: Classifier, decodes: bool) -> None:
        self._paths, self._model, self._decodes = [str(path) for path in Path(source).iterdir()], model, decodes

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> torch.Tensor:
        from torchvision import io

        data = io.read_file(self._paths[index % len(self._paths)])
        return self._model.prepare(io.decode_jpeg(data, io.ImageReadMode.RGB)) if self._decodes else data


def with_dataloader(model: Classifier, source: str, cores: int) -> Iterator[int]:
    """torchvision's decoder and its uint8 resize, which together take half the time of the usual Pillow transform."""
    pinned = model.device != "cpu"
    files = Files(source, model, decodes=True)
    loader = torch.utils.data.DataLoader(
        files, model.batch // 2, num_workers=cores, pin_memory=pinned, multiprocessing_context="fork"
    )
    return classify(model, loader, writes=True)


def with_nvjpeg(model: Classifier, source: str, cores: int) -> Iterator[int]:
    """Batched decoding on the device, and there a resize for each image. A thread reads the files ahead."""
    from torchvision import io

    files = Files(source, model, decodes=False)

    def read(first: int) -> list[torch.Tensor]:
        return [files[first + at] for at in range(model.batch)]

    def batches() -> Iterator[torch.Tensor]:
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read, 0)
            for first in itertools.count(model.batch, model.batch):
                data, ahead = ahead.result(), reader.submit(read, first)
                yield torch.stack(list(map(model.prepare, io.decode_jpeg(data, io.ImageReadMode.RGB, model.device))))

    return classify(model, batches(), writes=True)


def alone(model: Classifier, source: str, cores: int) -> Iterator[int]:
    pixels = torch.randint(256, (model.batch, 3, model.size, model.size), dtype=torch.uint8, device=model.device)
    return classify(model, itertools.repeat(pixels), writes=False)


def embed_texts(device: str, dtype: torch.dtype, folder: str, source: str) -> Iterator[int]:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(folder, device=device).to(dtype), Path(source).read_text().splitlines()
    while True:
        yield len(model.encode(texts, batch_size=256))


def main(kind: str, device: str, precision: str, cores: str, model: str, source: str, *shape: str) -> None:
    warnings.simplefilter("ignore")
    dtype = torch.float16 if precision == "fp16" else torch.float32
    if kind == "sentence-transformers":
        counts = embed_texts(device, dtype, model, source)
    else:
        loop = {"DataLoader": with_dataloader, "nvJPEG": with_nvjpeg, "model alone": alone}[kind]
        counts = loop(Classifier(device, dtype, model, shape[0], int(shape[1])), source, int(cores))
    for count in itertools.accumulate(counts):
        print(time.monotonic(), count, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
