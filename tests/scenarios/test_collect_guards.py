"""What `collect` and `report` refuse to read, and to write over. The runs and the commands are in this process."""

import io
import shlex
import zipfile

import pytest
from click.testing import CliRunner

import shardrun
from benchmarks.media import pdf
from shardrun.cli import shardrun as cli
from shardrun.formats.piece_file import read_piece_file, write_piece
from tests.formats.test_depth import nested
from tests.lab import numbered
from tests.runner.threads import run  # noqa: F401


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return buffer.getvalue()


PAGES = pdf(["one", "two", "three"])
JOBS = {
    "rows": ({"it's [1]*.csv": numbered(6)}, {"split": 3}, "it's [1]*.csv/part-00001.jsonl"),
    "parquet": ({"t.csv": numbered(6)}, {"split": 3, "suffix": ".parquet"}, "t.csv/part-00000.parquet"),
    "packs": (6, {"pack": 3}, "pack-00001.jsonl"),
    "archives": ({"a.zip": zipped(*"abc"), "b.zip": zipped("d")}, {"pack": 3}, "pack-00000.jsonl"),
    "pages": ({"a.pdf": PAGES, "sub/a.pdf": PAGES}, {"pages": True}, "a.pdf.jsonl"),
    "packed pages": ({"a.pdf": PAGES, "b.pdf": PAGES}, {"pages": True, "pack": 1}, "pack-00000.jsonl"),
}


def one(_):
    return 1


def command(*words, code=0):
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def follow_the_advice(lab):
    """Have `collect` refuse, and run the command that it gives."""
    said = command("collect", "--flat", lab.out, lab.path / "all.csv", code=2)
    assert not (lab.path / "all.csv").exists()
    return said + command(*shlex.split(said.splitlines()[-1])[1:], "--yes")


@pytest.mark.parametrize("kind", JOBS)
def test_a_piece_that_has_lost_lines_is_refused_with_the_command_that_mends_it(lab, run, kind):
    inputs, options, name = JOBS[kind]
    lab.inputs(inputs)
    run(one, **options)
    records, whole = list(shardrun.results(lab.out)), (piece := lab.out / name).read_bytes()
    with piece.open("rb") as file:
        lines = list(read_piece_file(file, name))
    for damaged in (b"", whole[:-5], write_piece(lines * 2, name), write_piece(lines[:-1], name)):
        piece.write_bytes(damaged)
        with pytest.raises(shardrun.UsageError, match="shardrun redo"):
            list(shardrun.results(lab.out, partial=True))
    said = follow_the_advice(lab)
    assert "has 2 lines, but was written with 3" in said and "Removed 1 output" in said
    assert run(one, **options).computed == 3
    assert list(shardrun.results(lab.out)) == records


def test_a_piece_that_grew_in_a_retry_is_whole_and_is_counted_as_it_is_now(lab, run):
    lab.inputs({"a.pdf": PAGES, "b.pdf": b"no PDF"})
    assert run(one, pages=True, pack=2).total == 4
    lab.inputs({"b.pdf": PAGES})
    command("retry", lab.out)
    assert run(one, pages=True, pack=2).total == len(list(shardrun.results(lab.out))) == 6


@pytest.mark.parametrize("options", [{}, {"pack": 2}, {"pack": 2, "suffix": ".parquet"}])
def test_a_result_that_is_too_deep_costs_only_its_item(lab, run, options):
    lab.inputs(["deep", "fine"])
    assert run(lambda path: nested(600 if path.name == "deep" else 1), **options).failed == 1
    deep, fine = shardrun.results(lab.out, flat=True)
    assert (deep["error"].startswith("The result is nested more than"), fine["result"]) == (True, [1])


@pytest.mark.parametrize("levels", [600, 5000])
@pytest.mark.parametrize("options", [{}, {"pack": 1}])
def test_a_deep_result_that_is_already_in_out_gives_no_traceback(lab, run, options, levels):
    lab.inputs(2)
    run(lambda _: "here", **options)
    output = lab.out / lab.outputs()[0]
    output.write_text(output.read_text().replace('"here"', '{"a": ' * levels + "1" + "}" * levels))
    command("report", lab.out, lab.path / "a.html")
    assert "nested more than" in follow_the_advice(lab)


def test_no_output_or_record_of_a_table_is_written_over_even_through_a_link(lab, run):
    lab.inputs({"t.csv": numbered(2), "u.csv": numbered(2)})
    run(one, split=1)
    lab.inputs({"later.csv": numbered(1), "set.parquet/a.csv": numbered(1)})
    (lab.out / "u.csv").rename(lab.path / "moved")
    links = {"out/u.csv": "moved", "alias": "out", "link.jsonl": "out/t.csv/part-00000.jsonl"}
    for link, target in links.items():
        (lab.path / link).symlink_to(lab.path / target)
    taken = ["out/t.csv/part-00000.jsonl", "alias/t.csv/part-00001.jsonl", "link.jsonl", "moved/part-00000.jsonl"]
    taken += ["out/u.csv/part-00000.jsonl", "in/../out/t.csv/part-00000.parquet", "out/.shardrun/plans/a.csv"]
    taken += ["out/t.csv/part-00002.jsonl", "out/later.csv", "out/set.parquet", "out/t.csv/part-00002.jsonl/a.csv"]
    for name in taken:
        assert "would pass for" in command("collect", lab.out, lab.path / name, code=2), name
    assert "would pass for" in command("report", lab.out, lab.path / "alias/.shardrun/a.html", code=2)
    for name in ("all.csv", "all.csv", "all.jsonl", "t.csv/all.parquet"):
        assert "Wrote 4 records" in command("collect", lab.out, lab.out / name)


@pytest.mark.parametrize(
    ("options", "taken", "free"),
    [
        ({"pack": 1}, "pack-00007.jsonl", "all.jsonl"),
        ({"pages": True}, "later.pdf.jsonl", "all.csv"),
        ({}, "later.pdf.json/all.csv", "all.jsonl"),
    ],
)
def test_a_name_that_a_later_output_could_take_is_refused(lab, run, options, taken, free):
    lab.inputs({"a.pdf": PAGES})
    run(one, **options)
    assert "would pass for" in command("collect", lab.out, lab.out / taken, code=2)
    command("collect", lab.out, lab.out / free)
    assert run(one, **options).computed == 0


def test_nothing_is_written_among_the_files_of_a_program_that_names_its_own(lab):
    lab.inputs({"a.json": "1"})
    lab.run("--suffix", ".json", "--", "sh", "-c", 'cp "$0"/* "$1"', "{in_dir}", "{out_dir}")
    assert "would pass for" in command("collect", lab.out, lab.out / "a.csv", code=2)
