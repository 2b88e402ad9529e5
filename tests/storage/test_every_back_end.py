"""What the protocol relies on, on every kind of storage."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

DRAFT = ".shardrun/tmp/runner/draft.json"
NAMES = ["a b", " lead", "a#1", "a#2", "why?", "50%", "%41", "*", "[a]", "a+b", "a&b=c", "é漢", "$x", "v?versionId=1"]


def publish(storage, key, data, **options):
    storage.write_draft(DRAFT, data)
    return storage.publish(DRAFT, key, **options)


def race(count, call):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: (start.wait(), call(number))[1], range(count)))


def test_what_is_not_there_is_not_an_error(storage):
    assert (storage.info(""), storage.exists("")) == (None, False)
    assert storage.list("") == storage.list("a/b") == ([], [])
    storage.create("file", b"x")
    for key in ("other", "fil", "file/below"):
        assert (storage.info(key), storage.exists(key), storage.read(key)) == (None, False, None)
        storage.remove(key)
        storage.remove_tree(key)
    storage.discard_draft(DRAFT)
    assert storage.list("file") == ([], [])
    assert storage.read("file") == b"x"
    with pytest.raises(FileNotFoundError):
        storage.open("other")


def test_a_listing_tells_files_from_folders_and_shows_one_level(storage):
    for key in ("a", ".a.claim", "ab/c", "ab/d/e", "abc"):
        storage.create(key, b"x")
    files, folders = storage.list("")
    assert (sorted(files), folders) == ([".a.claim", "a", "abc"], ["ab"])
    assert storage.list("ab") == (["c"], ["d"])
    assert list(storage.list_pages("ab")) == [(["c"], ["d"])]
    assert not any(map(any, [*storage.list_pages("missing"), *storage.list_pages("a")]))


def test_nothing_is_answered_from_memory(storage):
    storage.create("f/a", b"1")
    assert (storage.list("f").files, storage.exists("f/b"), storage.read("f/a")) == (["a"], False, b"1")
    storage.create("f/b", b"2")
    storage.remove("f/a")
    storage.refresh("f")
    assert (storage.list("f").files, storage.exists("f/b"), storage.read("f/a")) == (["b"], True, None)


def test_info_gives_size_time_and_kind(storage):
    storage.create("f/a", b"12345")
    found = storage.info("f/a")
    assert (found.size, found.is_folder) == (5, False)
    assert found.modified > 1e9
    assert storage.info("f").is_folder
    assert storage.info("").is_folder
    assert storage.exists("")


@pytest.mark.parametrize("first", [b"first", b""])
def test_a_second_create_changes_nothing(storage, first):
    assert storage.create("a/b/c", first)
    assert [storage.create("a/b/c", data) for data in (b"second", b"", first)] == [False] * 3
    assert storage.read("a/b/c") == first


def test_one_of_several_creators_wins(storage):
    won = race(4, lambda number: storage.create("f/claim", b"%d" % number))
    assert won.count(True) == 1
    assert storage.read("f/claim") == b"%d" % won.index(True)


def test_a_removed_name_can_be_created_again(storage):
    storage.create("claim", b"first")
    storage.remove("claim")
    assert storage.create("claim", b"second")


def test_overwrite_makes_a_file_and_then_replaces_its_content(storage):
    for data in (b"one", b"two"):
        storage.overwrite("runners/a", data)
        assert storage.read("runners/a") == data


def test_a_draft_shows_only_once_published_and_is_then_gone(storage):
    path = storage.draft_path(DRAFT)
    assert path.name == "draft.json"
    path.write_bytes(b"result")
    storage.flush_draft(DRAFT)
    assert not storage.exists("f/out")
    assert storage.publish(DRAFT, "f/out")
    assert storage.read("f/out") == b"result"
    assert not path.exists()


@pytest.mark.parametrize("first", [b"first", b""])
def test_the_first_result_stands(storage, first):
    assert publish(storage, "out", first)
    assert not publish(storage, "out", b"late")
    assert not publish(storage, "out", b"")
    assert storage.read("out") == first
    assert not storage.draft_path(DRAFT).exists()


def test_publishing_replaces_only_when_asked(storage):
    assert publish(storage, "job", b"a longer one", replace=True)
    assert publish(storage, "job", b"short", replace=True)
    assert storage.read("job") == b"short"


def test_a_cleared_draft_is_an_error_only_without_an_output(storage):
    publish(storage, "done", b"first")
    assert not storage.publish(DRAFT, "done")
    with pytest.raises(FileNotFoundError):
        storage.publish(DRAFT, "undone")
    assert not storage.exists("undone")


def test_discarding_a_runners_drafts_spares_the_others(storage):
    for runner in ("a", "ab"):
        storage.write_draft(f".shardrun/tmp/{runner}/x", b"1")
    ours, theirs = (storage.draft_path(f".shardrun/tmp/{runner}/x") for runner in ("a", "ab"))
    storage.discard_draft(".shardrun/tmp/a")
    assert (ours.parent.exists(), theirs.exists()) == (False, True)


def test_remove_tree_takes_a_folder_or_a_file_and_no_neighbour(storage):
    for key in ("f/a", "f/g/b", "f.json", "fg/a", "*/a", "one"):
        storage.create(key, b"x")
    for key in ("*", "f", "one"):
        storage.remove_tree(key)
    left = [key for key in ("f/a", "f/g/b", "f.json", "fg/a", "*/a", "one") if storage.exists(key)]
    assert left == ["f.json", "fg/a"]


@pytest.mark.parametrize("remove", ["remove", "remove_tree"])
def test_removing_a_name_that_looks_like_a_glob_takes_no_other(storage, remove):
    globs, others = ["f/*.json", "f/[ab].json", "f/?.json", "f/**", "f/a.json#1"], ["f/a.json", "f/b.json"]
    for key in globs + others:
        storage.create(key, b"x")
    for key in globs * 2:  # the second time, it is not there
        getattr(storage, remove)(key)
    assert sorted(storage.list("f").files) == ["a.json", "b.json"]


def test_an_open_file_can_be_read_anywhere(storage):
    data = random.Random(0).randbytes(5 * 2**20)
    publish(storage, "big", data)
    with storage.open("big") as file:
        assert file.read(10) == data[:10]
        file.seek(-100, os.SEEK_END)
        assert (file.tell(), file.read()) == (len(data) - 100, data[-100:])
        file.seek(1000)
        assert file.readline() == data[1000 : data.index(b"\n", 1000) + 1]


def test_an_empty_file_can_be_opened(storage):
    storage.create("empty", b"")
    with storage.open("empty") as file:
        assert file.read() == b""


def test_a_local_path_keeps_the_name_of_a_file_or_a_folder(storage, tmp_path):
    for key in ("f/a.wav", "f/empty", "f/g/b"):
        storage.create(key, b"" if "empty" in key else key.encode())
    file = storage.local("f/a.wav", tmp_path / "spare/1")
    assert (file.name, file.read_bytes()) == ("a.wav", b"f/a.wav")
    folder = storage.local("f", tmp_path / "spare/2")
    found = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert (folder.name, found) == ("f", {"a.wav": b"f/a.wav", "empty": b"", "g/b": b"f/g/b"})


def test_names_are_taken_literally(storage, tmp_path):
    for name in NAMES:
        assert publish(storage, f"{name}/{name}", name.encode())
    assert set(storage.list("").folders) - {".shardrun"} == set(NAMES)
    for name in NAMES:
        key = f"{name}/{name}"
        assert storage.list(name).files == [name]
        assert storage.read(key) == storage.local(key, tmp_path / "spare").read_bytes() == name.encode()
        storage.remove(key)
        assert not storage.exists(key)


def test_the_parent_leads_back_to_the_root(storage):
    storage.create("a", b"x")
    parent, name = storage.parent()
    assert f"{parent.location}/{name}" == storage.location
    assert parent.read(f"{name}/a") == b"x"


def test_sound_storage_passes_its_check_and_keeps_no_trace(storage, temporary):
    storage.verify(DRAFT)
    assert not storage.exists(DRAFT)
    assert [path for path in temporary.rglob("*") if path.is_file()] == []


def test_a_stamp_is_the_same_among_many_as_alone(storage):
    for name in (*NAMES, "sub/a"):
        storage.create(f"f/{name}", b"12")
    names = [*NAMES, "sub", "gone"]
    stamps = storage.stamps("f", names)
    assert stamps == [storage.stamps("f", [name])[0] for name in names]
    assert [stamp[:2] for stamp in stamps] == ["2 "] * len(NAMES) + ["/", ""]
    assert storage.stamps("gone", names) == [""] * len(names)
    publish(storage, f"f/{NAMES[0]}", b"34", replace=True)
    assert storage.stamps("f", names)[0] != stamps[0] and storage.stamps("f", names)[1:] == stamps[1:]
    assert (info := storage.info(f"f/{NAMES[0]}")).changed == pytest.approx(info.modified, abs=5)


@pytest.mark.parametrize("inside", [[""], ["/a", "/.b", "/sub/c"]], ids=["file", "folder"])
@pytest.mark.parametrize("data", [b"", b"old"])
def test_a_move_can_be_made_again_and_replaces_nothing(storage, inside, data):
    assert not storage.move("x", "aside/1/x") and storage.info("aside") is None
    for rest in inside:
        storage.create(f"x{rest}", data)
    assert storage.move("x", "aside/1/x") and storage.move("x", "aside/1/x") and storage.info("x") is None
    storage.create(f"x{inside[0]}", b"new")
    assert storage.move("x", "aside/1/x") and storage.read(f"x{inside[0]}") == b"new"
    assert [storage.read(f"aside/1/x{rest}") for rest in inside] == [data] * len(inside)
