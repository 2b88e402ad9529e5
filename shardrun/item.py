"""`Item`: one input, as a handler sees it."""

import os
from pathlib import Path
from typing import Any, BinaryIO


class Item:
    """One input. It is `os.PathLike`, so it can be passed wherever a path is taken.

    Workers make these. To try a handler on its own, make one with `Item("photo.jpg")`.
    """

    name: str
    """The path under IN, with forward slashes. A part's name says which it is: `a.pdf, page 3`."""
    row: Any = None
    """With `--from`, the table's row."""
    part: dict[str, Any] | None = None
    """For a part of a file, what its line in the output begins with, such as {"page": 3}."""

    def __init__(
        self, path: str | os.PathLike[str], name: str | None = None, out: str | os.PathLike[str] | None = None
    ) -> None:
        self._path = Path(path)
        self._out = None if out is None else Path(out)
        self.name = self._path.name if name is None else name

    @property
    def path(self) -> Path:
        """The input as a local file or folder."""
        return self._path

    @property
    def out(self) -> Path:
        """A temporary path for a result too large to return. What is written there is published as the output."""
        if self._out is None:
            raise ValueError(f"{self!r} has nowhere to write: make it with Item(path, out=...)")
        return self._out

    def open(self) -> BinaryIO:
        """Open the input for reading bytes."""
        return self.path.open("rb")

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Item({self.name!r})"
