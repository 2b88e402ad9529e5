"""`--split`, `--pack`, `--follow` and `collect`."""

import csv
import io
import json
import signal
import tarfile
import time
import zipfile

import pyarrow.dataset
import pyarrow.parquet
import pytest

from tests.lab import until


def table(count):
    text = io.StringIO()
    csv.writer(text).writerows([("Id", "text"), *((f"{at:05}", f'line one\nand "two", {at}') for at in range(count))])
    return text.getvalue()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_row_once_and_in_order_although_a_runner_is_killed(lab):
    lab.inputs({"big.csv": table(4000)})
    lab.handler("""
        class Rows(shardrun.Handler):
            def predict(self, batch):
                note(len(batch))
                if os.environ.get("DOOMED") and len(batch) > 1:
                    note("held")
                    hold("never")
                if not os.environ.get("DOOMED"):
                    hold()
                return [row["text"] for row in batch]
    """)
    options = ("--split", 100, "--keep", "id")
    runs = [lab.start(*options, env={"DOOMED": doomed}) for doomed in ("1", None, None)]
    until(lambda: "held" in lab.notes())
    runs[0].kill()
    assert "--partial" in lab.command("collect", "out", "all.jsonl", code=2).error
    lab.open_gate()
    for run in runs[1:]:
        run.wait()
    assert lab.files() == [f"big.csv/part-{at:05}.jsonl" for at in range(40)]
    expected = [
        {"item": "big.csv", "row": at, "id": f"{at:05}", "result": f'line one\nand "two", {at}'} for at in range(4000)
    ]
    assert lab.collected() == expected


def test_a_planner_that_dies_is_taken_over(lab):
    lab.inputs({"t.csv": table(10)})
    lab.handler("def work(row): return row['Id']")
    script = """
import pathlib, time, shardrun.cli, shardrun.inputs.tables as tables
tables.plan_table = lambda *_: (pathlib.Path("planning").touch(), time.sleep(600))
shardrun.cli.main()
"""
    planner = lab.start_python("-c", script, "in", "out", "--split", 4, "--stale-after", 1)
    until((lab.path / "planning").exists)
    waiter = lab.start("--split", 4)
    until(lambda: "Another runner is checking" in waiter.stderr)
    planner.signal(signal.SIGSTOP)
    waiter.wait()
    assert [line["result"] for line in lab.collected()] == [f"{at:05}" for at in range(10)]


def test_a_bad_row_is_an_error_line_and_retry_redoes_only_that_row(lab):
    lab.inputs({"t.csv": table(12) + "too,many,fields\r\n", "other.txt": "1\n2\n"})
    source = """
        def work(row):
            note(row)
            number = int(row["Id"] if isinstance(row, dict) else row)
            if number == 5 and not (HERE / "go").exists():
                os.abort()
            if number == 6 and not (HERE / "go").exists():
                return object()
            return number
    """
    lab.handler(source)
    assert "12 of 15 rows done, 3 failed" in lab.run("--split", 4, code=1).stderr
    rows = [line for line in lab.collected() if line["item"] == "t.csv"]
    assert [line.get("result") for line in rows] == [0, 1, 2, 3, 4, None, None, 7, 8, 9, 10, 11, None]
    assert "SIGABRT" in rows[5]["error"]
    status = lab.status()
    assert (status["done"], status["failed_rows"], [each["row"] for each in status["failures"]]) == (5, 3, [5, 6, 12])
    lab.run("--split", 4, code=1)
    lab.command("retry", "out")
    lab.open_gate()
    before = len(lab.notes())
    lab.run("--split", 4, code=1)
    assert len(lab.notes()) - before == 2
    assert lab.status()["failed_rows"] == 1


def test_a_handler_that_fails_on_every_row_publishes_nothing(lab):
    lab.inputs({"t.csv": table(100)})
    lab.handler("def work(row): return row['txet']")
    assert "KeyError" in lab.run("--split", 10, code=2).error
    assert "no column 'idd'" in lab.run("--split", 10, "--keep", "idd", code=2).error
    assert lab.files() == []
    lab.handler("def work(row): return 1 / (int(row['Id']) // 30 != 1)")
    lab.run("--split", 20, code=1)
    assert (len(lab.files()), lab.status()["failed_rows"]) == (5, 30)


def test_packs_hold_each_file_once_also_one_added_later(lab):
    names = lab.inputs(250)
    lab.handler()
    lab.run("--pack", 100, "--workers-per-gpu", 2)
    assert lab.files() == [f"pack-0000{at}.jsonl" for at in range(3)]
    names += lab.inputs(["00010-late.txt"])
    lab.run("--pack", 100)
    assert len(lab.files()) == 4
    assert sorted(lab.notes()) == sorted(names)
    assert lab.collected() == [{"item": name, "result": {"text": ascii(name)}} for name in names]


@pytest.mark.fresh
def test_arrays_go_to_parquet(lab):
    lab.inputs(7)
    lab.handler("import numpy as np\ndef work(path): return np.full(3, 6 // int(path.stem), 'float32')")
    lab.run("--pack", 3, code=1)
    assert lab.files() == [f"pack-0000{at}.parquet" for at in range(3)]
    read = pyarrow.dataset.dataset(lab.out).to_table()
    assert read["result"].to_pylist() == [None] + [[6 // at] * 3 for at in range(1, 7)]
    lab.command("collect", "out", "all.parquet")
    assert pyarrow.parquet.read_table(lab.path / "all.parquet")["result"].type.value_type == "float"
    lab.command("redo", "out", "--match", "pack-00001.parquet", "--yes")
    assert lab.status()["pending"] == 1


def test_archives_are_packs_and_a_damaged_one_fails_by_name(lab):
    lab.inp.mkdir()
    with tarfile.open(lab.inp / "a.tar", "w") as archive:
        for name in ("x/1.txt", "x/1.cls", "x/2.txt"):
            info = tarfile.TarInfo(name)
            info.size = len(name)
            archive.addfile(info, io.BytesIO(name.encode()))
    with zipfile.ZipFile(lab.inp / "b.zip", "w") as archive:
        archive.writestr("3.txt", "three")
    (lab.inp / "cut.tar").write_bytes((lab.inp / "a.tar").read_bytes()[:1200])
    lab.handler("""
        class Texts(shardrun.Handler):
            include = ("*.txt",)

            def predict(self, batch):
                return [path.read_text() for path in batch]
    """)
    lab.run("--pack", 100, code=1)
    *good, bad = lab.collected()
    assert {line["item"]: line["result"] for line in good} == {
        "a.tar/x/1.txt": "x/1.txt",
        "a.tar/x/2.txt": "x/2.txt",
        "b.zip/3.txt": "three",
    }
    assert (bad["item"], "error" in bad) == ("cut.tar", True)


@pytest.mark.parametrize("options", [[], ["--drop-extension"]])
def test_collect_gives_each_file_in_order_and_keeps_formulas_as_text(lab, options):
    names = lab.inputs(["=1+1.txt", "a.txt", "a/z.txt", "a0.txt", "bad.txt"])
    lab.handler("def work(path): return {'n': 1 // (path.stem != 'bad')}")
    lab.run("--limit", 2, *options)
    assert len(lab.collected("--partial")) == 2
    lab.run(*options, code=1)
    records = lab.collected()
    assert [record["item"] for record in records] == names
    assert [record.get("result") for record in records] == [{"n": 1}] * 4 + [None]
    lab.command("collect", "out", "all.csv")
    cells = [row["item"] for row in csv.DictReader((lab.path / "all.csv").open(encoding="utf-8-sig"))]
    assert cells[0].endswith("=1+1.txt")
    assert not cells[0].startswith("=")


def test_a_second_stage_runs_beside_the_first_and_ends_by_itself(lab):
    names = lab.inputs(6)
    lab.handler("""
        def second(path):
            return path.read_text().upper()

        def first(path):
            if path.name == "00003.txt":
                hold()
            return "done"
    """)
    second = lab.start_command("out", "final", "--follow", "--model", "handler.py:second")
    until(lambda: "Waiting for it" in second.stderr)
    first = lab.start()
    until((lab.path / "final/00002.txt.json.json").exists)
    assert first.is_running
    assert second.is_running
    lab.open_gate()
    first.wait()
    second.wait()
    lab.out = lab.path / "final"
    assert lab.files() == [f"{name}.json.json" for name in names]
    assert lab.status()["complete"]


def test_follow_takes_a_file_once_it_stops_changing_and_keeps_the_model(lab):
    lab.inputs({"first": "1"})
    lab.handler("note('loaded')\ndef work(path): note(path.read_text()); return 1")
    run = lab.start("--follow")
    with (lab.inp / "slow").open("w") as file:
        for _ in range(10):
            print(end="x", file=file, flush=True)
            time.sleep(0.4)
    until(lambda: len(lab.outputs()) == 2)
    run.signal(signal.SIGINT)
    run.wait(130)
    assert lab.notes() == ["loaded", "1", "x" * 10]
    assert lab.status()["total"] == 2


def test_a_file_that_cannot_be_looked_at_is_one_line_of_its_pack(lab):
    lab.inputs(["a", "z"])
    (lab.inp / "loop").symlink_to("loop")
    lab.handler()
    lab.run("--pack", 5, code=1)
    assert ["error" in line for line in lab.collected()] == [False, True, False]


def test_follow_refuses_a_later_input_with_an_earlier_ones_output_name(lab):
    lab.inputs(["a.jpg"])
    lab.handler()
    run = lab.start("--follow", "--drop-extension")
    until(lab.outputs)
    lab.inputs(["a.png"])
    assert "would both become a.json" in run.wait(2).error


def test_every_table_that_loses_a_title_is_named(lab):
    lab.inputs(dict.fromkeys(["a.csv", "b.csv"], "Sales report\n" + table(2)))
    lab.handler("def work(row): return 1")
    said = lab.run("--split", 5).stderr
    assert [said.count(f"{name}: the header is taken to be line 2") for name in ("a.csv", "b.csv")] == [1, 1]


def test_a_kept_value_is_the_tables_own_whatever_the_handler_does_to_the_row(lab):
    lab.inp.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"tags": [["a", "b"]], "hash": [b"\xff"]}), lab.inp / "t.parquet")
    lab.handler("def work(row): return row['tags'].pop()")
    lab.run("--split", 2, "--keep", "tags", "--keep", "hash")
    assert lab.collected() == [{"item": "t.parquet", "row": 0, "tags": ["a", "b"], "hash": "/w==", "result": "b"}]


def test_follow_goes_on_past_a_file_that_cannot_be_looked_at(lab):
    lab.inputs(["a"])
    (lab.inp / "loop").symlink_to("loop")
    lab.handler()
    run = lab.start("--follow")
    until(lambda: lab.outputs() and lab.failures())
    run.signal(signal.SIGINT)
    run.wait(130)


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return file.getvalue()


def test_include_chooses_archives_or_members_and_never_leaves_an_empty_pack(lab):
    lab.inputs({f"{name}.zip": zipped("1.jpg", "1.cls") for name in ("train-0", "train-1", "val-0")})
    lab.handler("def work(path): return 1")
    run = lab.run("--pack", 5, "--include", "train-*", "--include", "*.jpeg", code=1)
    assert ("holds no file that matches *.jpeg" in run.stderr, lab.status()["done"]) == (True, 0)
    lab.command("retry", "out")
    lab.run("--pack", 5, "--include", "train-*", "--include", "*.jpg")
    assert [line["item"] for line in lab.collected()] == ["train-0.zip/1.jpg", "train-1.zip/1.jpg"]
    lab.run("--pack", 5, "--include", "val-*")
    assert [line["item"] for line in lines(lab.out / "pack-00002.jsonl")] == ["val-0.zip/1.jpg", "val-0.zip/1.cls"]


@pytest.mark.parametrize("source", ["in", "in/t.csv"])
def test_collect_never_replaces_the_input(lab, source):
    lab.inputs({"t.csv": "id,text\n1,a\n"})
    lab.handler("def work(row): return 1")
    lab.command(source, "out", "--split", 5)
    assert "is in the job's input" in lab.command("collect", "out", "in/t.csv", code=2).error
    assert (lab.inp / "t.csv").read_text() == "id,text\n1,a\n"
    (lab.path / "all.jsonl").write_text("an earlier collection")
    assert [line["result"] for line in lab.collected()] == [1]


def test_a_suffix_that_was_meant_for_the_pieces_points_to_collect(lab):
    lab.inputs({"t.csv": table(40)})
    lab.handler("def work(row): return 1")
    assert "with `shardrun collect`" in lab.run("--split", 50, "--suffix", ".csv", code=2).error
    lab.run("--split", 50, "--suffix", ".parquet")
    assert lab.outputs() == ["t.csv/part-00000.parquet"]
