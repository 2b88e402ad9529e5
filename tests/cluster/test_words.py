"""What is typed at submit time reaches a task unchanged."""

import os
import subprocess
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardrun.cli import options
from shardrun.cli.run import run
from shardrun.cluster import arguments
from shardrun.cluster.resources import Resources
from shardrun.cluster.shell import Words, quote
from shardrun.config.loading import gather
from shardrun.config.settings import OPTIONS, Settings
from shardrun.errors import UsageError

words = st.one_of(st.text(st.characters(codec="utf-8", min_codepoint=1)), st.binary().map(os.fsdecode))


@settings(max_examples=30, deadline=None)
@given(st.lists(words.filter(lambda word: "\0" not in word), min_size=1, max_size=20))
@example(["", "~", "a b", "$HOME `id` $(id)", 'it\'s "so"', "\n#$ -l x\n", "\\n\n\\", "\x01f", "*", "!!", "\udcff1"])
def test_bash_reads_back_any_word_from_one_line(some):
    line = "printf '%s\\0' " + " ".join(map(quote, some))
    assert len(line.splitlines()) == 1
    printed = subprocess.run(["/bin/bash"], input=os.fsencode(line), capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, some))


@pytest.mark.parametrize(
    "word",
    [
        "sftp://ada:hunter2@host/in",
        "--option=weights=https://host/w.pt?sig=hunter2",
        "--option=api_key=hunter2",
        "export HF_TOKEN=hunter2",
        'option = {"login" = {"password" = "hunter2"}}',
        "Authorization: Bearer hunter2",
        "--serve=vllm --hf-token hunter2",
    ],
)
def test_a_word_with_a_secret_travels_in_the_environment(word):
    written = Words()
    line = f"printf %s {written(word)}"
    assert "hunter2" not in line
    assert subprocess.run(["/bin/bash", "-c", line], env=written.secrets, capture_output=True).stdout.decode() == word


def test_a_flags_secret_value_does_too_and_a_directive_cannot_hold_one():
    written = Words()
    assert "hunter2" not in written("--", "curl", "--token", "hunter2", "-u", "ada:hunter2")
    assert list(written.secrets.values()) == ["hunter2", "ada:hunter2"]
    with pytest.raises(UsageError, match="secret in the script"):
        Resources.read({"array": "1", "directive": ("--export=ALL,HF_TOKEN=hunter2",)})


@pytest.mark.parametrize("word", ["s3://bucket/in", "--option=max_tokens=5", "/data/secret/in", "--keep=key"])
def test_an_ordinary_word_stays_in_the_script(word):
    assert Words()(word) == word


APART = ("follow", "debug", "recompute")
SWITCHES = {name: True for name, option in OPTIONS.items() if not option.metavar and name not in APART}
CASES = [
    {},
    SWITCHES,
    {"follow": True, "debug": True, "suffix": "", "gpu_memory": 0.4, "batch_size": "auto", "retries": 0},
    {"model": "-odd name.py:f", "task": "embed", "include": ["*.a", "-b"], "exclude": ["x y"], "strip": "--"},
    {"files": "list", "limit": 3, "pack": 5, "gpus": [0, 2], "workers_per_gpu": 2, "gpu_memory": "1234.567MB"},
    {"split": 9, "keep": ["id", "a=b"], "delimiter": "\t", "encoding": "latin-1", "header": 0, "batch_size": 4},
    {"folders": 2, "loaders": 3, "stale_after": "1.5s", "timeout": 0.001, "max_time": "30d", "expect": ["*.gz"]},
    {"serve": "vllm --chat-template 'a b'", "gpus_per_worker": 2, "concurrency": 9},
    {"frames": "250ms", "split": 2, "from_": "a file", "produces": "runs/{stem}.*"},
    {"frames": "all", "recompute": True, "reuse": ["first run", "s3://bucket/second"]},
    {"pages": True, "dpi": 72, "cut": "my cuts.py:boxes", "join": "tools.tiles:stitch"},
    {"endpoint": "http://127.0.0.1:8000/v1"},
    {"split": 9, "sheet": "Q1 2024", "on_end": "echo \"$SHARDRUN_EXIT\" | mail -s 'done' ada"},
    {"sample": 50, "price": (0.00001, 0.6), "budget": 12.5, "rate": "500/min"},
    {"budget": "1.5M", "rate": "0.5/s"},
    {"placeholder": "empty", "option": {"n": 5, "x": 1e-9, "on": True, "text": "a = 'b'\n", "zeros": "007"}},
    {"option": {"n": "5", "on": "true", "mean": [0.5, 1], "map": {"a b": ["é\x7f\0😀"]}, "a-b": 1, "x": float("inf")}},
]


@pytest.mark.parametrize("case", CASES)
def test_a_task_reads_the_settings_that_submit_had(case, tmp_path):
    before, _ = gather(case, {})
    (file := tmp_path / "options.toml").write_text(arguments.toml_options(before))
    with run.make_context("run", [f"--config={file}", *arguments.flags(before), "in", "out"]) as context:
        after, _ = gather(options.given({name: context.params[name] for name in (*OPTIONS, "config")}), {})
    assert replace(after, option={}) == replace(before, option={})
    assert repr(sorted(after.option.items())) == repr(sorted(before.option.items()))


def test_those_cases_cover_every_option():
    assert set().union(*CASES) == set(OPTIONS)


def test_a_command_displaces_a_model_from_the_environment():
    assert list(arguments.flags(Settings(command=("cat",), model="timm:resnet18"))) == []
