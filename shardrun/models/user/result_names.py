"""Which names in `{out_dir}` count as one input's result."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_PIECE = re.compile(r"(\{name\}|\{stem\}|\*|\?)")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


class ResultNames:
    """By default its name or stem, with any extension. An input's name is only ever text, never a pattern."""

    def __init__(self, name: str, produces: str | None, strip: str) -> None:
        stem, extension = os.path.splitext(name)
        stems = [stem, os.path.splitext(stem)[0]] if extension.lower() in _COMPRESSED else [stem]
        if strip and name != strip:
            stems.append(name.removesuffix(strip))
        self._name, self._stems = name, stems
        self._globs = [produces] if produces else ["{name}", "{name}.*", "{stem}", "{stem}.*"]
        self._shortest = min(self._stems, key=len).casefold()

    def select(self, names: Iterable[str]) -> list[str]:
        return list(filter(self._pattern.fullmatch, names))

    def collides_with(self, other: "ResultNames") -> bool:
        if self._shortest not in other._name.casefold() and other._shortest not in self._name.casefold():
            return False
        return bool(self.select(other._examples) or other.select(self._examples))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Letter case is ignored, as some filesystems do."""
        forms = (
            "".join(_WILDCARDS[text] if is_wild else re.escape(text) for text, is_wild in each) for each in self._forms
        )
        return re.compile("|".join(forms), re.IGNORECASE)

    @cached_property
    def _examples(self) -> list[str]:
        return ["".join("x" if is_wild else text for text, is_wild in each) for each in self._forms]

    @cached_property
    def _forms(self) -> list[list[tuple[str, bool]]]:
        """Each glob with each stem, as pieces of text and wildcards."""
        return [
            [({"{name}": self._name, "{stem}": stem}.get(piece, piece), piece in _WILDCARDS) for piece in pieces]
            for pieces in map(_PIECE.split, self._globs)
            for stem in self._stems
        ]
