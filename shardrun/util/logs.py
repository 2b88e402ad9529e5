"""`log`, which leads to the logger of the current run, so that two runs in one program never mix their messages."""

import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, cast

SHARED = logging.getLogger("shardrun")
"""What `log` leads to outside a run, and in a worker's process."""
current = ContextVar("logger", default=SHARED)


class _CurrentLogger:
    def __getattr__(self, name: str) -> Any:
        return getattr(current.get(), name)


log = cast(logging.Logger, _CurrentLogger())


def start_thread(
    name: str, target: Callable[[], object], on_error: Callable[[BaseException], None] | None = None
) -> threading.Thread:
    """Start a daemon thread that logs where its caller does."""

    def run() -> None:
        try:
            target()
        except BaseException as error:
            if on_error is None:
                raise
            on_error(error)

    thread = threading.Thread(target=copy_context().run, args=(run,), name=name, daemon=True)
    thread.start()
    return thread


def inherit_logger() -> Callable[[], object]:
    """Return an `initializer` that makes a pool's threads log where the caller does."""
    return partial(current.set, current.get())
