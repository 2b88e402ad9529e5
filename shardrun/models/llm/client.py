"""One HTTP client for the OpenAI protocol. It talks to one address, and the key is in nothing that it raises."""

import asyncio
from functools import cache, partial
from typing import Any

import aiohttp
from yarl import URL

from shardrun._version import __version__
from shardrun.errors import DroppedError, ServerError, UnavailableError, UsageError
from shardrun.models.llm.replies import Reply, json_object, read_reply
from shardrun.models.llm.worst_case import worst_case
from shardrun.remote.quota import metering
from shardrun.storage import redact, scrub
from shardrun.util.http import proxy_for

_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_REFUSALS = {*range(300, 500), 501, 503, 529} - {408, 499}
_CONNECT_WITHIN = 30.0
_IDLE_FOR = 2.0
"""Engines close an idle connection after three seconds or more."""
_MOST_BYTES = 256 << 20
"""The limit on all the replies that are being read. One that passes it is tried again, and in the end alone."""


class EngineClient:
    """A client for one engine. It must be made, used and closed on one event loop."""

    def __init__(self, address: str, key: str, socket: str | None = None) -> None:
        """With the path of a Unix `socket`, the address only names the engine."""
        if not (key.isascii() and key.isprintable()):
            raise UsageError("OPENAI_API_KEY holds a character that no key has. Set it again.")
        url = URL(address)
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.address = scrub(str(url.with_path(path)))
        self._given, self._key = address, key
        self._url = cache(lambda route: (url.with_path(path) / route).with_query(url.query))
        self._proxy = proxy_for(url.scheme, url.host or "")
        self._has_connected = False
        self._bytes_held = 0
        connector = partial(aiohttp.UnixConnector, socket) if socket else aiohttp.TCPConnector
        headers = {"Content-Type": "application/json", "User-Agent": f"shardrun/{__version__}"}
        self._session = aiohttp.ClientSession(
            connector=connector(limit=0, keepalive_timeout=_IDLE_FOR),
            headers=headers | ({"Authorization": f"Bearer {key}"} if key and not url.user else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WITHIN),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, route: str, body: bytes) -> Reply:
        try:
            try:
                return await self._post_once(route, body)
            except aiohttp.ClientConnectorError:
                raise
            except aiohttp.ClientConnectionError:  # most likely an idle connection, closed just as it was used
                return await self._post_once(route, body)
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error) from None

    async def _post_once(self, route: str, body: bytes) -> Reply:
        """An engine may charge for whatever it has received and not refused."""
        async with metering.get()(partial(worst_case, route, body)) as bill:
            try:
                response, data = await self._send("POST", self._url(route), body)
            except _NOT_SENT:
                bill.prompt = bill.completion = 0
                raise
            if response.status in _REFUSALS:
                bill.prompt = bill.completion = 0
            reply = read_reply(route, response.status, response.headers, data, self._clean)
            (bill.prompt, bill.completion), bill.is_answered = reply.usage.values(), True
            return reply

    async def look_up(self, route: str, seconds: float = 5.0) -> dict[str, Any]:
        """Ask for something that not every engine tells. After any failure the answer is empty."""
        try:
            async with asyncio.timeout(seconds):
                response, data = await self._send("GET", self._url(route), None)
        except (aiohttp.ClientError, OSError, ServerError):
            return {}
        return json_object(data.decode(errors="replace")) if response.status == 200 else {}

    def _clean(self, text: str) -> str:
        return redact(text.replace(self._key, "***") if len(self._key) > 5 else text, self._given)

    async def _send(self, method: str, url: URL, body: bytes | None) -> tuple[aiohttp.ClientResponse, bytes]:
        async with self._session.request(method, url, data=body, allow_redirects=False, proxy=self._proxy) as response:
            self._has_connected = True
            data = bytearray()
            try:
                async for chunk in response.content.iter_any():
                    data += chunk
                    self._bytes_held += len(chunk)
                    if self._bytes_held > _MOST_BYTES:
                        raise ServerError(f"The engine's reply is over {_MOST_BYTES >> 20} MiB.")
            finally:
                self._bytes_held -= len(data)
            return response, bytes(data)

    def _unreachable(self, error: Exception) -> UsageError | UnavailableError:
        cause = self._clean(" ".join(str(getattr(error, "os_error", error)).split()) or type(error).__name__)
        if isinstance(error, aiohttp.ClientSSLError | aiohttp.ClientConnectorDNSError) and not self._has_connected:
            return UsageError(f"Cannot reach {self.address}: {cause}.\nCheck the address in --endpoint.")
        was_sent = not isinstance(error, _NOT_SENT)
        return (DroppedError if was_sent else UnavailableError)(
            f"The engine at {self.address} does not answer ({cause})."
        )
