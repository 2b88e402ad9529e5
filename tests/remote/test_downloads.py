"""What the URLs in a table's column give, and what they may reach. No packet and no name leaves this machine."""

import asyncio
import gzip
import json
import logging
import os
import random
import socket
import zlib

import pytest

from shardrun import read_text
from shardrun.cutters.cells import web_hosts
from shardrun.cutters.referenced import Referenced
from shardrun.errors import ItemError, UnprovenError
from shardrun.inputs import tables
from shardrun.inputs.split.rows import Rows
from shardrun.inputs.version import Version
from shardrun.remote import downloads
from shardrun.remote.addresses import is_private_address, is_public
from shardrun.remote.charsets import codec_of
from shardrun.storage import open_input
from shardrun.util.http import proxy_for
from tests.services.web import Web

CONTENT = random.Random(0).randbytes(50_000).hex().encode()
PUBLIC, PRIVATE = "203.0.113.7", "10.1.2.3"
REFUSED = "it leads to a private address, and its column also names the public web (web.example)"


class Network:
    """A stub resolver, and a `connect` that leads every address to one server on loopback."""

    def __init__(self, web, monkeypatch):
        self.names = {"web.example": [PUBLIC], "xn--bcher-kva.example": [PUBLIC], "lab.example": [PRIVATE]}
        self.names |= {"localhost": ["127.0.0.1"], "proxy.example": [PRIVATE], "both.example": [PRIVATE, PUBLIC]}
        self.reached, self.failure = set(), socket.EAI_NONAME
        look_up, connect = socket.getaddrinfo, socket.socket.connect

        def stub_look_up(host, port, *_, **__):
            try:
                numbers = self.names.get(host, [host])
                flags = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
                return [found for each in numbers for found in look_up(each, port, **flags)]
            except socket.gaierror:
                raise socket.gaierror(self.failure, "no such name") from None

        def stub_connect(sock, address):
            self.reached.add(address[0])
            return connect(sock, ("127.0.0.1", int(web.url.rpartition(":")[2])))

        monkeypatch.setattr(socket, "getaddrinfo", stub_look_up)
        monkeypatch.setattr(socket.socket, "connect", stub_connect)


def redirect_or_echo(request):
    _, found, target = request.path.partition("/to?")
    return (302, {"Location": target}) if found else request.path.encode()


@pytest.fixture
def web():
    with Web(redirect_or_echo) as web:
        yield web


@pytest.fixture(autouse=True)
def network(web, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "none.example")  # with no such variable, macOS would ask the system's settings
    monkeypatch.setenv("_SHARDRUN_PATIENCE", "1")
    proxy_for.cache_clear(), is_public.cache_clear()
    yield Network(web, monkeypatch)
    proxy_for.cache_clear(), is_public.cache_clear()


@pytest.fixture
def column(tmp_path, network):
    """Return for each cell its item, once it has come, or its error."""
    shared = downloads.Downloads(tmp_path / "spare", None)

    def file_of(cutter, row):
        try:
            return next(cutter.cut(row, "a row")).subject
        except ItemError as error:
            return error

    def settled(subject):
        try:
            return subject if isinstance(subject, ItemError) else subject.wait() or subject
        except ItemError as error:
            return error

    def column(*cells):
        (path := tmp_path / "t.jsonl").write_text("".join(json.dumps({"url": cell}) + "\n" for cell in cells))
        storage = open_input(str(tmp_path))
        with path.open("rb") as file:
            table = tables.plan_table(file, path.name, len(cells), tables.TableOptions(None, None, None))
        hosts = web_hosts(({"url": cell} for cell in cells), "url")
        rows = Rows(path.name, Version.of(storage, path.name), table, (), True, hosts)
        cutter = Referenced("url", rows.references, storage, lambda: shared)
        return [settled(file_of(cutter, row)) for _, row in rows.parts(storage, None)]

    async def close():
        for is_guarded in (False, True):
            await shared._session(is_guarded).close()

    yield column
    asyncio.run_coroutine_threadsafe(close(), shared._loop).result()
    shared._loop.call_soon_threadsafe(shared._loop.stop)


@pytest.fixture
def fetch(web, column, monkeypatch):
    """Serve one reply, at a host that has answered before."""
    monkeypatch.setattr("shardrun.remote.hosts.backoff", lambda _: 0)
    column("http://web.example/good")

    def fetch(*reply):
        web.script = lambda request: b"fine" if request.path == "/good" else reply
        return column("http://web.example/a.txt")[0]

    return fetch


def shown(found):
    return [str(each) if isinstance(each, ItemError) else each.read_bytes().decode() for each in found]


def by_arrow(codec):
    return lambda data: pytest.importorskip("pyarrow").compress(data, codec, asbytes=True)


PACKERS = [
    pytest.param("gzip", gzip.compress, id="gzip"),
    pytest.param("X-Gzip", lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]), id="two members"),
    pytest.param("deflate", zlib.compress, id="deflate"),
    pytest.param("deflate", lambda data: zlib.compress(data, wbits=-15), id="bare deflate"),
    pytest.param("br", by_arrow("brotli"), id="br"),
    pytest.param("zstd", by_arrow("zstd"), id="zstd"),
]


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
def test_a_packed_body_is_whole_or_an_error(fetch, monkeypatch, encoding, pack):
    monkeypatch.setattr(downloads, "_MOST_IN_MEMORY", 30_000)
    packed, headers = pack(CONTENT), {"Content-Encoding": encoding}
    assert fetch(200, headers, packed).read_bytes() == CONTENT
    for cut in (len(packed) // 2, -1):
        assert "does not unpack" in str(fetch(200, headers, packed[:cut]))
    monkeypatch.setattr(downloads, "LARGEST", len(CONTENT) - 1)
    assert "over the limit" in str(fetch(200, headers, packed))


def test_a_cut_body_is_tried_again(web, column):
    bodies = [gzip.compress(CONTENT), gzip.compress(CONTENT)[:999]]
    web.script = lambda _: (200, {"Content-Encoding": "gzip"}, bodies.pop())
    assert column("http://web.example/a")[0].read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((204, {}), "HTTP 204"),
        ((302, {}, b"moved"), "HTTP 302"),
        ((206, {}, b"part"), "HTTP 206"),
        ((206, {"Content-Range": "bytes 0-3/9"}, b"part"), "HTTP 206"),
        ((200, {"Content-Length": 9, "Connection": "close"}, b"part"), "payload is not completed"),
        ((200, {"Content-Encoding": "gzip, gzip"}, gzip.compress(gzip.compress(b"a"))), "cannot be unpacked"),
        ((200, {"Link": "a" * 200_000}, b"a"), "its reply cannot be read"),
    ],
)
def test_a_reply_that_is_not_the_file_is_an_error(fetch, reply, words):
    assert words in str(fetch(*reply))


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (206, {"Content-Range": "bytes 0-3/4"}),
        (200, {"Content-Security-Policy": "a" * 100_000}),
        (200, {f"X-{at}": "a" for at in range(500)}),
        (200, {"Content-Encoding": "utf-8"}),
    ],
)
def test_an_odd_reply_that_holds_the_file_gives_it(fetch, status, headers):
    assert fetch(status, headers, b"file").read_bytes() == b"file"


def test_only_what_cannot_be_sent_is_escaped(web, column):
    moved = {"/latin": "/caf\xe9.txt", "/utf-8": "/caf\xc3\xa9 x?sig=%2F", "/a%20b%2Fc/near": "../a%20b%2Fc/./d"}
    web.script = lambda at: (302, {"Location": moved[at.path]}) if at.path in moved else at.path.encode()
    asked = {
        "/my file.txt?sig=a%2Fb%3a+%7E": "/my%20file.txt?sig=a%2Fb%3a+%7E",
        "/é%41/100%/[1]|x?a=é&&b": "/%C3%A9%41/100%/[1]|x?a=%C3%A9&&b",
        "/a b/../c//./d": "/a%20b/../c//./d",
        "/a.txt#part é": "/a.txt",
        "/a\r\nHost: b": "/a%0D%0AHost:%20b",
        "/latin": "/caf%E9.txt",
        "/utf-8": "/caf%C3%A9%20x?sig=%2F",
        "/a%20b%2Fc/near": "/a%20b%2Fc/d",
    }
    found = column(*(f"HTTP://Bücher.example{path}" for path in asked))
    assert shown(found) == list(asked.values()) and found[3].path.name == "a.txt"
    assert {headers["Host"] for _, headers in web.asked} == {"xn--bcher-kva.example"}


def test_a_text_is_read_in_the_charset_that_its_server_states(fetch):
    def served(data, label):
        return fetch(200, {"Content-Type": f"text/plain; charset={label}"}, data)

    assert read_text(served("kůň".encode("cp1250"), '"Windows-1250"')) == "kůň"
    assert read_text(served("“5 €”".encode("cp1252"), "ISO-8859-1")) == "“5 €”"
    assert read_text(served("kůň".encode("utf-8-sig"), "windows-1250")) == "kůň"
    assert read_text(served("kůň".encode(), "windows-1250"), encoding="utf-8") == "kůň"
    assert read_text(served("kůň".encode(), "no-such")) == "kůň"
    assert read_text(served("kůň".encode(), "ISO-8859-1")) == "kůň"
    with pytest.raises(ItemError, match="not plain text"):
        read_text(served(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "ISO-8859-1"))


def test_charsets_have_the_meanings_that_browsers_give_them():
    meanings = {
        "cp1252": "us-ascii latin1 x-cp1252",
        "cp1254": "iso-8859-9",
        "cp874": "windows-874 tis-620",
        "cp932": "Shift_JIS x-sjis windows-31j",
        "cp949": "euc-kr ks_c_5601-1987 windows-949",
        "gb18030": "gb2312 x-gbk",
        "iso8859-8": "iso-8859-8-i",
        "mac-cyrillic": "x-mac-cyrillic",
        "utf-16-le": "utf-16",
        "utf-8": "utf8 'utf-8'",
        None: "binary none base64 utf-7 unicode_escape punycode a\0b \udce9",
    }
    expected = {label: codec for codec, labels in meanings.items() for label in labels.split()}
    assert {label: codec_of(label) for label in expected} == expected


def test_addresses_are_told_apart_in_any_spelling():
    private = """127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 127.0.0.1. %31%32%37.0.0.1 0 10.0.0.1 172.31.0.1
        192.168.1.1 100.64.0.1 169.254.1.1 :: ::1 ::ffff:127.0.0.1 ::ffff:a00:1 64:ff9b::a00:1 fd12::1 fe80::1%25ab0"""
    others = "203.0.113.7 172.32.0.1 ::ffff:203.0.113.7 64:ff9b::cb00:7107 2001:db8::1 10.example"
    assert list(filter(is_private_address, f"{private} {others}".split())) == private.split()


@pytest.mark.parametrize("proxy", ["", "http://proxy.example:3128"])
def test_a_list_from_the_public_web_reaches_no_private_address(column, network, web, monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy)
    hosts = "127.0.0.1 localhost lab.example 127.1 0x7f000001 2130706433 [::1] [::ffff:127.0.0.1] ①②⑦.0.0.1 0"
    inner = [f"http://{host}/inner" for host in hosts.split()]
    redirects = [f"http://web.example/to?{url}" for url in [*inner[:-2], "//lab.example/inner"]]
    *refused, good = shown(column(*inner, *redirects, "http://web.example/to?/good"))
    assert [each for each in refused if REFUSED not in each] == [] and good.endswith("/good")
    assert [path for path, _ in web.asked if "/inner" in path and "/to?" not in path] == []
    assert network.reached == {PRIVATE if proxy else PUBLIC}


def test_the_address_that_is_connected_to_is_the_one_that_is_checked(column, network):
    assert shown(column("http://web.example/a", "http://both.example/b")) == ["/a", "/b"]
    network.names["web.example"] = [PRIVATE]
    assert REFUSED in shown(column("http://web.example:81/a"))[0]
    assert network.reached == {PUBLIC}


def test_a_lab_keeps_its_hosts_and_lends_no_connection_to_a_public_list(column):
    own = ["http://lab.example/a", "http://lab.example/to?http://127.0.0.1/b", "http://gone.example/c"]
    first, second, gone = shown(column(*own))
    assert (first, second) == ("/a", "/b") and "no such name" in gone
    assert REFUSED in shown(column(own[0], "http://web.example/a"))[0]


def test_a_bucket_is_read_only_for_a_column_without_the_public_web(column, monkeypatch, tmp_path):
    monkeypatch.setattr("shardrun.cutters.referenced._bucket", lambda _: open_input(str(tmp_path)))
    (tmp_path / "key").write_text("ours")
    assert shown(column("s3://bucket/key", "http://lab.example/a")) == ["ours", "/a"]
    assert "is in a bucket, and its column also" in shown(column("s3://bucket/key", "http://web.example/a"))[0]


@pytest.mark.parametrize(("failure", "proxy"), [(socket.EAI_AGAIN, ""), (socket.EAI_NONAME, "http://proxy.example")])
def test_a_name_that_may_be_public_counts_as_public(network, monkeypatch, failure, proxy):
    network.failure = failure
    monkeypatch.setenv("https_proxy", proxy)
    hosts = ["unknown.example", "lab.example", "both.example", "nas", "nas.local", "a.localhost."]
    assert list(filter(is_public, hosts)) == ["unknown.example"]


def test_the_first_thousand_cells_decide():
    cells = [None] * 50 + ["s3://a/b", "http://", "http://me:pw@A.example:81/x"] + ["https://a.example/y"] * 996
    assert web_hosts([*cells, "http://b.example", "http://c.example"], "url") == ("a.example", "b.example")


def test_a_refused_row_shows_nothing_about_the_network(column, web):
    web.script = lambda _: (502, {})
    refused, unsendable, failed = column("http://lab.example/a", f"http://{'a' * 99}.example", "http://web.example/a")
    assert REFUSED in str(refused) and not isinstance(refused, UnprovenError) and isinstance(unsendable, ItemError)
    assert isinstance(failed, UnprovenError)


def test_no_name_error_or_warning_holds_a_secret(column, web, caplog):
    replies = {
        "/busy": lambda path: ((429, f"Slow down on {path}"), {"Retry-After": 0.01}),
        "/garbled": lambda path: (200, {"Content-Length": "x"}),
        "/missing": lambda path: ((404, f"No {path}"), {}),
        "/away": lambda path: (302, {"Location": f"ftp://me:{'hunter3' * 40}@web.example/a?x=hunter3"}),
        "/good": lambda path: b"fine",
    }
    web.script = lambda request: replies[request.path.partition("?")[0]](request.path)
    cells = [f"http://me:hunter2hunter2@web.example{path}?sig=hunter2%2Fhunter2" for path in replies]
    cells += ["web.example/a?sig=hunter2", "az://box/a?sig=hunter2", "http://lab.example/a#token=hunter2"]
    with caplog.at_level(logging.WARNING):
        found = column(*cells)
    said = [getattr(each, "name", None) or str(each) for each in found]
    assert "is busy" in caplog.text and [each for each in [*said, caplog.text] if "hunter" in each] == []


def test_a_proxys_password_is_not_shown_when_it_refuses(column, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:hunter2hunter2@proxy.example")
    (said,) = shown(column("https://web.example/a?sig=hunter2"))
    assert "501" in said and "hunter2" not in said


def test_a_failed_rows_kept_urls_are_noted_without_their_secrets():
    url = "https://me:hunter2@web.example/a?x=hunter2"
    line = {"row": 1, "error": "no", "url": url, "all": [url], "id": 7, "word": "why?"}
    kept = Rows("t", None, None, ()).describe_error(line, {})["keep"]
    assert "hunter2" not in str(kept) and (kept["url"], kept["id"], kept["word"]) == (
        "https://web.example/a",
        7,
        "why?",
    )
