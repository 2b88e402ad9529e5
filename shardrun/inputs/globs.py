"""Match names under IN against what users type."""

import fnmatch
import re
from collections.abc import Iterable, Sequence


class Globs:
    """A glob without a slash is matched against a file's own name; one with a slash, against its path under IN.

    Letter case never matters, `*` also crosses folders, and a name with brackets in it matches itself.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self.globs = tuple(globs)
        cleaned = [glob.removeprefix("./").rstrip("/") for glob in self.globs]
        cleaned += [glob.replace("**/", "") for glob in cleaned if "**/" in glob]
        self._names = _compile([glob for glob in cleaned if "/" not in glob])
        self._paths = _compile([glob.lstrip("/") for glob in cleaned if "/" in glob])

    def __bool__(self) -> bool:
        return bool(self.globs)

    def match(self, path: str) -> bool:
        return bool(
            (self._names and self._names.match(path.rpartition("/")[2])) or (self._paths and self._paths.match(path))
        )

    def match_with_folders(self, path: str) -> bool:
        """Whether the path matches, or a folder on the way to it does."""
        parts = path.split("/")
        return any(self.match("/".join(parts[:end])) for end in range(1, len(parts) + 1))

    def select(self, folder: str, names: list[str], matching: bool = True) -> list[str]:
        if self._paths is None and self._names and matching:
            return list(filter(self._names.match, names))
        prefix = f"{folder}/" if folder else ""
        return [name for name in names if self.match(prefix + name) == matching]


def _compile(globs: Sequence[str]) -> re.Pattern[str] | None:
    if not globs:
        return None
    literal = [re.escape(glob) + r"\Z" for glob in globs if "[" in glob]
    return re.compile("|".join([*map(fnmatch.translate, globs), *literal]), re.IGNORECASE)
