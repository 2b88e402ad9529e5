"""What a worker tells a model about its place, and what a built-in model tells the worker."""

from dataclasses import dataclass

from shardrun.handler import Handler


@dataclass(frozen=True)
class Placement:
    """Where one worker computes. The process is already pinned, so its GPU is always "cuda:0"."""

    device: str = "cpu"
    threads: int = 1
    """This worker's share of the allotted cores."""
    memory_fraction: float | None = None
    """`--gpu-memory` as a part of the GPU's memory, where that is known."""
    memory_bytes: int | None = None
    """`--gpu-memory` in bytes, where that is known."""


class BuiltIn(Handler):
    """A handler that ships with shardrun."""

    task: str
    """The task that it performs, whether asked for or taken from the model."""

    runtime: str
    """For the log: "torch 2.6.0, float32", or "onnxruntime 1.21.0, CUDAExecutionProvider"."""

    weights: str | None = None
    """A digest of weights that came from a hub, the same on every machine. Local files are hashed by the runner."""
