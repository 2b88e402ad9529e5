"""Keep stages whose calls are brief from running at once.

Each system call lets go of the GIL. Between two threads that make many, it changes hands at every one, and waking the
other thread costs more than the call did. Such threads get more done by taking turns of a few dozen entries.
"""

import contextlib
import threading
from collections.abc import Iterator

_BRIEF = 0.0003
_PATIENCE = 0.02


def is_brief(seconds: float) -> bool:
    return seconds < _BRIEF


class Turns:
    """It guards nothing: a thread that does not get its turn soon, since the other's call hangs, goes on without."""

    def __init__(self, used: bool) -> None:
        self._used = used
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def take(self, seconds_each: float) -> Iterator[None]:
        """`seconds_each` is what this thread's last entries took."""
        held = self._used and is_brief(seconds_each) and self._lock.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if held:
                self._lock.release()
