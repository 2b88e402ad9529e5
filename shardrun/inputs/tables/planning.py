"""Plan the pieces of a text table in one pass, holding only a block of it at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from shardrun.errors import UsageError
from shardrun.inputs.decode.text import warn_of_guess
from shardrun.inputs.tables import encodings, streams
from shardrun.inputs.tables.cutting import Cutter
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
_TOTAL = re.compile(r'[\s",;|]*(?:grand total|totals?|sum|summe|gesamt):?"?\s*[,;|\t]', re.IGNORECASE)


def plan_text(file: BinaryIO, name: str, rows: int, options: TableOptions) -> Table:
    with streams.reporting_damage(name):
        planner = _Planner(file, name, rows, options)
        try:
            return planner.plan(quotes=True)
        except LiteralQuotesError as error:
            error.warn(name)
            return planner.plan(quotes=False)


class _Planner:
    def __init__(self, file: BinaryIO, name: str, rows: int, options: TableOptions) -> None:
        self._file, self._name, self._rows, self._options = file, name, rows, options
        self._compression = streams.compression(file)
        # Cached, since detection reads the first rows in several dialects.
        self._head = b"".join(streams.blocks(file, 0, streams.BLOCK))
        self._encoding, self._start = encodings.from_head(self._head, name, options.encoding)
        self._suffix = _suffix(name)
        is_delimited = options.delimiter is not None or options.header is not None
        self._format: Format = _FORMATS.get(self._suffix, "csv" if is_delimited else "lines")

    def plan(self, quotes: bool) -> Table:
        # The layout needs a first guess, since the second byte of a Shift JIS, GBK or Big5 character can be "|".
        layout = Layout(Dialect(self._encoding or encodings.from_rows(self._head.splitlines(True), self._name)))
        self._check_form(layout.dialect)
        if self._format == "csv":
            base = replace(layout.dialect, quotes=quotes)
            layout = find_layout(self._scan, base, self._name, self._options, self._suffix in (".tsv", ".tab"))
        cutter = Cutter(self._name, self._format, self._rows, self._compression)
        pieces = list(cutter.cut(under_one_header(self._scan(layout.dialect), layout), layout))
        if self._format == "csv" and _TOTAL.match(text_of(cutter.last_row, layout.dialect, "replace")):
            log.warning("%s ends in what looks like a total. It is read as a row.", self._name, extra={"once": True})
        count = sum(piece.rows for piece in pieces)
        encoding = self._encoding or encodings.from_rows(cutter.sample, self._name)
        if not self._encoding:
            warn_of_guess(encoding, self._name, encodings.OVERRIDE)
        columns = layout.columns(encoding, self._name) if layout.width else None
        return Table(self._format, columns, count, pieces, replace(layout.dialect, encoding=encoding))

    def _scan(self, dialect: Dialect) -> Iterator[Record]:
        return records(self._blocks(), dialect, self._start)

    def _blocks(self) -> Iterator[bytes]:
        if first := self._head[self._start :]:
            yield first
        if len(self._head) == streams.BLOCK:
            yield from streams.blocks(self._file, streams.BLOCK)

    def _check_form(self, dialect: Dialect) -> None:
        """Check that the content matches the extension."""
        filled = (record for record in self._scan(dialect) if record[0] == Kind.PLAIN)
        first = [(line, text_of(raw, dialect, "replace")) for _, _, line, _, raw in islice(filled, 10)]
        if not first:
            return
        where, texts = f"{self._name}, line {first[0][0]}", [text for _, text in first]
        if self._format == "lines":
            if len(texts) > 1 and len({text.count("\t") for text in texts}) == 1 and "\t" in texts[0].strip():
                message = "%s is read as plain lines. If its tabs separate columns, pass --delimiter tab."
                log.warning(message, self._name, extra={"once": True})
        elif texts[0].startswith("```"):
            raise UsageError(f"{where}: the table is inside a Markdown code fence.\nDelete the lines with ```.")
        elif self._format == "jsonl":
            _check_json_lines(texts, where, self._suffix == ".json")
            for line, text in first:
                if key := _repeated_key(text):
                    message = "%s, line %d has several keys named %r. Only the last one is read."
                    log.warning(message, self._name, line, key, extra={"once": True})
        elif self._options.header is None and isinstance(_parsed(texts[0]), dict):
            raise UsageError(f"{where}: this is JSON, not a header.\nIf the file is JSON Lines, name it .jsonl.")


def _suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in streams.COMPRESSED_SUFFIXES else path.suffix


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return error


def _repeated_key(text: str) -> str | None:
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    counts = Counter(key for key, _ in pairs) if isinstance(pairs, tuple) else {}
    return next((key for key, count in counts.items() if count > 1), None)


def _check_json_lines(texts: list[str], where: str, is_named_json: bool) -> None:
    values = [_parsed(text) for text in texts]
    first, opening = values[0], texts[0].strip()
    is_lone_list = len(values) == 1 and isinstance(first, list)
    is_whole_array = is_lone_list and (is_named_json or any(isinstance(one, dict | str) for one in first))
    if is_whole_array or opening == "[" or (opening.startswith("[") and opening.endswith((",", "{"))):
        raise UsageError(f"{where}: this is one JSON array, not a value on each line.\nConvert it with: jq -c '.[]'")
    if opening == "{" or all(isinstance(value, Exception) for value in values):
        fix = "If values run over several lines, put each on one: jq -c ."
        raise UsageError(f"{where}: this is not JSON Lines, which has a whole JSON value on each line.\n{fix}")
