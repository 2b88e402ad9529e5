"""A mock of the part of Google Cloud Storage's JSON API that shardrun uses, on loopback. It is ours, not Google's.

It has generations and their condition, pages, resumable uploads, the unpacking of gzip for a client that does not
accept it, and the limit of one write a second to one name. It has one bucket, "test", and checks no credentials.
"""

import gzip
import itertools
import json
import re
import threading
import time
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

PAGE = 1000
WRITE_INTERVAL = 1
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?")


class Object(NamedTuple):
    data: bytes
    encoding: str | None
    generation: int
    written: float


def error(status, reason, message):
    return status, {}, {"error": {"code": status, "message": message, "errors": [{"reason": reason}]}}


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.throttled = {}, {}, []
        self.generations = itertools.count(1)
        self.lock = threading.Lock()

    def store(self, name, data, encoding=None):
        self.objects[name] = Object(data, encoding, next(self.generations), time.time())

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        bucket, name = (unquote(part or "") for part in _ROUTE.fullmatch(url.path).groups())
        if bucket != "test":
            return error(404, "notFound", "The specified bucket does not exist.")
        if method == "PUT":
            return self.add_part(self.uploads[query["upload_id"]], headers["Content-Range"], body)
        if method == "POST" and query["uploadType"] == "resumable":
            self.uploads[upload := uuid.uuid4().hex] = {"query": query, "data": b""}
            return 200, {"Location": f"http://{headers['Host']}{target}&upload_id={upload}"}, b""
        if method == "POST":
            return self.insert(query, body)
        if not name:
            return self.page(query)
        if name not in self.objects:
            return error(404, "notFound", f"No such object: {bucket}/{name}")
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        return self.download(self.objects[name], headers) if query.get("alt") == "media" else self.describe(name)

    def describe(self, name):
        found = self.objects[name]
        updated = datetime.fromtimestamp(found.written, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return (
            200,
            {},
            {"name": name, "size": str(len(found.data)), "updated": updated, "generation": str(found.generation)},
        )

    def insert(self, query, data):
        if old := self.objects.get(name := query["name"]):
            if query.get("ifGenerationMatch") == "0":
                return error(412, "conditionNotMet", "At least one of the pre-conditions you specified did not hold.")
            if time.time() - old.written < WRITE_INTERVAL:
                self.throttled.append(name)
                return error(429, "rateLimitExceeded", f"The object {name} exceeded the rate limit for mutations.")
        self.store(name, data)
        return self.describe(name)

    def add_part(self, upload, content_range, body):
        start, _, total = map(int, re.findall(r"\d+", content_range))
        if start > len(upload["data"]):
            return error(400, "invalid", "The part leaves a gap.")
        upload["data"] += body[len(upload["data"]) - start :]
        if len(upload["data"]) < total:
            return 308, {"Range": f"bytes=0-{len(upload['data']) - 1}"}, b""
        if "reply" not in upload:
            upload["reply"] = self.insert(upload["query"], upload["data"])
        return upload["reply"]

    def page(self, query):
        prefix, most = query.get("prefix", ""), int(query.get("maxResults", PAGE))
        inside = (name.removeprefix(prefix).partition("/") for name in self.objects if name.startswith(prefix))
        entries = sorted({(prefix + first + slash, bool(slash)) for first, slash, _ in inside})
        entries = [entry for entry in entries if entry[0] > query.get("pageToken", "")]
        fields = re.search(r"items\((.*?)\)", query["fields"])[1].split(",")
        items = [self.describe(name)[2] for name, is_prefix in entries[:most] if not is_prefix]
        page = {
            "items": [{field: each[field] for field in fields} for each in items],
            "prefixes": [name for name, is_prefix in entries[:most] if is_prefix],
            "nextPageToken": entries[most - 1][0] if len(entries) > most else None,
        }
        return 200, {}, {field: value for field, value in page.items() if value}

    def download(self, found, asked):
        headers = {"X-Goog-Generation": found.generation}
        if found.encoding == "gzip" and "gzip" not in asked.get("Accept-Encoding", ""):
            return 200, headers, gzip.decompress(found.data)
        headers |= {"Content-Encoding": found.encoding} if found.encoding else {}
        start, last = map(int, re.findall(r"\d+", asked["Range"]))
        if not (part := found.data[start : last + 1]):
            return 416, {}, b"Request range not satisfiable"
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(found.data)}"}, part

    def handle_error(self, request, client_address):
        """Clients are killed and hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, headers, content = self.server.answer(self.command, self.path, self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = serve


class Prefix:
    """A fresh place in the mock's bucket."""

    scheme, bucket = "gs", "test"

    def __init__(self, server):
        self.server, self.endpoint = server, server.endpoint
        self.prefix = f"{uuid.uuid4().hex[:12]}/"
        self.url = f"gs://{self.bucket}/{self.prefix[:-1]}"

    @staticmethod
    def environment(endpoint):
        """Without the token gcsfs would ask Google's metadata address, and so would its usage tracking."""
        return {"STORAGE_EMULATOR_HOST": endpoint, "FSSPEC_GS_TOKEN": "anon", "DO_NOT_TRACK": "1"}

    def put(self, key, data=b"", encoding=None):
        with self.server.lock:
            self.server.store(self.prefix + key, data, encoding)

    def get(self, key):
        return self.server.objects[self.prefix + key].data

    def keys(self, under=""):
        with self.server.lock:
            names = [name for name in self.server.objects if name.startswith(self.prefix + under)]
        return sorted(name.removeprefix(self.prefix + under) for name in names if not name.endswith("/"))

    def unfinished_uploads(self):
        """GCS drops them by itself, and does not list them."""
        return []


@pytest.fixture
def gcs_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
