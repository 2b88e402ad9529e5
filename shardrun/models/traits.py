"""One record of what a model takes and how it is called, so that a worker never asks what class its handler is."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardrun.cutters.cutter import Cutter
from shardrun.errors import UsageError
from shardrun.handler import Handler, PartsHandler
from shardrun.models.base import BuiltIn, RuntimeTraits
from shardrun.models.spec import ModelSpec, takes_folders
from shardrun.util import event_loop


@dataclass(frozen=True)
class ModelTraits:
    """The defaults are those of a user's handler."""

    title: str
    """What the log calls it."""
    include: tuple[str, ...]
    loop: Literal["batches", "async", "program"]
    """Whether `predict` takes a batch, is `async def`, or starts a program on a folder."""
    has_own_load: bool
    has_own_save: bool
    cutter: Cutter | None = None
    """Set if the model cuts its inputs into parts."""
    join: Literal["", "own", "inner"] = ""
    """Whether it joins their results: as a `PartsHandler` may, or as a built-in model whose parts only it knows of."""
    is_built_in: bool = False
    """A built-in model never reuses a result's memory, and may mark a result as cut off."""
    task: str | None = None
    weights: str | None = None
    first_batch: int = 1
    sure_batch: int = 1
    runtime: RuntimeTraits = field(default_factory=RuntimeTraits)
    counts: Counter[str] = field(default_factory=Counter)
    identify: Callable[[Any], dict[str, Any]] | None = None

    @property
    def cut(self) -> str | None:
        return self.cutter.name if self.cutter else None


def traits_of(handler: Handler, spec: ModelSpec) -> ModelTraits:
    _check_numbers(handler)
    traits = ModelTraits(
        title=os.path.basename(spec.command[0]) if spec.command else spec.attribute,
        include=(handler.include,) if isinstance(handler.include, str) else tuple(handler.include or ()),
        loop="batches",
        has_own_load=getattr(handler.load, "__func__", None) is not Handler.load,
        has_own_save=getattr(handler.save, "__func__", None) is not Handler.save,
    )
    if takes_folders(spec.command):
        return replace(traits, loop="program")
    if event_loop.is_async(handler.predict):
        traits = replace(traits, loop="async")
    if isinstance(handler, PartsHandler):
        from shardrun.cutters.own import OwnParts

        joins = getattr(handler.join, "__func__", None) is not PartsHandler.join
        return replace(traits, cutter=OwnParts(handler.parts), join="own" if joins else "")
    if isinstance(cutter := getattr(handler, "cutter", None), Cutter):
        traits = replace(traits, cutter=cutter)
    if not isinstance(handler, BuiltIn):
        return traits
    return replace(
        traits,
        title=", ".join((handler.runtime, *handler.fast_paths)),
        include=spec.outline.include if spec.outline else traits.include,
        is_built_in=True,
        join="inner" if handler.joined else "",
        task=None if spec.outline else handler.task,
        weights=handler.weights,
        first_batch=handler.first_batch,
        sure_batch=handler.sure_batch,
        runtime=handler,
        counts=handler.counts,
        identify=handler.identify,
    )


def _check_numbers(handler: Handler) -> None:
    for name in ("batch_size", "load_threads", "save_threads"):
        if (count := getattr(handler, name)) is not None and not (isinstance(count, int) and count > 0):
            raise UsageError(f"{type(handler).__name__}.{name} cannot be {count!r}: it must be 1 or more, or None.")
