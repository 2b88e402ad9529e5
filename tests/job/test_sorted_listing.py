"""A folder that is read in batches gives what its whole listing gives."""

import errno
import json
import os
import random
import tempfile

import pytest

import shardrun
from shardrun.errors import StorageError, UsageError
from shardrun.job import sorted_listing
from shardrun.job.kind import Job
from shardrun.job.ops.status import read_status
from shardrun.job.protocol import layout
from shardrun.job.sources.listings import InputListings
from shardrun.storage import Listing, open_output
from shardrun.storage.posix import PosixStorage
from shardrun.util import external_sort

NAMES_ITS_INPUT = """
def work(given):
    assert "bad" not in given.name
    return {"of": given.name}
"""


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(external_sort, "RUN_LENGTH", 5)
    monkeypatch.setattr(external_sort, "_BLOCK_LENGTH", 2)
    monkeypatch.setattr(sorted_listing, "BATCH_SIZE", 1)


@pytest.mark.parametrize("count", [0, 4, 5, 6, 10, 203])
def test_the_sort_is_stable_and_leaves_no_file_open(tiny, count):
    chance, was_open = random.Random(count), len(os.listdir("/dev/fd"))
    values = [(chance.choice(["a", "b", "é", "\udcff", "a/"]), chance.random()) for _ in range(count)]
    found = list(external_sort.external_sort(values, lambda value: value[0]))
    assert found == sorted(values, key=lambda value: value[0])
    external_sort.external_sort(values, str)
    assert len(os.listdir("/dev/fd")) <= was_open


@pytest.mark.parametrize("options", [(), ("--drop-extension",), ("--placeholder", "empty")])
def test_results_counts_and_orphans_are_the_same_in_batches(lab, tiny, options):
    chance = random.Random(len(options))
    starts = ["-", "#", "a", "a.", "é", "sub/", "sub.", "sub-", "x" * 229, "y" * 238]
    names = sorted(f"{chance.choice(starts)}{chance.choice(['bad', 'one'])}{n:02}.txt" for n in range(80))
    lab.inputs(names)
    lab.handler(NAMES_ITS_INPUT)
    lab.run(*options, code=1)
    passed = [name for name in names if "bad" not in name]
    storage = open_output(str(lab.out))
    job = Job.open(storage)
    for name in passed[::3]:  # as a runner leaves them that dies just after publishing
        storage.create(layout.placeholder(job.source.naming.output(name)), b"gone")
        storage.create(layout.failure_record(job.source.naming.output(name)), b"")
    for key in ("later/.shardrun/job", "later/-a.json", "later/z.json"):
        storage.create(key, b"{}")

    records = list(shardrun.results(lab.out))
    assert [record["item"] for record in records] == names
    assert [record["result"]["of"] for record in records if "result" in record] == list(map(os.path.basename, passed))
    now = read_status(storage, in_flat_memory=True)
    assert (now["complete"], now["done"], now["failed"]) == (True, len(passed), len(names) - len(passed))
    assert json.dumps(now) == json.dumps(read_status(storage))

    gone = chance.sample(names, 20)
    for name in gone:
        (lab.inp / name).rename(lab.inp / f"{name[:-4]}new.txt")
    orphans = job.source.orphans(job.sink, InputListings(storage, job.manifest))
    found = sorted(layout.failure_record(orphan.output) for orphan in orphans)
    assert found == sorted(layout.failure_record(job.source.naming.output(name)) for name in gone)


def test_a_failure_that_was_taken_back_leaves_the_job_unfinished(lab, tiny):
    lab.inputs(["a", "bad1", "bad2", "z"])
    lab.handler(NAMES_ITS_INPUT)
    lab.run(code=1)
    (lab.out / layout.failure_record("bad2.json")).unlink()
    with pytest.raises(UsageError, match="not finished"):
        shardrun.results(lab.out)


def test_a_listing_of_out_that_breaks_off_starts_again(lab, tiny, monkeypatch):
    lab.inputs(names := list("abcdefgh"))
    lab.handler(NAMES_ITS_INPUT)
    lab.run()
    records, faults = shardrun.results(lab.out), [OSError(errno.ESTALE, "Stale file handle")]

    def list_pages(self, folder):
        yield self.list(folder)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(PosixStorage, "list_pages", list_pages)
    assert ([record["item"] for record in records], faults) == (names, [])


def test_a_temporary_folder_that_fails_is_named_and_not_taken_for_an_in_that_is_away(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match=r"(?s)missing: No such file.*Set TMPDIR"):
        sorted_listing.sort_inputs([Listing(list("abcdef") * 1000, [])], layout.Naming(".json"))
