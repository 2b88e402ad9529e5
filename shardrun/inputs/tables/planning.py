"""Plan the pieces of a text table in one pass, holding only a block of it at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from shardrun.errors import UsageError
from shardrun.inputs.decode.text import warn_of_guess
from shardrun.inputs.tables import encodings, streams
from shardrun.inputs.tables.cutting import add_pieces
from shardrun.inputs.tables.headers import under_one_header
from shardrun.inputs.tables.layout import Layout, find_layout
from shardrun.inputs.tables.quoting import LiteralQuotesError
from shardrun.inputs.tables.records import Kind, Record, records, text_of
from shardrun.inputs.tables.table import Dialect, Format, Table, TableOptions
from shardrun.util.logs import log

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
ROW_MARK = "\t"
"""`shardrun.map` puts it before a lone row, since a list would pass for a whole table as one JSON array."""


def plan_text(file: BinaryIO, name: str, rows: int, options: TableOptions) -> Table:
    with streams.reporting_damage(name):
        try:
            return _plan(file, name, rows, options, quotes=True)
        except LiteralQuotesError as error:
            error.warn(name)
            return _plan(file, name, rows, options, quotes=False)


def _plan(file: BinaryIO, name: str, rows: int, options: TableOptions, *, quotes: bool) -> Table:
    suffix, is_delimited = _suffix(name), options.delimiter is not None or options.header is not None
    table = Table(_FORMATS.get(suffix, "csv" if is_delimited else "lines"), columns=None, rows=0, pieces=[])
    head = b"".join(streams.blocks(file, 0, streams.BLOCK))  # kept, since detection reads it in several dialects
    known, start = encodings.from_head(head, name, options.encoding)

    def scan(dialect: Dialect) -> Iterator[Record]:
        rest = streams.blocks(file, streams.BLOCK) if len(head) == streams.BLOCK else ()
        return records(chain([head[start:]], rest), dialect, start)

    # The layout needs a first guess, since the second byte of a Shift JIS, GBK or Big5 character can be "|".
    base = Dialect(known or encodings.from_rows(head.splitlines(True), name))
    filled = ((line, text_of(raw, base, "replace")) for kind, _, line, _, raw in scan(base) if kind == Kind.PLAIN)
    if first := dict(islice(filled, 10)):
        _check_format(first, table.format, name, options)
    layout = Layout(base)
    if table.format == "csv":
        layout = find_layout(scan, replace(base, quotes=quotes), name, options, is_tsv=suffix in (".tsv", ".tab"))
    found = under_one_header(scan(layout.dialect), layout)
    table, sample = add_pieces(table, found, layout, name=name, size=rows, compression=streams.compression(file))
    encoding = known or encodings.from_rows(sample, name)
    if not known:
        warn_of_guess(encoding, name, encodings.OVERRIDE)
    columns = layout.columns(encoding, name) if layout.width else None
    return replace(table, columns=columns, dialect=replace(layout.dialect, encoding=encoding))


def _check_format(first: dict[int, str], form: Format, name: str, options: TableOptions) -> None:
    """Check that the `first` lines, given by their numbers, are in the format that the file's name promises."""
    where, texts = f"{name}, line {min(first)}", list(first.values())
    if form == "lines":
        if len(texts) > 1 and len({text.count("\t") for text in texts}) == 1 and "\t" in texts[0].strip():
            message = "%s is read as plain lines. If its tabs separate columns, pass --delimiter tab."
            log.warning(message, name, extra={"once": True})
    elif texts[0].startswith("```"):
        raise UsageError(f"{where}: the table is inside a Markdown code fence.\nDelete the lines with ```.")
    elif form == "jsonl":
        _check_json_lines(first, name, where)
    elif options.header is None and isinstance(_parsed(texts[0]), tuple):
        raise UsageError(f"{where}: this is JSON, not a header.\nIf the file is JSON Lines, name it .jsonl.")


def _suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in streams.COMPRESSED_SUFFIXES else path.suffix


def _parsed(text: str) -> Any:
    """Return the JSON value, or the error. An object is a tuple of pairs, so that a repeated key shows."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        return error


def _check_json_lines(texts: dict[int, str], name: str, where: str) -> None:
    values = [_parsed(text) for text in texts.values()]
    first, opening, is_named_json = values[0], texts[min(texts)].strip(), _suffix(name) == ".json"
    is_lone_list = len(values) == 1 and isinstance(first, list) and not texts[min(texts)].startswith(ROW_MARK)
    is_whole_array = is_lone_list and (is_named_json or any(isinstance(one, tuple | str) for one in first))
    if is_whole_array or opening == "[" or (opening.startswith("[") and opening.endswith((",", "{"))):
        raise UsageError(f"{where}: this is one JSON array, not a value on each line.\nConvert it with: jq -c '.[]'")
    if opening == "{" or all(isinstance(value, Exception) for value in values):
        fix = "If values run over several lines, put each on one: jq -c ."
        raise UsageError(f"{where}: this is not JSON Lines, which has a whole JSON value on each line.\n{fix}")
    for line, value in zip(texts, values, strict=True):
        counts = Counter(key for key, _ in value) if isinstance(value, tuple) else {}
        if key := next((key for key, count in counts.items() if count > 1), None):
            message = "%s, line %d has several keys named %r. Only the last one is read."
            log.warning(message, name, line, key, extra={"once": True})
