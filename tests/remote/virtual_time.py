"""An event loop that skips every wait. Its clock stands still while a real request is in flight."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now, requests = 0.0, 0

    def select(self, timeout=None):
        if timeout is None or (timeout and self.requests):
            return super().select(None)
        if not (events := super().select(0)):
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, monkeypatch):
        self._clock = _Selector()
        super().__init__(self._clock)
        for module in ("remote.caller", "worker.loops.async_calls"):
            monkeypatch.setattr(f"shardrun.{module}.monotonic", self.time)

    def time(self):
        return self._clock.now

    async def in_no_time(self, request):
        self._clock.requests += 1
        try:
            return await request
        finally:
            self._clock.requests -= 1
