"""People count rows, and files: pieces are only how the work is shared."""

import re

import pytest

from tests.lab import numbered, until
from tests.report.pages import report
from tests.runner.threads import run  # noqa: F401

ROWS = """
def work(row):
    if row["id"] == os.environ.get("HOLD"):
        note("held")
        hold()
    return 1 / (row["id"] != "3")
"""


def test_the_log_status_and_the_report_give_rows_and_a_failed_rows_kept_values(lab):
    lab.inputs({"t.csv": numbered(1200).replace("word 3\n", "<b>\x1b[2J\n")})
    lab.handler(ROWS)
    said = lab.run("--split", 500, "--keep", "id", "--keep", "text", code=1).stderr
    row = r"t.csv, row 3 (id=3, text=<b>\x1b[2J)"
    assert f"{row} failed: ZeroDivisionError" in said
    assert re.search(r"1,199 of 1,200 rows done, 1 failed\. This runner made 1,199 in .* rows/s", said)
    status = lab.command("status", "out").stdout
    assert all(each in status for each in ("100 % of 1,200 rows", "1,199 rows done, 1 failed", row))
    assert lab.command("status", "out", "--failed").stdout.startswith(row)
    page = report(lab).text
    assert all(each in page for each in ("1,199 of 1,200 rows done", "rows a second", row))


def test_progress_moves_within_a_piece_and_starts_from_earlier_runs(lab):
    lab.inputs({"t.csv": numbered(30)})
    lab.handler(ROWS)
    limited = lab.run("--split", 10, "--limit", 10, code=1).stderr
    assert "9 of 30 rows done, 1 failed" in limited and "Estimate for one such runner" in limited
    script = "import shardrun.cli, shardrun.console; shardrun.console.LINE_EVERY = 0; shardrun.cli.main()"
    run = lab.start_python("-c", script, "in", "out", "--split", 10, env={"HOLD": "15"})
    until(lambda: re.search(r"14 of 30 rows done, 1 failed, .*(rows/s|a row), \S+ left", run.stderr))
    until(lambda: (status := lab.status())["rows_per_second"] and status["eta_seconds"])
    lab.open_gate()
    run.wait(1)


def test_only_the_selected_packs_are_counted(lab):
    lab.inputs(["a1", "a2", "b1"])
    lab.handler("def work(path): return 1 / (path.name != 'b1')")
    lab.run("--pack", 2, code=1)
    assert "2 of 2 files done." in lab.run("--pack", 2, "--include", "a*").stderr
    assert lab.status()["rows"] == {"total": 2, "done": 2, "failed": 0}


@pytest.mark.parametrize(("options", "unit"), [({}, "item"), ({"pack": 2}, "file"), ({"split": 9}, "row")])
def test_the_summary_in_python_counts_what_the_printed_one_counts(lab, run, capsys, options, unit):
    lab.inputs({"t.txt": "a\nb\nbad\nc\nd\n"} if unit == "row" else ["a", "b", "bad", "c", "d"])
    for made in (4, 0):
        summary = run(lambda given: 1 / (getattr(given, "name", given) != "bad"), **options)
        assert (summary.total, summary.done, summary.failed, summary.computed) == (5, 4, 1, made)
        assert f"4 of 5 {unit}s done, 1 failed. This runner made {made or 'no new'} " in capsys.readouterr().err
