"""The finished lines of one piece, from which its file is made. One odd value costs only its own line."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import IO

from shardrun.errors import StorageError
from shardrun.formats import piece_file
from shardrun.formats.checkpoint_file import Seen, encode_line
from shardrun.formats.encode import to_json
from shardrun.formats.line_store import LineStore
from shardrun.formats.piece_file import Line, Types, storable
from shardrun.util.nbytes import bytes_in
from shardrun.worker.tracebacks import summary

_ROW_GROUP = 1 << 20
"""Writing one takes about ten times its size."""
_LEAST_LINE = 2000
"""The bytes that Python needs for a line, beside its arrays and texts."""


class PieceLines:
    """Threads may add lines at once."""

    def __init__(self, is_bounded: bool) -> None:
        """`is_bounded` says that the user has chosen the piece's size, so that it may stay in memory."""
        self.errors: dict[int, Line] = {}
        self.cut_off: dict[int, Line] = {}
        """The lines whose results a model has cut off, without those results."""
        self._lines = LineStore(math.inf) if is_bounded else LineStore()

    def __contains__(self, part: int) -> bool:
        return part in self._lines

    def __len__(self) -> int:
        return len(self._lines)

    def restore(self, part: int, line: Line) -> None:
        self._lines[part] = line
        self._note(part, line)

    def add_result(self, part: int, line: Line, seen: Seen | None) -> bytes:
        """Return its record for a checkpoint, or raise if no file can hold it."""
        record, self._lines[part] = encode_line(part, line, seen)
        self._note(part, line)
        return record

    def _note(self, part: int, line: Line) -> None:
        if "error" in line:
            self.errors[part] = line
        elif line.get("cut_off") is True:
            self.cut_off[part] = line | {"result": None}

    def add_error(self, part: int, line: Line, seen: Seen | None) -> bytes:
        try:
            return self.add_result(part, line, seen)
        except Exception:
            return self.add_result(part, _without_kept_values(line), seen)

    def first_result(self) -> Line:
        return next((self._lines[part] for part in self._lines if part not in self.errors), {})

    def encode(self, extension: str, like: Line, types: Types) -> bytes | IO[bytes]:
        """Return the file's content. Lines that its format cannot hold become errors."""
        with contextlib.suppress(Exception):
            return self._encode(extension, like, types)
        for part, line in self._lines.items():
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
        lines, parts = self._lines, range(len(self._lines))
        texts = (lines.as_json(part) or to_json(lines[part]).encode() for part in parts)
        if not lines.is_large:
            if extension == ".jsonl":
                return b"\n".join([*texts, b""])
            return piece_file.write_piece([lines[part] for part in parts], extension, like, types)
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller reads it)
            if extension == ".jsonl":
                file.writelines(text + b"\n" for text in texts)
            else:
                piece_file.write_parquet(file, self._groups, like, types)
            file.flush()
        except OSError as error:
            raise StorageError(f"A large output cannot be put together in {tempfile.gettempdir()}: {error}.") from None
        return file

    def _groups(self) -> Iterator[list[Line]]:
        group, size = list[Line](), 0
        for part in range(len(self._lines)):
            if size > _ROW_GROUP:
                yield group
                group, size = [], 0
            group.append(line := storable(self._lines[part]))
            size += _LEAST_LINE + bytes_in(line)
        yield group


def _error_of(line: Line, extension: str, types: Types) -> str | None:
    try:
        piece_file.write_piece([line], extension, None, types)
    except Exception as error:
        return summary(error)
    return None


def _without_kept_values(line: Line) -> Line:
    return {name: value if name in ("item", "row", "error") else None for name, value in line.items()}
