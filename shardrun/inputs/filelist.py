"""`--files`: a text file of paths under IN, one a line."""

import csv
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from shardrun.errors import UsageError
from shardrun.inputs.decode.text import decode_user_file, read_user_bytes
from shardrun.storage import Storage, join, split


def read_file_list(file: str, storage: Storage) -> dict[str, list[str]]:
    """Return the listed names by folder, each once. An entry that leaves IN, or is not there, is refused."""
    data = sys.stdin.buffer.read() if file == "-" else read_user_bytes(Path(file), "--files list")
    listings = _Listings(storage)
    # Names are bytes. If every line is a name just as it stands, there is no encoding to guess.
    lines = os.fsdecode(data).split("\n")
    if b"\0" in data or not all(listings.find(line) for line in lines if line):
        lines = decode_user_file(data, file).split("\n")
    found: dict[str, set[str]] = {}
    missing = []
    for number, line in enumerate(lines, 1):
        if not line.strip(" \t,;\xa0"):
            continue
        if path := listings.find(line):
            folder, name = split(path)
            found.setdefault(folder, set()).add(name)
        elif any(listings.inside(each) is None for each in _spellings(line)):
            raise UsageError(f"Line {number} of {file} leads out of IN: {line.strip()}\nEntries are paths under IN.")
        else:
            missing.append((number, line.strip()))
    if missing:
        more = f" Nor are {len(missing) - 1} more." if len(missing) > 1 else ""
        raise UsageError(
            f"Line {missing[0][0]} of {file}, {missing[0][1]!r}, is not a file in {storage.location}.{more}\n"
            "The list has one path a line, relative to IN, and no heading."
        )
    return {folder: sorted(found[folder]) for folder in sorted(found)}


class _Listings:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._files: dict[str, set[str]] = {}
        self._roots = {join(storage.location, ""), os.path.join(os.path.realpath(storage.location), "")}

    def find(self, line: str) -> str | None:
        """Return the path under IN for the first of a line's spellings that names a file."""
        for spelling in _spellings(line):
            if path := self.inside(spelling):
                folder, name = split(path)
                if folder not in self._files:
                    self._files[folder] = self._list(folder)
                if name in self._files[folder]:
                    return path
        return None

    def inside(self, entry: str) -> str | None:
        for root in self._roots:
            entry = entry.removeprefix(root)
        path = posixpath.normpath(entry)
        return None if path.startswith(("/", "../")) or path == ".." or re.match(r"[A-Za-z]:/|\w+://", entry) else path

    def _list(self, folder: str) -> set[str]:
        try:
            return set(self._storage.list(folder).files)
        except ValueError:  # a NUL in the name
            return set()
        except OSError as error:
            raise UsageError(f"Cannot read {join(self._storage.location, folder)}: {error.strerror}.") from None


def _spellings(line: str) -> Iterator[str]:
    """Yield the line as typed, then without spaces and quotes around it, then with forward slashes."""
    yield line
    trimmed = line.strip()
    if re.fullmatch(r'"[^\r]*"', trimmed):  # from a spreadsheet, or from "Copy as path"
        trimmed = next(csv.reader([trimmed]))[0]
    yield trimmed
    yield trimmed.replace("\\", "/")
