"""The format that suits a piece's results, and the room that they take in it."""

from typing import Any

from shardrun.formats import column_types
from shardrun.inputs.split.splitter import OneFile
from shardrun.job.sinks.part_files import file_in
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sources.piece import Piece
from shardrun.worker.messages import Done, Outcome
from shardrun.worker.work.base import Context, Entry

_ARRAY_SUFFIXES = (".npy", ".npz", ".parquet")


def suitable_format(context: Context) -> str:
    assert context.cutting
    if context.settings.suffix in (".json", ".jsonl"):
        return ".jsonl"
    good, suffix = context.good_line, context.handler.suffix
    if context.cutting.writes_files or file_in(good):
        suffix = context.settings.suffix if context.settings.suffix == ".parquet" else ""
    if _is_array(good.get("result")) or suffix.endswith(_ARRAY_SUFFIXES):
        column_types.arrow()  # before the job is bound to a format that cannot be written here
        return ".parquet"
    return ".jsonl"


def measure_part(context: Context, piece: Piece, lines: PieceLines, entry: Entry, outcome: Outcome | None) -> None:
    assert context.cutting
    if context.cutting.job.cutters.are_joined:
        context.measure(piece.splitter.name_of({}), bytes=outcome.size if isinstance(outcome, Done) else 0)
    elif entry.part >= 0:
        context.measure(entry.name, bytes=lines.size_of(entry.part, context.settings.suffix))
    elif isinstance(piece.splitter, OneFile):  # it may have no parts
        context.measure(piece.splitter.name, bytes=0)


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) and hasattr(value, "dtype")
