"""Files that a web server sends compressed, or in odd ranges. Buckets are read by the same code."""

import gzip
import os
import random
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardrun.storage import open_input
from shardrun.storage.remote import ranged
from tests.services.web import Web
from tests.storage.reading import every_way

CONTENT = random.Random(0).randbytes(3000) + b"a line\n" * 200
PACKED = gzip.compress(CONTENT)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        body, encoding, status, headers = site.body, site.encoding, 200, {}
        if site.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, encoding = gzip.compress(body), "gzip"
        if self.headers["Range"] and site.ranges != "ignored":
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            total = "*" if site.ranges == "of no stated size" else len(body)
            body = body[start : last + 1][: 700 if site.ranges == "short" else None]
            status, headers = 206 if body else 416, {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{total}"}
        self.send_response_only(status)
        headers |= {"Content-Length": len(body)} | ({"Content-Encoding": encoding} if encoding else {})
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def serve(monkeypatch):
    """Serve one body under every name, and return the storage. Blocks are small, so that a file has several."""
    monkeypatch.setattr(ranged, "BLOCK", 1000)
    monkeypatch.setattr(ranged, "PART", 2000)

    def serve(body, encoding=None, ranges="served", compresses=False):
        vars(site).update(body=body, encoding=encoding, ranges=ranges, compresses=compresses)
        return open_input(f"http://127.0.0.1:{site.server_port}/in?token=1")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        site.shutdown()


@every_way
@pytest.mark.parametrize("ranges", ["served", "ignored", "short", "of no stated size"])
def test_the_content_is_whole_however_it_is_sent(serve, tmp_path, read, ranges):
    for body, encoding in [
        (CONTENT, None),
        (CONTENT, "utf-8"),
        (PACKED, "gzip"),
        (PACKED, "GZIP,aws-chunked"),
        (zlib.compress(CONTENT), "deflate"),
        (gzip.compress(CONTENT[:3500]) + gzip.compress(CONTENT[3500:]), "x-gzip"),
    ]:
        assert read(serve(body, encoding, ranges), "a.csv", tmp_path) == CONTENT
    assert read(serve(CONTENT, ranges=ranges, compresses=True), "a.csv", tmp_path) == CONTENT
    assert read(serve(b"", "gzip", ranges), "a.csv", tmp_path) == b""


@pytest.mark.parametrize("sent", [{"body": PACKED, "encoding": "gzip"}, {"body": CONTENT, "compresses": True}])
def test_positions_in_an_open_file_are_those_of_the_content(serve, sent):
    with serve(**sent).open("a.csv") as file:
        assert (file.seek(-7, os.SEEK_END), file.read()) == (len(CONTENT) - 7, b"a line\n")
        assert (file.seek(2500), file.read(10)) == (2500, CONTENT[2500:2510])


@every_way
@pytest.mark.parametrize("body", [PACKED, gzip.compress(PACKED)], ids=["once", "twice"])
def test_a_file_named_gz_stays_gzip(serve, tmp_path, read, body):
    assert read(serve(body, "gzip"), "a.csv.gz", tmp_path) == PACKED


@every_way
def test_what_cannot_be_unpacked_fails_by_name(serve, tmp_path, read):
    damaged = PACKED[:1000] + bytes(10) + PACKED[1010:]
    for body, encoding in [(PACKED[:-20], "gzip"), (damaged, "gzip"), (CONTENT, "gzip"), (PACKED, "compress")]:
        with pytest.raises(OSError, match=f"stored with Content-Encoding: {encoding}"):
            read(serve(body, encoding), "a.csv", tmp_path)
    assert list(tmp_path.iterdir()) == []


@every_way
@pytest.mark.parametrize(
    ("status", "headers"), [(202, {}), (204, {}), (302, {}), (206, {}), (206, {"Content-Range": "bytes 2-5/6"})]
)
def test_a_reply_that_is_not_the_file_is_not_taken_for_it(tmp_path, read, status, headers):
    with (
        Web(lambda _: (status, headers, b"" if status == 204 else b"wait")) as web,
        pytest.raises(OSError, match=f"not what was asked for: HTTP {status}"),
    ):
        read(open_input(f"{web.url}/in"), "a.txt", tmp_path)


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("/a%2Cb%7E/c,d%2Fe+f.csv?sig=a%2Fb%3A", "/a%2Cb%7E/c,d%2Fe+f.csv?sig=a%2Fb%3A"),
        ("/my é/caf%E9.csv?sig=a%2Fb", "/my%20%C3%A9/caf%E9.csv?sig=a%2Fb"),
        ("/moved", "/caf%E9%20x.csv?sig=a%2Fb"),
    ],
)
def test_the_url_of_in_is_asked_for_as_given_and_its_reply_may_have_many_headers(given, asked):
    headers = {f"X-{at}": "a" for at in range(300)} | {"Link": "a" * 50_000}
    replies = {"/moved": (302, {"Location": "/caf\xe9 x.csv?sig=a%2Fb"}), asked: (200, headers, b"here")}
    with Web(lambda request: replies.get(request.path, (404, {}))) as web:
        storage = open_input(web.url + given)
        folder, name = storage.parent()
        assert (storage.info("").size, folder.info(name).size, folder.read(name)) == (4, 4, b"here")
