"""Make a worker's handler, and say what it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from shardrun.config.loading import refuse_for_pieces
from shardrun.config.parsers import suffix as read_suffix
from shardrun.errors import UsageError
from shardrun.handler import Handler
from shardrun.inputs.root import open_root
from shardrun.job.kind import Job, shape_of
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.base import BuiltIn
from shardrun.models.loading import load_handler
from shardrun.models.spec import takes_folders
from shardrun.models.traits import traits_of
from shardrun.models.user.folder_command import FolderCommand
from shardrun.storage import open_output
from shardrun.util import event_loop
from shardrun.worker import tracebacks
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import Journalled, Ready, Ticket, WorkerConfig
from shardrun.worker.work.base import Context, Work, spare_folder
from shardrun.worker.work.file import FileWork
from shardrun.worker.work.program_file import ProgramWork


def set_up(config: WorkerConfig, journal: Callable[[Journalled], None], board: ActivityBoard) -> tuple[Context, str]:
    """Return the worker's context, and the handler's own suffix, which `--suffix` replaces."""
    settings = config.settings
    tracebacks.given_words[:] = (f"{key}={value}" for key, value in config.model.options.items())
    storage = open_output(config.out, not settings.no_fsync)
    root = replace(open_root(config.root, may_come_later=True), identity=config.root_identity)
    handler = _load(config)
    name, traits = type(handler).__name__, traits_of(handler, config.model)
    try:
        own_suffix = read_suffix(handler.suffix)
    except ValueError as error:
        raise UsageError(f"{name}.suffix cannot be {handler.suffix!r}: {error}.") from None
    shape = shape_of(settings, own_suffix, traits.cut)
    handler.suffix = shape["suffix"]
    job = Job(storage, Manifest(shape, {}), config.runner)
    context = Context(config, handler, traits, root, storage, job.sink.outputs, journal)
    if traits.is_built_in and not config.model.outline:
        _check_built_in(cast(BuiltIn, handler), job, own_suffix)
    _check_loop(context)
    if not job.sink.writer:
        return context, own_suffix
    refuse_for_pieces(settings, cause := job.flag or f"{name}.parts()")
    if traits.has_own_save:
        raise UsageError(f"{name} has a save(), and {cause} puts many results in one file. Return them instead.")
    from shardrun.worker.work.piece_parts import Cutting

    cutting = Cutting(job, config, root.storage, traits.cutter, board, spare_folder(config.runner))
    return replace(context, cutting=cutting), own_suffix


def _load(config: WorkerConfig) -> Handler:
    settings = config.settings
    if takes_folders(words := config.model.command):
        return FolderCommand(words, settings.produces, settings.strip, spare_folder(config.runner))
    return load_handler(config.model, replace(config.placement, serve=settings.serve, endpoint=settings.endpoint))


def _check_built_in(handler: BuiltIn, job: Job, own_suffix: str) -> None:
    for kind in job.cutters:
        if kind.gives and set(kind.gives).isdisjoint(handler.include or ()):
            raise UsageError(kind.wrong_model)
    if own_suffix and not job.sink.writer:
        handler.refuse_suffix(own_suffix, handler.suffix)


def _check_loop(context: Context) -> None:
    """Refuse what belongs to the other predict loop."""
    name, settings = context.config.model.attribute, context.settings
    if context.traits.loop != "async":
        if settings.concurrency:
            raise UsageError(f"--concurrency is for `async def`, which {name} is not. --workers-per-gpu runs several.")
        return
    if isinstance(settings.batch_size, int):
        raise UsageError(f"--batch-size does not go with {name}, which is async: it takes one item. Use --concurrency.")
    for step in ("load", "save"):
        if event_loop.is_async(getattr(context.handler, step)):
            raise UsageError(f"{name}.{step} cannot be async: it runs in threads. Do the awaiting in predict.")


def describe(context: Context, suffix: str, batch_size: int = 1, prefetch: bool = False) -> Ready:
    traits, resident = context.traits, 0
    if traits.is_built_in and not context.config.model.is_served:
        import psutil

        resident = psutil.Process().memory_info().rss
    return Ready(
        suffix,
        traits.include,
        traits.task,
        traits.weights,
        traits.title,
        batch_size,
        prefetch,
        resident,
        cut=traits.cut,
    )


def work_for(context: Context, ticket: Ticket) -> Work:
    if ticket.piece is None:
        return (ProgramWork if context.traits.loop == "program" else FileWork)(context, ticket)
    from shardrun.inputs.split.splitter import WholeFile
    from shardrun.worker.work.cut_file import CutFileWork
    from shardrun.worker.work.piece import PieceWork

    return (CutFileWork if isinstance(ticket.piece.splitter, WholeFile) else PieceWork)(context, ticket)
