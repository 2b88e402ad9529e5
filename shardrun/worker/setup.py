"""Make a worker's handler, and say what it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from shardrun.config.parsers import suffix as read_suffix
from shardrun.config.results import LINE_SUFFIXES, NOTHING_TO_JOIN
from shardrun.config.settings import Settings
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
    shape = shape_of(settings, own_suffix, traits.cut, traits.join)
    handler.suffix = shape["suffix"]
    job = Job(storage, Manifest(shape, {}), config.runner)
    context = Context(config, handler, traits, root, storage, job.sink.outputs, journal)
    if traits.is_built_in and not config.model.outline:
        _check_built_in(cast(BuiltIn, handler), job, settings, own_suffix)
    _check_loop(context)
    if settings.join and not job.cutters.splitting:
        raise UsageError(NOTHING_TO_JOIN)
    if not job.sink.writer:
        return context, own_suffix
    from shardrun.worker.work.cutting import Cutting

    cutting = Cutting(job, config, handler, traits, root.storage, board, spare_folder(config.runner))
    handler.suffix = own_suffix if traits.is_built_in and job.cutters.join else handler.suffix  # not the join's
    if settings.suffix in LINE_SUFFIXES[1:]:  # it is the pieces'
        cutting.file_suffix = own_suffix
    return replace(context, cutting=cutting), own_suffix


def _load(config: WorkerConfig) -> Handler:
    settings = config.settings
    if takes_folders(words := config.model.command):
        return FolderCommand(words, settings.produces, settings.strip, spare_folder(config.runner))
    return load_handler(config.model, replace(config.placement, serve=settings.serve, endpoint=settings.endpoint))


def _check_built_in(handler: BuiltIn, job: Job, settings: Settings, own_suffix: str) -> None:
    for kind in job.cutters if not job.cutters.has_user_cut else ():
        if kind.gives and set(kind.gives).isdisjoint(handler.include or ()):
            raise UsageError(kind.wrong_model)
    if own_suffix and (not job.sink.writer or job.cutters.has_inner_cut or job.cutters.has_part_files):
        handler.refuse_suffix(own_suffix, handler.suffix)
    elif job.cutters.join and not settings.join and ".txt" not in handler.other_suffixes:
        raise UsageError(
            f"--suffix {handler.suffix} joins the texts of parts, and this model gives none for {handler.task}."
        )


def _check_loop(context: Context) -> None:
    """Refuse what belongs to the other predict loop."""
    name, settings = context.config.model.attribute, context.settings
    if context.traits.loop != "async":
        if settings.concurrency:
            raise UsageError(f"--concurrency is for `async def`, which {name} is not. --workers-per-gpu runs several.")
        if settings.rate:
            raise UsageError(f"--rate is for `async def`, which {name} is not.")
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
        join=traits.join,
    )


def work_for(context: Context, ticket: Ticket) -> Work:
    if ticket.piece is None:
        return (ProgramWork if context.traits.loop == "program" else FileWork)(context, ticket)
    from shardrun.inputs.split.splitter import WholeFile
    from shardrun.inputs.split.stretch import FileStretch, Joining
    from shardrun.worker.work import cut_file, joined, piece, stretch

    assert context.cutting
    one_file = joined.JoinWork if context.cutting.job.cutters.are_joined else cut_file.CutFileWork
    kinds: dict[type, type[Work]] = {
        WholeFile: one_file,
        FileStretch: stretch.StretchWork,
        Joining: stretch.JoinPiecesWork,
    }
    return kinds.get(type(ticket.piece.splitter), piece.PieceWork)(context, ticket)
