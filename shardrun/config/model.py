"""The model that a run's settings name, checked against the other settings before anything is loaded."""

import importlib.util
from dataclasses import replace

from shardrun.config.results import LINE_SUFFIXES, NOTHING_TO_JOIN, joins_in_call, joins_texts, refuse_for_pieces
from shardrun.config.settings import DEFAULT_MODEL, OPTIONS, Settings
from shardrun.errors import UsageError, missing_extra
from shardrun.formats.encode import can_encode, extension_of
from shardrun.models.llm.engines import EngineCommand
from shardrun.models.registry import RUNTIMES
from shardrun.models.spec import ModelSpec, parse_function, parse_model, refuse_for_inputs, takes_folders


def read_model(settings: Settings) -> ModelSpec:
    spec = parse_model(settings.model or DEFAULT_MODEL, settings.task, settings.option, settings.command)
    refuse_for_inputs(spec, has_rows=settings.has_rows, has_files=bool(settings.from_ or not settings.has_rows))
    if spec.is_built_in and (module := RUNTIMES[spec.kind].preparer):
        spec = importlib.import_module(module).prepare(spec, settings.has_rows, bool(settings.from_))
    cut_code, join_code = parse_function(settings.cut, "--cut"), parse_function(settings.join, "--join")
    spec = replace(spec, cut_code=cut_code, join_code=join_code, joins_in_call=joins_in_call(settings))
    _check_parts(settings, spec)
    if spec.is_served:
        _check_engine(settings)
        _check_budget(settings, spec)
    else:
        _refuse(settings, "is for --model llm:NAME", "serve", "endpoint", "price", "budget")
        if spec.is_built_in or spec.command:
            _refuse(settings, "is for llm: and `async def`. --workers-per-gpu runs several of this", "concurrency")
            _refuse(settings, "is for llm: and `async def`", "rate")
    is_of_lines = (settings.pieces or spec.cut) and settings.suffix in LINE_SUFFIXES
    suffix = None if is_of_lines or settings.join else settings.suffix
    if suffix and joins_texts(settings, settings.has_parts):
        suffix = ".txt"
    if spec.outline and suffix is not None and f".{extension_of(suffix)}" not in (legal := spec.outline.suffixes):
        raise UsageError(f"{settings.model} cannot write {suffix!r}. --suffix can be {', '.join(legal)}.")
    if spec.is_built_in and suffix is not None and not can_encode(suffix):
        raise UsageError(
            f"No built-in model writes {suffix!r}. Leave out --suffix: `shardrun collect` makes a table of the results."
        )
    return spec


def _check_parts(settings: Settings, spec: ModelSpec) -> None:
    if not takes_folders(spec.command):
        _refuse(settings, "is for a command with {in_dir} and {out_dir}", "produces")
    if settings.frames and not importlib.util.find_spec("av"):
        raise missing_extra("--frames", "video")
    if spec.cut:
        refuse_for_pieces(settings, "-o chunk", has_parts=True)
    elif settings.join and not settings.has_parts and (spec.is_built_in or spec.command):
        raise UsageError(NOTHING_TO_JOIN)
    if spec.outline and settings.frames and not settings.cut and "*.txt" in spec.outline.include:
        raise UsageError("--frames gives the model images, so it needs -o prompt, with no {text} in it.")


def _check_engine(settings: Settings) -> None:
    _refuse(settings, "does not go with llm:, whose engine manages its own memory", "cpu_fallback")
    if isinstance(settings.batch_size, int):
        raise UsageError("--batch-size does not go with llm:, whose engine forms the batches. Use --concurrency.")
    if settings.endpoint and settings.gpus is not None and settings.gpus.strip().lower() != "none":
        raise UsageError(f"--gpus {settings.gpus} does not go with --endpoint, which takes no GPU here.")
    if settings.serve:
        EngineCommand.parse(settings.serve).refuse_for(settings.gpus_per_worker or 1, bool(settings.gpu_memory))


def _check_budget(settings: Settings, spec: ModelSpec) -> None:
    if not settings.budget:
        return
    from shardrun.models.llm.options import LlmOptions
    from shardrun.models.llm.replies import CHAT
    from shardrun.models.llm.worst_case import LIMITS, NO_LIMIT

    if settings.price and isinstance(settings.budget, int):
        raise UsageError("With --price, --budget is money. Write the sum in full, or for tokens leave out --price.")
    if not settings.price and settings.budget < 200:
        raise UsageError(
            f"--budget {settings.budget:g} is too few tokens for a request. For money, add --price IN,OUT."
        )
    options = LlmOptions(spec.target, spec.options)
    may_be_batch = settings.has_rows and not (options.prompt or settings.from_)  # its rows may have their own limits
    if not may_be_batch and options.fields(CHAT).keys().isdisjoint(LIMITS):
        raise UsageError(NO_LIMIT)


def _refuse(settings: Settings, reason: str, *names: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise UsageError(f"{OPTIONS[name].flag} {reason}.")
