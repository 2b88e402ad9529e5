"""Stamps and digests of inputs and results, on each kind of storage."""

import gzip
import os
import random
import re
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
import xxhash

from shardrun.inputs import content
from shardrun.inputs.content import (
    Content,
    Reading,
    content_of,
    digest_of,
    is_same,
    result_digest,
    result_digest_at,
    size_of,
    stamps,
)
from shardrun.storage import open_input
from shardrun.storage.posix import PosixStorage
from shardrun.storage.remote import ranged
from tests.services import gcs
from tests.services.buckets import azure_server, bucket, gcs_server, only, s3_server  # noqa: F401
from tests.services.web import Web
from tests.storage.conftest import proxy, short_pauses  # noqa: F401

DATA = random.Random(0).randbytes(5500)
TREE = {"a": b"one", "sub/b": b"three", "sub/empty": b""}


def write(path, data):
    """A kernel's clock may move only every few milliseconds."""
    time.sleep(0.02 * path.exists())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_tree(folder):
    for name, data in TREE.items():
        write(folder / name, data)
    return folder


def stamp(storage, name):
    return stamps(storage, [name])[0]


def by_open(source, count=-1):
    with source() as file:
        return file.read(count)


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "in").mkdir()
    return open_input(str(tmp_path / "in"))


@pytest.fixture
def opened(monkeypatch):
    keys, real = [], PosixStorage.open
    monkeypatch.setattr(PosixStorage, "open", lambda self, key: keys.append(key) or real(self, key))
    return keys


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(ranged, "BLOCK", 20_000)
    monkeypatch.setattr(content, "BLOCK", 20_000)


@pytest.mark.parametrize("parallel", [1, 3])
def test_stamps_come_in_the_order_asked_for_wherever_the_names_lead(disk, tmp_path, parallel):
    disk.parallel = parallel
    sizes = {"a": 1, "d/b": 2, "c": 3, "../out": 4, str(tmp_path / "far/x"): 5, "d/e/f": 6, "g": 7, "h": 8}
    for name, size in sizes.items():
        write(tmp_path / "in" / name, bytes(size))
    os.mkfifo(tmp_path / "in/pipe")
    os.symlink("a", tmp_path / "in/link")
    os.symlink("nowhere", tmp_path / "in/dangling")
    sizes |= {"link": 1, "d": 8, "d/": 8, str(tmp_path / "far"): 5}
    sizes |= dict.fromkeys(["gone", "no/x", "no/y", "a/x", "pipe", "dangling", "/dev/null", "\0", "/\0/x"], -1)
    found = stamps(disk, [*sizes])
    assert [*map(size_of, found)] == [*sizes.values()]
    assert found == [stamp(disk, name) for name in sizes] == [content_of(disk, name).stamp for name in sizes]
    assert content_of(disk, "pipe") == Reading(disk, "gone").content() == ("", "")


@pytest.mark.parametrize("data", [b"", DATA, bytes(2**20), DATA * 500], ids=len)
def test_a_digest_is_the_xxh3_of_the_bytes(disk, tmp_path, data):
    path = write(tmp_path / "in/a", data)
    digests = {content_of(disk, "a").digest, result_digest(disk, "a"), result_digest_at(path), digest_of(data)}
    assert digests == {xxhash.xxh3_128_hexdigest(data)}


def test_a_file_is_read_again_only_if_its_stamp_has_moved_and_its_size_has_not(disk, tmp_path, opened):
    path = write(tmp_path / "in/a", b"one")
    first, times = content_of(disk, "a"), (0, path.stat().st_mtime_ns)
    assert (is_same(first, disk, "a"), len(opened)) == (first, 1)
    write(path, b"longer")
    assert (is_same(first, disk, "a"), len(opened)) == (None, 1)
    os.utime(write(path, b"two"), ns=times)
    assert is_same(first, disk, "a") is None
    write(path, b"one")
    assert is_same(first, disk, "a") == (stamp(disk, "a"), first.digest) != first
    assert is_same(Content(stamp(disk, "a"), ""), disk, "a") is is_same(first, disk, "gone") is None


def test_a_folder_counts_by_its_visible_files(disk, tmp_path):
    folder = write_tree(tmp_path / "in/f")
    first = content_of(disk, "f")
    write(folder / "sub/.lock", b"x")
    os.mkfifo(folder / "pipe")
    assert content_of(disk, "f") == first and size_of(first.stamp) == 8
    assert is_same(first, disk, str(write_tree(tmp_path / "copy"))).digest == first.digest
    assert result_digest_at(tmp_path / "copy") == result_digest(disk, "f") == first.digest
    (folder / "a").rename(folder / "z")
    assert is_same(first, disk, "f") is None
    os.symlink(".", folder / "loop")
    assert content_of(disk, "f").digest


@pytest.mark.parametrize("name", ["f", "f/sub/b"])
def test_what_is_too_large_is_known_by_size_and_time(disk, tmp_path, monkeypatch, opened, name):
    monkeypatch.setattr(content, "LARGEST_HASHED", 4)
    first = content_of(disk, write_tree(tmp_path / "in/f") and name)
    shutil.copytree(tmp_path / "in", tmp_path / "copy")
    assert is_same(first, open_input(str(tmp_path / "copy")), name).digest == first.digest
    write(tmp_path / "in/f/sub/b", b"three")
    assert (is_same(first, disk, name), opened) == (None, [])


def test_even_a_large_result_counts_by_all_its_bytes(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "LARGEST_HASHED", 2**20)
    mib = bytes(2**20)
    shapes = [mib + b"a" + mib, mib + b"b" + mib, mib + b"ab" + mib, b"a" + mib + mib, mib + mib + b"a"]
    digests = [result_digest_at(write(tmp_path / str(at), data)) for at, data in enumerate(shapes)]
    assert len(set(digests)) == 5
    assert result_digest(disk, "gone") == result_digest_at(tmp_path / "0/below") == ""


@pytest.mark.parametrize("fault", ["refused", "written"])
def test_a_file_that_cannot_be_read_in_peace_has_no_digest(disk, tmp_path, monkeypatch, fault):
    path = write(tmp_path / "in/a", b"one")

    def troubled(key):
        if fault == "refused":
            raise PermissionError
        return write(path, b"two").open("rb")

    monkeypatch.setattr(disk, "open", troubled)
    assert content_of(disk, "a") == (stamp(disk, "a") + "!" * (fault == "written"), "")


@pytest.mark.parametrize("name", ["f", "f/a"])
def test_a_fresh_time_in_whole_seconds_is_not_trusted(disk, tmp_path, monkeypatch, name):
    path, second = write_tree(tmp_path / "in/f") / "a", int(time.time()) * 10**9

    def coarse(folder, names, real=disk.stamps):
        return [re.sub(r" .*", f" {second} 1 {second}", each) for each in real(folder, names)]

    monkeypatch.setattr(disk, "stamps", coarse)
    monkeypatch.setattr(time, "time_ns", lambda: second + 10**9)
    first, calm, disturbed = content_of(disk, name), Reading(disk, name), Reading(disk, name)
    assert first.stamp != stamp(disk, name) and size_of(first.stamp) == size_of(stamp(disk, name))
    assert calm.content() == first
    write(path, b"two")
    assert (is_same(first, disk, name), disturbed.content().digest) == (None, "")
    write(path, b"one")
    monkeypatch.setattr(time, "time_ns", lambda: second + 3 * 10**9)
    assert is_same(first, disk, name) == (stamp(disk, name), first.digest)


@pytest.mark.parametrize("name", ["f", "f/a"])
def test_a_handler_may_link_its_input_but_not_write_to_it(disk, tmp_path, name):
    path = write_tree(tmp_path / "in/f") / "a"
    first, reading = content_of(disk, name), Reading(disk, name)
    assert (reading.local(tmp_path), reading.content()) == (tmp_path / "in" / name, first)
    time.sleep(0.02)
    os.link(path, tmp_path / "link")
    assert reading.content() == (stamp(disk, name), first.digest) != first
    times = 0, path.stat().st_mtime_ns
    os.utime(write(path, b"two"), ns=times)
    assert reading.content() == (stamp(disk, name) + "!", "")  # no later stamp is equal to it


def test_links_that_keep_coming_as_in_a_backup_change_nothing(disk, tmp_path, monkeypatch):
    path = write(tmp_path / "in/a", b"one")
    first, reading, real = content_of(disk, "a"), Reading(disk, "a"), content._hash

    def link(*arguments):
        time.sleep(0.02)
        os.link(path, tmp_path / os.urandom(4).hex())
        return arguments and real(*arguments)

    monkeypatch.setattr(content, "_hash", link)
    link()
    assert reading.content().digest == is_same(first, disk, "a").digest == first.digest


def test_a_reading_on_a_filesystem_gives_a_real_file_and_sees_it_come_and_go(disk, tmp_path, opened):
    early = Reading(disk, name := str(tmp_path / "a"))
    with pytest.raises(FileNotFoundError):
        early.open()
    write(tmp_path / "a", b"one")
    reading, _ = Reading(disk, name), opened.clear()
    assert (early.content().digest, reading.content().digest, opened) == ("", digest_of(b"one"), [])
    with reading.open() as file:
        assert os.read(file.fileno(), 9) == b"one"
    os.remove(name)
    assert reading.content() == ("", "")


@pytest.mark.parametrize("way", ["open", "open in part", "local"])
def test_an_object_has_one_stamp_and_its_content_costs_no_request(bucket, proxy, tmp_path, way):
    objects = {"a b": DATA, "empty": b"", "packed": DATA, "sub/a": b"one"}
    for name, data in objects.items():
        bucket.put(name, *([gzip.compress(data), "gzip"] if name == "packed" else [data]))
    store = open_input(bucket.url)
    listed = dict(zip([*objects, "x", "y"], stamps(store, [*objects, "x", "y"]), strict=True))
    assert (proxy.take_counts(), listed["x"]) == ({"LIST": 1, "HEAD": 1}, "")
    for name, data in objects.items():

        def use(open_, local, spare):
            return local(spare).read_bytes() if way == "local" else by_open(open_, -1 if way == "open" else 9)

        assert content_of(store, name) == (listed[name], digest_of(data)) and stamp(store, name) == listed[name]
        assert result_digest(store, name) == digest_of(data)
        proxy.take_counts()
        plain = use(lambda name=name: store.open(name), lambda spare, name=name: store.local(name, spare), tmp_path)
        needed, reading = proxy.take_counts(), Reading(store, name)
        assert use(reading.open, reading.local, tmp_path) == plain
        assert (reading.content(), proxy.take_counts()) == ((listed[name], digest_of(data)), needed)


def test_an_object_that_is_hardly_read_is_known_by_its_stamp(bucket, proxy, small_blocks):
    bucket.put("a", data := DATA * 20)
    store = open_input(bucket.url)
    never, hardly, nearly = (Reading(store, "a") for _ in range(3))
    by_open(hardly.open, 9)
    assert proxy.take_counts().keys() == {"GET"}
    assert never.content() == never.content() == hardly.content() and proxy.take_counts() == {"HEAD": 1}
    assert never.content().digest not in ("", digest_of(data)) and is_same(never.content(), store, "a")
    file = nearly.open()
    assert file.read(100_000) == data[:100_000]
    with ThreadPoolExecutor(4) as threads:
        assert {each.digest for each in threads.map(Reading.content, [nearly] * 4)} == {digest_of(data)}
    assert (file.read(), file.seek(-5, os.SEEK_END), file.read()) == (data[100_000:], 109_995, data[-5:])
    nearly.close()
    assert file.closed and nearly.content().digest == digest_of(data)
    bucket.put("a", data[::-1])
    assert is_same(never.content(), store, "a") is is_same(nearly.content(), store, "a") is None
    by_open(nearly.open)
    assert (nearly.content().digest, Reading(store, "gone").content()) == ("", ("", ""))


@pytest.mark.parametrize("largest", [2, 100])
def test_a_folder_in_a_bucket(bucket, tmp_path, monkeypatch, largest):
    monkeypatch.setattr(content, "LARGEST_HASHED", largest)
    for name, data in (TREE | {".hidden": b"x"}).items():
        bucket.put(f"f/{name}", data)
    store = open_input(bucket.url)
    first, reading = content_of(store, "f"), Reading(store, "f")
    shutil.rmtree(reading.local(tmp_path / "spare"))
    assert reading.content() == first and stamps(store, [*"fghi"]) == [first.stamp, "", "", ""]
    assert result_digest(store, "f") == result_digest_at(write_tree(tmp_path / "f"))
    assert (first.digest == result_digest(store, "f")) == (largest == 100)
    bucket.put("f/a", b"two")
    assert is_same(first, store, "f") is None


@only("gcs")
def test_a_listing_goes_only_as_far_as_it_pays(bucket, proxy, monkeypatch):
    monkeypatch.setattr(gcs, "PAGE", 10)
    for name in (names := [f"{number:03}" for number in range(200)]):
        bucket.put(name, b"x")
    store = open_input(bucket.url)
    every = stamps(store, names)
    assert (len(set(every)), proxy.take_counts()) == (200, {"LIST": 20})
    assert (stamps(store, names[:15]), proxy.take_counts()) == (every[:15], {"LIST": 2})
    assert (stamps(store, names[-4:]), proxy.take_counts()) == (every[-4:], {"LIST": 4, "HEAD": 4})


LONG_AGO = {"Last-Modified": formatdate(10**9, usegmt=True)}


@pytest.mark.parametrize(
    ("headers", "is_trusted"),
    [
        ({"ETag": 'W/"x"'}, True),
        (LONG_AGO, True),
        (LONG_AGO | {"Content-Encoding": "gzip"}, True),
        ({"Last-Modified": formatdate(time.time() + 3600, usegmt=True)}, False),
        ({}, False),
    ],
)
def test_a_web_file_is_trusted_as_far_as_its_headers_go(tmp_path, headers, is_trusted):
    bodies = [gzip.compress(DATA) if "Content-Encoding" in headers else DATA]
    with Web(lambda request: (200, headers, bodies[-1]) if request.path == "/a" else (404, {})) as web:
        site = open_input(web.url)
        opening, copying = Reading(site, "a"), Reading(site, "a")
        assert (by_open(opening.open), opening.content().digest, len(web.asked)) == (DATA, digest_of(DATA), 1)
        copying.local(tmp_path)
        assert (first := opening.content()) == copying.content() == content_of(site, "a")
        assert (stamp(site, "a") == first.stamp, stamp(site, "gone")) == (is_trusted, "")
        assert is_same(first, site, "a") == first
        bodies.append(bodies[0][::-1])
        assert (is_same(first, site, "a") is not None) == is_trusted


def test_a_member_of_a_zip_is_told_by_its_checksum(tmp_path):
    found = []
    for at, data in enumerate([b"one", b"one", b"two"]):
        with zipfile.ZipFile(tmp_path / f"{at}.zip", "w") as archive:
            archive.writestr("a", data)
        storage = open_input(f"zip://::{tmp_path}/{at}.zip")
        opening, copying = Reading(storage, "a"), Reading(storage, "a")
        assert by_open(opening.open) == copying.local(tmp_path).read_bytes() == data
        assert opening.content() == copying.content() == (stamp(storage, "a"), digest_of(data))
        found.append(opening.content().stamp)
    assert found[0] == found[1] != found[2]
