"""format3/ holds jobs that have seen changes. Every release must continue them: never remake them.

Each was made by its function in `STEPS`, with `python -m tests.job.test_format3 FOLDER`. That leaves out heartbeats and
logs, and puts /data in place of the folder in which the steps ran. A checkout gives every file a new time and inode,
so only the stored digests, keys and model identities can show that a result still holds.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.lab import Lab
from tests.services.engine import StandInEngine

KEPT = Path(__file__).with_name("format3")
SHOUT, DOUBLE = ("--model", "handler.py:shout"), ("--model", "handler.py:double")
HALVE = ("--model", "handler.py:halve", "--split", 3, "--keep", "n", "--retries", 0, "--suffix", ".parquet")
PACK = (*SHOUT, "--pack", 2)


def write_column(lab, name, *cells):
    lab.inputs({"t.csv": "".join(f"{cell}\n" for cell in (name, *cells))})


def ask(lab):
    """Run the job of an LLM, and return the prompts that it sent."""
    with StandInEngine() as engine:
        options = ("--model", "llm:m", "--endpoint", engine.url, "--split", 2, "-o", "prompt=Say {text}")
        lab.run(*options, "-o", "temperature=0", env={"SHARDRUN_GPUS": None})
    return engine.prompts


def make_files(lab):
    """Its model was replaced, and then one file. One file is still to do."""
    lab.inputs({"a.txt": "a", "sub/b.txt": "b"})
    lab.run(*DOUBLE)
    lab.run(*SHOUT, "--recompute")
    lab.inputs({"a.txt": "edited"})
    lab.run(*SHOUT)
    lab.inputs({"c.txt": "c"})


def make_table(lab):
    """It was edited twice. Its pieces are: published with an error, removed by `redo`, and in a checkpoint."""
    write_column(lab, "n", 0, 1, 2, 3, 4, 5)
    lab.run(*HALVE)
    write_column(lab, "n", 5, 4, 6)
    lab.run(*HALVE, env={"STOP": "6"}, code=143)
    write_column(lab, "n", 5, "bad", 4, 3, 2, 7)
    lab.run(*HALVE, code=1)
    write_column(lab, "n", 5, "bad", 4, 3, 2, 7, 1, 8)
    lab.run(*HALVE, env={"STOP": "8"}, code=143)
    lab.command("redo", "out", "--match", "*part-00001*", "-y")


def make_packs(lab):
    """One of its files was replaced."""
    lab.inputs({"a.txt": "a", "b.txt": "b", "c.txt": "c"})
    lab.run(*PACK)
    lab.inputs({"a.txt": "edited"})
    lab.run(*PACK)


def make_answers(lab):
    write_column(lab, "text", "a", "b", "é")
    ask(lab)


STEPS = {"files": make_files, "table": make_table, "packs": make_packs, "answers": make_answers}


def make(lab, job):
    shutil.copy(KEPT / "handler.py", lab.path)
    STEPS[job](lab)
    for folder in ("runners", "logs", "tmp"):
        shutil.rmtree(lab.out / ".shardrun" / folder, ignore_errors=True)


def restore(lab, job):
    shutil.copytree(KEPT / job, lab.path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copy(KEPT / "handler.py", lab.path)


def calls(lab, *options, code=0):
    """Run the job, and return what its handler was given."""
    (lab.path / "calls").write_text("")
    lab.run(*options, code=code)
    return sorted((lab.path / "calls").read_text().split())


def results(lab):
    return [line.get("result") for line in lab.collected()]


def test_a_job_of_files_goes_on_and_has_what_it_set_aside(lab):
    restore(lab, "files")
    assert (calls(lab, *SHOUT), results(lab)) == (["c"], ["EDITED", "C", "B"])
    lab.inputs({"a.txt": "a", "sub/b.txt": "x"})
    assert (calls(lab, *SHOUT), results(lab)) == (["x"], ["A", "C", "X"])
    lab.inputs({"sub/b.txt": "b"})
    assert (calls(lab, *DOUBLE, "--recompute"), results(lab)) == (["c"], ["aa", "cc", "bb"])


def halves(*numbers):
    return [None if n == "bad" else {"half": [n / 2]} for n in numbers]


def test_a_table_goes_on_and_has_what_it_set_aside(lab):
    restore(lab, "table")
    assert lab.status()["rows"] == {"total": 8, "done": 3, "failed": 1}
    assert calls(lab, *HALVE, code=1) == ["2", "3", "7", "8"]
    assert results(lab) == halves(5, "bad", 4, 3, 2, 7, 1, 8)
    write_column(lab, "n", *range(9))
    assert (calls(lab, *HALVE), results(lab)) == (["6"], halves(*range(9)))


def test_a_table_is_reused_but_for_what_redo_has_removed(lab):
    restore(lab, "table")
    lab.out.rename(lab.path / "earlier")
    write_column(lab, "n", *range(6))
    assert (calls(lab, *HALVE, "--reuse", "earlier"), results(lab)) == (["2", "3"], halves(*range(6)))


def test_packs_go_on_and_have_what_they_set_aside(lab):
    restore(lab, "packs")
    assert (calls(lab, *PACK), results(lab)) == ([], ["EDITED", "B", "C"])
    lab.inputs({"a.txt": "a", "c.txt": "x"})
    assert (calls(lab, *PACK), results(lab)) == (["x"], ["A", "B", "X"])


def test_an_llms_answers_are_still_known_by_their_keys(lab):
    restore(lab, "answers")
    write_column(lab, "text", "é", "x", "a", "b")
    assert ask(lab) == ["Say x"]
    assert [each["text"] for each in results(lab)] == [f"re: Say {text}" for text in "éxab"]


def fields_in(value, path=""):
    """Yield the path of every field in a JSON value, with the type of what it holds."""
    if isinstance(value, dict) and value:
        for name, member in value.items():
            yield from fields_in(member, f"{path}.{name}")
    elif isinstance(value, list) and value:
        for member in value:
            yield from fields_in(member, f"{path}[]")
    else:
        yield f"{path}: {type(value).__name__}"


def values_in(data):
    """Return the JSON values of a file that holds one, or one on each line."""
    for texts in ([data], data.splitlines()):
        try:
            return [json.loads(text) for text in texts]
        except ValueError:
            continue
    return []


def layout_of(out):
    """Return the fields of each kind of file. Its name has the lengths of digests and tags in place of those."""
    found = {}
    for file in filter(Path.is_file, out.rglob("*")):
        name = re.sub(r"[0-9a-f]{16,}", lambda digits: f"<{len(digits[0])}>", file.relative_to(out).as_posix())
        name = re.sub(r"(?<=records/)\d+|(?<=checks/)\d{5}|(?<=>-)\d+$", "N", name)
        values = [] if "/contents/" in name else values_in(file.read_bytes())
        found.setdefault(name, set()).update(field for value in values for field in fields_in(value))
    return found


@pytest.mark.parametrize("job", STEPS)
def test_the_same_steps_still_give_that_layout(lab, job):
    """If this fails, either the change is one that older releases can ignore, or it needs format 4."""
    make(lab, job)
    assert layout_of(lab.out) == layout_of(KEPT / job / "out")
    assert json.loads((lab.out / ".shardrun/job").read_text())["format"] == 3


def keep(job, target):
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder).resolve()) as lab:
        make(lab, job)
        for file in filter(Path.is_file, lab.out.rglob("*")):
            file.write_bytes(file.read_bytes().replace(bytes(lab.path), b"/data"))
        for each in (lab.inp, lab.out):
            shutil.copytree(each, target / job / each.name)


if __name__ == "__main__":
    for each in STEPS:
        keep(each, Path(sys.argv[1]))
