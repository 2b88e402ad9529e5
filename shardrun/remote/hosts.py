"""Is it the URL, its host or the network? A row is blamed only on evidence that others can be fetched."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardrun.errors import ItemError, StorageError, UnprovenError
from shardrun.util.http import backoff
from shardrun.util.humanize import duration
from shardrun.util.logs import log

T = TypeVar("T")

AT_ONCE_PER_HOST = 16
_MANY = 20
"""A host that has answered so often is one that the job depends on."""
_PROOFS = 2


class NoAnswerError(Exception):
    def __init__(self, cause: str, is_busy: bool = False, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.is_busy, self.retry_after = is_busy, retry_after


class NotSentError(ItemError):
    """A URL is refused before anything is sent, which shows nothing about its host or the network."""


@dataclass(eq=False)
class Host:
    name: str
    places: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE_PER_HOST))
    asked: int = 0
    answers: int = 0
    good_url: Any = None
    answered_since: float = -math.inf
    """When the latest request that it has answered began."""
    silent_since: float = math.inf
    paused_until: float = -math.inf


class Reachability:
    """For one event loop. `probe` asks for a URL again, and raises `NoAnswerError` as a download would."""

    def __init__(self, probe: Callable[[Any], Awaitable[None]]) -> None:
        self._probe = probe
        self._patience = float(os.environ.get("_SHARDRUN_PATIENCE", 300))  # tests cannot wait that long
        self._grace = self._patience / 10
        self._latest: Host | None = None
        """The last to answer."""

    async def insist(self, host: Host, url: Any, download: Callable[[], Awaitable[T]]) -> T:
        """Download it, for as long as the failure may not be its own."""
        host.asked += 1
        tries, proofs, first_failed_at = 0, 0, math.inf
        while True:
            try:
                return await self._ask(host, url, download)
            except NoAnswerError as raised:
                error, tries, now = raised, tries + 1, time.monotonic()
                first_failed_at = min(first_failed_at, now)
            if error.is_busy:
                pause = backoff(tries) if error.retry_after is None else max(error.retry_after, 0.05)
                is_last = now - first_failed_at + pause > self._patience
                if is_last or now - first_failed_at > self._grace:
                    proofs = proofs + 1 if await self._answers_at_once(host) else 0
                if proofs > _PROOFS or (is_last and proofs):
                    raise ItemError(f"{error}.")
                self._slow_down(host, error, pause, is_last)
                continue
            if self._latest is None and now - host.silent_since > self._grace:
                raise _unproven(error)
            await asyncio.sleep(min(backoff(tries), self._grace / 2))
            proofs = proofs + 1 if await self._is_to_blame(host, error, now) else 0
            if proofs >= _PROOFS:  # there were answers before this failure, and after it
                raise ItemError(f"{error}.")

    async def _ask(self, host: Host, url: Any, request: Callable[[], Awaitable[T]]) -> T:
        async with host.places:
            while (pause := host.paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            began = time.monotonic()
            try:
                answer = await request()
            except NoAnswerError:
                host.silent_since = min(host.silent_since, time.monotonic())
                raise
            except ItemError as error:
                if not isinstance(error, NotSentError):
                    self._on_answer(host, url, began)
                raise
            self._on_answer(host, url, began)
            return answer

    def _on_answer(self, host: Host, url: Any, began: float) -> None:
        host.answers, host.good_url, host.silent_since = host.answers + 1, url, math.inf
        host.answered_since, self._latest = max(host.answered_since, began), host

    def _slow_down(self, host: Host, error: NoAnswerError, pause: float, is_last: bool) -> None:
        is_minor = host.answers < _MANY and self._latest not in (None, host)
        if is_minor and max(pause, time.monotonic() - host.silent_since) > self._grace:
            raise ItemError(f"{error}.")
        if is_last:
            raise self._outage(error) if self._latest else _unproven(error)
        host.paused_until = max(host.paused_until, time.monotonic() + pause)
        log.warning("%s is busy (%s), so downloads wait as it asks.", host.name, error, extra={"once": True})

    async def _is_to_blame(self, host: Host, error: NoAnswerError, failed_at: float) -> bool:
        if await self._answers(host, failed_at):
            return True
        silent_for = time.monotonic() - host.silent_since
        is_waited_for = host.answers >= _MANY or ((host.answers or host.asked >= _MANY) and silent_for < self._grace)
        other = None if is_waited_for or self._latest is host else self._latest
        if other and await self._answers(other, failed_at):
            return True
        if silent_for > self._patience:
            raise self._outage(error)
        if silent_for > min(2, self._grace):
            log.warning("%s does not answer (%s). Waiting for it.", host.name, error, extra={"once": True})
        return False

    async def _answers(self, host: Host, since: float) -> bool:
        if host.answered_since < since and (url := host.good_url):
            with contextlib.suppress(NoAnswerError):
                await self._ask(host, url, lambda: self._probe(url))
        return host.answered_since >= since

    async def _answers_at_once(self, host: Host) -> bool:
        """Right after a refusal, a host that limits its rate would refuse any URL."""
        with contextlib.suppress(NoAnswerError):
            if host.good_url:
                await self._probe(host.good_url)
                return True
        return False

    def _outage(self, error: NoAnswerError) -> StorageError:
        return StorageError(
            f"{error}. shardrun waits {duration(self._patience)} for that to end.\n"
            "No row was blamed. Once the host is back, the same command continues the job."
        )


def _unproven(error: NoAnswerError) -> UnprovenError:
    return UnprovenError(f"{error}. No other URL has answered either.")
