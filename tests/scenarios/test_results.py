"""`collect --flat` and `shardrun.results`, and what they say when IN has changed since the run."""

import json
import os
import shutil
import sys

import pytest

import shardrun
from benchmarks.media import pdf
from tests.formats.test_export import load
from tests.lab import numbered
from tests.services.engine import StandInEngine, answer

RANKED = """
def work(given):
    assert "bad" not in str(given if isinstance(given, dict) else given.name)
    return {"predictions": [{"label": "=cat", "score": 0.75}, {"label": "dog", "score": 0.25}]}
"""
BEST = {"rank": 1, "label": "=cat", "score": 0.75}
PAGES = pdf(["one", "two"])
KINDS = {
    "files": ((), {}),
    "other names": (("--drop-extension",), {}),
    "empty placeholders": (("--placeholder", "empty"), {}),
    "packs": (("--pack", 1), {}),
    "pages": (("--pages",), {"page": 1}),
    "rows": (("--split", 1, "--include", "*", "--header", 1, "--delimiter", ","), {"row": 0}),
}


def start(lab, kind, names, code=0):
    lab.inputs({name: "word\nbad\n" if "bad" in name else "word\nfine\n" for name in names})
    if kind == "pages":
        lab.inputs({name: b"" if "bad" in name else PAGES for name in names})
    lab.handler(RANKED)
    lab.run(*KINDS[kind][0], code=code)


def items(lab):
    return sorted({record["item"] for record in shardrun.results(lab.out)})


@pytest.mark.parametrize("kind", ["files", "packs", "pages", "rows"])
def test_files_rows_and_parts_come_out_flat_in_every_format_and_in_python(lab, kind):
    start(lab, kind, ["a.pdf" if kind == "pages" else "a.txt"])
    own = {"item": "a.pdf" if kind == "pages" else "a.txt"} | KINDS[kind][1]
    assert next(shardrun.results(lab.out, flat=True, top=1)) == own | BEST
    assert list(shardrun.results(lab.out)) == lab.collected()
    assert list(shardrun.results(lab.out, flat=True)) == lab.collected("--flat")
    for name in ("all.csv", "all.parquet"):
        lab.command("collect", "out", name, "--flat", "--top", 1)
    assert load(lab.path / "all.parquet")[0] == own | BEST | {"error": None}
    as_text = {name: str(value) for name, value in (own | BEST).items()}
    assert load(lab.path / "all.csv")[0] == as_text | {"label": "'=cat", "error": ""}


def test_an_llms_fields_are_columns_beside_the_kept_ones(lab):
    lab.inputs({"t.csv": numbered(2)})
    (lab.path / "s.json").write_text('{"type": "object"}')
    with StandInEngine(lambda _: answer('{"mood": "good", "stars": 4}')) as engine:
        options = ("--split", 5, "--keep", "text", "-o", "prompt={text}", "-o", "schema=s.json")
        lab.run("--model", "llm:m", "--endpoint", engine.url, *options)
    row = lab.collected("--flat")[1]
    assert (row["text"], row["json.mood"], row["json.stars"], row["usage.prompt_tokens"]) == ("word 1", "good", 4, 7)
    assert json.loads(row["result.text"])["mood"] == "good"


def test_an_unfinished_job_and_options_that_do_not_go_together_are_refused(lab):
    lab.inputs(3)
    lab.handler(RANKED)
    lab.run("--limit", 1)
    with pytest.raises(shardrun.UsageError, match=r"2 of 3 items still to do[^\0]*partial=True"):
        shardrun.results(lab.out)
    assert len(list(shardrun.results(lab.out, flat=True, partial=True))) == 2
    for options in (("--top", 1), ("--flat", "--top", 0), ("--flat", "--openai")):
        assert (
            options[-2 if options[-1] != "--openai" else -1]
            in lab.command("collect", "out", "a.jsonl", *options, code=2).error
        )
    with pytest.raises(shardrun.UsageError, match="does not exist"):
        shardrun.results(lab.path / "nowhere")


@pytest.mark.parametrize("runs_again", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_collect_names_orphans_and_redo_removes_just_those_and_leaves_the_job_complete(lab, kind, runs_again):
    names = [f"{name}.pdf" for name in ("a", "b", "bad", "gone/c", "kept/bad", "kept/d", "l" * 245)]
    start(lab, kind, names, code=1)
    assert "no longer" not in lab.command("collect", "out", "all.csv").stderr
    (lab.inp / "a.pdf").rename(lab.inp / "new.pdf")
    (lab.inp / "bad.pdf").unlink()
    shutil.rmtree(lab.inp / "gone")
    if runs_again:
        lab.run(*KINDS[kind][0], code=1)
    said = lab.command("collect", "out", "all.csv").stderr
    assert " and 2 other inputs are no longer in " in said and "shardrun redo --orphans out" in said
    assert "Nothing was removed" in lab.command("redo", "out", "--orphans", code=2).error
    assert "Set aside 3 outputs" in lab.command("redo", "out", "--orphans", "--yes").stderr
    left = sorted({*names, *["new.pdf"] * runs_again} - {"a.pdf", "bad.pdf", "gone/c.pdf"})
    now = lab.status()
    assert (items(lab), now["complete"], now["total"], now["pending"]) == (left, True, len(left), 0)
    assert "no longer" not in lab.command("collect", "out", "all.csv").stderr


def test_an_input_that_is_excluded_unreachable_or_moved_with_in_is_no_orphan(lab):
    start(lab, "files", ["a", "b", "sub/c", "mount/d"])
    lab.run("--exclude", "a")
    (lab.inp / "b").unlink()
    (lab.inp / "b").symlink_to("away")
    shutil.rmtree(lab.inp / "mount")
    (lab.inp / "mount").symlink_to("away")
    assert "There is no output" in lab.command("redo", "out", "--orphans", "--yes").stderr
    lab.inp.rename(lab.path / "moved")
    for cause in ("does not exist", "is empty"):
        assert "Warning" not in lab.command("collect", "out", "all.csv").stderr
        assert cause in lab.command("redo", "out", "--orphans", "--yes", code=2).error
        lab.inp.mkdir(exist_ok=True)
    (lab.path / "moved/a").unlink()
    (lab.path / "moved/sub/c").unlink()
    lab.command("redo", "out", "--orphans", "--in", "moved", "--match", "sub", "--yes")
    assert lab.outputs() == ["a.json", "b.json", "mount/d.json"]


def test_no_output_is_an_orphan_while_any_in_of_the_job_has_its_input_or_is_away(lab):
    lab.inputs(["jan/a", "feb/b", "mar/c", "mar/sub/d"])
    lab.handler(RANKED)
    for month in ("jan", "feb", "mar"):
        lab.command(f"in/{month}", "out")
    for options in ((), ("--in", "in/mar/sub")):
        assert "There is no output" in lab.command("redo", "out", "--orphans", "--yes", *options).stderr
    lab.inp.rename(lab.path / "away")
    assert "None of this job's inputs" in lab.command("redo", "out", "--orphans", "-y", "--in", "away", code=2).error
    assert len(lab.outputs()) == 4


def test_an_in_that_holds_only_out_is_empty(lab):
    lab.out = lab.inp / "out"
    start(lab, "files", ["a"])
    (lab.inp / "a").unlink()
    assert "IN is empty" in lab.command("redo", lab.out, "--orphans", "--yes", code=2).error


def test_a_job_whose_only_table_was_renamed_has_no_rows_left(lab):
    start(lab, "rows", ["a"])
    (lab.inp / "a").rename(lab.inp / "b")
    lab.command("redo", "out", "--orphans", "--yes")
    lab.inputs({"a": "other"})
    now = lab.status()
    assert (now["total"], now["rows"]["total"], now["changed_tables"], items(lab)) == (0, None, [], [])


def test_a_pack_that_also_holds_files_which_are_there_stays(lab):
    lab.inputs(["a", "b", "c", "d"])
    lab.handler(RANKED)
    lab.run("--pack", 2)
    for name in "abc":
        (lab.inp / name).unlink()
    assert "c is no longer in" in lab.command("collect", "out", "all.csv").stderr
    assert "1 missing file stay" in lab.command("redo", "out", "--orphans", "--yes").stderr
    assert items(lab) == ["c", "d"]


def test_status_and_collect_say_that_a_table_has_grown_until_its_new_rows_are_done(lab):
    lab.inputs({"t.csv": numbered(3)})
    lab.handler(RANKED)
    lab.run("--split", 2)
    os.utime(lab.inp / "t.csv", (0, 0))
    assert lab.status()["changed_tables"] == []
    lab.inputs({"t.csv": numbered(4)})
    said = "t.csv has grown by 9 bytes since the job ran. Run the same command again"
    assert said in lab.command("status", "out").stdout and said in lab.command("collect", "out", "a.csv").stderr
    lab.run("--split", 2)
    assert lab.status()["changed_tables"] == []
    lab.inputs({"t.csv": numbered(1)})
    assert "t.csv has changed" in lab.status()["changed_tables"][0]
    shutil.rmtree(lab.inp)
    assert lab.status()["changed_tables"] == []


reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PEAK = """
import sys, shardrun.cli
shardrun.cli.shardrun(sys.argv[1:], standalone_mode=False)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def peak_of_collect(lab, *words):
    return int(lab.start_program(sys.executable, "-c", PEAK, "collect", "--flat", *words).wait().stdout)


@pytest.mark.slow
@reads_proc
def test_flat_takes_no_more_memory_for_five_times_the_results(lab):
    lab.handler(RANKED)
    peaks = []
    for rows in (20_000, 100_000):
        lab.inputs({"t.csv": numbered(rows)})
        lab.run("--split", 10_000, "--no-fsync")
        peaks.append([peak_of_collect(lab, "out", name) for name in ("a.csv", "a.parquet")])
    assert all(large < 1.1 * small for small, large in zip(*peaks, strict=True)), peaks


@pytest.mark.slow
@reads_proc
def test_flat_takes_no_more_memory_for_three_times_the_files_in_one_folder(lab):
    lab.handler(RANKED)
    peaks = []
    for count in (20_000, 60_000):
        lab.inputs(count)
        lab.run("--drop-extension", "--no-fsync")
        peaks.append(peak_of_collect(lab, "--top", "1", "out", "a.csv"))
        assert len(load(lab.path / "a.csv")) == count
    assert peaks[1] < 1.05 * peaks[0], peaks
