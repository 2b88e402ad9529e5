"""One asyncio event loop for all of a handler's life: a client's connections belong to the loop that opened them."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_own = threading.local()


def run(awaitable: Awaitable[T]) -> T:
    """Wait for it on the calling thread's loop, which is made at the first call and kept."""
    import asyncio

    if not hasattr(_own, "loop"):
        _own.loop = asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _own.loop
    return loop.run_until_complete(awaitable)


def call_in_loop(function: Callable[[], T]) -> T:
    """Call a plain function while the loop runs, for one that needs it, as `aiohttp.ClientSession()` does."""

    async def call() -> T:
        return function()

    return run(call())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
