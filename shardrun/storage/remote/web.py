"""HTTP, where names are escaped, a folder is an index page, and the query goes with every request."""

import errno
import html
import re
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import quote, unquote

import aiohttp
import fsspec  # type: ignore[import-untyped]
from fsspec.asyn import sync  # type: ignore[import-untyped]

from shardrun.storage.base import Info, Listing, join, split
from shardrun.storage.remote.client import NO_CACHE, Send, modified
from shardrun.storage.remote.ranged import RangedClient, Stored, range_header, receive
from shardrun.util.http import exact_url, reply_options

_HREF = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)


class _ExactRequest(aiohttp.ClientRequest):
    def __init__(self, method: str, url: object, **options: Any) -> None:
        super().__init__(method, exact_url(str(url)), **options)


class WebClient(RangedClient):
    def __init__(self, query: str) -> None:
        session = fsspec.config.conf.get("http", {}).get("client_kwargs", {}) | reply_options()
        session |= {"request_class": _ExactRequest, "requote_redirect_url": False}
        super().__init__(fsspec.filesystem("http", client_kwargs=session, encoded=True, **NO_CACHE))
        self._as_given: dict[tuple[str, str], str] = {}
        self._query = f"?{query}" if query else ""

    def path(self, root: str, key: str) -> str:
        return (self._as_given.get((root, key), join(root, quote(key))) if key else root) + self._query

    def name(self, path: str) -> str:
        return path.removesuffix(self._query)

    def parent(self, root: str) -> tuple[str, str]:
        folder, name = split(root)
        self._as_given[folder, unquote(name)] = root
        return folder, unquote(name)

    def info(self, path: str) -> Info:
        found = self.filesystem.info(path)
        address = found.get("url", path).partition("?")[0]  # servers redirect a folder to its name with a slash
        return Info(found.get("size") or 0, modified(found), address.endswith("/") or address.count("/") == 2)

    def list(self, path: str, send: Send) -> Listing:
        page = send(lambda: self.read(self.name(path) + "/" + self._query)).decode(errors="replace")
        # Only relative links to what lies directly inside: an index also links to its parent and to sorted views.
        targets = {html.unescape(match[1]).removeprefix("./") for match in _HREF.findall(page)}
        inside = [each for each in targets if each.strip("/") and not set(each.removesuffix("/")) & set("/?#:")]
        names = [unquote(each) for each in inside]
        return Listing([n for n in names if not n.endswith("/")], [n[:-1] for n in names if n.endswith("/")])

    def get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        async def get(asked: dict[str, str]) -> Stored:
            # A server that compresses as it sends would count ranges in the compressed bytes.
            headers = self.filesystem.kwargs.get("headers", {}) | asked | {"Accept-Encoding": "identity"}
            options = self.filesystem.kwargs | {"headers": headers}
            session = await self.filesystem.set_session()
            async with session.get(self.filesystem.encode_url(path), **options) as reply:
                reply.raise_for_status()
                sent = reply.headers.get("Content-Range", "")
                if asked and sent.endswith("*"):  # a range of an unstated size
                    return await get({})
                if reply.status not in (200, 203) and not (reply.status == 206 and re.match(rf"\D*{start}-", sent)):
                    raise OSError(errno.EIO, f"The reply is not what was asked for: HTTP {reply.status} {sent}")
                # Not the ETag, which may differ among the machines behind one address.
                return await receive(reply, sink, "Last-Modified")

        return cast(Stored, sync(self.filesystem.loop, get, {"Range": range_header(start, end)}))

    def download(self, path: str, target: Path) -> None:
        self.file_info(path)  # a folder would be copied as its index page
        super().download(path, target)
