"""`Placement`, which a worker gives to a model, and the base class of built-in handlers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardrun.errors import UsageError
from shardrun.formats.encode import extension_of
from shardrun.handler import Handler
from shardrun.item import Item

if TYPE_CHECKING:
    from shardrun.cutters.cutter import Cutter
    from shardrun.models.agreement import Measure

_ALIKE = {".npy": (".npy", ".json"), ".npz": (".npz", ".json"), ".png": (".png", ".npy", ".json")}
FIRST_BATCH_ON_A_GPU = 32
"""Smaller batches only measure how long it takes to launch kernels."""


@dataclass(frozen=True)
class Placement:
    """Where one worker computes. The process is already pinned, so its first GPU is always "cuda:0"."""

    device: str = "cpu"
    threads: int = 1
    """This worker's share of the allotted cores."""
    memory_fraction: float | None = None
    """`--gpu-memory` as a fraction of the GPU's memory, where that is known."""
    memory_bytes: int | None = None
    """`--gpu-memory` in bytes, where that is known."""
    gpus: int = 1
    """How many it sees, unless its device is the CPU."""
    serve: str | None = None
    endpoint: str | None = None
    """For a `ServedModel`: the engine to start, or the one that runs already."""


class MayBeCut:
    """A base for what a built-in model's `load` returns. The worker reads the mark once `predict` has returned."""

    is_cut_off: bool | None = False
    """The model saw only the start of the item, or its answer stopped at a limit. None says that it never does."""


def require_file(item: object) -> Item:
    if not isinstance(item, Item):
        raise UsageError("This model reads files, and --split gives it rows. Name their files with --from COLUMN.")
    return item


class RuntimeTraits:
    """What the worker needs to know of a loaded model. A task that wraps a `Network` passes on the network's."""

    runtime: str
    """For the log: "torch 2.6.0, float32", or "onnxruntime 1.21.0, CUDAExecutionProvider"."""
    fast_paths: Sequence[str] = ()
    """For the log: those that passed their check at load time."""
    half_precision: str | None = None
    """Under `-o precision=auto`, the one to try: "fp16", "bf16", or "" on a device that has neither."""
    overlaps = False
    """`start` returns while the device still computes, so the next batch is worth starting before this one ends."""
    between_steps: Callable[[], None] | None = None
    """For the worker to set. A handler may call it within a long batch, and `set_threads` may then be called."""

    def free_memory(self) -> None:
        """A batch ran out of memory: free what is cached only for speed."""

    def set_threads(self, count: int) -> None:
        """The worker's share of the cores has changed. It is called in the predicting thread."""


class BuiltIn(Handler, RuntimeTraits):
    """A handler that ships with shardrun."""

    task: str
    """The task that it performs, whether asked for or taken from the model."""
    weights: str | None = None
    """A digest of weights that came from a hub, the same on every machine. Local files are hashed by the runner."""
    first_batch = 1
    """Where the search for a batch size starts."""
    sure_batch = 1
    """Up to this size a larger batch is known to be quicker, though its items may vary too much for timing to tell."""
    measure: "Measure | None" = None
    """How results in half precision are compared with its own. Without one, `auto` stays in float32."""
    cutter: "Cutter | None" = None
    joined: Callable[[Iterator[tuple[dict[str, Any], Any]]], Any] | None = None
    """With this, its cutter's parts are its own affair: it makes an input's one result of their fields and results."""
    other_suffixes: tuple[str, ...] = ()
    """What it can write, beyond the formats that hold any result like its own."""

    def refuse_suffix(self, own: str, wanted: str) -> None:
        legal = (*_ALIKE.get(own, (own,)), *self.other_suffixes)
        if f".{extension_of(wanted)}" not in legal:
            raise UsageError(f"This model cannot write {wanted!r} for {self.task}. --suffix can be {', '.join(legal)}.")

    @cached_property
    def counts(self) -> Counter[str]:
        """Running totals for the summary: "prompt_tokens", "completion_tokens", and results that were "cut_off"."""
        return Counter()

    def identify(self, row: Any) -> dict[str, Any]:
        """The cells that a row's line holds without `--keep`, beside a result or an error."""
        return {}

    def start(self, batch: list[Any]) -> Callable[[], list[Any]]:
        """Launch a batch on the device. Return a function that waits for it and returns the results."""
        raise NotImplementedError

    def predict(self, batch: Any) -> Any:
        return self.start(batch)()


class ServedModel(BuiltIn):
    """A model in another process, its *engine*. `predict` is async, and may raise the errors of a server."""

    first_concurrency: int
    most_concurrency: int
    deadline: float
    """Stands in for `--timeout`, since a request may never end."""
    has_own_engine: bool
    """The worker started it, so a new worker has a new one."""

    async def check_health(self) -> None:
        """Send a request that no working engine fails, and raise as `predict` would."""
        raise NotImplementedError

    def engine_death(self) -> tuple[str, str] | None:
        """If the worker's own engine has ended: how, and the last lines of its output."""
        raise NotImplementedError
