"""An engine's output: into the runner's log, and its last lines kept for when it dies."""

import re
import time
from collections import deque
from typing import IO

from shardrun.util.logs import log, start_thread

_LAST_LINES, _LONGEST_LINE = 25, 1000
_BURST, _LINES_PER_SECOND = 2000, 1.0
"""Engines write a line or ten for every request, which for a million rows would outweigh the results."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class EngineLog:
    def __init__(self, output: IO[bytes], name: str) -> None:
        self._last: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._reader = start_thread("engine-log", lambda: self._read(output, name))

    def last_lines(self) -> str:
        self._reader.join(0.5)  # the engine's children may keep the pipe open
        return "\n".join(map(_as_text, list(self._last)))

    def _read(self, output: IO[bytes], name: str) -> None:
        allowed, at, left_out = float(_BURST), time.monotonic(), 0
        with output:
            while line := output.readline(1 << 16):
                if line.isspace():
                    continue
                self._last.append(line)
                now = time.monotonic()
                allowed, at = min(_BURST, allowed + _LINES_PER_SECOND * (now - at)), now
                if allowed < 1:
                    left_out += 1
                    continue
                log.debug("%s: %s%s", name, f"[{left_out:,} lines left out] " if left_out else "", _as_text(line))
                allowed, left_out = allowed - 1, 0


def _as_text(line: bytes) -> str:
    """Of a progress bar, only its last state."""
    return _COLOUR.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2][:_LONGEST_LINE]
