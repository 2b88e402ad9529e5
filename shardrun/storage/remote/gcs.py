"""Google Cloud Storage through its JSON API. gcsfs only finds the endpoint and the credentials.

gcsfs's own requests are tried six times, log tracebacks, and drop the reply that tells a missing bucket from a file.
"""

import json
import threading
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem  # type: ignore[import-untyped]

from shardrun.storage.base import Info
from shardrun.storage.remote import ranged
from shardrun.storage.remote.bucket import CONNECT_TIMEOUT, READ_TIMEOUT, BucketStorage, Page, content_type
from shardrun.storage.remote.connection import Send
from shardrun.storage.remote.error_kinds import RefusedError
from shardrun.storage.remote.storage import NO_CACHE, described, stamp_of

T = TypeVar("T")

WRITE_INTERVAL = 1.0
"""GCS throttles writes to one name that are closer together than this."""

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=READ_TIMEOUT)
_UPLOAD_INCOMPLETE = 308
_IF_NEW = {True: {"ifGenerationMatch": 0}, False: {}}


class GcsStorage(BucketStorage):
    def __init__(self, url: str, root: str) -> None:
        super().__init__(url, root, GCSFileSystem(**NO_CACHE))
        self._endpoint = self._filesystem.base.removesuffix("/storage/v1/")
        self._written: dict[str, float] = {}  # when each name was written, within the last interval, oldest first
        self._written_lock = threading.Lock()

    def _info(self, path: str) -> Info:
        found = self._call("GET", self._object(path), _json)
        return described(int(found["size"]), datetime.fromisoformat(found["updated"]).timestamp(), found["generation"])

    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> ranged.Stored:
        # A client that accepts gzip gets the stored bytes. For any other, GCS unpacks them and ignores the range.
        headers = {"Range": ranged.range_header(start, end), "Accept-Encoding": "gzip"}
        receive = partial(ranged.receive, sink=sink, version_header="X-Goog-Generation")
        return self._call("GET", self._object(path, "/download"), receive, {"alt": "media"}, headers)

    def _page(self, bucket: str, prefix: str, token: str | None, most: int | None) -> Page:
        query = {"prefix": prefix, "delimiter": "/", "pageToken": token, "maxResults": most}
        query["fields"] = "items(name,size,generation),prefixes,nextPageToken"
        page = self._call("GET", self._objects(bucket), _json, query)
        keys = {each["name"]: stamp_of(int(each["size"]), each["generation"]) for each in page.get("items", ())}
        return keys, page.get("prefixes", []), page.get("nextPageToken")

    def _put(self, path: str, content: bytes | Path, exclusive: bool, send: Send) -> None:
        if not exclusive and (last := self._written.get(path)):
            time.sleep(max(0.0, last + WRITE_INTERVAL - time.monotonic()))
        super()._put(path, content, exclusive, send)
        with self._written_lock:
            self._written.pop(path, None)
            self._written[path] = now = time.monotonic()
            while self._written[oldest := next(iter(self._written))] < now - WRITE_INTERVAL:
                del self._written[oldest]

    def _put_whole(self, path: str, data: bytes, exclusive: bool) -> None:
        self._upload(path, "media", exclusive, {"Content-Type": content_type(path)}, data)

    def _put_in_parts(self, path: str, content: Path, exclusive: bool, send: Send) -> None:
        """A resumable upload, whose parts go in order. GCS drops one that is left unfinished."""
        headers = {"X-Upload-Content-Type": content_type(path), "Content-Type": "application/json"}
        session = send(lambda: self._upload(path, "resumable", exclusive, headers, b"{}")).headers["Location"]
        total, start = content.stat().st_size, 0
        with content.open("rb") as file:
            while True:
                file.seek(start)
                part = file.read(ranged.PART)
                headers = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{total}"}
                reply = send(partial(self._call, "PUT", session, _itself, {}, headers, part))
                if reply.status != _UPLOAD_INCOMPLETE:
                    return
                # The server may have kept only some of the part.
                start = int(reply.headers["Range"].rpartition("-")[2]) + 1 if "Range" in reply.headers else 0

    def _delete(self, path: str) -> None:
        self._call("DELETE", self._object(path), _itself)

    def _upload(self, path: str, kind: str, exclusive: bool, headers: dict[str, str], data: bytes) -> Any:
        bucket, key = self._split(path)
        query = {"uploadType": kind, "name": key, **_IF_NEW[exclusive]}
        return self._call("POST", self._objects(bucket, "/upload"), _itself, query, headers, data)

    def _objects(self, bucket: str, service: str = "") -> str:
        return f"{self._endpoint}{service}/storage/v1/b/{quote(bucket, safe='')}/o"

    def _object(self, path: str, service: str = "") -> str:
        bucket, key = self._split(path)
        return f"{self._objects(bucket, service)}/{quote(key, safe='')}"

    def _call(
        self,
        method: str,
        url: str,
        receive: Callable[[Any], Awaitable[T]],
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        data: bytes | None = None,
    ) -> T:
        headers = {"Accept-Encoding": "identity"} | (headers or {})
        self._filesystem.credentials.apply(headers)
        params = self._filesystem._get_params(query or {})  # with the project to bill, if the requester pays
        options = {"timeout": _TIMEOUT, "auto_decompress": False, "allow_redirects": method == "GET"}

        async def request() -> T:
            session = await self._filesystem._set_session()
            async with session.request(method, url, params=params, headers=headers, data=data, **options) as reply:
                if reply.status >= 300 and reply.status != _UPLOAD_INCOMPLETE:
                    raise _refusal(reply, await reply.read())
                return await receive(reply)

        return self._run(request)


async def _json(reply: Any) -> Any:
    return json.loads(await reply.read())


async def _itself(reply: Any) -> Any:
    await reply.read()
    return reply


def _refusal(reply: Any, body: bytes) -> RefusedError:
    try:
        error = json.loads(body)["error"]
        message, reason = error["message"], error.get("errors", [{}])[0].get("reason", "")
    except (ValueError, LookupError, TypeError):  # a download's error is plain text
        message, reason = body.decode(errors="replace") if body.isascii() else "", ""
    # A listing, or the start of an upload, can miss nothing but the bucket.
    needs_no_object = "delimiter" in reply.url.query or reply.method == "POST"
    if reply.status == 404 and (needs_no_object or "specified bucket does not exist" in message):
        reason = "NoSuchBucket"
    return RefusedError(message or reply.reason, reply.status, reason)
