"""How the records of earlier formats are read. test_format1.py and test_format2.py go on with whole folders."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.sources.plans import Planned
from shardrun.models.fingerprint import slow_hash
from shardrun.storage import HIDDEN, open_output

TESTS = Path(__file__).parent.parent
TABLE = (TESTS / "job/format1/table/out" / layout.PLANS / "00000").read_bytes().strip()
PARQUET = (TESTS / "scenarios/parquet_job_0.1.0/out" / layout.PLANS / "00000").read_bytes().splitlines()[0]


def test_only_a_manifest_of_format_1_is_raised_and_all_else_in_it_is_kept(tmp_path):
    storage, manifest = open_output(str(tmp_path), fsync=False), tmp_path / layout.JOB
    migrate.raise_format(storage, "runner")
    assert not manifest.exists()
    manifest.parent.mkdir(exist_ok=True)
    for before, after in ((1, 2), (2, 2), (3, 3)):
        manifest.write_text(json.dumps({"format": before, "unknown": 7}))
        migrate.raise_format(storage, "runner")
        assert json.loads(manifest.read_text()) == {"format": after, "unknown": 7}


def test_an_entry_without_an_id_gets_the_same_in_every_run_and_keeps_it_in_a_later_plan():
    entry = Planned.read(TABLE)
    assert "id" not in json.loads(TABLE)
    assert entry.id == Planned.read(TABLE).id != Planned.read(PARQUET).id
    assert Planned.read(json.dumps(entry.to_record()).encode()) == entry


def test_the_key_that_kept_format_1_away_is_ignored():
    record = json.loads(TABLE)
    record["table"]["dialect"]["planned_by_a_newer_shardrun"] = True
    assert Planned.read(json.dumps(record).encode()).table == Planned.read(TABLE).table


def test_only_a_precision_that_is_no_longer_recorded_is_a_dropped_fact():
    precision = {"-o precision": {"text": "fp32"}}
    assert migrate.dropped_facts(precision | {"-o top_k": {"text": "3"}}) == precision
    assert migrate.dropped_facts({"-o precision": {"text": "int8"}}) == migrate.dropped_facts({}) == {}


def test_a_value_is_the_same_however_a_release_hid_it():
    clear, digest = {"text": "abc"}, slow_hash("abc")
    hidden, hashed = {"text": HIDDEN, "content": digest}, {"text": f"<{digest[:32]}>"}
    assert migrate.are_one_secret(clear, hidden)
    assert migrate.are_one_secret(hidden, hashed)
    assert not migrate.are_one_secret(hashed, {"text": "abd"})
    assert not migrate.are_one_secret(clear, clear)


def test_the_lines_of_a_piece_are_counted_if_it_can_be_read(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"result": 1}\n{"result": 2}\n')
    (tmp_path / "b.parquet").write_text("damaged")
    storage = open_output(str(tmp_path))
    counts = [migrate.lines_in(storage, file) for file in ("a.jsonl", "b.parquet", "gone.jsonl", None)]
    assert counts == [2, None, None, None]


@pytest.mark.parametrize(("done", "rows_done", "counts"), [(0, None, True), (2, 0, True), (2, None, False)])
def test_a_runner_of_format_1_counted_no_rows(done, rows_done, counts):
    assert migrate.counts_parts(Beat("runner", 60, done=done, rows_done=rows_done)) == counts


def test_parquet_files_that_were_planned_without_their_dataset_are_warned_of(tmp_path, caplog):
    lone = Planned.read(PARQUET).table
    for name, table in (("k=1/_a.parquet", replace(lone, added=())), ("k=1/_t.csv", Planned.read(TABLE).table)):
        migrate.warn_of_missing_columns(name, table)
        migrate.warn_of_stray_rows([(name, table), ("_pack", None)], str(tmp_path))
    migrate.warn_of_missing_columns("a.parquet", lone)
    assert caplog.text == ""

    migrate.warn_of_missing_columns("k=1/a.parquet", lone)
    assert "planned k=1/a.parquet without the columns" in caplog.text
    migrate.warn_of_stray_rows([("_old.parquet", lone)], str(tmp_path / "gone"))
    assert "The rows of _old.parquet are included" in caplog.text
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log/00000000000000000000.json").write_text("{}")
    migrate.warn_of_stray_rows([("a.parquet", lone)], str(tmp_path))
    assert "Delta Lake" in caplog.text
