import contextlib
import os
import resource
import sys
import tempfile
import threading
from operator import itemgetter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardrun.errors import TempFolderError, UsageError
from shardrun.util.disk_dict import DiskDict, Spool
from shardrun.util.external_sort import RUN_LENGTH, external_sort


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers()), min_size=10, max_size=60),
    st.sampled_from([0, 500, 10**6]),
    st.sampled_from([int, lambda number: b"\xff%d" % number]),
)
def test_it_is_a_sorted_dict_wherever_its_values_are(steps, most_held, make_key):
    store, plain = DiskDict(most_held), {}
    for number, value in steps:
        key = make_key(number)
        if value is None:
            assert store.pop(key, None) == plain.pop(key, None)
        else:
            store[key] = plain[key] = {"result": value}
    assert (list(store.items()), len(store)) == (sorted(plain.items()), len(plain))
    assert list(store.scan()) == [plain[key] for key in sorted(plain)]


@pytest.mark.parametrize("most_held", [0, 10**6])
def test_it_holds_exact_copies(most_held):
    store, array = DiskDict(most_held), np.float16([1.5, np.nan])
    store.update({0: array, 1: None})
    expected, array[0] = array.tobytes(), 0
    assert (store[0].tobytes(), store.is_on_disk) == (expected, most_held == 0)


def test_each_key_comes_once_although_values_are_replaced_meanwhile():
    store = DiskDict(0)
    store.update(dict.fromkeys(range(50), 0))
    for key, value in store.items():
        store[key] = value + 1
    assert list(store.scan()) == [1] * 50


def test_a_group_ends_at_either_limit():
    spool = Spool()
    for value in ["a", "b", "c", "d" * 1000, "e"]:
        spool.add(value)
    assert list(spool.groups(1000, 3)) == [["a", "b", "c"], ["d" * 1000], ["e"]]


def test_threads_add_and_read_at_once():
    store, wrong = DiskDict(500), []

    def add(start):
        for key in range(start, 2000, 4):
            store[key] = key
            wrong.extend([key] if store.get(key) != key else [])

    threads = [threading.Thread(target=add, args=(start,)) for start in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, len(store), list(store.scan())) == ([], 2000, list(range(2000)))


def test_the_file_has_no_name_and_is_closed_with_the_store(tmp_path):
    (folder := tmp_path / os.fsdecode(b"a?b#%41 \xff")).mkdir()
    was_open, store = len(os.listdir("/dev/fd")), DiskDict(0, folder)
    store.update({0: "a", 1: "b"})
    assert (store.is_on_disk, store[0], list(tmp_path.rglob("*"))) == (True, "a", [folder])
    del store
    assert len(os.listdir("/dev/fd")) <= was_open


def test_on_macos_the_file_is_sqlites_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    store = DiskDict(0, tmp_path)
    store.update((key, bytes([key]) * 100_000) for key in range(50))
    assert [value[-1] for value in store.scan()] == list(range(50))
    assert store._database.execute("PRAGMA database_list").fetchone() == (0, "main", "")


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("is_named", "error", "fix"), [(False, TempFolderError, "Set TMPDIR"), (True, UsageError, "another disk")]
)
def test_a_full_disk_is_named_and_nothing_is_read_from_it_afterwards(tmp_path, monkeypatch, is_named, error, fix):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = DiskDict(0, tmp_path if is_named else None)
    with pytest.raises(error, match=rf"(?s){tmp_path.name}: .*{fix}"), files_of_at_most(4 << 20):
        store.update((key, bytes(100_000)) for key in range(100))
    for read in (lambda: store[0], lambda: list(store.scan())):
        with pytest.raises(error):
            read()


def test_a_sort_through_the_disk_is_stable():
    values = [(number * 7919 % 1000, -number) for number in range(2 * RUN_LENGTH + 1)]
    assert list(external_sort(values, itemgetter(0))) == sorted(values, key=itemgetter(0))
