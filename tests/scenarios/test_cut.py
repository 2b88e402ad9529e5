"""`--cut`: the user's function gives the parts, for any model."""

import numpy as np
import pytest
from PIL import Image

import shardrun
from benchmarks.media import grey_frames, write_video
from tests.models.conftest import tiny_resnet  # noqa: F401
from tests.models.vision_files import picture
from tests.scenarios.own_parts import CUT, WORDS, computed, lines
from tests.services.engine import StandInEngine


@pytest.fixture(autouse=True)
def _words(lab):
    lab.handler(WORDS)
    lab.inputs({"a.fasta": "one two", "b.fasta": ""})


def test_a_function_gets_each_part_and_the_file_that_holds_both_runs_once(lab):
    lab.handler('note("imported")\n' + WORDS)
    lab.run(*CUT)
    assert lines(lab, "a.fasta.jsonl") == [{"part": 0, "at": 0, "result": "ONE"}, {"part": 1, "at": 1, "result": "TWO"}]
    assert lab.collected()[-1] == {"item": "b.fasta", "part": None, "result": None}
    assert computed(lab) == ["imported", "one", "two"]


def test_an_edit_of_the_cutter_is_a_change_of_the_model(lab):
    (lab.path / "cuts.py").write_text("def cut(item):\n    yield {}, 'first'\n")
    lab.run("--cut", "cuts.py:cut")
    (lab.path / "cuts.py").write_text("def cut(item):\n    yield {}, 'second'\n")
    assert "another cuts.py" in lab.run("--cut", "cuts.py:cut", code=2).error
    assert "--cut, and this run has no --cut" in lab.run(code=2).error
    lab.run("--cut", "cuts.py:cut", "--recompute")
    assert lines(lab, "a.fasta.jsonl") == [{"part": 0, "result": "SECOND"}]


def test_an_engine_gets_the_parts_of_files_that_it_would_not_take_whole(lab):
    with StandInEngine() as engine:
        lab.run(*CUT, "--model", "llm:m", "--endpoint", engine.url, "-o", "prompt=Say {text}")
    assert [line["result"]["text"] for line in lines(lab, "a.fasta.jsonl")] == ["re: Say one", "re: Say two"]


@pytest.mark.torch
def test_a_built_in_model_gives_a_crop_the_result_of_that_crop_as_a_file(lab, tiny_resnet):
    (lab.path / "cuts.py").write_text(
        "import shardrun\ndef left(item):\n"
        "    yield {'name': item.name}, shardrun.read_image(item).crop((0, 0, 40, 50))"
    )
    for folder in ("photos", "crops"):
        (lab.path / folder).mkdir()
    Image.open(picture(lab.path / "photos/a.png", 60, 90).path).crop((0, 0, 40, 50)).save(lab.path / "crops/a.png")
    model = ("--model", f"timm:{tiny_resnet}", "--task", "embed")
    lab.command("crops", "whole", *model)
    lab.command("photos", "out", *model, "--cut", "cuts.py:left", "--suffix", ".npy")
    np.testing.assert_allclose(*map(np.load, (lab.out / "a.png/000000.npy", lab.path / "whole/a.png.npy")), atol=1e-5)
    (lab.path / "photos/a.png").rename(lab.path / "photos/b.png")  # the user's code may go by the name
    lab.command("photos", "out", *model, "--cut", "cuts.py:left", "--suffix", ".npy")
    assert lines(lab, "b.png.jsonl")[0]["name"] == "b.png"


def test_it_follows_frames_and_the_files_of_a_table(lab):
    write_video(lab.inp / "v.mp4", grey_frames(2), 10)
    lab.handler("""
        def halves(item):
            for side in "lr":
                yield {"side": side}, f"{item.row and item.row['id']} {item.part['frame']} {side}"

        def work(path):
            return path.read_bytes()
    """)
    options = ("--frames", "all", "--cut", "handler.py:halves", "--suffix", ".bin")
    lab.run(*options)
    assert (lab.out / "v.mp4/000001/000000.bin").read_text() == "None 1 l"
    lab.inputs({"t.csv": "id,file\nx,v.mp4\ny,v.mp4\n"})
    lab.command("in/t.csv", "rows", *options, "--split", 5, "--from", "file")
    assert (lab.path / "rows/t.csv/000001/000000/000001.bin").read_text() == "y 0 r"


def test_in_python_the_functions_are_given_themselves(lab, monkeypatch):
    def letters(item):
        yield from (({}, letter) for letter in item.name)

    def join(item, parts, path):
        path.write_text("".join(result for _, result in parts))

    monkeypatch.setenv("SHARDRUN_GPUS", "none")
    shardrun.run(lab.inp, lab.out, model=lambda path: 2 * path.read_text(), cut=letters, join=join, suffix=".x")
    assert (lab.out / "a.fasta.x").read_text() == "aa..ffaassttaa"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cut", "handler.py"], "--cut handler.py needs the name of a function"),
        (["--cut", "words"], "--cut words must name a function, as FILE.py:NAME"),
        (["--cut", "handler.py:word"], "Did you mean 'words'?"),
        (["--cut", "handler.py:listing"], "--cut needs a function of (item), and listing is none"),
        (["--cut", "handler.py:listing", "--split", 2], "--cut needs a function of (item)"),
        ([*CUT, "--join", "handler.py:words"], "--join needs a function of (item, parts, path)"),
        (["--join", "handler.py:listing"], "--join is for parts"),
        ([*CUT, "--pack", 2, "--suffix", ".png"], "With --pack, --suffix can be .jsonl or .parquet"),
        ([*CUT, "--split", 2, "--from", "a", "--suffix", ".md"], "so it does not go with a table"),
        ([*CUT, "--split", 2, "--keep", "a"], "--keep is for tables, and needs --from COLUMN"),
        ([*CUT, "--placeholder", "empty"], "--cut does not go with --placeholder empty"),
        (["--pages", "--suffix", ".srt"], "--pages gives parts that have no times"),
        ([*CUT, "--", "cp", "{in_dir}", "{out_dir}"], "--cut does not go with a command with {in_dir}"),
    ],
)
def test_a_mistake_is_refused_before_any_part_runs(lab, options, message):
    assert message in lab.run(*options, code=2).error
    assert computed(lab) == lab.outputs() == []
