"""Which pieces `--split` plans, and what it does when a table is no longer as it was planned."""

import gzip
import logging
import os
import random

import pytest

from shardrun.errors import UsageError
from shardrun.inputs import tables
from shardrun.inputs.content import ContentHash
from shardrun.job.protocol import layout
from shardrun.job.sources import planner
from tests.job.sources.folders import parquet
from tests.lab import numbered

FIRST, SECOND, THIRD = (f"t.txt/part-{at:05}" for at in range(3))
CHANGES = {
    "same size": ("t.csv", numbered(4), numbered(4).replace("word 3", "WORD 3")),
    "shorter": ("t.csv", numbered(4), numbered(3)),
    "edited and longer": ("t.csv", numbered(4), numbered(6).replace("word 0", "WORD 0")),
    "joined": ("t.csv", numbered(4).strip(), numbered(4).strip() + "0\n"),
    "Parquet": ("t.parquet", parquet(id=[1, 2, 3]), parquet(id=[1, 3, 2])),
    "longer Parquet": ("t.parquet", parquet(id=[1, 2]), parquet(id=[1, 2, 3])),
}


@pytest.fixture
def unhashed(monkeypatch):
    """Tables are planned without a hash."""
    monkeypatch.setattr(ContentHash, "of_first", lambda *_: None)


def test_each_table_has_a_folder_of_pieces_and_a_later_one_gets_a_further_plan(folders):
    folders.write("t.txt", "a\nb\nc\n")
    folders.write("photo.jpg", "not a table")
    run = folders.start(split=2)
    assert run.contents() == {FIRST: ["a", "b"], SECOND: ["c"]}
    assert run.planner.sizes == {FIRST: 2, SECOND: 1}
    folders.write("sub/b.tsv", "x\ty\n1\t2\n")
    expected = {FIRST: ["a", "b"], SECOND: ["c"], "sub/b.tsv/part-00000": [{"x": "1", "y": "2"}]}
    assert (folders.contents(split=2), folders.plans()) == (expected, 2)
    assert list(folders.contents(split=2, exclude=["t.txt"])) == ["sub/b.tsv/part-00000"]


def test_a_run_that_finds_all_planned_hashes_nothing_and_writes_nothing(folders, monkeypatch):
    folders.write("t.txt", "a\n")
    folders.contents(split=2)
    before = sorted(folders.out.rglob("*"))
    monkeypatch.setattr(ContentHash, "of_first", None)
    assert folders.contents(split=2) == {FIRST: ["a"]}
    assert sorted(folders.out.rglob("*")) == before


def test_appended_rows_get_pieces_of_their_own(folders, caplog):
    caplog.set_level(logging.INFO, "shardrun")
    folders.write("t.txt", "a\nb\nc\n")
    (first := folders.start(split=2)).plan()
    folders.leave(SECOND, "output")
    folders.append("t.txt", "d\ne\n")
    second = folders.start(split=2)
    assert second.contents() == {FIRST: ["a", "b"], SECOND: ["c"], THIRD: ["d", "e"]}
    assert "t.txt has 2 new rows, and 5 in all" in caplog.text
    assert second.planner.piece_of(FIRST).plan == first.planner.piece_of(FIRST).plan
    assert [row for _, row in first.parts(SECOND)] == ["c"]


def test_a_compressed_table_grows_by_a_further_member(folders):
    folders.write("t.txt.gz", gzip.compress(b"a\nb\nc"))
    folders.leave(min(folders.contents(split=2)), "output")
    folders.append("t.txt.gz", gzip.compress(b"\nd\n"))
    assert list(folders.contents(split=2).values()) == [["a", "b"], ["c"], ["d"]]


@pytest.mark.parametrize(("name", "content"), [("t.csv", numbered(3)), ("t.parquet", parquet(id=[1, 2, 3]))])
def test_a_touched_table_is_the_same_and_is_read_once_to_see_that(folders, monkeypatch, name, content):
    folders.write(name, content)
    before = folders.contents(split=2)
    folders.leave(min(before), "output")
    folders.touch(name)
    assert folders.contents(split=2) == before
    monkeypatch.setattr(ContentHash, "of_first", None)
    assert (folders.contents(split=2), folders.plans()) == (before, 1)


def test_the_report_can_read_a_touched_table_once_a_run_has_found_it_unchanged(folders):
    def read():
        run = folders.start(split=2)
        return [row for _, row in run.job.source.current_piece(FIRST).splitter.parts(run.context.root.storage, str)]

    folders.write("t.txt", "a\n")
    folders.contents(split=2)
    folders.touch("t.txt")
    folders.contents(split=2)
    assert read() == ["a"]
    folders.write("t.txt", "b\n")
    with pytest.raises(UsageError, match="has changed"):
        read()


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_change_is_planned_anew_but_pieces_without_keys_need_the_users_word(folders, tmp_path, change):
    name, before, after = CHANGES[change]
    folders.write(name, before)
    piece = (first := folders.start(split=2)).plan()[0]
    folders.leave(piece, "output")
    folders.write(name, after)
    with pytest.raises(UsageError, match=r"(?s)has changed .* no keys.*--recompute"):
        folders.contents(split=2, accept_change=True)

    second = folders.start(split=2, recompute=True)
    planned_again = second.contents()
    assert second.planner.piece_of(piece).plan != first.planner.piece_of(piece).plan
    assert (folders.traces(piece), len(list((folders.out / layout.ASIDE).iterdir()))) == ([], 1)
    folders.out = tmp_path / "fresh"
    assert planned_again == folders.contents(split=2)


def test_the_checkpoints_of_a_changed_table_are_set_aside(folders):
    folders.write("t.txt", "a\nb\nc\n")
    folders.contents(split=2)
    folders.leave(SECOND, "checkpoint")
    folders.write("t.txt", "x\n")
    assert (folders.contents(split=2), folders.traces(SECOND)) == ({FIRST: ["x"]}, [])
    assert len(list((folders.out / layout.ASIDE).iterdir())) == 1


def test_a_failure_does_not_forbid_a_change_and_does_not_outlive_it(folders):
    folders.write("t.txt", "a\n")
    folders.contents(split=2)
    folders.leave(FIRST, "failure")
    folders.write("t.txt", "x\n")
    assert (folders.contents(split=2), folders.traces(FIRST)) == ({FIRST: ["x"]}, [])


@pytest.mark.parametrize("more", ["", "c\n"])
def test_without_a_hash_or_keys_only_the_user_can_say_that_a_table_is_unchanged(folders, unhashed, more):
    folders.write("t.txt", "a\nb\n")
    folders.contents(split=2)
    folders.leave(FIRST, "output")
    folders.append("t.txt", more)
    with pytest.raises(UsageError, match=r"(?s)has been touched .*no keys.*--accept-change"):
        folders.contents(split=2)
    accepted = folders.contents(split=2, accept_change=True)
    assert list(accepted.values()) == ([["a", "b"], ["c"]] if more else [["a", "b"]])
    assert folders.contents(split=2) == accepted


def test_a_table_without_a_hash_is_told_from_another_of_its_size_and_time_by_its_ends(folders, monkeypatch):
    monkeypatch.setattr(planner, "LARGEST_HASHED", 0)
    folders.write("t.parquet", parquet(id=[1, 2]))
    before, written = folders.contents(split=2), (folders.inp / "t.parquet").stat().st_mtime_ns
    for ids, plans in (([1, 2], 1), ([3, 4], 2)):
        folders.write("new", parquet(id=ids))
        os.utime(folders.inp / "new", ns=(written, written))
        (folders.inp / "new").replace(folders.inp / "t.parquet")
        assert (folders.contents(split=2), folders.plans()) == ({min(before): [{"id": id} for id in ids]}, plans)


def test_a_table_that_is_written_to_while_it_is_planned_gets_no_plan(folders, monkeypatch):
    plan_table = tables.plan_table
    monkeypatch.setattr(tables, "plan_table", lambda *given: (plan_table(*given), folders.append("t.txt", "b\n"))[0])
    folders.write("t.txt", "a\n")
    with pytest.raises(UsageError, match=r"t\.txt changed while it was being read"):
        folders.contents(split=2)
    assert folders.plans() == 0


def test_two_tables_cannot_share_a_folder_in_one_run_or_in_two(folders):
    folders.write("t.txt", "a\n")
    assert list(folders.contents(split=2, drop_extension=True)) == ["t/part-00000"]
    folders.write("t.csv", numbered(1))
    for exclude in ([], ["t.txt"]):
        with pytest.raises(UsageError, match="would both become t"):
            folders.contents(split=2, drop_extension=True, exclude=exclude)


def test_runs_that_choose_different_files_make_one_dataset(folders, caplog):
    folders.write("year=2024/shop=07/a.parquet", parquet(id=[1]))
    folders.write("year=2023/shop=a%2Fb/000000_0", parquet(id=[2]))
    folders.write("_temporary/year=x/a.parquet", parquet(id=[3]))
    folders.write("_SUCCESS", "")
    first = [{"id": 1, "year": 2024, "shop": "07"}]
    assert list(folders.contents(split=5, include=["*.parquet"]).values()) == [first]
    assert "Leaving out _temporary/year=x/a.parquet" in caplog.text
    assert list(folders.contents(split=5).values()) == [first, [{"id": 2, "year": 2023, "shop": "a/b"}]]


def test_a_file_that_is_no_part_of_a_dataset_is_taken_if_it_is_listed(folders, tmp_path):
    folders.write("_old/a.parquet", parquet(id=[1]))
    (tmp_path / "list").write_text("_old/a.parquet\n")
    assert folders.contents(split=5, files=str(tmp_path / "list")) == {"_old/a.parquet/part-00000": [{"id": 1}]}


def test_a_table_with_a_log_is_refused_unless_it_is_left_out_or_one_file_is_named(folders, caplog):
    folders.write("plain.parquet", parquet(id=[1]))
    folders.write("t/k=1/a.parquet", parquet(id=[2]))
    folders.write("t/_delta_log/00000000000000000000.json", "{}")
    with pytest.raises(UsageError, match=r"(?s)Delta Lake.*--exclude /t"):
        folders.contents(split=5)
    with pytest.raises(UsageError, match="Delta Lake"):
        folders.contents("t/k=1", split=5)
    assert list(folders.contents(split=5, exclude=["/t"])) == ["plain.parquet/part-00000"]
    assert list(folders.contents("t/k=1/a.parquet", split=5)) == ["a.parquet/part-00000"]
    assert "Delta Lake" in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_after_any_appends_and_new_tables_each_row_is_in_one_piece_and_no_piece_has_moved(folders, seed):
    chance = random.Random(seed)
    names, size = ["a.csv", "b.txt", "sub/c.jsonl", "sub/d.txt.gz"], chance.randint(1, 4)
    written, pieces = {}, {}

    def add_rows(name):
        first = len(rows := written.setdefault(name, []))
        words = [f"{name} é{at}" for at in range(first, first + chance.randint(1, 6))]
        if name.endswith(".csv"):
            rows += [{"id": "7", "text": f"{word},\nmore"} for word in words]
            text = ("" if first else "id,text\n") + "".join(f'7,"{word},\nmore"\n' for word in words)
        else:
            rows += words
            text = "".join(f'"{word}"\n' if name.endswith(".jsonl") else f"{word}\n" for word in words)
        folders.append(name, gzip.compress(text.encode()) if name.endswith(".gz") else text)

    for _ in range(8):
        for name in chance.choices(names, k=chance.randint(1, 3)):
            if name in written and chance.random() < 0.25:
                folders.touch(name)
            else:
                add_rows(name)
        left_out = chance.sample(names, chance.randint(0, 1))
        run = folders.start(split=size, exclude=left_out)
        found = {piece: [(line["row"], row) for line, row in run.parts(piece)] for piece in run.plan()}
        for piece, rows in found.items():
            assert pieces.setdefault(piece, rows) == rows
            assert 0 < len(rows) == run.planner.sizes[piece] <= size
            folders.leave(piece, *chance.sample(["output", "checkpoint"], chance.randint(0, 1)))
        for name, rows in written.items():
            own = [row for piece in sorted(found) if piece.startswith(f"{name}/") for row in found[piece]]
            assert own == ([] if name in left_out else list(enumerate(rows)))


def test_a_saved_dataset_is_its_listed_shards_and_no_other_file(folders):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"stale": [0]}).save_to_disk(folders.inp / "train")
    datasets.Dataset.from_dict({"n": [1, 2, 3]}).save_to_disk(folders.inp / "train", num_shards=2)
    datasets.load_from_disk(folders.inp / "train").map(lambda row: {"cached": 0})
    assert len(list(folders.inp.glob("train/*.arrow"))) == 4
    assert [row for rows in folders.contents(split=5).values() for row in rows] == [{"n": 1}, {"n": 2}, {"n": 3}]
    (folders.inp / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"lists data-00001-of-00002.arrow, which is not there"):
        folders.contents(split=5)
