"""No row is computed twice for one model, no result is stale, and repeated calls do not fill the disk."""

import argparse
import importlib
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import shardrun
from shardrun.config.loading import gather
from shardrun.mapping.cache import CACHE, RECENT
from shardrun.mapping.job_folder import JobFolder
from shardrun.mapping.joining import how_to_join
from tests.lab import until

FRAME = pd.DataFrame({"id": range(30), "text": [f"t{at}" for at in range(30)]})


def ask(engine, data, prompt="Mood of {text}?", **option):
    found = shardrun.map(data, model="llm:m", endpoint=engine.url, option={"prompt": prompt, **option}, debug=True)
    return [each["text"] for each in found]


def files():
    return {path: path.stat().st_size for path in Path(CACHE).rglob("*") if path.is_file()}


def test_any_sequence_of_frames_and_prompts_asks_for_each_row_once(engine):
    chance, answers = random.Random(1), {}
    for _ in range(25):
        prompt, frame = (
            chance.choice(["A {text}", "B {text}"]),
            FRAME.sample(chance.choice([3, 10, 30]), random_state=chance.randrange(4)),
        )
        frame["other"] = [object() for _ in frame.index]
        for text, found in zip(frame["text"], ask(engine, chance.choice([frame, frame["text"]]), prompt), strict=True):
            assert found.startswith(f"{prompt[0]} {text} #") and answers.setdefault((prompt, text), found) == found
    assert set(Counter(engine.prompts).values()) == {1} and len(engine.prompts) == len(answers)


def test_assigning_the_column_and_calling_again_writes_nothing(engine):
    frame = FRAME.copy()
    frame["mood"], before = ask(engine, frame), files()
    assert ask(engine, frame) == list(frame["mood"]) and files() == before and len(engine.prompts) == 30


def test_equal_rows_keep_an_answer_each(engine):
    first = ask(engine, ["a", "a", "b"])
    assert len(set(first)) == 3 and set(ask(engine, ["b", "a", "a", "a"])) > set(first) and len(engine.prompts) == 4


def test_a_higher_limit_keeps_the_answers_and_a_lower_one_does_not(engine):
    assert ask(engine, ["a"], max_tokens=10) == ask(engine, ["a"], max_tokens=20) != ask(engine, ["a"], max_tokens=5)


def test_a_name_that_fits_no_column_is_answered_with_all_of_them(engine):
    with pytest.raises(shardrun.UsageError, match=r"Did you mean 'text'\? The columns are: 'id', 'text'"):
        ask(engine, FRAME, "Mood of {txet}?")


def test_ever_new_shuffles_and_subsets_leave_few_jobs(engine):
    first = dict(zip(FRAME["text"], ask(engine, FRAME), strict=True))
    for seed in range(3 * RECENT):
        frame = FRAME.sample(30 if seed < RECENT else 5, random_state=seed)
        assert ask(engine, frame) == [first[text] for text in frame["text"]]
    assert len(list(Path(CACHE).glob("*/[!.]*"))) == RECENT + 1
    assert len(list(Path(CACHE).glob("*/*/.shardrun/table"))) == RECENT
    assert ask(engine, FRAME) == list(first.values()) and len(engine.prompts) == 30


def test_git_ignores_the_cache():
    subprocess.run(["git", "init", "-q"], check=True)
    shardrun.map(["a"], model=len, debug=True)
    assert files() and subprocess.check_output(["git", "status", "--porcelain"]) == b""


def test_an_edited_function_or_what_it_reads_gives_new_results():
    def result(source, **names):
        exec(source, names := names | {"__name__": "__main__"})
        return shardrun.map(["a b"], model=names["f"], debug=True)[0]

    assert [result(f"def f(text): return text * {times}") for times in (1, 2, 1)] == ["a b", "a ba b", "a b"]
    assert [result("def f(text): return text + end", end=end) for end in "xy"] == ["a bx", "a by"]
    wrappers = [textwrap.TextWrapper(width) for width in (1, 9)]  # a job knows these only by their class
    assert [result("def f(text): return lib.wrap(text)", lib=each) for each in wrappers] == [["a", "b"], ["a b"]]


def test_a_dict_in_another_order_gives_new_results():
    def first(labels):
        return shardrun.map([0], model=lambda at: list(labels)[at], debug=True)

    assert (first({"good": 1, "bad": 0}), first({"bad": 0, "good": 1})) == (["good"], ["bad"])


def test_an_argument_that_the_function_does_not_read_costs_nothing():
    def draw(args):
        return shardrun.map([0], model=lambda _: os.urandom(args.size).hex(), debug=True)

    assert draw(argparse.Namespace(size=8)) == draw(argparse.Namespace(size=8, unread=1))


def test_a_function_from_before_a_reload_leaves_no_result_for_its_successor(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("reloaded.py").write_text("def f(n): return 'old'")
    old = (module := importlib.import_module("reloaded")).f
    Path("reloaded.py").write_text("def f(n): return 'newer'")
    importlib.reload(module)
    assert [shardrun.map([0], model=each, debug=True)[0] for each in (old, module.f)] == ["old", "newer"]


HANDLER = """
def work(n):
    note(n)
    if n == 15:
        hold()
    return 2 * n
"""


def start(lab, rows, **options):
    call = f"rows = {rows}; assert shardrun.map(rows, model='handler.py:work', **{options}) == [2 * n for n in rows]"
    return lab.start_python("-c", f"import shardrun; {call}")


def test_calls_at_once_share_a_job_wait_for_common_rows_or_go_their_ways(lab):
    lab.handler(HANDLER)
    first = start(lab, "range(100)")
    until(lambda: "15" in lab.notes())
    same, overlapping = start(lab, "range(100)"), start(lab, "range(120, 0, -1)")
    start(lab, "range(200, 210)").wait()
    until(lambda: "Waiting for another call" in overlapping.stderr)
    lab.open_gate()
    for run in (first, same, overlapping):
        run.wait()
    assert sorted(map(int, lab.notes())) == [*range(121), *range(200, 210)]


def test_two_interrupted_calls_take_each_others_unpublished_rows(lab):
    lab.handler("def work(n):\n    note(n)\n    hold(f'go{n // 10}')\n    return 2 * n")
    for tens, size in enumerate((50, 51, 50, 51)):
        lab.open_gate(f"go{tens}")
        run = start(lab, f"range({size})", split=100)
        until(lambda: str(10 * tens + 10) in lab.notes())  # noqa: B023
        run.signal(signal.SIGINT)
        assert "KeyboardInterrupt" in run.wait(None).stderr
    assert {int(n) for n, count in lab.counts().items() if count > 1} <= {10, 20, 30}


def test_the_command_that_it_shows_joins_the_job(lab):
    lab.handler(HANDLER)
    call = start(lab, "range(400)", workers_per_gpu=1)
    command = until(lambda: re.search(r"can join with: (.*)\n", call.stderr))[1]
    until(lambda: "15" in lab.notes())
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    joiner = lab.start_program("sh", "-c", f"cd /; {command}", env={"SHARDRUN_MODEL": None, "PATH": path})
    until(lambda: len(lab.notes()) > 300)
    lab.open_gate()
    call.wait(), joiner.wait()
    assert "This runner made" in joiner.stderr and sorted(map(int, lab.notes())) == list(range(400))


@pytest.mark.parametrize(
    "options", [{"model": len}, {"option": {"api_key": "secret-1"}}, {"option": {"labels": ["a", "b"]}}]
)
def test_no_command_is_shown_that_would_be_wrong_or_tell_a_secret(options):
    Path("table").touch()
    said = how_to_join(gather({"model": "work.py:f"} | options)[0], JobFolder("out", Path("table")))
    assert "by making the same call there" in said and "secret" not in said
