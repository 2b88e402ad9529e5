"""A prompt with `{name}` in it. It is cut up once, so nothing that is put into it is ever expanded."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.encode import to_json
from shardrun.inputs.split.tables.columns import find_column, normalised
from shardrun.util.logs import log

_NAME = r"\ *+(?![0-9]+\ *\})\w[\w .-]*"
_FIELD = re.compile(rf"""\{{\{{({_NAME})\}}\}}|\{{(?:({_NAME})|([^{{}}"\n]+))\}}""")
_FORMATTED = re.compile(r"(.+?)(![rsa]|:[<>^]?[0-9]*(\.[0-9]+)?[sdf]?)")
_ONCE = {"once": True}


class Template:
    """`{name}` must be a column. Other text in braces, such as `{price ($)}`, is one only if a row has that key."""

    def __init__(self, text: str) -> None:
        self._start, *rest = _FIELD.split(text)
        self._fields: list[tuple[str | None, ...]] = list(zip(*[iter(rest)] * 4, strict=True))
        """Each has one of a literal's text, a name and a possible name, and then the text that follows."""
        self.names = tuple(dict.fromkeys(name.strip() for _, name, _, _ in self._fields if name))
        self.possible_names = tuple(other for _, _, other, _ in self._fields if other)

    def also_named(self, columns: Iterable[str]) -> list[str]:
        """The `possible_names` that are among these columns."""
        if not self.possible_names:
            return []
        known = set(map(normalised, columns))
        for name in self.possible_names:
            if (
                (found := _FORMATTED.fullmatch(name))
                and normalised(name) not in known
                and normalised(found[1]) in known
            ):
                log.warning("{%s} stays in the prompt as it is. Only {%s} is filled in.", name, found[1], extra=_ONCE)
        return [name for name in self.possible_names if normalised(name) in known]

    def cells(self, row: Mapping[str, Any]) -> dict[str, str]:
        """The row's texts for this template, or an `ItemError` that names the one which is missing."""
        names = (*self.names, *self.also_named(row))
        return {name: cell_text(row[name if name in row else find_column(row, name)], name) for name in names}

    def fill(self, cells: Mapping[str, str]) -> str:
        pieces = [self._start]
        for literal, name, other, after in self._fields:
            pieces += cells[name.strip()] if name else cells.get(other or "", f"{{{literal or other}}}"), after or ""
        return "".join(pieces)


def cell_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ItemError(f"This row has no value for {{{column}}}.")
    if isinstance(value, bytes):
        raise ItemError(f"This row's value for {{{column}}} is bytes, not text.")
    text = to_json(value)
    return str(json.loads(text)) if text.startswith('"') else text  # a date, or a decimal
