"""Handlers that cost a known amount, so that what is left is shardrun's."""

import os
import time
from pathlib import Path
from typing import Any

import shardrun


def nothing(path: Path) -> dict[str, Any]:
    return {}


def fifth_of_a_second(path: Path) -> float:
    time.sleep(0.2)
    return time.time()


class SlowToRead(shardrun.Handler):
    def load(self, item: shardrun.Item) -> None:
        time.sleep(0.05)

    def predict(self, batch: list[None]) -> list[list[float]]:
        began = time.time()
        time.sleep(0.004 * len(batch))
        return [[began, time.time()]] * len(batch)


class SlowToDecode(shardrun.Handler):
    def load(self, item: shardrun.Item) -> int:
        return sum(number * number for number in range(100_000))

    def predict(self, batch: list[int]) -> list[int]:
        time.sleep(0.001)
        return batch


def two_labels(given: dict[str, str] | Path) -> dict[str, object]:
    label = given["text"] if isinstance(given, dict) else given.name
    return {"predictions": [{"label": label, "score": 0.75}, {"label": "other", "score": 0.25}]}


class RowLengths(shardrun.Handler):
    def predict(self, batch: list[dict[str, str]]) -> list[int]:
        return [len(row["text"]) for row in batch]


class Announced(shardrun.Handler):
    """Does nothing, and leaves files that tell when it had loaded and which item was its first."""

    batch_size = 1

    def __init__(self) -> None:
        self._note = Path(os.environ["BENCH_NOTES"], str(os.getpid()))
        self._loaded: float | None = time.time()

    def predict(self, batch: list[Path]) -> list[dict[str, Any]]:
        if self._loaded:
            self._note.write_text(f"{self._loaded} {batch[0]}")
            self._loaded = None
        return [{}]


class HdMask(shardrun.Handler):
    """A mask of 2 MB for each frame, whatever the frame's size."""

    batch_size = 1

    def load(self, item: shardrun.Item) -> Any:
        import numpy as np

        return np.asarray(shardrun.read_image(item).convert("L").resize((1920, 1080), 0))

    def predict(self, batch: list[Any]) -> list[Any]:
        return batch


class Thumbnail(shardrun.Handler):
    """Its results are as large as a model's vectors."""

    batch_size = 16

    def load(self, item: shardrun.Item) -> Any:
        import numpy as np

        return np.asarray(shardrun.read_image(item).resize((16, 16), 0), np.float32).ravel()

    def predict(self, batch: list[Any]) -> list[Any]:
        return batch


class SleepOnFrames(shardrun.Handler):
    batch_size = 1

    def load(self, item: shardrun.Item) -> Any:
        return shardrun.read_image(item)

    def predict(self, batch: list[Any]) -> list[Any]:
        time.sleep(0.025)
        return batch


def append_all(item: shardrun.Item, parts: Any, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(mask.tobytes() for _, mask in parts)
