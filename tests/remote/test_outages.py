"""Downloads from hosts on loopback that fail, in virtual time."""

import asyncio

import pytest

from shardrun.errors import ItemError, StorageError, UnprovenError
from shardrun.remote import downloads
from tests.remote.virtual_time import VirtualLoop
from tests.services.web import Web, closed  # noqa: F401

PATIENCE = 40


def echo(request):
    return request.path[1:].encode()


@pytest.fixture
def web():
    with Web(echo) as web:
        yield web


@pytest.fixture
def loop(monkeypatch):
    yield (loop := VirtualLoop(monkeypatch))
    loop.close()


@pytest.fixture
def fetch(loop, monkeypatch, tmp_path):
    """Return for each URL its text or its error."""
    download = downloads.Downloads._download
    monkeypatch.setenv("_SHARDRUN_PATIENCE", str(PATIENCE))
    monkeypatch.setattr(downloads.Downloads, "_download", lambda *a, **k: loop.in_no_time(download(*a, **k)))
    monkeypatch.setattr(downloads, "start_thread", lambda *_: None)
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: loop)
    shared = downloads.Downloads(tmp_path, None)

    async def text(url):
        return (await shared._fetch(url, "")).content.decode()

    async def texts(urls):
        return await asyncio.gather(*map(text, urls), return_exceptions=True)

    yield lambda urls: loop.run_until_complete(texts(urls))
    loop.run_until_complete(shared._session(False).close())


def urls(base, count=24):
    return [f"{base}/{at}" for at in range(count)]


def failed(found):
    return [at for at, each in enumerate(found) if each != str(at)]


def is_blamed(error):
    return isinstance(error, ItemError) and not isinstance(error, UnprovenError)


@pytest.mark.parametrize(
    ("reply", "after", "seconds"), [(None, 0, 3), ((503, {}), 3, 20), ((429, {"Retry-After": 1}), 20, 20)]
)
def test_an_outage_that_passes_blames_no_row(fetch, web, loop, reply, after, seconds):
    fetch(urls(web.url, after))
    web.script = lambda request: reply if loop.time() < seconds else echo(request)
    assert failed(fetch(urls(web.url))) == []


@pytest.mark.parametrize(
    ("status", "after", "kind", "seconds"),
    [(502, 0, UnprovenError, PATIENCE / 10), (502, 20, StorageError, PATIENCE), (429, 20, StorageError, PATIENCE - 8)],
)
def test_an_outage_that_lasts_blames_no_row(fetch, web, loop, status, after, kind, seconds):
    fetch(urls(web.url, after))
    web.script = lambda _: (status, {})
    found = fetch(urls(web.url, 3))
    assert {(type(each), f"HTTP {status}" in str(each)) for each in found} == {(kind, True)}
    assert seconds < loop.time() < seconds + 16


def test_a_busy_host_is_left_alone_as_long_as_it_asks(fetch, web, loop):
    times = []
    web.script = lambda request: (
        times.append(loop.time()) or (echo(request) if times[-1] else (429, {"Retry-After": 9}))
    )
    assert (failed(fetch(urls(web.url))), times.count(0), min(filter(None, times))) == ([], 16, 9)


@pytest.mark.parametrize(
    "reply", [(500, {}), None, (429, {"Retry-After": 0.1}), (429, {}), (429, {"Retry-After": 999})]
)
def test_one_url_that_always_fails_costs_only_its_row(fetch, web, loop, reply):
    fetch(urls(web.url, 1))
    web.script = lambda request: reply if request.path == "/7" else echo(request)
    found = fetch(urls(web.url))
    assert (failed(found), is_blamed(found[7]), loop.time() < PATIENCE / 2) == ([7], True, True)


def test_a_limit_on_the_rate_blames_no_row(fetch, web, loop):
    seconds = set()

    def one_a_second(request):
        if int(loop.time()) in seconds:
            return 429, {"Retry-After": 1}
        seconds.add(int(loop.time()))
        return echo(request)

    web.script = one_a_second
    assert failed(fetch(urls(web.url))) == []


@pytest.mark.parametrize(("rows", "least", "most"), [(5, 0, 2), (20, PATIENCE / 10, PATIENCE / 2)])
def test_a_dead_host_costs_its_rows_sooner_if_they_are_few(fetch, web, closed, loop, rows, least, most):
    found = fetch([*urls(closed, rows), f"{web.url}/good"])
    assert (found.pop(), all(map(is_blamed, found)), least < loop.time() < most) == ("good", True, True)


def test_a_host_that_has_answered_often_is_waited_for_though_others_answer(fetch, web):
    with Web(echo) as other:
        fetch(urls(web.url)), fetch(urls(other.url, 1))
        web.script = lambda _: (502, {})
        assert isinstance(fetch(urls(web.url, 1))[0], StorageError)


def test_no_row_of_a_new_host_is_blamed_while_the_network_is_down(fetch, web, loop):
    fetch(urls(web.url, 1))
    web.script = lambda request: None if loop.time() < 20 else echo(request)
    with Web(web.script) as new:
        assert failed(fetch(urls(new.url, 3))) == []
