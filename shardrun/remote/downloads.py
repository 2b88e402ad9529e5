"""Download many URLs at once, on an event loop in a thread of its own. Nothing of the user's is sent with them."""

import asyncio
import contextlib
import functools
import io
import re
import socket
import tempfile
import time
import weakref
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from shardrun._version import __version__
from shardrun.errors import ItemError, ServerError, StorageError, UnavailableError
from shardrun.inputs.items import HeldItem
from shardrun.remote.addresses import beside_public, is_private_address, is_public
from shardrun.remote.caller import Caller, NotSentError
from shardrun.remote.charsets import codec_of
from shardrun.remote.gate import Call
from shardrun.remote.hosts import AllHosts, Host
from shardrun.storage import redact, scrub
from shardrun.storage.remote import content_encoding
from shardrun.util import humanize
from shardrun.util.http import exact_url, proxy_for, reply_options, retry_after
from shardrun.util.logs import log, start_thread

LARGEST = 1 << 30
_CONNECT_WITHIN, _DEADLINE, _SLOWEST = 10.0, 30.0, 50_000
"""A download has `_DEADLINE` seconds, and one more for every `_SLOWEST` bytes that have come."""
_FIRST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 16, 256, 128 << 20
_MOST_IN_MEMORY = 4 << 20
_HOSTS_KEPT = 10_000
_LOOK_UP_WITHIN = 2.0
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


class _Wanted(NamedTuple):
    url: URL
    public_host: str
    """A public host that the URL's column names, if any. Then no request may reach a private address."""


class _Body(NamedTuple):
    content: bytes | IO[bytes] = b""
    size: int = 0
    charset: str | None = None

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else open(self.content.name, "rb")


class _PrivateAddressError(Exception):
    pass


class _PublicResolver(aiohttp.ThreadedResolver):
    """Connections go to the addresses that this returns, so a name cannot change between the check and its use."""

    async def resolve(self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET) -> list[Any]:
        if found := [one for one in await super().resolve(host, port, family) if not is_private_address(one["host"])]:
            return found
        raise _PrivateAddressError


class DownloadedItem(HeldItem):
    def __init__(self, url: str, download: "Future[_Body]") -> None:
        self.name, self._download = scrub(url).partition("#")[0], download
        weakref.finalize(self, download.cancel)  # a resumed piece passes over finished rows

    def wait(self) -> None:
        content, _, self.charset = self._download.result()
        self.nbytes = len(content) if isinstance(content, bytes) else 0

    def open(self) -> BinaryIO:
        self.wait()
        return self._download.result().open()


class Downloads:
    """The downloads of one worker. Any thread may ask for items."""

    def __init__(self, spare: Path, timeout: float | None) -> None:
        self.ahead = _FIRST_AHEAD
        """How many items a piece should ask for before they are needed."""
        self._spare, self._timeout = spare, timeout
        self._mean_size = 0.0
        network = AllHosts()
        self._host = functools.lru_cache(_HOSTS_KEPT)(lambda name, port: Host(network))
        self._caller = Caller(self._download, lambda host, _: self._download(host.answered, reads=False), _warn)
        self._session = functools.cache(_new_session)
        self._lookups = ThreadPoolExecutor(32, "lookups")
        self._loop = asyncio.new_event_loop()
        start_thread("downloads", self._loop.run_forever)

    def item(self, url: str, public_host: str = "") -> DownloadedItem:
        return DownloadedItem(url, asyncio.run_coroutine_threadsafe(self._fetch(url, public_host), self._loop))

    async def _fetch(self, address: str, public_host: str) -> _Body:
        try:
            wanted = _Wanted(_parse(address), public_host)
            body: _Body = await self._caller.insist(self._host(wanted.url.raw_host, wanted.url.port), Call(wanted))
            return body
        except (ItemError, StorageError, UnavailableError) as error:
            kind = StorageError if isinstance(error, UnavailableError) else type(error)
            raise kind(f"{scrub(address).partition('#')[0][:300]}: {error}") from None

    async def _download(self, wanted: _Wanted, reads: bool = True) -> _Body:
        """Try once. A failure that may pass is an `UnavailableError` if the host is busy, or else a `ServerError`."""
        began, url = time.monotonic(), wanted.url
        try:
            async with asyncio.timeout(self._timeout or _DEADLINE) as deadline:
                for _ in range(_MOST_REDIRECTS):
                    async with await self._get(url, bool(wanted.public_host)) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            _check_status(response)
                            return await self._read(response, deadline) if reads else _Body()
                    url = _parse(response.headers["Location"], url)
                raise ItemError("it redirects without end.")
        except _PrivateAddressError:
            raise NotSentError(f"it leads to a private address, {beside_public(wanted.public_host)}") from None
        except TimeoutError:
            raise ServerError(f"no whole answer came in {humanize.duration(time.monotonic() - began)}.") from None
        except aiohttp.ClientSSLError as error:
            raise ItemError(f"{_cause(error, url)}.") from None
        except ValueError as error:
            raise NotSentError(f"{_cause(error, url)}.") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise ServerError(f"{_cause(getattr(error, 'os_error', error), url) or 'it hung up'}.") from None

    async def _get(self, url: URL, is_guarded: bool) -> aiohttp.ClientResponse:
        proxy = proxy_for(url.scheme, host := url.raw_host or "")
        if is_guarded and is_private_address(host):
            raise _PrivateAddressError
        if is_guarded and proxy:  # the proxy finds the address, and this machine may have no name server
            lookup = self._loop.run_in_executor(self._lookups, is_public, host)
            with contextlib.suppress(TimeoutError):
                if not await asyncio.wait_for(lookup, _LOOK_UP_WITHIN):
                    raise _PrivateAddressError
        return await self._session(is_guarded and not proxy).get(url, allow_redirects=False, proxy=proxy)

    async def _read(self, response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> _Body:
        _check_size(response.content_length or 0)
        try:
            kind = content_encoding.compression(",".join(response.headers.getall("Content-Encoding", ())))
        except OSError as error:
            raise ItemError(f"{error.strerror}.") from None
        body = await self._keep(response.content.iter_any(), deadline)
        if kind:
            body = await self._keep(_unpacked(body, kind), deadline)
        self._mean_size += (body.size - self._mean_size) / (8 if self._mean_size else 1)
        self.ahead = max(2, min(_MOST_AHEAD, int(_BYTES_AHEAD / (1 + self._mean_size))))
        return body._replace(charset=codec_of(response.charset or ""))

    async def _keep(self, source: AsyncIterator[bytes], deadline: asyncio.Timeout) -> _Body:
        blocks, size, file = list[bytes](), 0, None
        async for block in source:
            _check_size(size := size + len(block))
            if not (self._timeout or deadline.expired()):
                deadline.reschedule((deadline.when() or 0) + len(block) / _SLOWEST)
            blocks.append(block)
            if size > _MOST_IN_MEMORY:
                file = self._write(file, blocks)
        return _Body(file or b"".join(blocks), size)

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


def _warn(call: Call) -> None:
    url = call.request.url
    log.warning("%s:%s is busy or away: %s Waiting for it.", url.raw_host, url.port, call.error, extra={"once": True})


def _new_session(is_guarded: bool) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=2, resolver=_PublicResolver() if is_guarded else None
        ),
        headers={"User-Agent": f"shardrun/{__version__}", "Accept-Encoding": "gzip"},
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WITHIN),
        cookie_jar=aiohttp.DummyCookieJar(),
        **reply_options(),
    )


async def _unpacked(body: _Body, kind: str) -> AsyncIterator[bytes]:
    try:
        with body.open() as stored:
            for block in content_encoding.unpack(stored, kind):
                yield block
                await asyncio.sleep(0)
    except OSError as error:
        raise ServerError(f"{error.strerror}.") from None


def _check_size(size: int) -> None:
    if size > LARGEST:
        raise ItemError(f"it is over the limit of {LARGEST >> 20:,} MiB. Download it, and give its path.")


def _parse(address: str, base: URL | None = None) -> URL:
    with contextlib.suppress(ValueError):
        url = exact_url(urljoin(str(base), address) if base else address)  # yarl's `join` would unescape the base
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    shown = scrub(address).partition("?")[0][:200]
    raise ItemError(f"it redirects to {shown}, which is not fetched." if base else "it is not a valid URL.")


def _cause(error: BaseException, url: URL) -> str:
    """Return a library's error in one line, without the URL's secrets."""
    # aiohttp gives the status 400 to a reply that it cannot parse.
    text = f"its reply cannot be read: {error.message}" if type(error) is aiohttp.ClientResponseError else str(error)
    return " ".join(redact(text, str(url)).split())[:300]


def _check_status(response: aiohttp.ClientResponse) -> None:
    said = redact(f"HTTP {response.status} {response.reason or ''}".strip(), str(response.url)) + "."
    wait = retry_after(response.headers)
    if response.status == 429 or (response.status == 503 and wait is not None):
        raise UnavailableError(said, wait)
    if response.status == 408 or response.status >= 500:
        raise ServerError(said)
    whole = re.fullmatch(r"bytes 0-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
    if response.status != 200 and not (response.status == 206 and whole and int(whole[1]) + 1 == int(whole[2])):
        raise ItemError(said)
