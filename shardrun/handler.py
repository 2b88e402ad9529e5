"""`Handler`: the class that users' models are written against."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardrun.formats.encode import encode
from shardrun.item import Item


class Handler:
    """A model with its reading and writing. Only `predict` is required.

    Each worker makes one instance, after it is pinned to its device. The `-o` options are the keyword arguments.
    `load` and `save` run in several threads at once, beside `predict`, which has one thread to itself.
    """

    suffix: str = ".json"
    """What is added to an input's name to name its output. Without `save`, it also picks the format."""

    include: Sequence[str] = ()
    """Globs of the files to take, in any letter case. Empty means every file."""

    batch_size: int | None = None
    """The most items per `predict`. None finds a size by measuring. `--batch-size` wins over this."""

    load_threads: int | None = None
    save_threads: int | None = None
    """The most threads that may run `load`, and `save`, at once. 1 suits code that is not thread-safe."""

    device: str = "cpu"
    """"cuda:0" or "cpu". A worker sets it before `__init__` runs."""

    def load(self, item: Item) -> Any:
        """Read and decode one item. Arrays of different shapes never share a batch."""
        return item.path

    def predict(self, batch: Any) -> Any:
        """Turn a list of what `load` returned into as many results, in the same order.

        As `async def`, it takes one such value and returns its result, and `--concurrency` calls are in flight.
        """
        raise NotImplementedError(f"{type(self).__name__} has no predict(self, batch) method")

    def save(self, result: Any, item: Item, path: Path) -> None:
        """Write one result at `path`, as a file or a folder. Without an override, `suffix` picks the format."""
        path.write_bytes(encode(result, self.suffix))

    def close(self) -> Any:
        """Called once, when the worker has no more to do. It may be `async def`."""


class PartsHandler(Handler):
    """A handler that cuts each input into parts, such as a slide's tiles. `load` and `predict` then get the parts."""

    def parts(self, item: Item) -> Iterable[tuple[Mapping[str, Any], Any]]:
        """Yield each part's fields for the output, and its content: always the same parts, in the same order.

        The content is text, bytes, an image, an array or any other object; or a function that returns one of the last
        three, which is called in a loader thread, and not at all for a part that is finished.
        """
        raise NotImplementedError(f"{type(self).__name__} has no parts(self, item) method")

    def join(self, item: Item, parts: Iterator[tuple[dict[str, Any], Any]], path: Path) -> None:
        """Override this to write each input's one output at `path`, from its parts' fields and results, in order."""
