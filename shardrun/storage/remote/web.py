"""Reads from a web server. Names are escaped, a folder is an index page, and the query goes with every request."""

import contextlib
import errno
import html
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote, unquote

import aiohttp
import fsspec  # type: ignore[import-untyped]

from shardrun.storage.base import Listing, join
from shardrun.storage.remote.ranged import RangedStorage, Stored, range_header, receive
from shardrun.storage.remote.storage import BLOCK, EMPTY, NO_CACHE, time_of
from shardrun.util.http import exact_url, reply_options

_HREF = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)


class _ExactRequest(aiohttp.ClientRequest):
    def __init__(self, method: str, url: object, **options: Any) -> None:
        super().__init__(method, exact_url(str(url)), **options)


class WebStorage(RangedStorage):
    def __init__(self, url: str) -> None:
        session = fsspec.config.conf.get("http", {}).get("client_kwargs", {}) | reply_options()
        session |= {"request_class": _ExactRequest, "requote_redirect_url": False}
        root, _, query = url.partition("?")
        filesystem = fsspec.filesystem("http", client_kwargs=session, encoded=True, **NO_CACHE)
        super().__init__(url, root.rstrip("/"), filesystem)
        self._query = f"?{query}" if query else ""
        self._as_given: dict[str, str] = {}  # a signature covers the user's own way of escaping a name

    def parent(self) -> tuple[Self, str]:
        parent, name = super().parent()
        parent._as_given = {unquote(name): self._root}
        return parent, unquote(name)

    def _address(self, key: str) -> str:
        return (self._as_given.get(key, join(self._root, quote(key))) if key else self._root) + self._query

    def _name(self, path: str) -> str:
        return path.removesuffix(self._query)

    def _is_folder(self, found: dict[str, Any]) -> bool:
        address: str = found["url"].partition("?")[0]  # servers redirect a folder to its name with a slash
        return address.endswith("/") or address.count("/") == 2

    def _pages(self, path: str) -> Iterator[Listing]:
        page = self._send(lambda: self._read(self._name(path) + "/" + self._query)).decode(errors="replace")
        # Only relative links to what lies directly inside: an index also links to its parent and to sorted views.
        targets = {html.unescape(match[1]).removeprefix("./") for match in _HREF.findall(page)}
        inside = [each for each in targets if each.strip("/") and not set(each.removesuffix("/")) & set("/?#:")]
        names = [unquote(each) for each in inside]
        yield Listing([n for n in names if not n.endswith("/")], [n[:-1] for n in names if n.endswith("/")])

    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        async def get(asked: dict[str, str]) -> Stored:
            # A server that compresses as it sends would count ranges in the compressed bytes.
            headers = self._filesystem.kwargs.get("headers", {}) | asked | {"Accept-Encoding": "identity"}
            options = self._filesystem.kwargs | {"headers": headers}
            session = await self._filesystem.set_session()
            async with session.get(self._filesystem.encode_url(path), **options) as reply:
                reply.raise_for_status()
                sent = reply.headers.get("Content-Range", "")
                if asked and sent.endswith("*"):  # a range of an unstated size
                    return await get({})
                if reply.status not in (200, 203) and not (reply.status == 206 and re.match(rf"\D*{start}-", sent)):
                    raise OSError(errno.EIO, f"The reply is not what was asked for: HTTP {reply.status} {sent}")
                # Not the ETag, which may differ among the machines behind one address.
                stored = await receive(reply, sink, "Last-Modified")
                return stored._replace(tag=reply.headers.get("ETag") or str(int(time_of(reply.headers)) * 10**9))

        return self._run(get, {"Range": range_header(start, end)})

    def _stamp(self, key: str) -> str:
        """A reply to HEAD gives no size for a file that is stored compressed or is made as it is sent."""
        if (stamp := super()._stamp(key)) != EMPTY:
            return stamp

        def ask(path: str) -> str:
            with tempfile.SpooledTemporaryFile(BLOCK) as sink:
                return self._get_range(path, 0, 1, sink).stamp

        with contextlib.suppress(OSError):
            return self._request(ask, key)
        return ""

    def _copy(self, path: str, target: Path) -> str:
        self._file_info(path)  # a folder would be copied as its index page
        return super()._copy(path, target)
