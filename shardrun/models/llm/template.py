"""A prompt with `{name}` in it. It is cut up once, so nothing that is put into it is ever expanded."""

import difflib
import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.encode import to_json
from shardrun.inputs.tables.columns import cell_in, normalised

_NAME = r"\ *+(?![0-9]+\ *\})\w[\w .-]*"
_OTHER = r'(?:(?!"\s*:)[^{}\n])+'
"""Anything else on one line that is not a member of a JSON object."""
_FIELD = re.compile(rf"""\{{\{{({_NAME})\}}\}}|\{{(?:({_NAME})|({_OTHER}))\}}""")
_DRESSED = re.compile(
    r"""(?:\w+\[(?=['"])|\$)?['"]?(.+?)(['"]\]?)?(![rsa]|:[<>^]?[\d.]*[sdf]?|\[[-\d:]*\]|\s*[.|]\s*\w+\(.*\))?"""
)
"""A name as Python or a template language would have it: `{text[:100]}`, `{$text}` or `{row["text"]}`."""
_LIKENESS = 0.85


class Template:
    """`{name}` must be a column or a field. Other text in braces, like `{price ($)}`, is one only if a row has it."""

    def __init__(self, text: str) -> None:
        self._start, *rest = _FIELD.split(text)
        self._fields: list[tuple[str | None, ...]] = list(zip(*[iter(rest)] * 4, strict=True))
        """Each has one of a literal's text, a name and a possible name, and then the text that follows."""
        self.names = tuple(dict.fromkeys(name.strip() for _, name, _, _ in self._fields if name))
        self.possible_names = tuple(other for _, _, other, _ in self._fields if other)
        self._doubled = {name for name in self.possible_names if f"{{{{{name}}}}}" in text}

    def also_named(self, columns: Collection[str]) -> list[str]:
        """Return the `possible_names` that are among these columns. One that nearly is raises an `ItemError`."""
        return [name for name in self.possible_names if _is_column(name, tuple(columns), name in self._doubled)]

    def cells(self, row: Mapping[str, Any]) -> dict[str, str]:
        """The row's texts for this template, or an `ItemError` that names the one which is missing."""
        names = (*self.names, *self.also_named(row))
        return {name: cell_text(cell_in(row, name), name) for name in names}

    def fill(self, cells: Mapping[str, str]) -> str:
        pieces = [self._start]
        for literal, name, other, after in self._fields:
            pieces += cells[name.strip()] if name else cells.get(other or "", f"{{{literal or other}}}"), after or ""
        return "".join(pieces)


@functools.lru_cache(1024)
def _is_column(name: str, columns: tuple[str, ...], is_doubled: bool) -> bool:
    wanted = normalised(name)
    if wanted in map(normalised, columns):
        return True
    bare = found[1] if (found := _DRESSED.fullmatch(wanted[:300])) else wanted
    for column in () if is_doubled else columns:
        known = normalised(column)
        # With a further colon it shows the form of an answer, as in {label: str}.
        forms = [form for form in (wanted, bare) if form.count(":") <= known.count(":")]
        if difflib.get_close_matches(known, forms, 1, _LIKENESS):
            fix = "If it is meant as text, double its braces."
            raise ItemError(f"The prompt has {{{name}}}, which is no column. Did you mean {{{column}}}?\n{fix}")
    return False


def cell_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ItemError(f"This row has no value for {{{column}}}.")
    if isinstance(value, bytes):
        raise ItemError(f"This row's value for {{{column}}} is bytes, not text.")
    text = to_json(value)
    return str(json.loads(text)) if text.startswith('"') else text  # a date, or a decimal
