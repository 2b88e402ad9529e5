"""Records need no order, and survive any mix of writers and mergers."""

import random

import pytest

from shardrun.job.content import records as module
from shardrun.job.content.records import INTERVAL, Record, Records, RecordWriter, last_word
from shardrun.job.content.vouching import Standing, Vouching
from shardrun.job.protocol import layout
from shardrun.storage import open_output

OUTPUTS = ["a.json", "sub/b.json", "new\nline.json", "\udcff.json", *(f"{at}.json" for at in range(8))]
STAMPS = ["5 1 1", "5 2 2", "5 3 3"]


@pytest.fixture
def records(tmp_path):
    return Records(open_output(str(tmp_path), False), "runner")


def any_model(model, is_cut_off):
    return model


def record(output, stamp=STAMPS[0], after=0, model="m"):
    return Record(output, output.removesuffix(".json"), stamp, f"of {stamp}", f"from {stamp}", False, model, after)


def is_vouched_for(records, output, stamp, usable=any_model):
    (vouching := Vouching(records, usable)).ask([output], [stamp])
    return list(vouching.answer()[0]) == [Standing.VOUCHED]


def test_the_standings_are_the_same_in_several_shares(records, monkeypatch):
    monkeypatch.setattr("shardrun.job.content.vouching._IN_A_SHARE", 20)
    records.add(record(f"{at}.json") for at in range(10, 110))
    (vouching := Vouching(records, any_model)).ask([f"{at}.json" for at in range(100)], STAMPS[:2] * 50)
    assert vouching.answer() == (bytes([Standing.UNRECORDED] * 10 + [Standing.VOUCHED, Standing.RECORDED] * 45), 10)


@pytest.mark.parametrize("seed", range(6))
def test_only_a_record_that_was_written_in_view_of_all_others_vouches(records, seed, monkeypatch):
    """A runner writes blindly, with `after` 0. A check writes in view of what it has read, which may be old by then."""
    monkeypatch.setattr(module, "_MOST_SMALL", 4)
    monkeypatch.setattr(module, "_FULL_BATCH", 7)
    chance, written, views = random.Random(seed), {output: [] for output in OUTPUTS}, dict.fromkeys(OUTPUTS, 0)
    vouched = 0
    for step in range(80):
        output = chance.choice(OUTPUTS)
        if chance.random() < 0.6:
            views[output] = len(records.histories({output}).get(output, []))
        new = record(output, chance.choice(STAMPS), chance.choice([0, views[output], views[output]]))
        written[output].append(new := new._replace(result=str(step)))
        records.add([new])
        if chance.random() < 0.2:
            records.merge()
        history = written[output]
        assert set(records.histories({output})[output]) == set(history)
        informed = [new] if new.after == len(history) - 1 else []
        assert [last_word(history)] == (informed or [None])
        assert [each for each in STAMPS if is_vouched_for(records, output, each)] == [each.stamp for each in informed]
        vouched += len(informed)
    assert 0 < vouched < 80
    assert sorted(records) == sorted(each for history in written.values() for each in history)


def test_a_record_of_a_model_that_is_given_up_does_not_vouch(records):
    records.add([record("a.json", model="old"), record("b.json", model="new")])
    usable = [
        is_vouched_for(records, name, STAMPS[0], lambda model, _: model == "new") for name in ("a.json", "b.json")
    ]
    assert usable == [False, True]


def test_a_reader_misses_nothing_when_the_batches_are_merged_under_it(records):
    written = [record(f"{at}.json") for at in range(70)]
    for each in written:
        records.add([each])
    reader = iter(records)
    first = next(reader)
    records.merge()
    assert len(records.names()) == 1
    assert {first, *reader} == set(written)


def test_a_merger_that_dies_before_it_removes_anything_changes_no_history(records, monkeypatch):
    for at in range(70):
        records.add([record("a.json", STAMPS[at % 2], after=at)])
    with monkeypatch.context() as patch:
        patch.setattr(Records, "remove", lambda *_: None)
        records.merge()
    history = records.histories({"a.json"})["a.json"]
    assert (len(history), last_word(history).after) == (70, 69)
    assert not is_vouched_for(records, "a.json", STAMPS[0])


def test_a_record_that_comes_twice_does_not_keep_a_later_check_from_vouching(records):
    """A runner that is killed between writing a batch and removing the one before leaves its records twice."""
    records.add([record("a.json")])
    records.add([record("a.json"), record("b.json")])
    records.add([record("a.json", after=len(records.histories({"a.json"})["a.json"]))])
    assert is_vouched_for(records, "a.json", STAMPS[0])


@pytest.mark.parametrize("damage", [b"", b"\0" * 40, b'{"output": ["a.js', b"[1]"])
def test_a_damaged_batch_has_no_records(records, tmp_path, damage):
    records.add([record("a.json")])
    (tmp_path / layout.RECORDS / "1-damaged").write_bytes(damage)
    assert list(records) == [record("a.json")]


def test_the_latest_record_leaves_out_an_output_that_has_gone(records):
    latest = record("a.json", STAMPS[1], after=1)
    records.add([latest, Record("b.json", "b", after=1), record("a.json"), record("b.json")])
    assert list(records.latest()) == [latest]


def test_a_writer_waits_only_so_long_and_leaves_few_batches(records, monkeypatch):
    monkeypatch.setattr(module, "_FULL_BATCH", 4)
    now = [0.0]
    writer, written = RecordWriter(records, lambda: now[0]), []
    for at in range(10):
        writer.add([new := record(f"{at}.json")])
        writer.tend(is_idle=False)
        assert sorted(records) == written + [new] * (at % 4 == 3)  # a full batch does not wait
        now[0] += INTERVAL * (at % 2)
        writer.tend(is_idle=not at % 2)
        written.append(new)
        assert sorted(records) == written
    assert len(records.names()) == 3
