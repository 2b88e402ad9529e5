"""What becomes of the results of rows and parts: lines, a file for each, or one joined output for each input."""

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.formats.encode import TEXT_EXTENSIONS, extension_of
from shardrun.formats.joined_text import TIMED_EXTENSIONS
from shardrun.models.spec import takes_folders

LINE_SUFFIXES = (".json", ".jsonl", ".parquet")
NOTHING_TO_JOIN = "--join is for parts, and needs --frames, --pages, --cut, -o chunk or a PartsHandler."


def joins_texts(settings: Settings, has_parts: bool) -> bool:
    """Only --suffix asks for that. A handler's own suffix is for its whole inputs."""
    return has_parts and extension_of(settings.suffix or "") in TEXT_EXTENSIONS


def joins_in_call(settings: Settings) -> bool:
    """Whether a model that cuts and joins its inputs must do so within one call, since they get no checkpoints."""
    return bool(settings.pieces) or settings.placeholder == "empty"


def asks_for_files(settings: Settings) -> bool:
    return settings.suffix not in (None, *LINE_SUFFIXES)


def refuse_for_pieces(settings: Settings, cause: str, has_parts: bool, joins: bool = False) -> None:
    """Refuse what cannot be done where `cause` gives an output many results. `joins` says that the handler does so."""
    joins = joins or bool(settings.join) or joins_texts(settings, has_parts)
    others = {
        "--placeholder empty": settings.placeholder == "empty",
        "a command with {in_dir} and {out_dir}": takes_folders(settings.command),
        "a command": settings.command and settings.pack,
        "--expect": settings.expect and (joins or not settings.command),
    }
    if other := next(filter(others.get, others), None):
        raise UsageError(f"{cause} does not go with {other}.")
    if settings.pack and asks_for_files(settings):
        raise UsageError(
            f"With --pack, --suffix can be .jsonl or .parquet, and not {settings.suffix!r}.\n"
            "For a CSV file, run `shardrun collect OUT FILE.csv` afterwards."
        )
    if joins and (settings.pack or settings.has_rows):
        flag = "--pack" if settings.pack else "a table"
        raise UsageError(
            f"A join writes one output for each file in IN, so it does not go with {flag}.\n"
            "Leave out the join, or the --suffix that asks for it, to get a line for each part."
        )
    is_timed = extension_of(settings.suffix or "") in TIMED_EXTENSIONS
    if is_timed and has_parts and not (settings.join or settings.frames or settings.cut or cause.endswith("()")):
        raise UsageError(f"{cause} gives parts that have no times, so --suffix cannot be {settings.suffix}.")
