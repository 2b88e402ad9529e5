"""What only an object store does, on each store's test server, behind a proxy that misbehaves."""

import gzip
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardrun.errors import StorageError, UsageError
from shardrun.storage import open_input, open_output
from tests.services.buckets import only, use
from tests.storage.proxy import answer, cut_short, ignore_condition, lose_reply, lose_request, refuse
from tests.storage.reading import WAYS, every_way

pytestmark = pytest.mark.service

DRAFT = ".shardrun/tmp/runner/draft"
LARGE = random.Random(0).randbytes(11 * 2**20)
ALWAYS = 10**6


@pytest.fixture
def store(bucket, proxy, monkeypatch):
    monkeypatch.setattr("shardrun.storage.remote.ranged.PART", 5 * 2**20)  # the least that S3 allows
    return open_output(bucket.url).raw


def publish(store, key, data):
    store.write_draft(DRAFT, data)
    return store.publish(DRAFT, key)


def test_each_call_is_one_request(store, proxy, tmp_path):
    for call, expected in [
        (lambda: store.create("f/a", b"x"), "PUT"),
        (lambda: store.create("f/a", b"y"), "PUT"),
        (lambda: store.overwrite("f/b", b"x"), "PUT"),
        (lambda: publish(store, "f/c", b"x"), "PUT"),
        (lambda: store.exists("f/a"), "HEAD"),
        (lambda: store.exists("f/missing"), "HEAD"),
        (lambda: store.info("f/a"), "HEAD"),
        (lambda: store.read("f/a"), "GET"),
        (lambda: store.read("f/missing"), "GET"),
        (lambda: store.open("f/a").read(), "GET"),
        (lambda: store.local("f/a", tmp_path), "GET"),
        (lambda: store.list("f"), "LIST"),
        (lambda: store.list("missing"), "LIST"),
        (lambda: store.remove("f/a"), "DELETE"),
    ]:
        call()
        assert proxy.take_counts() == {expected: 1}


def test_parallel_calls_are_in_flight_together(bucket, proxy):
    storage = open_output(bucket.url)
    everyone = threading.Barrier(storage.raw.parallel, timeout=20)
    proxy.on("HEAD", lambda forward: (everyone.wait(), forward())[1], ALWAYS)
    assert not any(storage.map(storage.exists, map(str, range(everyone.parties))))
    assert everyone.parties >= 16


def test_a_listing_of_several_pages_is_whole_although_one_is_throttled(bucket, store, proxy, monkeypatch):
    monkeypatch.setattr(store, "_page", lambda *asked, page=store._page: page(*asked[:-1], 30))
    names = [f"{number:04} +%" for number in range(50)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(bucket.put, [*names, "0020/inside", "last/inside"]))
    proxy.on("LIST", lambda forward: forward())
    proxy.on("LIST", refuse(503, "SlowDown"))
    files, folders = store.list("")
    assert (sorted(files), sorted(folders)) == (names, ["0020", "last"])
    assert proxy.take_counts() == {"LIST": 3}
    first, second = store.list_pages("")
    assert (sorted(first.files + second.files), first.folders + second.folders) == (names, ["0020", "last"])


def listing_of(bucket, keys=(), prefixes=()):
    """SeaweedFS tidies odd keys away. Amazon's S3 keeps them, and lists them like this."""
    contents = "".join(f"<Contents><Key>{bucket.prefix}{key}</Key><Size>0</Size></Contents>" for key in keys)
    common = "".join(f"<CommonPrefixes><Prefix>{bucket.prefix}{each}</Prefix></CommonPrefixes>" for each in prefixes)
    return answer(f"<ListBucketResult><IsTruncated>false</IsTruncated>{contents}{common}</ListBucketResult>")


@only("s3")
def test_folder_markers_are_not_files(bucket, store, proxy):
    for key in ("f/", "f/g/", "f/g/a", "f/h_$folder$", "f/b", "marker"):
        bucket.put(key)
    assert store.list("f") == (["b"], ["g"])
    proxy.on("LIST", listing_of(bucket, ["", "marker", "b"], ["marker/"]))
    assert store.list("") == (["b"], ["marker"])


@only("azure", "gcs")
def test_a_marker_beside_a_folder_or_inside_it_is_not_a_file(bucket, store):
    for key in ("f", "f/", "f/g/", "f/h_$folder$", "f/b"):
        bucket.put(key)
    assert (store.list(""), store.list("f")) == (([], ["f"]), (["b"], ["g"]))
    assert store.info("f").is_folder


@only("azure")
def test_a_blob_whose_metadata_makes_it_a_folder_is_one(bucket, store):
    bucket.put("lake", metadata={"hdi_isfolder": "true"})
    bucket.put("made by adlfs", metadata={"is_directory": "true"})
    bucket.put("file", metadata={"is_directory": "false"})
    files, folders = store.list("")
    assert (files, sorted(folders)) == (["file"], ["lake", "made by adlfs"])
    assert (store.info("lake").is_folder, store.exists("lake")) == (True, False)


@only("azure")
@pytest.mark.parametrize(
    "start", ["abfs://test", "abfss://test@testing.dfs.core.windows.net", "az://testing.dfs.core.windows.net/test"]
)
def test_each_form_of_an_azure_url_names_the_same_blob(bucket, start):
    bucket.put("a#1/b", b"x")
    assert open_input(f"{start}/{bucket.prefix}a#1").read("b") == b"x"


@only("s3")
def test_no_key_leads_a_copy_out_of_its_folder(bucket, store, proxy, tmp_path, caplog):
    bucket.put("f/a", b"x")
    proxy.on("LIST", listing_of(bucket, ["f/a", "f/.."], ["f/../", "f//", "f/./"]), ALWAYS)
    spare = tmp_path / "deep/spare"
    store.local("f", spare)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [spare / "f/a"]
    assert "Leaving out keys" in caplog.text
    with pytest.raises(OSError, match="No local file"):
        store.local("f/..", spare)


def test_one_object_or_a_whole_bucket_can_be_the_input(bucket):
    bucket.put("a b#?.jpg", b"123")
    one = open_input(f"{bucket.url}/a b#?.jpg")
    assert (one.info("").size, one.info("").is_folder) == (3, False)
    folder, name = one.parent()
    assert (folder.location, folder.read(name)) == (bucket.url, b"123")
    whole = open_input(f"{bucket.scheme}://{bucket.bucket}/")
    assert whole.info("").is_folder
    assert bucket.prefix[:-1] in whole.list("").folders


def test_one_object_can_be_the_input_without_the_right_to_list(bucket, proxy):
    bucket.put("a", b"123")
    proxy.on("LIST", refuse(403, "AccessDenied"), ALWAYS)
    assert open_input(f"{bucket.url}/a").info("").size == 3


PASSING = {
    "throttled": refuse(503, "SlowDown"),
    "too many": refuse(429, "TooManyRequests"),
    "server error": refuse(500, "InternalError"),
    "lost request": lose_request,
    "lost reply": lose_reply,
}


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_passing_fault_neither_wins_nor_loses_a_race(bucket, store, proxy, fault, times):
    bucket.put("theirs", b"them")
    for key, won in (("ours", True), ("theirs", False)):
        proxy.on("PUT", fault, times)
        assert store.create(key, b"ours") is won
    for key, won in (("our result", True), ("theirs", False)):
        proxy.on("PUT", fault, times)
        assert publish(store, key, b"ours") is won
    assert [bucket.get(key) for key in ("ours", "our result", "theirs")] == [b"ours", b"ours", b"them"]


@only("s3", "gcs")
def test_a_conflict_with_another_writer_is_waited_out(store, proxy):
    proxy.on("PUT", refuse(409, "ConditionalRequestConflict"), 2)
    assert store.create("a", b"x")


@every_way
def test_a_reply_cut_short_is_never_taken_for_the_file(store, proxy, tmp_path, read):
    data = LARGE[:300_000]
    store.create("a", data)
    proxy.on("GET", cut_short, 3)  # Azure's SDK tries a body three times, whatever it is told
    assert read(store, "a", tmp_path) == data


def test_an_open_object_never_mixes_two_versions(bucket, store):
    bucket.put("table", LARGE)
    with store.open("table") as file:
        bucket.put("table", LARGE[::-1])
        with pytest.raises(OSError, match="replaced while"):
            file.read()


CALLS = {
    "GET": lambda store: store.read("a"),
    "HEAD": lambda store: store.exists("a"),
    "LIST": lambda store: store.list("a"),
    "PUT": lambda store: store.overwrite("a", b"beat"),
    "DELETE": lambda store: store.remove("a"),
}


@pytest.mark.parametrize(("kind", "fault"), [*((kind, "throttled") for kind in CALLS), ("PUT", "lost request")])
def test_a_lasting_fault_gets_our_ten_tries_and_no_others_and_blames_no_item(store, proxy, kind, fault):
    store.exists("reached")
    proxy.take_counts()
    proxy.on(kind, PASSING[fault], ALWAYS)
    with pytest.raises(StorageError, match="keeps rejecting requests" if fault == "throttled" else "Cannot reach"):
        CALLS[kind](store)
    assert proxy.take_counts() == {kind: 10}


@only("gcs")
def test_writes_to_one_name_on_gcs_are_a_second_apart_and_others_do_not_wait(bucket, store, monkeypatch):
    store.create("beat", b"0")
    for beat in (b"1", b"2"):
        store.overwrite("beat", beat)
    assert (bucket.get("beat"), bucket.server.throttled) == (b"2", [])
    monkeypatch.setattr(time, "sleep", pytest.fail)
    store.overwrite("another", b"1")


def test_a_large_result_goes_in_parts_and_only_a_failed_part_is_sent_again(bucket, store, proxy, tmp_path):
    proxy.on("PART", refuse(503, "SlowDown"))
    assert publish(store, "big", LARGE)
    # On GCS the last part completes the upload, and Azure's needs no start.
    parts = {"s3": {"START": 1, "PART": 4}, "az": {"PART": 4}, "gs": {"START": 1, "PART": 3}}[bucket.scheme]
    assert proxy.take_counts() == parts | {"COMPLETE": 1}
    assert bucket.get("big") == store.local("big", tmp_path).read_bytes() == store.read("big") == LARGE


def test_a_large_result_that_loses_the_race_is_aborted(bucket, store, proxy):
    proxy.on("COMPLETE", lambda forward: (bucket.put("big", b"first"), forward())[1])
    assert not open_output(bucket.url).put(DRAFT, "big", LARGE)
    assert (bucket.get("big"), bucket.unfinished_uploads()) == (b"first", [])


def test_two_large_results_for_one_name_are_never_mixed(bucket, store, proxy):
    both, results = threading.Barrier(2, timeout=20), [LARGE, LARGE[::-1]]
    proxy.on("COMPLETE", lambda forward: (both.wait(), forward())[1], 2)
    with ThreadPoolExecutor(2) as threads:
        won = list(threads.map(open_output(bucket.url).put, [f"{DRAFT}1", f"{DRAFT}2"], ["big"] * 2, results))
    assert (won.count(True), bucket.get("big") == results[won.index(True)]) == (1, True)


def test_a_large_result_that_fails_is_aborted_and_can_be_sent_again(bucket, store, proxy):
    proxy.on("PART", refuse(403, "AccessDenied"))
    with pytest.raises(PermissionError):
        publish(store, "big", LARGE)
    assert (bucket.keys(), bucket.unfinished_uploads()) == ([], [])
    assert store.publish(DRAFT, "big")


def test_a_large_result_whose_last_reply_is_lost_is_ours(bucket, store, proxy):
    proxy.on("COMPLETE", lose_reply)
    assert publish(store, "big", LARGE)
    assert (bucket.get("big") == LARGE, bucket.unfinished_uploads()) == (True, [])


@only("s3")
def test_an_upload_that_a_conflict_ended_is_begun_again(bucket, proxy, store):
    proxy.on("COMPLETE", refuse(409, "ConditionalRequestConflict"))
    proxy.on("COMPLETE", refuse(404, "NoSuchUpload"))
    assert open_output(bucket.url).put(DRAFT, "big", LARGE)
    assert (bucket.get("big") == LARGE, bucket.unfinished_uploads()) == (True, [])


@pytest.mark.parametrize("kind", ["PUT", "COMPLETE"])
def test_a_store_that_ignores_the_condition_is_refused(bucket, proxy, kind, monkeypatch):
    monkeypatch.setattr("tests.services.gcs.WRITE_INTERVAL", 0)
    store = open_output(bucket.url).raw
    for each in (kind, "START") if kind == "COMPLETE" else (kind,):  # GCS takes the condition at the start
        proxy.on(each, ignore_condition, ALWAYS)
    with pytest.raises(UsageError, match="ignores conditional writes"):
        store.verify(DRAFT)
    assert bucket.keys() == []


def test_a_store_that_rejects_the_condition_is_refused(store, proxy):
    proxy.on("PUT", refuse(501, "NotImplemented"), ALWAYS)
    with pytest.raises(UsageError, match="needs a store with conditional writes"):
        store.verify(DRAFT)


def test_a_folder_result_is_refused(bucket, store):
    for step in (store.flush_draft, lambda draft: store.publish(draft, "out")):
        store.draft_path(f"{DRAFT}/frame").write_bytes(b"x")
        with pytest.raises(UsageError, match="A result is a folder"):
            step(DRAFT)
        assert (bucket.keys(), store.draft_path(DRAFT).exists()) == ([], False)


def test_a_runner_clears_the_drafts_that_its_workers_left(bucket, store, temporary):
    code = "import sys, shardrun.storage as s; s.open_output(sys.argv[1]).raw.write_draft(sys.argv[2], b'half')"
    subprocess.run([sys.executable, "-c", code, bucket.url, DRAFT], check=True)
    (left,) = temporary.rglob("draft")
    store.discard_draft(".shardrun/tmp/runner")
    assert not left.parent.exists()


@pytest.mark.parametrize("call", ["info", "exists", "read", "list", "open"])
def test_wrong_credentials_are_one_line_and_not_tried_again(bucket, proxy, monkeypatch, caplog, call):
    if bucket.scheme == "gs":
        for kind in CALLS:
            proxy.on(kind, refuse(401, "authError"), ALWAYS)
    else:
        use(monkeypatch, bucket.environment(proxy.endpoint, secret="mistyped-secret"))
    advice = {"s3": "AWS_PROFILE", "az": "AZURE_STORAGE_CONNECTION_STRING", "gs": "gcloud auth"}[bucket.scheme]
    with pytest.raises(UsageError, match=rf"\ANo valid credentials for {bucket.url}: .*{advice}.*\Z") as caught:
        getattr(open_input(bucket.url), call)("a")
    assert "mistyped" not in str(caught.value)
    assert len(proxy.requests) <= 2
    assert caplog.text == ""


@only("s3")
def test_an_unknown_key_is_wrong_credentials(bucket, monkeypatch):
    use(monkeypatch, bucket.environment(bucket.endpoint, key="nobody"))
    with pytest.raises(UsageError, match="No valid credentials"):
        open_input(bucket.url).exists("a")


def test_a_missing_bucket_is_one_line(bucket):
    storage = open_output(url := f"{bucket.scheme}://no-such-bucket/out")
    what = "container" if bucket.scheme == "az" else "bucket"
    for call in (lambda: storage.info(""), lambda: storage.list(""), lambda: storage.read("job")):
        with pytest.raises(UsageError, match=rf"\AThe {what} of {url} does not exist\..*\Z"):
            call()


@pytest.mark.parametrize("kind", CALLS)
def test_a_disabled_bucket_is_the_storages_fault_and_not_tried_again(bucket, store, proxy, kind):
    reply = {"s3": (403, "AllAccessDisabled"), "az": (409, "ContainerDisabled"), "gs": (403, "accountDisabled")}
    for each in CALLS:
        proxy.on(each, refuse(*reply[bucket.scheme]), ALWAYS)
    with pytest.raises(StorageError, match=rf"\A{bucket.url} is disabled: .*{reply[bucket.scheme][1]}.*\Z"):
        CALLS[kind](store)
    assert len(proxy.requests) <= 2


@only("azure")
@pytest.mark.parametrize(
    "reply", [(409, "BlobImmutableDueToPolicy"), (409, "SnapshotsPresent"), (412, "LeaseIdMissing")]
)
@pytest.mark.parametrize("kind", ["PUT", "DELETE"])
def test_a_blob_that_may_not_change_is_neither_a_lost_race_nor_waited_for(store, proxy, kind, reply):
    proxy.on(kind, refuse(*reply), ALWAYS)
    with pytest.raises(PermissionError, match=reply[1]):
        CALLS[kind](store)
    assert proxy.take_counts() == {kind: 1}


def test_credentials_that_may_not_write_get_advice_about_buckets(bucket, proxy):
    proxy.on("PUT", refuse(403, "AccessDenied"), ALWAYS)
    with pytest.raises(UsageError, match=r"AccessDenied\)\.\nThe credentials must allow"):
        open_output(bucket.url).verify(DRAFT)


@every_way
@pytest.mark.parametrize("reply", [(403, "InvalidObjectState"), (409, "BlobArchived"), (409, "BlobBeingRehydrated")])
def test_an_archived_object_is_that_items_fault_at_once(store, proxy, tmp_path, read, reply):
    proxy.on("GET", refuse(*reply), ALWAYS)
    with pytest.raises(OSError, match=rf"It is archived.*{reply[1]}"):
        read(store, "cold", tmp_path)
    assert (proxy.take_counts(), list(tmp_path.iterdir())) == ({"GET": 1}, [])


def test_a_missing_object_leaves_no_local_file(store, tmp_path):
    with pytest.raises(FileNotFoundError):
        store.local("missing", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("content", [b"a line\n" * 10_000, LARGE[: 6 * 2**20] + bytes(2**20)], ids=["small", "large"])
def test_a_gzip_encoded_object_is_read_whole_in_every_way(bucket, store, tmp_path, content):
    bucket.put("a.csv", gzip.compress(content, 1), encoding="gzip")
    assert {way: read(store, "a.csv", tmp_path) == content for way, read in WAYS.items()} == dict.fromkeys(WAYS, True)
    with store.open("a.csv") as file:
        assert (file.seek(-7, os.SEEK_END), file.read()) == (len(content) - 7, content[-7:])
