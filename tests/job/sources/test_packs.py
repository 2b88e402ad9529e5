"""Which pieces `--pack` plans, and what it does when an archive, or the choice of its files, has changed."""

import random

import pytest

from shardrun.errors import UsageError
from shardrun.inputs.globs import Globs
from tests.job.sources.folders import zipped

FIRST, SECOND, THIRD = (f"pack-{at:05}" for at in range(3))


def test_files_fill_packs_and_each_archive_is_a_pack_of_unknown_size(folders):
    for name in ("1.txt", "2.txt", "sub/3.txt", "other.bin"):
        folders.write(name, "")
    folders.write("a.zip", zipped("4.txt", "4.cls"))
    run = folders.start(pack=2, types=["*.txt"])
    assert run.contents() == {FIRST: ["1.txt", "2.txt"], SECOND: ["sub/3.txt"], THIRD: ["a.zip/4.txt"]}
    assert run.planner.sizes == {FIRST: 2, SECOND: 1, THIRD: None}


def test_a_model_that_takes_archives_gets_them_whole(folders):
    folders.write("a.zip", zipped("1"))
    assert folders.contents(pack=2, types=["*.zip"]) == {FIRST: ["a.zip"]}


def test_include_chooses_either_archives_or_their_files(folders):
    for name in ("train-0.zip", "val-0.zip"):
        folders.write(name, zipped("1.jpg", "1.cls"))
    assert folders.contents(pack=5, include=["train-*", "*.jpg"]) == {FIRST: ["train-0.zip/1.jpg"]}
    assert folders.contents(pack=5, include=["val-*"]) == {SECOND: ["val-0.zip/1.jpg", "val-0.zip/1.cls"]}


def test_if_in_is_one_archive_every_include_chooses_among_its_files(folders):
    folders.write("a.zip", zipped("1.jpg", "1.cls"))
    assert folders.contents("a.zip", pack=5, include=["*.cls"]) == {FIRST: ["a.zip/1.cls"]}


def test_an_archive_is_planned_anew_under_other_globs(folders):
    folders.write("a.zip", zipped("1.jpg", "1.png"))
    (first := folders.start(pack=5, include=["*.zip", "*.jpg"])).plan()
    folders.leave(FIRST, "checkpoint")
    second = folders.start(pack=5)
    assert (second.contents(), folders.traces(FIRST)) == ({FIRST: ["a.zip/1.jpg", "a.zip/1.png"]}, [])
    assert second.planner.piece_of(FIRST).plan != first.planner.piece_of(FIRST).plan


def test_an_archive_that_is_not_begun_takes_any_globs_and_loses_its_failure(folders):
    folders.write("a.zip", zipped("1.jpg"))
    folders.start(pack=5, include=["*.zip", "*.jpeg"]).plan()
    folders.leave(FIRST, "failure")
    assert (folders.contents(pack=5), folders.traces(FIRST)) == ({FIRST: ["a.zip/1.jpg"]}, [])


@pytest.mark.parametrize("glob", ["b.zip", "b*", "sub"])
def test_an_exclude_of_whole_archives_leaves_the_plans_of_the_others_alone(folders, glob):
    folders.write("a.zip", zipped("1"))
    folders.write("sub/b.zip", zipped("2"))
    folders.contents(pack=5)
    assert (folders.contents(pack=5, exclude=[glob]), folders.plans()) == ({FIRST: ["a.zip/1"]}, 1)


def test_a_new_exclude_is_not_matched_with_all_archives_for_each_of_them(folders, monkeypatch):
    for at in range(40):
        folders.write(f"{at}.zip", "")
    folders.start(pack=5).plan()
    calls, match = [], Globs.match_with_folders
    monkeypatch.setattr(Globs, "match_with_folders", lambda *given: calls.append(1) or match(*given))
    folders.start(pack=5, exclude=["*.gif"]).plan()
    assert len(calls) < 10 * 40


def test_a_finished_archive_with_another_time_is_known_by_its_hash(folders):
    folders.write("a.zip", zipped("1"))
    folders.contents(pack=5)
    folders.leave(FIRST, "output")
    folders.touch("a.zip")
    assert (folders.contents(pack=5), folders.traces(FIRST), folders.plans()) == ({FIRST: ["a.zip/1"]}, ["output"], 1)


def test_a_cut_off_archive_can_be_replaced_and_one_whose_pack_has_no_keys_cannot(folders):
    folders.write("a.zip", zipped("1")[:40])
    folders.start(pack=5).plan()
    folders.leave(FIRST, "failure", "checkpoint")
    folders.write("a.zip", zipped("1"))
    folders.write("b.zip", zipped("2"))
    assert (folders.contents(pack=5), folders.traces(FIRST)) == ({FIRST: ["a.zip/1"], SECOND: ["b.zip/2"]}, [])
    folders.leave(FIRST, "output")
    folders.write("a.zip", zipped("1", "3"))
    with pytest.raises(UsageError, match=r"a\.zip has changed"):
        folders.contents(pack=5, accept_change=True)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_new_files_each_is_in_one_pack_and_no_pack_has_changed(folders, seed):
    chance = random.Random(seed)
    size, written, packs = chance.randint(1, 4), [], {}
    for step in range(8):
        for at in range(chance.randint(1, 5)):
            name = f"{chance.choice(['', 'sub/'])}{chance.randrange(100)}-{step}-{at}"
            is_archive = chance.random() < 0.2
            folders.write(f"{name}.zip" if is_archive else name, zipped("member"))
            written.append(f"{name}.zip/member" if is_archive else name)
        found = folders.contents(pack=size)
        assert packs.items() <= found.items()
        assert sorted(name for names in found.values() for name in names) == sorted(written)
        assert all(0 < len(names) <= size for names in found.values())
        packs = found
