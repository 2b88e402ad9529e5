import hashlib
import linecache
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from shardrun.config.settings import Settings
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.fingerprint import fingerprint
from shardrun.models.spec import parse_model
from shardrun.runner.run_manifest import before_loading


def closure(value):
    return lambda path: value


def bound(value):
    return partial(print, value)


def facts(model):
    return fingerprint(parse_model(model, None, {}), model)


@pytest.mark.parametrize("make", [closure, bound])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["cat"], ["dog"]),
        ({"size": 1}, {"size": 2}),
        ({"a", "b"}, {"a", "c"}),
        ((Path("a"),), (Path("b"),)),
        ({(1, 2): 1, "a": 1}, {(1, 3): 1, "a": 1}),
        (np.zeros(2000), np.eye(1, 2000, 1000)[0]),
        (np.float32(0.5), np.float32(0.9)),
    ],
)
def test_the_values_that_a_model_was_made_with_tell_it_from_another(make, one, other):
    assert facts(make(one)) == facts(make(one)) != facts(make(other))


def test_a_secret_among_them_is_not_shown():
    assert "hunter2" not in str(facts(closure({"api_key": "hunter2"})))


def test_a_job_goes_on_whichever_words_its_release_took_for_secrets():
    """The released one showed this header, and hid the word that follows an Authorization header."""

    def now(key, last="plain"):
        words = ["cat", f"X-Api-Key: {key}", "Authorization: a", last]
        return before_loading(Settings(), parse_model(None, None, {}, words), "in", None)

    def hidden(word):
        return {"text": "***", "content": hashlib.pbkdf2_hmac("sha256", word.encode(), b"shardrun", 100_000).hex()}

    words = [{"text": "cat"}, {"text": "X-Api-Key: hunter2"}, hidden("Authorization: a"), hidden("plain")]
    before = Manifest({}, {f"word {at}": fact for at, fact in enumerate(words)})
    assert "hunter2" not in before.title + before.encode().decode()
    assert not before.differences(now("hunter2"))
    assert "another value of word 1" in before.differences(now("hunter3"))[0]
    assert before.differences(now("hunter2", "other"))


def test_a_file_counts_by_its_content_even_after_a_flag_like_a_secrets(tmp_path):
    def now(content):
        (file := tmp_path / "answers").write_text(content)
        return before_loading(Settings(), parse_model(None, None, {}, ["cat", "--key", str(file)]), "in", None)

    assert now("one").differences(now("two"))


@pytest.mark.parametrize("option", [{"fast_paths": False}, {"precision": "auto"}, {"precision": "FP32"}])
def test_fast_paths_may_differ_between_machines_but_a_handlers_option_of_that_name_may_not(option):
    for model, is_free in (("timm:resnet18", True), ("json:dumps", False)):
        plain, off = (fingerprint(parse_model(model, None, options)) for options in ({}, option))
        assert (plain == off) == is_free


@pytest.mark.parametrize(("recorded", "stated", "goes_on"), [
    (None, "fp32", True), ("fp32", None, True), ("fp32", "fp32", True), ("fp32", "auto", True), ("fp16", "fp16", True),
    ("fp32", "fp16", False), ("fp16", None, False), (None, "bf16", False),
])  # fmt: skip
def test_a_job_that_recorded_float32_goes_on_under_auto(recorded, stated, goes_on):
    def manifest(precision, before=None):
        spec = parse_model("timm:resnet18", None, {"precision": precision} if precision else {})
        return before_loading(Settings(), spec, "in", before)

    before = manifest(None)
    before.model.update({"-o precision": {"text": recorded}} if recorded else {})
    now = manifest(stated, before)
    assert (not before.differences(now), before.model == now.model) == (goes_on, goes_on)


def frame(number):
    return pytest.importorskip("pandas").DataFrame({"name": ["a", f"b{number}"], "size": [1, 2]})


def network(number):
    torch = pytest.importorskip("torch")
    torch.manual_seed(number)
    return torch.nn.Linear(2, 2).bfloat16()


def forest(number):
    kind = pytest.importorskip("sklearn.ensemble").RandomForestClassifier
    return kind(2, random_state=0, bootstrap=False).fit([[0], [number]], [0, 1])


@pytest.mark.parametrize("make", [closure, bound])
@pytest.mark.parametrize("value", [frame, network, forest])
def test_tables_networks_and_fitted_estimators_count_by_their_content(make, value):
    assert facts(make(value(1))) == facts(make(value(1))) != facts(make(value(2)))


def test_a_function_without_source_counts_by_its_bytecode_and_hides_a_global_secret():
    def typed(text):
        exec(f"API_KEY = 'hunter22'\ndef f(path):\n{text}", names := {"__name__": "__main__"})
        return Manifest({}, facts(names["f"]))

    one = typed(" return API_KEY, 1")
    assert "hunter22" not in one.encode().decode()
    assert one.id == typed(" # why\n return (API_KEY, 1)").id != typed(" return API_KEY, 2").id


def in_a_notebook(cell):
    """Run a cell as Jupyter does, and return its names."""
    linecache.cache["<cell>"] = (0, None, cell.splitlines(keepends=True), "<cell>")
    exec(compile(cell, "<cell>", "exec"), names := {"__name__": "__main__"})
    return names


def manifest_of(names):
    return Manifest({}, fingerprint(parse_model(print, None, {}), names["f"]))


CLASS = "class C{}:\n {}\nX = C()"
EDITS = [
    ("X = 'Describe {}'.format", "Describe", "Name"),
    ("X = {'a': 1}.get", "1", "2"),
    ("import re; X = re.compile('a+').findall", "a+", "b+"),
    ("import string; X = string.Template('Describe $x')", "Describe", "Name"),
    ("import operator; X = operator.itemgetter('title')", "title", "body"),
    ("import collections; X = collections.deque([1])", "1", "2"),
    ("import types; X = types.MappingProxyType({'a': 1})", "1", "2"),
    ("import numpy; X = numpy.sin", "sin", "cos"),
    ("class C: __slots__ = ('size',)\nX = C(); X.size = 1", "1", "2"),
    ("import functools\n" + CLASS.format("", "@functools.cached_property\n def net(self): return 1"), "1", "2"),
    ("import pydantic as p\nclass X(p.BaseModel):\n name: str = p.Field(description='Who')", "Who", "What"),
    ("import argparse\nA = argparse.Namespace(low=1)\ndef g(a): return a.low\nX = [A, g]", "1", "2"),
    ("import argparse\nA = argparse.Namespace(low=1)\ndef X(): return dict(**vars(A))", "1", "2"),
    ("import argparse\nA = argparse.Namespace(low=1)\ndef X(): return getattr(A, 'low')", "1", "2"),
    ("A = {'a': 'cat'}\ndef X(key):\n if key not in A:\n  A[key] = 'other'\n return A[key]", "cat", "dog"),
    ("A = {'heat': 1}\ndef X(text):\n A['prompt'] = text\n return dict(**A)", "1", "2"),
    ("A = ['Be brief']\ndef X(text):\n A.append(text)\n return A", "brief", "kind"),
    ("A = 0.1\ndef X():\n global A\n if A is None:\n  A = 0.5\n return A", "1", "2"),
    ("import torch; X = torch.nn.Sequential(torch.nn.ReLU())", "ReLU", "Tanh"),
    ("import torch\n" + CLASS.format("(torch.nn.Module)", "pass") + "; X.threshold = 1", "1", "2"),
    ("import torchvision.transforms as t; X = t.Compose([t.Resize(224), t.Normalize(0, 1)])", "224", "256"),
    ("import sklearn.neighbors as n; X = n.KNeighborsClassifier(1).fit([[0], [5]], [0, 1])", "5", "6"),
]


@pytest.mark.parametrize(("cell", "old", "new"), EDITS)
def test_an_edit_of_what_a_notebooks_function_reads_is_noticed(cell, old, new):
    pytest.importorskip(cell.split()[1].strip(";") if cell.startswith("import") else "json")
    cell += "\ndef f(path): return X"
    one, again, other = (manifest_of(in_a_notebook(each)) for each in (cell, cell, cell.replace(old, new)))
    assert (bool(one.differences(again)), bool(one.differences(other))) == (False, True)


def test_trying_a_function_out_does_not_make_it_another_model():
    names = in_a_notebook("""
import collections, functools, logging
calls, seen, counts, CACHE, MODEL, log = 0, [], collections.Counter(), {}, None, logging.Logger("mine")
class Net: pass
def load():
    global MODEL
    if MODEL is None:
        MODEL = Net()
@functools.cache
def slow(path): return len(path)
def f(path):
    global calls
    load()
    calls += 1
    log.info("%d calls", calls)
    seen.append(path)
    counts[path] += 1
    if path not in CACHE:
        CACHE[path] = slow(path)
    return CACHE[path], MODEL
""")
    before = manifest_of(names)
    names["f"]("a")
    names["log"].setLevel("DEBUG")
    assert manifest_of(names) == before


def test_a_globals_text_is_never_stored_but_its_name_and_numbers_are_told():
    cell = "PW, LOGIN, LOW = 'hunter2', ('me', 'hunter2'), 0.2\ndef f(path): return PW, LOGIN, LOW"
    one, other = (manifest_of(in_a_notebook(each)) for each in (cell, cell.replace("2", "3")))
    assert b"hunter" not in one.encode()
    told = "\n".join(one.differences(other))
    assert "another value of variable PW" in told
    assert "LOW=0.2, and this run has LOW=0.3" in told


def test_weights_that_a_global_names_count_by_content_and_not_by_place(tmp_path):
    def now(name, content):
        (tmp_path / name).write_text(content)
        return manifest_of(in_a_notebook(f"WEIGHTS = {str(tmp_path / name)!r}\ndef f(path): return WEIGHTS"))

    first = now("best.pt", "one")
    assert not first.differences(now("copy.pt", "one"))
    assert first.differences(now("best.pt", "two"))


def test_a_partial_of_an_earlier_format_goes_on_whatever_its_arguments():
    function = in_a_notebook("def f(path, low, net): pass")["f"]
    recorded = {"model": "f", "-o low": "null", "-o net": '"<object>"'}
    before = Manifest({}, {label: {"text": text} for label, text in recorded.items()}, format=2)
    assert not before.differences(Manifest({}, facts(partial(function, low=None, net=object()))))
    assert before.differences(Manifest({}, facts(partial(function, low=1, net=object()))))
