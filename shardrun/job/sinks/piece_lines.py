"""The finished lines of one piece, from which its file is made. A bad value fails only its own line."""

import contextlib
import io
import json
import pickle
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from shardrun.errors import message_of
from shardrun.formats import piece_file
from shardrun.formats.encode import to_json
from shardrun.formats.piece_file import Line, Types, storable
from shardrun.inputs.version import Version
from shardrun.job.content.keys import Basis
from shardrun.job.sinks.checkpoint_file import encode_line
from shardrun.util.disk_dict import MOST_HELD, DiskDict, cannot_write
from shardrun.util.nbytes import bytes_in

MOST_HELD_IF_BOUNDED = 32 << 20
_GROUP_BYTES, _GROUP_ROWS = 1 << 20, 512


class PieceLines:
    """A piece's lines by their numbers. Threads may add lines at once."""

    def __init__(self, is_bounded: bool) -> None:
        """A piece that `is_bounded`, by a size that the user chose, keeps more of its lines in memory."""
        self.errors: dict[int, Line] = {}
        self.cut_off: dict[int, Line] = {}
        """The lines whose answer the model cut off, each with None as its result."""
        self.partless: list[tuple[str, str, str]] = []
        """The files that were cut into no parts, each as in a `Basis`."""
        self.wholes: list[Line] = []
        """The start of each row or file that was cut into parts, or into none."""
        self.seconds_encoding = 0.0
        self._bases: dict[int, Basis] = {}
        self._lines = DiskDict[int, bytes | Line](MOST_HELD_IF_BOUNDED if is_bounded else MOST_HELD)
        """A line that JSON holds exactly is kept as that text."""

    def __contains__(self, part: int) -> bool:
        return part in self._lines

    def __len__(self) -> int:
        return len(self._lines)

    def restore(self, part: int, line: Line, basis: Basis | None = None) -> None:
        self._lines[part] = line
        self._note(part, line, basis)

    def add_result(self, part: int, line: Line, version: Version | None, basis: Basis | None = None) -> bytes:
        """Add the line and return its record for a checkpoint. Raise if no file can hold it."""
        record, self._lines[part] = encode_line(part, line, version, basis)
        self._note(part, line, basis)
        return record

    def _note(self, part: int, line: Line, basis: Basis | None) -> None:
        if basis:
            self._bases[part] = basis
        if "error" in line:
            self.errors[part] = line
        elif line.get("cut_off") is True:
            self.cut_off[part] = line | {"result": None}

    def add_error(self, part: int, line: Line, version: Version | None, basis: Basis | None = None) -> bytes:
        try:
            return self.add_result(part, line, version, basis)
        except Exception:
            return self.add_result(part, _without_kept_values(line), version, basis)

    def note_files(self, files: list[tuple[str, str, str]]) -> None:
        """Take the files that were cut for this piece, with the content that they had then."""
        digests, with_lines = {path: digest for path, _, digest in files}, set[str]()
        for part, basis in sorted(self._bases.items()):
            if file := basis.file:
                with_lines.add(file[0])
                # Saved lines of an earlier content may not be all that it had, so they must not pass for all.
                if digests.get(file[0]) not in (file[2], "", None) and self._bases.get(part + 1) != basis:
                    self._bases[part] = Basis("", file)
        self.partless = [file for file in files if file[0] not in with_lines]

    def bases(self) -> list[Basis] | None:
        """Return what each line was made from, unless some line was saved in an earlier format."""
        if len(self._bases) < len(self._lines):
            return None
        return [Basis("", basis.file) if part in self.errors else basis for part, basis in sorted(self._bases.items())]

    def size_of(self, part: int, suffix: str | None) -> int:
        """Return about the bytes that a line takes in its piece. `suffix` is the one that the user has asked for."""
        if (line := self._lines.get(part)) is None:
            return 0
        has_array = isinstance(line, dict) and hasattr(line.get("result"), "dtype")
        if suffix == ".parquet" or (has_array and suffix not in (".json", ".jsonl")):
            return bytes_in(line) if has_array else len(pickle.dumps(_parsed(line)))
        return len(line if isinstance(line, bytes) else to_json(line)) + 1

    def scan(self) -> Iterator[Line]:
        return map(_parsed, self._lines.scan())

    def first_result(self) -> Line:
        return next((_parsed(self._lines[part]) for part in self._lines if part not in self.errors), {})

    def encode(self, extension: str, like: Line, types: Types) -> bytes | IO[bytes]:
        """Return the file's content. Lines that its format cannot hold become errors."""
        assert max(self._lines, default=-1) == len(self._lines) - 1, "a part has no line"
        with contextlib.suppress(Exception):
            return self._encode(extension, like, types)
        for part in range(len(self._lines)):
            line = _parsed(self._lines[part])
            if (error := _error_of(line, extension, types)) is None:
                continue
            start = {name: value for name, value in line.items() if name not in ("result", "error")}
            bad = start | {"error": line.get("error") or f"The result cannot be written as {extension}: {error}"}
            if _error_of(bad, extension, types):
                bad["error"] = line.get("error") or f"A value for --keep cannot be written as {extension}: {error}"
                bad = _without_kept_values(bad)
            self._lines[part] = self.errors[part] = bad
        return self._encode(extension, {}, types)  # `like` may be such a line

    def _encode(self, extension: str, like: Line, types: Types) -> bytes | IO[bytes]:
        began = time.monotonic()
        try:
            file = tempfile.TemporaryFile() if self._lines.is_on_disk else io.BytesIO()  # noqa: SIM115 (it is returned)
            if extension == ".jsonl":
                texts = (line if isinstance(line, bytes) else to_json(line).encode() for line in self._lines.scan())
                file.writelines(text + b"\n" for text in texts)
            else:
                groups = self._row_groups if self._lines.is_on_disk else list(self._row_groups()).copy
                piece_file.write_parquet(file, groups, like, types)
            file.flush()
        except OSError as error:
            raise cannot_write(error) from None
        self.seconds_encoding += time.monotonic() - began
        return file.getvalue() if isinstance(file, io.BytesIO) else file

    def _row_groups(self) -> Iterator[list[Line]]:
        for group in self._lines.groups(_GROUP_BYTES, _GROUP_ROWS):
            yield [storable(_parsed(line)) for line in group]


def _parsed(line: bytes | Line) -> Line:
    return json.loads(line) if isinstance(line, bytes) else line


def _error_of(line: Line, extension: str, types: Types) -> str | None:
    try:
        piece_file.write_piece([line], extension, None, types)
    except Exception as error:
        return message_of(error) or type(error).__name__
    return None


def _without_kept_values(line: Line) -> Line:
    return {name: value if name in ("item", "row", "error") else None for name, value in line.items()}
