"""The finished lines of one piece, from which its file is made. One odd value costs only its own line."""

import contextlib
import json
from collections.abc import Iterator

from shardrun.formats import piece_file
from shardrun.formats.checkpoint_file import Seen, encode_line
from shardrun.formats.encode import to_json
from shardrun.formats.piece_file import Line, Types
from shardrun.worker.tracebacks import summary


class PieceLines:
    """Threads may add lines at once."""

    def __init__(self) -> None:
        self.errors: dict[int, Line] = {}
        self._lines: dict[int, bytes | Line] = {}
        """As text where that is exact: it is smaller, and JSON Lines need nothing else."""

    def __contains__(self, part: int) -> bool:
        return part in self._lines

    def __len__(self) -> int:
        return len(self._lines)

    def restore(self, lines: dict[int, Line]) -> None:
        self._lines |= lines
        self.errors |= {part: line for part, line in lines.items() if "error" in line}

    def add_result(self, part: int, line: Line, seen: Seen | None) -> bytes:
        """Return its record for a checkpoint, or raise if no file can hold it."""
        record, self._lines[part] = encode_line(part, line, seen)
        return record

    def add_error(self, part: int, line: Line, seen: Seen | None) -> bytes:
        try:
            record = self.add_result(part, line, seen)
        except Exception:
            record = self.add_result(part, line := _without_kept_values(line), seen)
        self.errors[part] = line
        return record

    def first_result(self) -> Line:
        return next((_as_values(line) for part, line in self._lines.items() if part not in self.errors), {})

    def encode(self, extension: str, like: Line, types: Types) -> bytes:
        """Return the file's content. Lines that its format cannot hold become errors."""
        with contextlib.suppress(Exception):
            return self._encode(extension, like, types)
        for part, line in self._in_order():
            line = _as_values(line)
            if (error := _error_of(line, extension, types)) is None:
                continue
            start = {name: value for name, value in line.items() if name not in ("result", "error")}
            bad = start | {"error": line.get("error") or f"The result cannot be written as {extension}: {error}"}
            if _error_of(bad, extension, types):
                bad["error"] = line.get("error") or f"A value for --keep cannot be written as {extension}: {error}"
                bad = _without_kept_values(bad)
            self._lines[part] = self.errors[part] = bad
        return self._encode(extension, {}, types)  # `like` may be such a line

    def _encode(self, extension: str, like: Line, types: Types) -> bytes:
        if extension == ".jsonl":
            texts = (line if isinstance(line, bytes) else to_json(line).encode() for _, line in self._in_order())
            return b"\n".join([*texts, b""])
        return piece_file.write_piece([_as_values(line) for _, line in self._in_order()], extension, like, types)

    def _in_order(self) -> Iterator[tuple[int, bytes | Line]]:
        return ((part, self._lines[part]) for part in range(len(self._lines)))


def _as_values(line: bytes | Line) -> Line:
    return json.loads(line) if isinstance(line, bytes) else line


def _error_of(line: Line, extension: str, types: Types) -> str | None:
    try:
        piece_file.write_piece([line], extension, None, types)
    except Exception as error:
        return summary(error)
    return None


def _without_kept_values(line: Line) -> Line:
    return {name: value if name in ("item", "row", "error") else None for name, value in line.items()}
