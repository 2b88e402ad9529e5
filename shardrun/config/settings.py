"""Every option of a run, declared once. Its flag, variable, TOML key and reference entry come from here.

Workers get them all, in `WorkerConfig.settings`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from shardrun.config import parsers
from shardrun.models.registry import model_forms
from shardrun.summary import Price, RequestRate

DEFAULT_MODEL = "timm:resnet50.a1_in1k"
DEFAULT_STALE_AFTER = 60.0
DEFAULT_DPI = 150
LONGEST_DRAIN = 20.0
"""Under --budget, how long a run that is stopped waits for the requests in flight."""
DEFAULT_CONCURRENCY, MOST_CONCURRENCY = 16, 4096


@dataclass(frozen=True)
class Option:
    name: str
    group: str
    read: Callable[[Any], Any]
    metavar: str
    """The name of its value in the help. A switch has none."""
    help: str
    short: str = ""
    repeatable: bool = False
    is_path: bool = False
    """Whether the shell completes its value as a path."""
    shapes_job: bool = False
    """It decides the items or their outputs' names, so the manifest holds it and it can never change."""
    needs_split: bool = False
    conflicts: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def variable(self) -> str:
        return f"SHARDRUN_{self.name.rstrip('_').upper()}"


def _option(group: str, default: Any, read: Callable[[Any], Any], metavar: str, help: str, **more: Any) -> Any:
    about = {"group": group, "read": read, "metavar": metavar, "help": help, **more}
    return field(default_factory=lambda: default, metadata=about)


def _switch(group: str, help: str, **more: Any) -> Any:
    return _option(group, False, parsers.switch, "", help, **more)


def _model(value: Any) -> Any:
    return value if callable(value) or hasattr(value, "predict") else parsers.text(value)


@dataclass(frozen=True)
class Settings:
    command: tuple[str, ...] = ()
    """The words after `--`."""

    model: Any = _option("Model", None, _model, "SPEC", f"{model_forms()}. Default: {DEFAULT_MODEL}.", is_path=True)
    task: str | None = _option(
        "Model", None, parsers.text, "TASK",
        "classify, embed, segment, raw, or a Transformers task name. Default: from the model.",
    )  # fmt: skip
    option: dict[str, Any] = _option(
        "Model", {}, parsers.options, "KEY=VALUE",
        "A keyword argument for the handler, such as top_k=5. Numbers and booleans arrive typed.",
        short="-o", repeatable=True,
    )  # fmt: skip
    serve: str | None = _option(
        "Model", None, parsers.command_line, "ENGINE",
        "For llm:, the engine that each worker starts: vllm, sglang or transformers, with any options of its own, "
        "or a command line with {port}. Default: the first of those three that is installed.",
        conflicts=("endpoint",),
    )  # fmt: skip
    endpoint: str | None = _option(
        "Model", None, parsers.web_url, "URL",
        "For llm:, an engine that is running already, such as http://host:8000/v1. Its key is in OPENAI_API_KEY.",
        conflicts=("require_gpu", "gpu_memory", "gpus_per_worker"),
    )  # fmt: skip
    produces: str | None = _option(
        "Model", None, parsers.result_glob, "GLOB",
        "For a command with {in_dir} and {out_dir}, where an item's result is: 'runs/{stem}_seg.*'. "
        "Default: its name or stem, with any extension.",
    )  # fmt: skip
    accept_change: bool = _switch(
        "Model", "Keep the results of another model, prompt or handler source, and make only the rest with this one."
    )
    recompute: bool = _switch(
        "Model", "Set aside the results of another model, prompt or handler source, and make them with this one.",
        conflicts=("accept_change",),
    )  # fmt: skip
    reuse: tuple[str, ...] = _option(
        "Model", (), parsers.texts, "DIR", "Also take results from this other OUT, which is only read.",
        repeatable=True, is_path=True,
    )  # fmt: skip

    include: tuple[str, ...] = _option(
        "Items", (), parsers.texts, "GLOB",
        "Take only these files, in any letter case. Default: the handler's file types.", repeatable=True,
    )  # fmt: skip
    exclude: tuple[str, ...] = _option(
        "Items", (), parsers.texts, "GLOB", "Leave out these files and folders.", repeatable=True
    )
    files: str | None = _option(
        "Items", None, parsers.text, "LIST", "Take the items from a text file of paths under IN.", is_path=True
    )
    folders: int | None = _option(
        "Items", None, parsers.count, "DEPTH", "Each folder this deep under IN is one item.",
        shapes_job=True, conflicts=("files",),
    )  # fmt: skip
    suffix: str | None = _option(
        "Items", None, parsers.suffix, ".EXT", "Added to an input's name to name its output. Default: the handler's.",
        shapes_job=True,
    )  # fmt: skip
    drop_extension: bool = _switch("Items", "Name the output of b.jpg b.json, not b.jpg.json.", shapes_job=True)
    strip: str = _option(
        "Items", "", parsers.text, "TEXT", "Cut this ending from an input's name, such as _0000.nii.gz.",
        shapes_job=True,
    )  # fmt: skip
    sample: int | None = _option(
        "Items", None, parsers.count, "N",
        "Run only a random N of the files or rows, the same on every machine, and estimate the whole job.",
        conflicts=("follow",),
    )  # fmt: skip
    limit: int | None = _option("Items", None, parsers.count, "N", "Stop this runner after N files or rows.")
    follow: bool = _switch(
        "Items", "Keep taking new inputs once they stop changing; if IN is another job's OUT, until that is complete.",
        conflicts=("files",),
    )  # fmt: skip
    split: int | None = _option(
        "Items", None, parsers.count, "N",
        "Run tables in pieces of this many rows; with parts and no --from, each file in pieces of this many parts.",
        shapes_job=True, conflicts=("pack", "folders", "follow"),
    )  # fmt: skip
    pack: int | None = _option(
        "Items", None, parsers.count, "FILES", "One claim and one output for this many files.",
        shapes_job=True, conflicts=("follow", "expect"),
    )  # fmt: skip
    frames: float | str | None = _option(
        "Items", None, parsers.interval, "EVERY", "Run videos frame by frame: one for each TIME, such as 1s, or all.",
        shapes_job=True, conflicts=("pages", "folders"),
    )  # fmt: skip
    pages: bool = _switch("Items", "Run PDFs and TIFFs page by page.", shapes_job=True, conflicts=("folders",))
    dpi: int | None = _option(
        "Items", None, parsers.count, "N", f"With --pages, the resolution of a drawn page. Default: {DEFAULT_DPI}.",
        shapes_job=True,
    )  # fmt: skip
    cut: Any = _option(
        "Items", None, _model, "FILE.py:NAME",
        "Run each file part by part, as this function cuts it. It takes an item, and yields (fields, content).",
        is_path=True,
    )  # fmt: skip
    join: Any = _option(
        "Items", None, _model, "FILE.py:NAME",
        "Write each file's one output from the results of its parts, by this function of (item, parts, path).",
        is_path=True, conflicts=("pack", "from_", "expect"),
    )  # fmt: skip
    from_: str | None = _option(
        "Items", None, parsers.text, "COLUMN",
        "With --split, run the file that this column gives, as a path, a URL or bytes. In Python, it is from_.",
        shapes_job=True, needs_split=True,
    )  # fmt: skip
    keep: tuple[str, ...] = _option(
        "Items", (), parsers.texts, "COLUMN", "With --split, copy this column into the output.",
        repeatable=True, shapes_job=True, needs_split=True,
    )  # fmt: skip
    delimiter: str | None = _option(
        "Items", None, parsers.text, "CHAR", "With --split, what separates columns. Default: found from the file.",
        shapes_job=True, needs_split=True,
    )  # fmt: skip
    encoding: str | None = _option(
        "Items", None, parsers.text, "NAME", "With --split, the tables' encoding. Default: found from the file.",
        shapes_job=True, needs_split=True,
    )  # fmt: skip
    header: int | None = _option(
        "Items", None, partial(parsers.count, least=0), "LINE",
        "With --split, the line that names the columns, or 0 for none. Default: found from the file.",
        shapes_job=True, needs_split=True,
    )  # fmt: skip
    sheet: str | None = _option(
        "Items", None, parsers.text, "NAME", "With --split, a workbook's sheet. Default: the only one with data.",
        shapes_job=True, needs_split=True,
    )  # fmt: skip

    price: Price | None = _option(
        "Spending", None, parsers.price, "IN,OUT", "For llm:, the price of a million prompt and completion tokens."
    )
    budget: float | None = _option(
        "Spending", None, parsers.budget, "AMOUNT",
        "The most that the job may ever use, on all machines: money with --price, else tokens (50k, 2M).",
    )  # fmt: skip
    rate: RequestRate | None = _option(
        "Spending", None, parsers.rate, "N/min", "Requests or async calls, for all live runners together; also N/s."
    )

    gpus: str | None = _option(
        "Devices", None, parsers.gpus, "WHICH",
        "Numbers as in nvidia-smi (0,2), UUIDs, idle, idle:N or none. "
        "Default: all that are visible; under a scheduler, those it gave.",
    )  # fmt: skip
    workers_per_gpu: int | None = _option(
        "Devices", None, parsers.count_or_auto, "N",
        "Processes per GPU. Without GPUs the CPU counts as one device. "
        "Default: for a built-in model, as many as the cores and memory warrant; otherwise 1.",
    )  # fmt: skip
    gpus_per_worker: int | None = _option(
        "Devices", None, parsers.count, "N",
        "The GPUs that each worker sees. With this option they are named by number, as vLLM wants. Default: 1.",
    )  # fmt: skip
    require_gpu: bool = _switch("Devices", "Having no GPU is an error, not a notice.")
    gpu_memory: float | int | None = _option(
        "Devices", None, parsers.fraction_or_size, "CAP", "Each worker's cap: 0.4 or 6GiB. Default: grow as needed."
    )
    batch_size: int | str | None = _option(
        "Devices", None, lambda value: parsers.count_or_auto(value) or "auto", "N",
        "The most items per predict; halved when memory runs out. Default: the handler's, or else auto.",
    )  # fmt: skip
    concurrency: int | None = _option(
        "Devices", None, partial(parsers.count_or_auto, most=MOST_CONCURRENCY), "N",
        "Calls in flight in each worker. "
        f"Default: for llm:, enough to keep the engine full; for an async def handler, {DEFAULT_CONCURRENCY}.",
        conflicts=("batch_size",),
    )  # fmt: skip
    loaders: int | None = _option(
        "Devices", None, parsers.count_or_auto, "N",
        "Reading and decoding threads per worker. Default: from the CPUs allotted, and more while reads only wait.",
    )  # fmt: skip
    cpu_fallback: bool = _switch("Devices", "Run on the CPU an item that does not fit the GPU even alone.")

    stale_after: float | None = _option(
        "Failure", None, partial(parsers.duration, least=1), "TIME",
        f"The silence after which this runner's claims may be taken. Default: {DEFAULT_STALE_AFTER:g}s.",
    )  # fmt: skip
    timeout: float | None = _option(
        "Failure",
        None,
        parsers.duration,
        "TIME",
        "The longest time for one item or batch; then its worker is replaced, or an async call is cancelled.",
    )
    expect: tuple[str, ...] = _option(
        "Failure", (), parsers.texts, "GLOB", "A folder result without such a file is a failure.", repeatable=True
    )
    debug: bool = _switch(
        "Failure",
        "One item at a time in this process, stopping at the first error, for pdb.",
        conflicts=("timeout", "budget", "rate"),
    )
    retries: int = _option(
        "Failure", 1, partial(parsers.count, least=0), "N",
        "Further tries before an item is recorded as failed. Default: 1.",
    )  # fmt: skip
    max_time: float | None = _option(
        "Failure", None, parsers.duration, "TIME", "Stop cleanly after this long, with exit code 75 if work is left."
    )
    no_wait: bool = _switch("Failure", "Leave when nothing is left to claim, without waiting for other runners.")
    on_end: str | None = _option(
        "Failure", None, parsers.text, "COMMAND",
        "Shell code that one runner runs when the job is complete, or a submitted one is given up. "
        "It gets SHARDRUN_EXIT and SHARDRUN_OUT.",
    )  # fmt: skip
    placeholder: str = _option(
        "Failure", "hidden", parsers.one_of("hidden", "empty"), "KIND",
        "hidden (the default), or empty to share OUT with a script that claims by creating empty outputs.",
        shapes_job=True,
    )  # fmt: skip
    no_fsync: bool = _switch("Failure", "Skip the flush to stable storage. A power cut may then leave cut-off outputs.")

    quiet: bool = _switch("Other", "Show only warnings and errors.", short="-q")
    verbose: bool = _switch("Other", "Show more, such as every failure's traceback.", short="-v")

    @property
    def pieces(self) -> str | None:
        """The flag that makes this job's items pieces, if there is one. A model that cuts its inputs does so too."""
        return next((f"--{name}" for name in ("split", "pack", "frames", "pages", "cut") if getattr(self, name)), None)

    @property
    def has_parts(self) -> bool:
        """Whether an option cuts the files. A model may do so too."""
        return bool(self.frames or self.pages or self.cut)

    @property
    def has_rows(self) -> bool:
        """Whether the inputs are tables. Otherwise any --split is on parts."""
        return bool(self.split and (self.from_ or not self.has_parts))

    def for_workers(self) -> "Settings":
        """Functions that were given in Python travel in the model's spec instead."""
        return replace(self, model=None, cut=bool(self.cut), join=bool(self.join))

    @property
    def can_split(self) -> bool:
        """Whether --split could be added to these settings, to share the parts of each file."""
        return self.has_parts and not (self.split or self.pack or self.folders or self.follow)

    @property
    def can_pack(self) -> bool:
        """Whether --pack could be added to these settings, if they give an output for each item."""
        return not (self.command or self.folders or self.follow or self.expect or self.placeholder == "empty")


OPTIONS = {each.name: Option(each.name, **each.metadata) for each in fields(Settings) if each.metadata}
