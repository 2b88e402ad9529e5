"""What `shardrun.run` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RowCounts:
    """The whole job's rows, the files in its packs, or the parts of its files."""

    unit: str
    """One of "item", "row", "file", "frame", "page", "chunk" and "part"."""
    total: int | None
    """None until every archive, or file with parts, has been read."""
    done: int
    failed: int
    piece: str = "pack"
    """What one output is made from: a "piece" of a table, a "pack" or a "file"."""


@dataclass(frozen=True)
class Summary:
    """How a run ended. It counts what the printed summary counts: the whole job's rows, files or parts."""

    total: int | None
    """None if the run stopped before every archive, or file with parts, was read."""
    done: int
    failed: int
    computed: int
    """How many of `done` this runner made."""
    seconds: float
    exit_code: int
    """What the command would exit with."""
    items: RowCounts
    """The counts of what has one output each: files, pieces or packs."""
    items_computed: int
    unreadable_folders: int = 0
    stopped_by: str | None = None
    """What ended the run before the job's end: a signal's name, "--max-time", "--limit" or "--no-wait"."""
    items_per_second: float = 0.0
    """This runner's rate, start-up left out."""
    bytes_per_item: float = 0.0
    bottleneck: str | None = None
    advice: str | None = None
    rows: RowCounts | None = None
    """With `split` or `pack`, where an item is a piece."""
    rows_per_second: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """What this runner's requests to an `llm:` model have used, also those whose answers did not fit the schema."""
    cut_off: int = 0
    """This runner's results whose input the model cut, or whose answer stopped at a limit."""
