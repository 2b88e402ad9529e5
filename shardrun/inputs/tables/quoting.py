"""Check a table's quotes while planning. Spreadsheets quote tab-separated fields as in CSV; most corpora never do."""

import re

from shardrun.inputs.tables.layout import Layout
from shardrun.inputs.tables.records import Kind, Record, fields_of, refusal, text_of
from shardrun.util.logs import log


class LiteralQuotesError(Exception):
    """The quotes of a tab-separated file turn out to be plain text. The argument is the line that shows it."""

    def warn(self, name: str) -> None:
        message = "%s: the quotes on line %s do not enclose a field, so all quotes in it are read as plain text."
        log.warning(message, name, self, extra={"once": True})


class Quoting:
    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._name = layout, name
        self._is_certain = layout.dialect.delimiter != "\t"
        self._is_likely = False
        self._doubted_line = 0

    def check(self, record: Record) -> None:
        """Refuse the file if a row's end is ambiguous. A misquoted one-line row fails alone, when it is read."""
        kind, _, line, lines, _ = record
        if not self._is_certain:
            if kind in (Kind.MISQUOTED, Kind.UNCLOSED):
                raise LiteralQuotesError(line)
            if kind == Kind.QUOTED and line >= self._layout.first_line:
                self._weigh(record)
        if kind > Kind.MISQUOTED or (kind == Kind.MISQUOTED and lines > 1):
            raise refusal(record, self._name)

    def finish(self) -> None:
        if self._doubted_line and not (self._is_certain or self._is_likely):
            raise LiteralQuotesError(self._doubted_line)

    def _weigh(self, record: Record) -> None:
        """Tell a quoted field from two stray quotes, where each line is a full row if quotes are ignored."""
        _, _, line, lines, raw = record
        dialect, width = self._layout.dialect, self._layout.width
        text, widths = text_of(raw, dialect, "replace"), range(width, width + dialect.padding + 1)
        is_sound = len(fields_of(text, dialect)) in widths
        is_sound_as_plain = all(part.count("\t") + 1 in widths for part in re.split(r"\r\n?|\n", text))
        self._is_certain = is_sound and not is_sound_as_plain
        self._is_likely |= '""' in text
        if is_sound_as_plain and width > 1 and (lines > 1 or not is_sound):
            self._doubted_line = self._doubted_line or line
