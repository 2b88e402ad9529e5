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
    from concurrent.futures import ThreadPoolExecutor

    if not hasattr(_own, "loop"):
        _own.loop, _own.helper = asyncio.new_event_loop(), ThreadPoolExecutor(1)
    loop: asyncio.AbstractEventLoop = _own.loop
    if asyncio._get_running_loop() is None:
        return loop.run_until_complete(awaitable)
    task = asyncio.ensure_future(awaitable, loop=loop)
    try:  # a notebook's thread already runs a loop, and can run no second
        _own.helper.submit(loop.run_until_complete, task).result()
        return task.result()
    finally:
        loop.call_soon_threadsafe(task.cancel)  # after an interrupt


def call_in_loop(function: Callable[[], T]) -> T:
    """Call a plain function while the loop runs, for one that needs it, as `aiohttp.ClientSession()` does."""

    async def call() -> T:
        return function()

    return run(call())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
