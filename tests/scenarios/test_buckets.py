"""The real command, with IN and OUT on each store's test server."""

import gzip
import itertools
import json
import signal
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.media import pdf
from tests.lab import ECHO, until
from tests.scenarios import chaos, own_parts
from tests.services.buckets import azure_server, bucket, gcs_server, only, s3_server  # noqa: F401
from tests.storage.proxy import Proxy, ignore_condition, lose_reply, refuse

pytestmark = pytest.mark.service

ALWAYS = 10**6
ITEMS = 150
# What is the same on every store gains nothing from a mock of our own.
not_on_the_mock = only("s3", "azure")


class Cloud:
    """A lab whose IN and OUT are in the bucket. Its commands go through a proxy."""

    def __init__(self, lab, bucket, proxy):
        self.bucket, self.proxy = bucket, proxy
        self.temporary = lab.path / "tmp"
        self.temporary.mkdir()
        lab.inp, lab.out = f"{bucket.url}/in", f"{bucket.url}/out"
        lab.env |= bucket.environment(proxy.endpoint) | {"TMPDIR": str(self.temporary)}
        lab.handler()

    def inputs(self, names):
        if isinstance(names, int):
            names = [f"{at:05}.txt" for at in range(names)]
        self.put({f"in/{name}": ascii(name).encode() for name in names})
        return names

    def put(self, objects):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self.bucket.put, objects, objects.values()))

    def files(self):
        return [key for key in self.bucket.keys("out/") if not key.startswith(".shardrun/")]

    def assert_complete(self, names):
        assert self.files() == sorted(f"{name}.json" for name in names)
        assert all(json.loads(self.bucket.get(f"out/{name}.json"))["text"] == ascii(name) for name in names)
        assert self.bucket.keys("out/.shardrun/tmp/") == self.bucket.unfinished_uploads() == []
        assert [path for path in self.temporary.glob("shardrun-*/**/*") if path.is_file()] == []


@pytest.fixture
def cloud(lab, bucket):
    with Proxy(bucket.endpoint) as proxy:
        yield Cloud(lab, bucket, proxy)


def status(lab):
    return json.loads(lab.command("status", lab.out, "--json").stdout)


@only("s3")
def test_every_row_once_under_random_kills_and_freezes(lab, cloud):
    chaos.play(lab, [lab.out])
    assert cloud.files() == chaos.PIECES
    assert cloud.bucket.keys("out/.shardrun/tmp/") == cloud.bucket.unfinished_uploads() == []


@not_on_the_mock
def test_three_runners_compute_each_item_once(lab, cloud):
    names = cloud.inputs([f"{at % 3}/{at:03}.txt" for at in range(ITEMS)])
    lab.handler("""
        def work(path):
            note(f"{os.environ['RUNNER']} {path.name}")
            hold()
            return {"text": path.read_text()}
    """)
    runs = [lab.start(env={"RUNNER": runner}) for runner in "abc"]
    until(lambda: {note[0] for note in lab.notes()} == set("abc"), "each runner to begin an item")
    lab.open_gate()
    for run in runs:
        run.wait()
    print(f"for three runners: {cloud.proxy.take_counts()}")
    assert sorted(note[2:] for note in lab.notes()) == sorted(name[2:] for name in names)
    cloud.assert_complete(names)


@not_on_the_mock
def test_a_frozen_runner_is_taken_over_and_harms_nothing_when_it_wakes(lab, cloud):
    names = cloud.inputs(12)
    lab.handler("""
        def work(path):
            note(path.name)
            if "FROZEN" in os.environ:
                hold()
                return {"text": "too late"}
            return {"text": path.read_text()}
    """)
    frozen = lab.start("--stale-after", "2", env={"FROZEN": "1"})
    until(lab.notes, "the first item")
    frozen.signal(signal.SIGSTOP)
    lab.run()
    assert any(request.key.endswith(".claim2") for request in cloud.proxy.requests)
    lab.open_gate()
    frozen.signal(signal.SIGCONT)
    frozen.wait()
    cloud.assert_complete(names)


@not_on_the_mock
def test_status_and_retry_work_on_the_url(lab, cloud):
    names = cloud.inputs(10)
    lab.handler(ECHO.replace("note(path.name)", "assert path.name != '00004.txt', 'a bad one'"))
    lab.run(code=1)
    cloud.proxy.take_counts()
    now = status(lab)
    assert (now["total"], now["done"], now["failed"]) == (10, 9, 1)
    assert [(each["item"], "a bad one" in each["error"]) for each in now["failures"]] == [("00004.txt", True)]
    assert set(cloud.proxy.take_counts()) <= {"GET", "HEAD", "LIST"}
    lab.command("retry", lab.out)
    assert (status(lab)["failed"], status(lab)["pending"]) == (0, 1)
    lab.handler()
    lab.run("--accept-change")
    assert lab.notes() == ["00004.txt"]
    cloud.assert_complete(names)


@only("s3")  # a page of Azure's holds 5,000
def test_listings_of_more_than_a_thousand_keys_are_whole(lab, cloud):
    names = cloud.inputs(1100)
    lab.run("--include", names[1])
    undone = [names[0], names[1001], names[-1]]
    cloud.put({f"out/{name}.json": json.dumps({"text": ascii(name)}).encode() for name in names if name not in undone})
    cloud.proxy.take_counts()
    lab.run()
    assert sorted(lab.notes()[1:]) == undone
    assert sum(cloud.proxy.take_counts().values()) < 8 * len(names) + 200  # outputs without records are adopted
    lab.run()
    assert len(cloud.proxy.requests) < 200  # what is done and current was learned from listings
    assert (status(lab)["total"], status(lab)["done"]) == (1100, 1100)


def test_an_item_costs_the_requests_that_the_manual_says(lab, cloud):
    names = cloud.inputs(ITEMS)
    lab.run()
    of_items = Counter(request.kind for request in cloud.proxy.requests if ".txt" in request.key)
    others = Counter(request.kind for request in cloud.proxy.requests if ".txt" not in request.key)
    print(f"for {len(names)} items: {dict(of_items)}; for the run: {dict(others)}")
    # The last few items may be looked at again: a listing can be overtaken by their results.
    per_item = Counter(
        request.key.rpartition(".txt")[0][-5:] for request in cloud.proxy.requests if ".txt" in request.key
    )
    assert statistics.median(per_item.values()) == 6
    assert {kind: round(count / ITEMS) for kind, count in of_items.items()} == {
        "PUT": 2,
        "HEAD": 2,
        "GET": 1,
        "DELETE": 1,
    }
    assert others["LIST"] < 100
    assert len(cloud.proxy.requests) <= 8 * ITEMS


def test_a_job_finishes_once_through_throttling_conflicts_and_lost_replies(lab, cloud):
    names = cloud.inputs([f"{at} {odd}/a{odd}.txt" for at in range(4) for odd in ("#1", "?", "%41", "*", "+", "é")])
    passes = [lambda forward: forward()] * 3
    conflict = refuse(500, "OperationTimedOut") if cloud.bucket.scheme == "az" else refuse(409, "Conflict")
    faults = itertools.cycle([refuse(503, "SlowDown"), *passes, lose_reply, *passes, conflict, *passes])
    for kind in ("PUT", "GET", "HEAD", "LIST", "DELETE"):
        cloud.proxy.on(kind, lambda forward: next(faults)(forward), ALWAYS)
    lab.run()
    assert len(lab.notes()) == len(names)
    cloud.assert_complete(names)


def test_a_command_gets_local_files_and_its_large_result_goes_up_in_parts(lab, cloud):
    data = bytes(range(256)) * 70_000
    cloud.put({"in/a b.bin": data})
    lab.inp += "/a b.bin"
    lab.run("--suffix", ".copy", "--", "cp", "{in}", "{out}", env={"SHARDRUN_MODEL": None})
    assert cloud.bucket.get("out/a b.bin.copy") == data
    kinds = [request.kind for request in cloud.proxy.requests if request.key.endswith(".copy")]
    assert ("PUT" in kinds, "PART" in kinds, kinds.count("COMPLETE")) == (False, True, 1)


@not_on_the_mock
def test_a_command_reads_an_object_on_its_standard_input(lab, cloud):
    cloud.put({"in/a": b"quiet"})
    lab.run("--", "tr", "a-z", "A-Z", env={"SHARDRUN_MODEL": None})
    assert cloud.bucket.get("out/a.txt") == b"QUIET"


@not_on_the_mock
def test_a_folder_in_the_bucket_is_one_item(lab, cloud):
    cloud.inputs(["clip/1.txt", "clip/more/2.txt"])
    lab.handler("""
        def work(path):
            return sorted(str(file.relative_to(path.parent)) for file in path.rglob("*.txt"))
    """)
    lab.run("--folders", "1")
    assert json.loads(cloud.bucket.get("out/clip.json")) == ["clip/1.txt", "clip/more/2.txt"]


@not_on_the_mock
def test_what_a_store_cannot_do_is_refused_with_the_reason(lab, cloud):
    cloud.inputs(3)
    assert "needs a filesystem" in lab.run("--placeholder", "empty", code=2).error
    folder = ("--", "sh", "-c", 'mkdir "$0" && touch "$0/a"', "{out}", "{in}")
    assert "A result is a folder" in lab.run(*folder, env={"SHARDRUN_MODEL": None}, code=2).error
    cloud.proxy.on("PUT", ignore_condition, ALWAYS)
    assert "ignores conditional writes" in lab.run(code=2).error
    assert cloud.files() == []


def test_bad_credentials_are_one_line_and_fail_no_item(lab, cloud):
    names = cloud.inputs(5)
    if cloud.bucket.scheme != "gs":  # the mock checks none
        wrong = lab.run(env=cloud.bucket.environment(cloud.proxy.endpoint, secret="mistyped"), code=2)
        assert wrong.error.count("\n") == 1
        assert "No valid credentials" in wrong.error
    expired = {"s3": (400, "ExpiredToken"), "az": (403, "AuthenticationFailed"), "gs": (401, "authError")}
    cloud.proxy.on("GET", refuse(*expired[cloud.bucket.scheme]), key="in/00003.txt")
    stopped = lab.run(code=2)
    assert expired[cloud.bucket.scheme][1] in stopped.error
    assert "Traceback" not in stopped.stderr
    assert [name for name in cloud.files() if name.startswith(".")] == []
    lab.run()
    cloud.assert_complete(names)
    records = b"".join(cloud.bucket.get(f"out/.shardrun/{key}") for key in cloud.bucket.keys("out/.shardrun/"))
    assert b"testing-secret" not in records


@pytest.mark.parametrize("which", ["inp", "out"])
def test_a_missing_bucket_is_named_and_is_no_passing_fault(lab, cloud, which):
    cloud.inputs(1)
    setattr(lab, which, url := f"{cloud.bucket.scheme}://no-such-bucket/data")
    assert f"of {url} does not exist" in lab.run(code=2).error


@only("azure")
def test_an_archived_blob_fails_alone(lab, cloud):
    cloud.inputs(5)
    cloud.bucket.archive("in/00002.txt")
    lab.run(code=1)
    now = status(lab)
    assert now["done"] == 4
    assert [(each["item"], "It is archived" in each["error"]) for each in now["failures"]] == [("00002.txt", True)]


def test_redo_of_a_name_that_looks_like_a_glob_removes_no_other_result(lab, cloud):
    cloud.inputs(["a.txt", "b.txt", "[ab].txt", "*.txt"])
    lab.run()
    lab.command("redo", lab.out, "--match", "[!ab]*", "--yes")
    assert cloud.files() == ["a.txt.json", "b.txt.json"]


def test_every_row_of_a_gzip_encoded_table_is_done(lab, cloud):
    cloud.bucket.put("in/t.csv", gzip.compress(b"text\n" + b"the same words\n" * 3000), encoding="gzip")
    lab.inp += "/t.csv"
    lab.handler("def work(row): return {'length': len(row['text'])}")
    lab.run("--split", "1000")
    lab.command("collect", lab.out, "all.jsonl")
    records = map(json.loads, (lab.path / "all.jsonl").read_text().splitlines())
    assert [(each["row"], each["result"]["length"]) for each in records] == [(row, 14) for row in range(3000)]


@only("s3")
def test_pages_of_objects_also_through_a_table_and_an_output_too_large_to_hold(lab, cloud):
    lab.handler("""
        class Long(shardrun.Handler):
            def load(self, item):
                return shardrun.read_text(item)

            def predict(self, batch):
                return [text * 1_000_000 for text in batch]
    """)
    tables = {"in/paths.csv": b"id,file\n1,a.pdf\n", "in/urls.csv": f"id,file\n1,{lab.inp}/a.pdf\n".encode()}
    cloud.put({"in/a.pdf": pdf(["one", "two"]), **tables})
    expected = ["one" * 1_000_000, "two" * 1_000_000]
    lab.run("--pages")
    assert cloud.files() == ["a.pdf.jsonl"] and [each["result"] for each in lab.collected()] == expected
    lab.out += "-of-rows"
    lab.run("--pages", "--split", 5, "--from", "file")
    assert [each["result"] for each in lab.collected()] == 2 * expected
    assert [path for path in cloud.temporary.glob("shardrun-*/**/*") if path.is_file()] == []


def test_parts_become_objects_that_are_joined_set_aside_and_brought_back(lab, cloud):
    lab.handler(own_parts.WORDS)
    options = (
        *own_parts.CUT,
        "--split",
        2,
        "--suffix",
        ".md",
        "--",
        "sh",
        "-c",
        'cat; echo "$0" >>"$0"',
        lab.path / "calls",
    )
    for text, calls in (("a b c", 3), ("x", 4), ("a b c", 4)):
        cloud.put({"in/a.txt": text.encode()})
        lab.run(*options)
        files = [name for name in cloud.files() if name.endswith(".md")]
        assert [cloud.bucket.get(f"out/{name}").decode().split() for name in files] == [
            text.split(),
            *map(list, text.split()),
        ]
        assert len((lab.path / "calls").read_text().split()) == calls
    lab.out += "-whole"
    lab.run(*own_parts.CUT, "--suffix", ".md")
    assert cloud.bucket.get("out-whole/a.txt.md") == b"A\n\nB\n\nC\n"
    assert [path for path in cloud.temporary.glob("shardrun-*/**/*") if path.is_file()] == []


@only("s3")
def test_a_program_that_takes_a_folder_gets_full_batches_of_objects(lab, cloud):
    names = cloud.inputs(20)
    script = "ls {in_dir} | wc -l >>counts; cp {in_dir}/* {out_dir}"
    lab.run("--batch-size", 10, "--", "sh", "-c", script, env={"SHARDRUN_MODEL": None})
    assert (lab.path / "counts").read_text().split() == ["10", "10"]
    assert [cloud.bucket.get(f"out/{name}").decode() for name in cloud.files()] == list(map(ascii, names))
