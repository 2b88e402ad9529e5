"""In a notebook, the code in memory may be older than its file. A result must belong to the code that made it."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import shardrun

MODEL = """
from words import word
def f(n): return word()
def make(): return lambda n: {0!r}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    save("old")
    yield
    for name in ("words", "speaker", "folder", "folder.words"):
        sys.modules.pop(name, None)


def save(word):
    Path("words.py").write_text(f"def word(): return {word!r}")
    Path("speaker.py").write_text(MODEL.format(word))


def answer(model, **options):
    return shardrun.map([0], model=model, out="out", recompute=True, **{"debug": True} | options)[0]


@pytest.mark.parametrize("given", ["speaker.py:f", "speaker:f", None])
def test_debug_runs_a_helper_as_it_is_now_and_leaves_the_callers_modules(given):
    speaker = importlib.import_module("speaker")
    assert answer(given or speaker.f) == "old"
    words = sys.modules["words"]
    Path("words.py").write_text("def word(): return 'new'")
    assert answer(given or speaker.f) == "new"
    assert importlib.reload(words).word() == "new"


def test_debug_runs_a_module_in_a_plain_folder_as_it_is_now():
    Path("folder").mkdir()
    Path("speaker.py").write_text("from folder import words\ndef f(n): return words.WORD")
    for word in ("old", "new"):
        Path("folder/words.py").write_text(f"WORD = {word!r}")
        assert answer("speaker.py:f") == word


def test_debug_keeps_a_module_that_was_not_edited(monkeypatch):
    speaker = importlib.import_module("speaker")
    monkeypatch.setattr("psutil.Process.create_time", lambda _: os.path.getctime("speaker.py") + 1)
    monkeypatch.setattr(speaker, "word", lambda: "patched")
    assert answer(speaker.f) == "patched"


@pytest.mark.parametrize("debug", [True, False])
def test_a_function_from_before_a_reload_leaves_no_result_for_its_successor(debug):
    Path("words.py").write_text("def word(n): return 'old'")
    old = (words := importlib.import_module("words")).word
    Path("words.py").write_text("def word(n): return 'new'")
    importlib.reload(words)
    assert [answer(each, debug=debug) for each in (old, words.word)] == ["old", "new"]


def test_a_closure_from_before_an_edit_leaves_no_result_for_its_successor():
    speaker = importlib.import_module("speaker")
    save("new")
    assert answer(speaker.make()) == "old"
    assert answer(importlib.reload(speaker).make()) == "new"
