"""An engine's output: into the runner's log, and its recent lines kept for when it dies."""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import IO

from shardrun.util.logs import log, start_thread

_RECENT_LINES, _LAST_LINES, _LATER_ERRORS, _LONGEST_LINE = 400, 15, 4, 1000
_BURST, _LINES_PER_SECOND = 2000, 1.0
"""Engines write a line or ten for every request, which for a million rows would outweigh the results."""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ERROR = re.compile(r"(Error|Exception): \S|\berror: \S|CUDA out of memory|^[0-9.]+ E ")  # the last is llama.cpp's
_WARNING = re.compile("warning", re.IGNORECASE)


class EngineLog:
    def __init__(self, output: IO[bytes], name: str, clean: Callable[[str], str]) -> None:
        """`clean` takes the secrets out of a line: engines print their arguments, and SGLang its key."""
        self._recent: deque[tuple[bytes, bool]] = deque(maxlen=_RECENT_LINES)
        """Each line, and whether it has been logged."""
        self._name = name
        self._clean = clean
        self._reader = start_thread("engine-log", lambda: self._read(output))

    def forget(self) -> None:
        """Drop the lines kept so far, which cannot be the cause of a later death."""
        self._recent.clear()

    def explain_death(self) -> str:
        """Return its recent errors, since the last often only points upwards, and its last lines."""
        self._reader.join(0.5)  # the engine's children may keep the pipe open
        recent = [(self._as_text(line), is_logged) for line, is_logged in self._recent.copy()]
        for line in (line for line, is_logged in recent if not is_logged):
            log.debug("%s: %s", self._name, line)
        lines = [line for line, _ in recent]
        errors = list(dict.fromkeys(line for line in lines if _ERROR.search(line) and not _WARNING.search(line)))
        later = [f"Then: {line}" for line in errors[1:] if line not in lines[-_LAST_LINES:]][-_LATER_ERRORS:]
        first = [f"Its first error: {line}" for line in errors[:1]]
        return "\n".join([*first, *later, "Its last lines:", *lines[-_LAST_LINES:]]) if lines else ""

    def _read(self, output: IO[bytes]) -> None:
        allowed, at, left_out = float(_BURST), time.monotonic(), 0
        with output:
            while line := output.readline(1 << 16):
                if line.isspace():
                    continue
                now = time.monotonic()
                allowed, at = min(_BURST, allowed + _LINES_PER_SECOND * (now - at)), now
                self._recent.append((line, allowed >= 1))
                if allowed < 1:
                    left_out += 1
                    continue
                gap = f"[{left_out:,} lines left out] " if left_out else ""
                log.debug("%s: %s%s", self._name, gap, self._as_text(line))
                allowed, left_out = allowed - 1, 0

    def _as_text(self, line: bytes) -> str:
        """Return a line without colours or secrets. Of a progress bar, only its last state is kept."""
        text = _COLOUR.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2]
        return self._clean(text)[:_LONGEST_LINE]
