"""A piece's keys. They are written before the piece, under its digest and its plan's id, so every piece has its own.

{"output": "t.csv/part-00000", "models": […], "files": [[path, stamp, digest], …], "read": […]}
["KEY", "KEY", "", …]

There is a key for each line. If any line is from a file, "read" has each line's place among the files.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import zip_longest
from typing import Any

from shardrun.job.content.aside import Shelved, list_shelved, stored_digest
from shardrun.job.content.keys import MODEL, Basis
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage

VOID = "void"
"""In place of a piece's digest: `redo` has removed the results with these keys, and none may be brought back."""


class KeyFiles:
    """Its listings are made once, when they are first needed."""

    def __init__(self, storage: RetryingStorage, runner: str = "") -> None:
        self.storage = storage
        self._runner = runner

    @cached_property
    def by_output(self) -> dict[str, list[Shelved]]:
        return list_shelved(self.storage, layout.KEYS)

    @cached_property
    def aside(self) -> dict[str, list[Shelved]]:
        return list_shelved(self.storage)

    def __iter__(self) -> Iterator[Shelved]:
        return (each for some in self.by_output.values() for each in some)

    def of(self, output: str) -> list[Shelved]:
        return self.by_output.get(layout.digest(output), [])

    def in_place(self, digest: str) -> list[Shelved]:
        """Return those for an output, given by its digest, whose pieces are not aside and may be under its name."""
        own = [each for each in self.by_output.get(digest, ()) if each.result != VOID]
        left = Counter(each.result for each in own) - Counter(each.result for each in self.aside.get(digest, ()))
        return [each for each in own if each.result in left]

    def latest(self) -> list[Shelved]:
        """Return one for each piece in place. A piece that came out the same again has its earlier ones too."""
        return [name for digest in self.by_output for name in self.in_place(digest)[-1:]]

    def write(
        self, output: str, result: str, plan: str, bases: Iterable[Basis], partless: Iterable[tuple[str, str, str]] = ()
    ) -> Shelved:
        """`partless` are the files that were read and gave no line. They too may change."""
        keys, files, places, read = list[str](), list[tuple[str, str, str]](), dict[object, int](), list[int | None]()
        for key, file in bases:
            keys.append(key)
            if file and places.setdefault(file, len(files)) == len(files):
                files.append(file)
            read.append(places.get(file))
        files += partless
        models = sorted({key[MODEL] for key in keys if key})
        header = {"output": output, "models": models, "files": files, "read": read if files else []}
        self.put(name := Shelved.new(output, result, plan), header, keys)
        return name

    def put(self, name: Shelved, header: dict[str, Any], keys: list[str]) -> None:
        data = f"{json.dumps(header)}\n{json.dumps(keys)}\n".encode()
        self.storage.put(layout.draft(self._runner, header["output"]), name.key(layout.KEYS), data, replace=True)

    def header(self, name: Shelved) -> dict[str, Any]:
        """A file that is gone or damaged has an empty header, and no keys."""
        return layout.parse(self.storage.first_line(name.key(layout.KEYS))) or {"output": "", "models": [], "files": []}

    def keys(self, name: Shelved) -> list[str]:
        try:
            return list(json.loads((self.storage.read(name.key(layout.KEYS)) or b"").partition(b"\n")[2]))
        except ValueError:
            return []

    def bases(self, names: list[Shelved], file: str) -> Iterator[Basis]:
        """Yield what each line of a published piece was made from, if one of these is its own."""
        result = stored_digest(self.storage, file) if names else ""
        for name in [name for name in names if name.result == result][-1:]:
            header = self.header(name)
            for key, at in zip_longest(self.keys(name), header.get("read", ())):
                yield Basis(key, None if at is None else tuple(header["files"][at]))

    def remove(self, names: Iterable[Shelved]) -> None:
        self.storage.map(self.storage.remove_if_allowed, [name.key(layout.KEYS) for name in names])
