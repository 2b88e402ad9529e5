"""What newcomers get wrong first is answered in one line, and before a model loads where that can be known."""

import json
import sys

import pytest

import shardrun
from tests.services.engine import StandInEngine

TEXT_MODEL = ("--model", "hf:nobody/never-fetched")
IMAGE_MODEL = ("--model", "timm:never_loaded")


def one_line(run):
    assert run.error.count("\n") == 1, run.error
    return run.error


@pytest.mark.parametrize(
    ("names", "model", "words"),
    [
        (["t.csv", "sub/u.parquet"], TEXT_MODEL, "has 2 tables. Add --split 1000"),
        (
            ["a.MOV", "a.srt", "a.json"],
            IMAGE_MODEL,
            "has 1 video. Add --frames 1s to run the model on a frame from each second.",
        ),
        (["a.mkv"], TEXT_MODEL, "or --include '*.mkv' to run it on their sound"),
        (["a.pdf"], TEXT_MODEL, "has 1 PDF. Add --pages"),
        (["a.tar.gz", "b.zip"], IMAGE_MODEL, "has 2 archives. Add --pack 1000"),
    ],
)
def test_a_folder_that_needs_a_flag(lab, names, model, words):
    lab.inputs(names)
    assert words in one_line(lab.run(*model, code=2))
    assert not lab.out.exists()


@pytest.mark.parametrize(
    ("name", "model", "words"),
    [
        ("t.csv", TEXT_MODEL, "t.csv is a table. Add --split 1000"),
        ("t.xlsx", TEXT_MODEL, "t.xlsx is a table. Add --split 1000"),
        ("t.dta", TEXT_MODEL, "t.dta is a Stata file"),
        ("t.jsonl", ("--model", "llm:m", "--endpoint", "http://127.0.0.1:9/v1", "-o", "prompt={text}"), "Add --split"),
        ("a.mp4", IMAGE_MODEL, "is a video. Add --frames"),
        ("a.zip", IMAGE_MODEL, "is an archive. Add --pack"),
        ("list.txt", IMAGE_MODEL, "give it to --files"),
    ],
)
def test_one_file_that_needs_a_flag(lab, name, model, words):
    lab.inputs([name])
    assert words in one_line(lab.command(*model, f"in/{name}", "out", code=2))


@pytest.mark.torch
def test_what_a_model_may_take_whole_still_reaches_it(lab):
    lab.inputs(["t.csv", "a.mp4"])
    (lab.path / "model").mkdir()
    (lab.path / "model/config.json").write_text("{}")
    for words in (("in/a.mp4",), ("in/t.csv", "--include", "*")):
        assert "not a Transformers model" in lab.command("--model", "model", *words, "out", code=2).error


def test_a_job_that_has_taken_a_table_whole_goes_on(lab):
    lab.inputs(["t.csv"])
    with StandInEngine() as engine:
        words = ("--model", "llm:m", "--endpoint", engine.url, "-o", "prompt={text}", "in/t.csv", "out")
        lab.command(*words, "--include", "*")
        assert "1 of 1 item done" in lab.command(*words).stderr


def test_the_flag_is_named_once_the_models_file_types_are_known(lab):
    lab.inputs(["a.pdf", "notes.txt"])
    llm = ("--model", "llm:m", "--endpoint", "http://127.0.0.1:9/v1", "-o", "prompt=Describe.")
    assert "For PDFs, add --pages" in lab.run(*llm, code=2, env={"SHARDRUN_GPUS": None}).error
    lab.inputs([f"{at}.dcm" for at in range(9)])
    assert "--pages" not in lab.run(*llm, code=2, env={"SHARDRUN_GPUS": None}).error


@pytest.mark.parametrize(("tables", "code"), [(1, 1), (30, 2)])
def test_a_function_of_rows_that_was_given_whole_tables(lab, tables, code):
    lab.inputs({f"{at}.csv": "id,text\n1,a\n" for at in range(tables)})
    lab.handler("def work(row):\n    return row['text']")
    assert "For tables, add --split 1000" in lab.run(code=code).stderr
    assert "--split" not in lab.run("--split", 10).stderr


def test_a_missing_pdf_extra_is_named_before_the_model_loads(lab):
    lab.inputs(["a.pdf"])
    script = "import sys, shardrun.cli; sys.modules['pypdfium2'] = None; shardrun.cli.main()"
    run = lab.start_program(sys.executable, "-c", script, *IMAGE_MODEL, "--pages", "in", "out")
    assert "shardrun[pdf]" in run.wait(2).error


@pytest.mark.parametrize(
    ("kind", "architecture", "chats", "words"),
    [
        ("idefics3", "Idefics3ForConditionalGeneration", True, "Use --model llm:owner/name -o prompt="),
        ("blip", "BlipForConditionalGeneration", False, "from a handler, or use a chat model: --model llm:"),
    ],
)
def test_a_captioning_model_under_hf(tmp_path, kind, architecture, chats, words):
    import transformers

    from shardrun.models.hf.inputs import ModelFolder
    from shardrun.models.hf.tasks import choose

    (tmp_path / "preprocessor_config.json").write_text('{"size": 1}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "x"} if chats else {}))
    config = transformers.AutoConfig.for_model(kind, architectures=[architecture])
    for task in (None, "image-to-text"):
        with pytest.raises(shardrun.UsageError, match=words):
            choose(ModelFolder("hf:owner/name", tmp_path, False), config, task)


def test_a_list_or_a_table_in_memory_as_in(lab):
    import pandas

    for given, words in ((["a.jpg"], "not a list. For files, give their folder"), (pandas.DataFrame(), "shardrun.map")):
        with pytest.raises(shardrun.UsageError, match=words):
            shardrun.run(given, lab.out)
    assert "Give the files' folder as IN" in lab.command("a.jpg", "b.jpg", "c.jpg", "out", code=2).error


@pytest.mark.parametrize(
    ("script", "is_about_a_folder"),
    [
        ('cp "$0" "$1/result"', True),
        ('cd "$1" 2>/dev/null || { echo "$1 does not exist" >&2; exit 1; }', True),
        ("true", True),
        ("cat /not/there", False),
        ('mkdir "$1"; cat "$1/x"', False),
    ],
)
def test_a_program_that_expects_out_to_be_a_folder(lab, script, is_about_a_folder):
    lab.inputs(1)
    said = lab.run("--", "sh", "-c", script, "{in}", "{out}", code=1).stderr
    assert ("{out} does not exist beforehand" in said) == is_about_a_folder


def test_a_relative_import_in_a_handlers_file_and_its_advice_works(lab):
    lab.inputs(1)
    (lab.path / "pkg/sub").mkdir(parents=True)
    (lab.path / "pkg/__init__.py").touch()
    (lab.path / "pkg/sub/utils.py").write_text("X = 1")
    (lab.path / "pkg/sub/code.py").write_text("from .utils import X\ndef work(path):\n    return X")
    error = one_line(lab.run("--model", "pkg/sub/code.py:work", code=2))
    assert f"run --model pkg.sub.code:work in {lab.path}, or" in error
    lab.run("--model", "pkg.sub.code:work")
