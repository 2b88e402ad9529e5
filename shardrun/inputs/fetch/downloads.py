"""Download many URLs at once, on an event loop in a thread of its own. Nothing of the user's is sent with them."""

import asyncio
import contextlib
import io
import tempfile
import time
import weakref
from collections import OrderedDict
from concurrent.futures import Future
from pathlib import Path
from typing import IO, BinaryIO

import aiohttp
from yarl import URL

from shardrun._version import __version__
from shardrun.errors import ItemError, StorageError
from shardrun.inputs.fetch.hosts import Host, NoAnswerError, Reachability
from shardrun.inputs.items import HeldItem
from shardrun.storage import redact, scrub
from shardrun.util import humanize
from shardrun.util.http import proxy_for, retry_after
from shardrun.util.logs import start_thread

LARGEST = 1 << 30
_CONNECT_WITHIN, _DEADLINE, _SLOWEST = 10.0, 30.0, 50_000
"""A download has `_DEADLINE` seconds, and one more for every `_SLOWEST` bytes that have come."""
_FIRST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 16, 256, 128 << 20
_MOST_IN_MEMORY = 4 << 20
_HOSTS_KEPT = 10_000
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


class DownloadedItem(HeldItem):
    def __init__(self, url: str, download: "Future[bytes | IO[bytes]]") -> None:
        self.name, self._download = scrub(url), download
        weakref.finalize(self, download.cancel)  # a resumed piece passes over finished rows

    def wait(self) -> None:
        content = self._download.result()
        self.nbytes = len(content) if isinstance(content, bytes) else 0

    def open(self) -> BinaryIO:
        content = self._download.result()
        return io.BytesIO(content) if isinstance(content, bytes) else open(content.name, "rb")


class Downloads:
    """One for each worker. Any thread may ask for items."""

    def __init__(self, spare: Path, timeout: float | None) -> None:
        self.ahead = _FIRST_AHEAD
        """How many a piece should ask for before they are needed."""
        self._spare, self._timeout = spare, timeout
        self._mean_size = 0.0
        self._hosts: OrderedDict[str, Host] = OrderedDict()
        self._reachability = Reachability(self._probe)
        self._session: aiohttp.ClientSession | None = None
        self._loop = asyncio.new_event_loop()
        start_thread("downloads", self._loop.run_forever)

    def item(self, url: str) -> DownloadedItem:
        return DownloadedItem(url, asyncio.run_coroutine_threadsafe(self._fetch(url), self._loop))

    async def _fetch(self, address: str) -> bytes | IO[bytes]:
        try:
            url = _parse(address)
            host = self._host(url)
            return await self._reachability.insist(host, url, lambda: self._download(url))
        except (ItemError, StorageError) as error:
            raise type(error)(f"{scrub(address)[:300]}: {redact(str(error), address)}") from None

    def _host(self, url: URL) -> Host:
        name = f"{url.raw_host}:{url.port}"
        self._hosts[name] = host = self._hosts.pop(name, None) or Host(name)
        if len(self._hosts) > _HOSTS_KEPT:
            self._hosts.popitem(last=False)
        return host

    async def _probe(self, url: URL) -> None:
        with contextlib.suppress(ItemError):
            await self._download(url, reads=False)

    async def _download(self, url: URL, reads: bool = True) -> bytes | IO[bytes]:
        """Raise `ItemError` for an answer that is final, and `NoAnswerError` for all that may pass."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout or _DEADLINE) as deadline:
                for _ in range(_MOST_REDIRECTS):
                    async with self._get(url) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            _check_status(response)
                            return await self._read(response, deadline) if reads else b""
                    url = _parse(response.headers["Location"], url)
                raise ItemError("it redirects without end.")
        except TimeoutError:
            raise NoAnswerError(f"no whole answer came in {humanize.duration(time.monotonic() - began)}") from None
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL, ValueError) as error:
            raise ItemError(f"{error}.") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise NoAnswerError(" ".join(str(getattr(error, "os_error", error)).split()) or "it hung up") from None

    def _get(self, url: URL) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers={"User-Agent": f"shardrun/{__version__}"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WITHIN),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._session.get(url, allow_redirects=False, proxy=proxy_for(url.scheme, url.host or ""))

    async def _read(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> bytes | IO[bytes]:
        too_large = ItemError(f"it is over the limit of {LARGEST >> 20:,} MiB. Download it, and give its path.")
        if (response.content_length or 0) > LARGEST:
            raise too_large
        blocks, size, file = list[bytes](), 0, None
        async for block in response.content.iter_any():
            if (size := size + len(block)) > LARGEST:
                raise too_large
            if not (self._timeout or deadline.expired()):
                deadline.reschedule((deadline.when() or 0) + len(block) / _SLOWEST)
            blocks.append(block)
            if size > _MOST_IN_MEMORY:
                file = self._write(file, blocks)
        self._mean_size += (size - self._mean_size) / (8 if self._mean_size else 1)
        self.ahead = max(2, min(_MOST_AHEAD, int(_BYTES_AHEAD / (1 + self._mean_size))))
        return file or b"".join(blocks)

    def _write(self, file: IO[bytes] | None, blocks: list[bytes]) -> IO[bytes]:
        try:
            if file is None:
                self._spare.mkdir(mode=0o700, exist_ok=True)
                file = tempfile.NamedTemporaryFile(dir=self._spare)  # noqa: SIM115 (it lasts as long as its item)
            file.writelines(blocks)
            file.flush()
        except OSError as error:
            raise StorageError(f"it cannot be kept in {self._spare}: {error.strerror}. Set TMPDIR.") from None
        blocks.clear()
        return file


def _parse(address: str, base: URL | None = None) -> URL:
    """A signed URL must go as it is, so only what cannot be sent is escaped."""
    try:
        is_sendable = address.isascii() and address.isprintable() and " " not in address
        url = URL(address, encoded=is_sendable)
        url = base.join(url) if base else url
        if url.scheme.lower() in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    raise ItemError(f"it redirects to {address[:200]}, which is not fetched." if base else "it is not a valid URL.")


def _check_status(response: aiohttp.ClientResponse) -> None:
    said, wait = f"HTTP {response.status} {response.reason or ''}".strip(), retry_after(response.headers)
    if response.status == 429 or (response.status == 503 and wait is not None):
        raise NoAnswerError(said, is_busy=True, retry_after=wait)
    if response.status == 408 or response.status >= 500:
        raise NoAnswerError(said)
    if response.status != 200:
        raise ItemError(f"{said}.")
