"""What `redo` and `collect` must leave alone."""

import os
import time

import pytest

import shardrun
from shardrun.errors import UsageError
from shardrun.inputs.root import open_root
from shardrun.job.kind import Job
from shardrun.job.ops.overwrite_guard import refuse_if_taken
from shardrun.job.ops.reset import Reset
from shardrun.storage import open_output
from tests.runner.threads import run  # noqa: F401


class Pictures(shardrun.Handler):
    include = ("*.png",)

    def predict(self, batch):
        return [1] * len(batch)


@pytest.mark.parametrize(
    ("options", "own_file", "older"),
    [
        ({}, "sub.json", ["a.png.json", "sub/b.png.json"]),
        ({"folders": 1}, "a.png.json", ["sub.json"]),
        ({"folders": 2, "drop_extension": True}, "sub.json", ["sub/deep.json"]),
        ({"folders": 1, "pack": 5}, "sub.json", ["pack-00000"]),
    ],
)
def test_a_file_of_the_users_is_not_an_output_of_its_namesake_in_in(lab, run, options, own_file, older):
    lab.inputs(["a.png", "sub/b.png", "sub/deep/c.txt"])
    run(Pictures, **options)
    (lab.out / own_file).write_text("{}")
    for path in lab.inp.rglob("*"):
        os.utime(path, (time.time() + 60,) * 2)
    assert Reset(open_output(str(lab.out))).older_than_inputs(open_root(str(lab.inp))) == older


@pytest.mark.parametrize("pack", [None, 5])
def test_no_file_in_a_folder_that_is_an_input_is_replaced(lab, run, pack):
    lab.inputs(["clip/labels.csv"])
    run(Pictures, folders=1, pack=pack)
    with pytest.raises(UsageError, match="in the job's input"):
        refuse_if_taken(lab.inp / "clip/labels.csv", Job.open(open_output(str(lab.out))))


def test_a_piece_that_is_only_begun_takes_no_file_of_its_name_with_it(lab, run):
    class Words(shardrun.PartsHandler):
        def parts(self, item):
            yield {}, "word"

        def predict(self, batch):
            return [1] * len(batch)

    lab.inputs(["a.txt"])
    run(Words)
    (lab.out / "a.txt.jsonl").rename(lab.out / ".a.txt.checkpoint1")
    (lab.out / "a.txt").write_text("the user's copy")
    reset = Reset(open_output(str(lab.out)))
    reset.remove(list(reset.outputs()))
    assert lab.files() == ["a.txt"]
