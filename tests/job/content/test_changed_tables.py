"""A table that has changed costs only its new rows, and ends as a fresh run of it would."""

import os
import random
import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardrun
from shardrun.job.sinks.outputs import PieceOutputs
from tests.job.content.piece_jobs import job, llm, prompts, run  # noqa: F401


def edit(rows, history, chance):
    """Return the rows after one random edit."""
    rows, new = [dict(row) for row in rows], f"text {chance.random()}"
    match chance.choice(["sort", "drop", "edit", "insert", "append", "repeat", "column", "undo"]):
        case "sort":
            chance.shuffle(rows)
        case "drop":
            rows = [row for row in rows if chance.random() < 0.7] or rows[:1]
        case "edit":
            chance.choice(rows)["text"] = new
        case "insert":
            rows.insert(chance.randrange(len(rows)), rows[0] | {"text": new})
        case "append":
            rows += [rows[0] | {"text": f"{new} {at}"} for at in range(chance.randint(1, 4))]
        case "repeat":
            rows.insert(chance.randrange(len(rows) + 1), dict(chance.choice(rows)))
        case "column":
            rows = [row | {f"column{len(row)}": "x"} for row in rows]
        case "undo":
            rows = chance.choice(history)
    return rows


def versions(seed, count):
    chance = random.Random(seed)
    history = [[{"id": f"id{at}", "text": f"word {at}"} for at in range(8)]]
    for _ in range(count):
        rows = history[-1]
        for _ in range(chance.randint(1, 2)):
            rows = edit(rows, history, chance)
        history.append(rows)
    return history


CASES = [
    pytest.param(extension, seed, marks=[pytest.mark.slow] * (seed >= 3))
    for seed, extension in enumerate(["csv", "jsonl", "parquet"] * 3)
]


@pytest.mark.parametrize(("extension", "seed"), CASES)
def test_after_random_edits_a_handler_is_given_only_the_rows_that_it_has_not_seen(job, extension, seed):
    """A handler may draw at random, so it is given a row as often as any one version of the table has held it."""
    seen = Counter()
    for rows in versions(seed, 7):
        job.write(rows, f"t.{extension}")
        now = Counter(tuple(row.items()) for row in rows)
        assert job.run(keep=["id"]) == sorted(dict(row)["text"] for row in (now - seen).elements())
        seen |= now
        start = {"item": f"t.{extension}"}
        lines = [start | {"row": at, "id": row["id"], "result": row["text"].upper()} for at, row in enumerate(rows)]
        assert job.lines() == lines
        assert sum(job.counts) == len(rows)


@pytest.mark.parametrize(("extension", "seed"), CASES)
def test_after_random_edits_a_fixed_model_is_asked_once_for_each_text(llm, extension, seed):
    seen = {}
    for rows in versions(100 + seed, 7):
        llm.write(rows, f"t.{extension}")
        texts = [row["text"] for row in rows]
        assert llm.run(keep=["id"], option={"prompt": "{text}", "temperature": 0}) == sorted({*texts} - {*seen})
        assert prompts(answers := llm.results()) == texts
        assert answers == list(map(seen.setdefault, texts, answers))
        assert [line["id"] for line in llm.lines()] == [row["id"] for row in rows]


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(job, capsys):
    job.write("abcd")
    job.run()
    before = (path := job.lab.inp / "t.csv").stat()
    job.write("abxd")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "t.csv has changed since the job ran" in job.lab.status()["changed_tables"][0]
    assert (job.run(), job.results(), job.counts) == (["x"], [*"ABXD"], (0, 3, 1))
    said = capsys.readouterr().err
    assert "1 input has changed (t.csv)" in said
    assert "kept 0, reused 3 and computed 1" in said
    assert job.lab.status()["changed_tables"] == []


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_copy_of_the_table_changes_nothing(job, name):
    job.write("abcd", name)
    job.run()
    shutil.copyfile(job.lab.inp / name, job.lab.path / "copy")
    os.replace(job.lab.path / "copy", job.lab.inp / name)
    assert (job.run(), job.counts, job.aside()) == ([], (4, 0, 0), [])


def test_only_the_table_that_has_changed_is_set_aside(job):
    job.write("abcd", "one.csv")
    job.write("efgh", "two.csv")
    job.run()
    job.write("hxe", "two.csv")
    assert (job.run(), job.results(), job.counts) == (["x"], [*"ABCDHXE"], (4, 2, 1))


def test_a_table_that_has_lost_the_prompts_column_is_refused_and_displaces_nothing(llm):
    llm.write("ab")
    llm.run()
    llm.write([{"other": "a", "more": "b"}])
    with pytest.raises(shardrun.UsageError, match="text"):
        llm.run()
    assert (llm.aside(), prompts(llm.results())) == ([], [*"ab"])


def test_a_change_deep_in_a_long_cell_is_noticed(job):
    job.lab.handler("def work(row): return float(sum(row['vector']))")
    for value in (1.0, 2.0):
        job.write([{"vector": [0.0] * 1500 + [value] + [0.0] * 1500}], "t.parquet")
        job.run()
        assert job.results() == [value]


def test_a_kept_value_is_the_new_tables_though_the_answer_is_the_old_ones(llm):
    llm.write([{"id": "old", "text": "a"}])
    llm.run(keep=["id"])
    llm.write([{"id": "new", "text": "a"}])
    assert (llm.run(keep=["id"]), llm.lines()[0]["id"]) == ([], "new")


def test_a_table_that_is_emptied_and_filled_again(job):
    job.write("ab", "one.csv")
    job.write("cdef", "two.csv")
    job.run()
    job.lab.inputs({"two.csv": "text\n"})
    assert (job.run(), job.results()) == ([], [*"AB"])
    job.write("fedc", "two.csv")
    assert (job.run(), job.results()) == ([], [*"ABFEDC"])


@pytest.mark.parametrize(
    ("name", "start", "rest", "code"),
    [("t.csv", "text\na\nb\nc\nhal", "f\nz\n", 0), ("t.jsonl", '{"text":"a"}\n{"text":"hal', 'f"}\n{"text":"z"}\n', 1)],
)
def test_a_row_that_was_half_written_becomes_whole(job, name, start, rest, code):
    job.lab.inputs({name: start})
    job.run(code)
    job.lab.inputs({name: start + rest})
    assert (job.run(), job.results()[-2:]) == (["half", "z"], ["HALF", "Z"])


ARRAYS = """
import numpy as np

def work(row):
    note(row["text"])
    chance = np.random.default_rng(ord(row["text"]))
    return {
        "vector": chance.random(5, np.float32),
        "half": chance.random((2, 3)).astype(np.float16),
        "mask": chance.integers(0, 255, 4, np.uint8),
        "score": np.float32(chance.random()),
        "large": 2**60 + ord(row["text"]),
    }
"""


def test_arrays_are_reused_with_their_types_and_every_bit(job):
    job.lab.handler(ARRAYS)
    job.options["suffix"] = ".parquet"
    job.write("abcdefg")
    job.run()
    job.write("gfedxcba")
    assert job.run() == ["x"]
    earlier = job.put_away()
    assert len(job.run()) == 8
    assert job.lab.files() == [f"t.csv/part-0000{at}.parquet" for at in range(3)]
    for name in job.lab.files():
        assert pq.read_table(f"{earlier}/{name}").equals(pq.read_table(job.lab.out / name), check_metadata=True)
    assert job.lines()[0]["result"]["half"].dtype == np.float16


def test_a_row_that_failed_is_tried_again_in_its_new_place_and_leaves_no_error_behind(job):
    job.write(["a", "bad", "c", "d"])
    job.run(code=1)
    job.write(["d", "c", "a", "bad"])
    assert "bad" in job.run(code=1)
    assert (job.results(), job.summary.reused) == (["D", "C", "A", None], 3)
    assert [each["row"] for each in job.lab.status()["failures"]] == [3]
    job.write(["d", "c", "a", "good"])
    assert (job.run(), job.results(), job.lab.status()["failures"]) == (["good"], ["D", "C", "A", "GOOD"], [])


def test_a_result_of_none_is_reused(job):
    job.lab.handler("def work(row): note(row['text'])")
    job.write("abcd")
    job.run(suffix=".parquet")
    job.write("dcba")
    assert (job.run(suffix=".parquet"), job.results()) == ([], [None] * 4)


def test_retry_keeps_the_keys_of_the_good_rows(job):
    job.write(["a", "bad", "c", "d"])
    job.run(code=1)
    job.lab.command("retry", "out")
    job.lab.open_gate("mended")
    assert job.run() == ["bad"]
    job.write(["d", "c", "bad", "a"])
    assert (job.run(), job.results()) == ([], ["D", "C", "BAD", "A"])


def test_a_table_that_changes_when_it_has_only_a_checkpoint(job):
    job.write(["a", "bad", "c"])
    job.run(code=1)
    job.lab.command("retry", "out")
    assert job.lab.files() == ["t.csv/.part-00000.checkpoint1"]
    job.write("xyzca")
    assert (job.run(), job.results(), job.lab.checkpoints()) == ([*"xyz"], [*"XYZCA"], [])


def test_reused_rows_that_wait_in_checkpoints_outlive_another_edit_and_clean(job):
    job.write("abcdef")
    job.run()
    job.write("axbcydezf")
    assert len(given := job.run(limit=1)) == 1
    job.lab.command("clean", "out", "-y")
    job.write("fzedycbxa")
    assert (sorted(given + job.run()), job.results()) == ([*"xyz"], [*"FZEDYCBXA"])


def test_a_table_that_is_replaced_during_the_run(job, monkeypatch):
    publish = PieceOutputs.publish_lines

    def replace_and_publish(*arguments):
        monkeypatch.setattr(PieceOutputs, "publish_lines", publish)
        job.write("dxba")
        return publish(*arguments)

    monkeypatch.setattr(PieceOutputs, "publish_lines", replace_and_publish)
    job.write("abcd")
    assert (job.run(split=4), job.results()) == ([*"abcdx"], [*"DXBA"])


def test_a_piece_that_is_all_from_checkpoints_has_the_format_that_was_asked_for(job):
    job.options["suffix"] = ".parquet"
    job.write(["a", "bad", "c"])
    job.run(code=1)
    job.lab.command("retry", "out")
    (job.lab.out / ".shardrun/piece-format").unlink()  # as if it had been stopped before its first piece
    job.write("ca")
    assert (job.run(), job.results(), job.lab.files()) == ([], [*"CA"], ["t.csv/part-00000.parquet"])


def test_redo_computes_again_and_no_later_edit_brings_the_removed_answers_back(llm):
    llm.write("abcdef")
    llm.run()
    llm.write("fedcba")
    llm.run()
    llm.lab.command("redo", "out", "--match", "*part-00000*", "-y")
    assert llm.run() == [*"def"]
    answers = llm.results()
    llm.write("abcdef")
    assert (llm.run(), llm.results()) == ([], answers[::-1])


@pytest.mark.parametrize("temperature", [0, 1])
def test_redo_computes_again_though_the_table_changes_before_the_next_run(llm, temperature):
    llm.options["option"]["temperature"] = temperature
    llm.write("aabcde")
    llm.run()
    llm.write("edcba")
    llm.run()
    removed = llm.results()[3:]
    llm.lab.command("redo", "out", "--match", "*part-00001*", "-y")
    llm.write("abcde")
    assert "b" in llm.run()
    assert prompts(llm.results()) == [*"abcde"]
    assert not {*removed} & {*llm.results()}


def test_clean_deletes_only_what_was_set_aside(job):
    job.write("abcd")
    job.run()
    job.write("dcx")
    job.run()
    assert "Set aside: 2 outputs" in job.lab.command("clean", "out", "-y").stderr
    assert (job.aside(), len(os.listdir(job.lab.out / ".shardrun/keys"))) == ([], 1)
    assert (job.run(), job.counts) == ([], (3, 0, 0))
    job.write("abcd")
    assert (job.run(), job.results()) == ([*"ab"], [*"ABCD"])


def test_a_renamed_table_costs_nothing_and_its_orphans_are_set_aside(job):
    job.write("abcd")
    job.run()
    os.rename(job.lab.inp / "t.csv", job.lab.inp / "u.csv")
    assert job.run() == []
    assert "t.csv is no longer in" in job.lab.command("collect", "out", "all.jsonl").stderr
    assert "Set aside 2 outputs" in job.lab.command("redo", "out", "--orphans", "-y").stderr
    assert [line["item"] for line in job.lines()] == ["u.csv"] * 4
    assert (job.run(), shardrun.status(job.lab.out)["complete"]) == ([], True)


def test_a_table_that_comes_back_after_its_orphans_were_set_aside_costs_nothing(job):
    job.write("abcd", "one.csv")
    job.write("ef", "two.csv")
    job.run()
    os.rename(job.lab.inp / "one.csv", job.lab.path / "one.csv")
    job.lab.command("redo", "out", "--orphans", "-y")
    assert (job.run(), job.results()) == ([], [*"EF"])
    os.rename(job.lab.path / "one.csv", job.lab.inp / "one.csv")
    assert (job.run(), job.results()) == ([], [*"ABCDEF"])


def test_a_piece_that_was_deleted_by_hand_is_made_again(job):
    job.write("abcdef")
    job.run()
    (job.lab.out / "t.csv/part-00000.jsonl").unlink()
    assert (job.run(), job.results()) == ([*"abc"], [*"ABCDEF"])
    job.write("fedcba")
    assert (job.run(), job.results()) == ([], [*"FEDCBA"])


def test_a_piece_that_was_edited_by_hand_gives_no_row_another_rows_result(job):
    job.write("abcdef")
    job.run()
    piece = job.lab.out / "t.csv/part-00000.jsonl"
    piece.write_text("".join(reversed(piece.read_text().splitlines(keepends=True))))
    job.write("fedcba")
    assert (job.run(), job.results()) == ([*"abc"], [*"FEDCBA"])
