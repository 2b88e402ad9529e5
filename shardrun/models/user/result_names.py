"""Which names in `{out_dir}` count as one input's result, or as its side files."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_PIECE = re.compile(r"(\{name\}|\{stem\}|\*|\?)")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


class ResultNames:
    """Matches one input's results: by default its name or stem, with any extension. The name is never a pattern."""

    def __init__(self, name: str, produces: str | None, strip: str) -> None:
        stem, extension = os.path.splitext(name)
        stems = [stem, os.path.splitext(stem)[0]] if extension.lower() in _COMPRESSED else [stem]
        self._is_stripped = bool(strip) and name != strip and name.endswith(strip)
        if self._is_stripped:
            stems.append(name.removesuffix(strip))
        self._name, self._stems = name, stems
        self._globs = [produces] if produces else ["{name}", "{name}.*", "{stem}", "{stem}.*"]
        self._shortest = min(self._stems, key=len).casefold()

    def select(self, names: Iterable[str]) -> list[str]:
        return list(filter(self._pattern.fullmatch, names))

    def side_of(self, path: str) -> str | None:
        """Return the path up to its first name that is the stem, or has it before a mark: a_1.png but not a1.png."""
        found = self._side.search(path)
        return found and path[: found.end()]

    def collides_with(self, other: "ResultNames") -> bool:
        if self._shortest not in other._name.casefold() and other._shortest not in self._name.casefold():
            return False
        # Where --strip fits only one of them, as with a_0000.nii and a_0001.nii, they may be files of one case.
        if self._is_stripped == other._is_stripped and (self.side_of(other._name) or other.side_of(self._name)):
            return True
        return bool(self.select(other._examples) or other.select(self._examples))

    @cached_property
    def _side(self) -> re.Pattern[str]:
        return re.compile(rf"(?<![^/])(?:{'|'.join(map(re.escape, self._stems))})(?![^\W_])[^/]*", re.IGNORECASE)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """The pattern of a result's name. It ignores letter case, as some filesystems do."""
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
