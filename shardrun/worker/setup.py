"""Make a worker's handler, and say what it is."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from shardrun.config.parsers import suffix as read_suffix
from shardrun.errors import UsageError
from shardrun.inputs.source import open_source
from shardrun.job.output_kinds import open_outputs
from shardrun.job.protocol.outputs import Outputs
from shardrun.models.base import BuiltIn
from shardrun.models.loading import load_handler
from shardrun.storage import open_output
from shardrun.util import event_loop
from shardrun.worker.messages import PartsDone, Ready, Resumed, Ticket, WorkerConfig
from shardrun.worker.work.base import Context, Work
from shardrun.worker.work.file import FileWork


def set_up(config: WorkerConfig, journal: Callable[[PartsDone | Resumed], None]) -> tuple[Context, str]:
    """Return the worker's context, and the handler's own suffix, which `--suffix` replaces."""
    storage = open_output(config.out, not config.settings.no_fsync)
    source = replace(open_source(config.source, may_come_later=True), identity=config.source_identity)
    outputs: Outputs = open_outputs(storage, config.runner, config.settings.placeholder, bool(config.settings.pieces))
    placement = replace(config.placement, serve=config.settings.serve, endpoint=config.settings.endpoint)
    handler = load_handler(config.model, placement)
    name = type(handler).__name__
    try:
        own_suffix = read_suffix(handler.suffix)
    except ValueError as error:
        raise UsageError(f"{name}.suffix cannot be {handler.suffix!r}: {error}.") from None
    if handler.batch_size is not None and not (isinstance(handler.batch_size, int) and handler.batch_size > 0):
        raise UsageError(f"{name}.batch_size cannot be {handler.batch_size!r}: it must be 1 or more, or None.")
    handler.suffix = own_suffix if config.settings.suffix is None else config.settings.suffix
    context = Context(config, handler, source, storage, outputs, journal)
    if config.settings.pieces and context.has_own_save:
        raise UsageError(
            f"{name} has a save(), and {config.settings.pieces} puts many results in one file. Return them instead."
        )
    _check_loop(context)
    return context, own_suffix


def _check_loop(context: Context) -> None:
    """Refuse what belongs to the other predict loop."""
    name, settings = context.config.model.attribute, context.settings
    if not context.is_async:
        if settings.concurrency:
            raise UsageError(f"--concurrency is for `async def`, which {name} is not. --workers-per-gpu runs several.")
        return
    if isinstance(settings.batch_size, int):
        raise UsageError(f"--batch-size does not go with {name}, which is async: it takes one item. Use --concurrency.")
    for step in ("load", "save"):
        if event_loop.is_async(getattr(context.handler, step)):
            raise UsageError(f"{name}.{step} cannot be async: it runs in threads. Do the awaiting in predict.")


def describe(context: Context, suffix: str, batch_size: int = 1, prefetch: bool = False) -> Ready:
    handler, model = context.handler, context.config.model
    include = (handler.include,) if isinstance(handler.include, str) else tuple(handler.include or ())
    if model.outline:
        return Ready(suffix, model.outline.include, None, None, cast(BuiltIn, handler).runtime, batch_size, prefetch)
    if isinstance(handler, BuiltIn):
        runtime = ", ".join((handler.runtime, *handler.fast_paths))
        ready = Ready(suffix, include, handler.task, handler.weights, runtime, batch_size, prefetch)
        if handler.device == "cpu":
            return ready
        import psutil

        return replace(ready, offers_fp16=handler.offers_fp16, resident_bytes=psutil.Process().memory_info().rss)
    runtime = os.path.basename(model.command[0]) if model.command else model.attribute
    return Ready(suffix, include, None, None, runtime, batch_size, prefetch)


def work_for(context: Context, ticket: Ticket) -> Work:
    if ticket.piece is None:
        return FileWork(context, ticket)
    from shardrun.worker.work.piece import PieceWork

    return PieceWork(context, ticket)
