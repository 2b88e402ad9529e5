"""What only a filesystem does: folder results, links, groups and in-place placeholders."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardrun.errors import UsageError
from shardrun.storage import marker_links, mounts, open_output
from shardrun.storage.posix import PosixStorage


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def storage(out):
    return PosixStorage(str(out))


def draft_folder(storage, draft, data):
    storage.draft_path(f"{draft}/inner/frame").write_bytes(data)
    storage.flush_draft(draft)


def test_the_first_folder_result_stands(storage, out):
    for data, first in ((b"first", True), (b"late", False)):
        draft_folder(storage, "tmp/draft", data)
        assert storage.publish("tmp/draft", "a/result") is first
        assert os.listdir(out / "tmp") == []
    assert (out / "a/result/inner/frame").read_bytes() == b"first"


def test_one_of_many_publishers_wins(storage):
    def publish(number):
        storage.write_draft(f"tmp/{number}", b"%d" % number)
        return storage.publish(f"tmp/{number}", f"out/{number // 8}")

    with ThreadPoolExecutor(8) as threads:
        winners = [number for number, won in enumerate(threads.map(publish, range(160))) if won]
    assert [int(storage.read(f"out/{race}")) for race in range(20)] == winners


def test_one_refused_link_does_not_give_up_links_for_good(storage, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", lambda *paths: raise_(errno.EPERM))
        storage.write_draft("tmp/a", b"another user's file")
        assert storage.publish("tmp/a", "a")
    monkeypatch.setattr(os, "rename", lambda *paths: pytest.fail("a rename could replace an output"))
    storage.write_draft("tmp/b", b"x")
    assert storage.publish("tmp/b", "b")


def raise_(code):
    raise OSError(code, os.strerror(code))


def test_writing_a_draft_again_cannot_touch_the_output_it_became(storage, out):
    storage.write_draft("tmp/draft", b"first")
    os.link(out / "tmp/draft", out / "result")  # a publish that stopped before it removed the draft
    storage.write_draft("tmp/draft", b"again")
    assert storage.read("result") == b"first"


def test_a_create_that_cannot_write_leaves_no_empty_file(storage, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", lambda fd, data: raise_(errno.ENOSPC))
        storage.create("claim", b"me")
    assert os.listdir(out) == []


def test_a_listing_follows_links_and_leaves_out_pipes(storage, out):
    storage.create("folder/file", b"x")
    for name, target in {"to file": "folder/file", "to folder": "folder", "dangling": "nowhere"}.items():
        (out / name).symlink_to(target)
    os.mkfifo(out / "pipe")
    files, folders = storage.list("")
    assert (sorted(files), sorted(folders)) == (["dangling", "to file"], ["folder", "to folder"])
    assert storage.info("to folder").identity == storage.info("folder").identity
    storage.remove_tree("to folder")
    assert storage.exists("folder/file")


def test_an_empty_file_is_removed_unless_it_is_filled_at_that_moment(storage, out, monkeypatch):
    for name in ("empty", "filled"):
        storage.create(name, b"")
    look = storage.info

    def look_then_fill(key):
        found = look(key)
        (out / "filled").write_bytes(b"result")
        return found

    monkeypatch.setattr(storage, "info", look_then_fill)
    for name in ("filled", "empty"):
        storage.remove_if_empty(name, "tmp/aside")
    assert (storage.list("").files, storage.read("filled")) == (["filled"], b"result")


def test_a_file_cannot_be_out(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="must be a folder"):
        open_output(str(tmp_path / "file"))


def everything_made_in(out):
    """Write in every way that a run does, under a umask that shuts the group out."""
    storage, before = PosixStorage(str(out), fsync=False), os.umask(0o077)
    try:
        storage.create("a/b/.claim", b"me")
        storage.overwrite(".shardrun/runners/me", b"beat")
        storage.write_draft("tmp/file", b"x")
        storage.publish("tmp/file", "c/file")
        draft_folder(storage, "tmp/folder", b"x")
        storage.publish("tmp/folder", "c/folder")
    finally:
        os.umask(before)
    return [path.stat() for path in out.rglob("*")]


def test_what_is_made_in_a_groups_folder_is_the_groups_to_change(out):
    out.chmod(0o770)
    assert {stat.filemode(each.st_mode) for each in everything_made_in(out)} == {"-rw-rw----", "drwxrwx---"}


def test_what_is_made_in_a_private_folder_follows_the_umask(out):
    out.chmod(0o755)
    assert {stat.filemode(each.st_mode) for each in everything_made_in(out)} == {"-rw-------", "drwx------"}


def test_new_files_join_the_folders_group_without_its_setgid_bit(out):
    others = [54321] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    if not others:
        pytest.skip("this user is in one group only")
    os.chown(out, -1, others[0])
    out.chmod(0o770)
    assert {each.st_gid for each in everything_made_in(out)} == {others[0]}


@pytest.fixture(params=["linked", "created"])
def markers(request, storage, monkeypatch):
    if request.param == "created":
        monkeypatch.setattr(storage, "_links", None)
    return storage


def test_one_of_many_makers_of_a_marker_wins(markers):
    with ThreadPoolExecutor(8) as threads:
        won = list(
            threads.map(lambda number: markers.create_marker(f"{number // 64}/{number // 8}", b"me"), range(160))
        )
    assert [sum(won[at : at + 8]) for at in range(0, 160, 8)] == [1] * 20
    assert {markers.read(f"{number // 8}/{number}") for number in range(20)} == {b"me"}


def test_a_marker_never_takes_the_bytes_of_one_that_changed_hands(markers, out):
    assert markers.create_marker("a", b"mine") and markers.create_marker("b", b"mine")
    for name in "ab":  # first while another name keeps the file alive, then with none left
        markers.remove(name)
        assert PosixStorage(str(out)).create_marker(name, b"theirs")
        assert markers.create_marker("c", b"mine") and markers.read("c") == b"mine"
        markers.remove("c")
    assert markers.create_marker("d", b"other") and markers.read("d") == b"other"


def test_only_recent_markers_on_a_local_disk_share_a_file(storage, out, monkeypatch):
    if not mounts.is_local(storage.filesystem):
        pytest.skip("the temporary folder is not on a local disk")
    now = [0.0]
    monkeypatch.setattr(marker_links, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(mounts, "filesystem_of", lambda path: "nfs4")
    shared = PosixStorage(str(out))
    for make, name in ((storage.create_marker, "a"), (storage.create, "b"), (shared.create_marker, "c")):
        assert make(name, b"") and make(name * 2, b"")
    now[0] += 2
    storage.create_marker("late", b"")
    assert [(out / name).stat().st_nlink for name in ("a", "b", "c", "late")] == [2, 1, 1, 1]


def test_a_file_that_vanishes_from_a_folder_leaves_no_other_unflushed(storage, monkeypatch):
    (kept := storage.draft_path("draft/kept")).write_bytes(b"result")
    flushed = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda path: ["vanished", "kept"])
        patch.setattr(os, "fsync", lambda fd: flushed.append(os.fstat(fd).st_ino))
        storage.flush_draft("draft")
    assert flushed == [kept.stat().st_ino, kept.parent.stat().st_ino]
