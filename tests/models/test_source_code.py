"""What counts as a change in the user's code, in the folders that it reads and in the weights that are served."""

import ast
import linecache
import os
import random
import shutil
import subprocess
import sys
from argparse import Namespace
from functools import partial
from importlib.util import spec_from_file_location
from pathlib import Path

import pytest

from shardrun.models import fingerprint as module
from shardrun.models.fingerprint import SERVED, fingerprint
from shardrun.models.source_code import digest_of
from shardrun.models.spec import parse_model
from tests.lab import ROOT

SAMPLE = """
import a.b as c
@c(1, *d, e=None)
async def f(x, /, y=0, *, z: int = 0x10):
    "A prompt."
    return f"{x!r:>{y}} é{z:.2f}" u"", {**x, 1: b""}, [i async for i in x if i], ..., 1e3, x[1:]
class K: pass
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def facts(model="job/h.py:f", command=(), **options):
    return fingerprint(parse_model(model, None, options, command), source="data/in", out="made/out")


def code(*arguments, **more):
    return {label[5:]: fact["content"] for label, fact in facts(*arguments, **more).items() if label[:5] == "code "}


def test_the_digest_is_the_same_in_every_python():
    assert digest_of(ast.parse(SAMPLE)) == "e6bb789ff60fa255b989d5b4a65a987e"


@pytest.mark.parametrize("seed", range(10))
def test_layout_and_comments_never_count_and_any_constant_does(seed):
    chance = random.Random(seed)
    text = chance.choice(sorted((ROOT / "shardrun/job/protocol").glob("[a-z]*.py"))).read_text()
    write({"job/h.py": text})
    before = code()
    statements = [ast.unparse(node) for node in ast.parse(text).body]
    write({"job/h.py": "".join(each + chance.choice(["\n", "  # why\n", "\n\n# how\n\n"]) for each in statements)})
    assert code() == before
    tree = ast.parse(text)
    chance.choice([node for node in ast.walk(tree) if isinstance(node, ast.Constant)]).value = "another"
    write({"job/h.py": ast.unparse(tree)})
    assert code() != before


def test_values_that_are_equal_or_empty_are_still_told_apart():
    texts = [
        "x=0",
        "x=False",
        "x=0.0",
        "x=None",
        "x=''",
        "x=b''",
        "x=[]",
        "x=()",
        "x[1:]",
        "x[:1]",
        "f(a)(b)",
        "f(a,b)",
    ]
    assert len({digest_of(ast.parse(text)) for text in texts}) == len(texts)


def test_the_users_own_imports_are_followed_and_their_place_does_not_count():
    write({
        "job/h.py": "import json, numpy, shardrun, missing\ndef f(path):\n    from pkg import a\n    import space.c",
        "job/pkg/__init__.py": "", "job/pkg/a.py": "from .sub.b import x", "job/pkg/sub/b.py": "from .. import a, d",
        "job/pkg/d.py": "not ( Python", "job/space/c.py": "raise SystemExit", "job/unused.py": "",
    })  # fmt: skip
    before = code()
    assert set(before) == {"h.py", "pkg/__init__.py", "pkg/a.py", "pkg/sub/b.py", "pkg/d.py", "space/c.py"}
    shutil.move("job", "moved")
    write({"moved/pkg/d.py": "not ( Python either", "moved/unused.py": "x = 1"})
    assert [name for name, digest in code("moved/h.py:f").items() if digest != before[name]] == ["pkg/d.py"]
    os.chdir("moved")
    assert set(code("pkg.a:f")) == set(before) - {"h.py", "space/c.py"}


@pytest.mark.parametrize(
    "lines",
    [
        "sys.path.append('lib')",
        "sys.path.insert(0, os.path.join(os.path.dirname(__file__), '..', 'lib'))",
        "from pathlib import Path\nROOT = Path(__file__).resolve().parents[1]\nsys.path += [str(ROOT / 'lib')]",
        "import os.path as osp\nsys.path = [osp.abspath(osp.dirname(__file__) + '/../lib')] + sys.path",
        "from os.path import dirname\nsys.path[:0] = [f'{dirname(dirname(__file__))}/lib']",
        "def load():\n  at: str = os.environ['LIB']\n  if at not in sys.path: sys.path.extend([at])",
        "old = list(sys.path)\nsys.path.insert(0, 'lib')\nsys.path = old",
        "import set_paths",
    ],
)
@pytest.mark.parametrize("statement", ["import net", "importlib.import_module('net')"])
def test_a_module_counts_when_the_code_adds_its_folder_to_the_search_path(lines, statement, monkeypatch):
    monkeypatch.setenv("LIB", "lib")
    write({"job/h.py": f"import os, sys\n{lines}\n{statement}", "lib/net.py": "import layers", "lib/layers.py": ""})
    write({"job/set_paths.py": "import sys\nsys.path.append('lib')"})
    search_path = list(sys.path)
    assert set(code()) - {"set_paths.py"} == {"h.py", "net.py", "layers.py"}
    assert code(command=["cat", "job/h.py"]) == code()
    assert sys.path == search_path


@pytest.mark.parametrize("edited", ["job/utils.py", "lib/utils.py"])
def test_both_modules_of_a_name_count_where_the_order_of_lines_decides_between_them(edited):
    write({"job/h.py": "import sys, utils\nsys.path.insert(0, 'lib')", "job/utils.py": "a", "lib/utils.py": "b"})
    before = code()
    write({edited: "c"})
    assert code() != before


@pytest.mark.parametrize(
    ("lines", "counts"),
    [
        ("net = torch.load('job/best.pt') * 2", True),
        ("def f(path, weights='job/best.pt'): pass", True),
        ("HERE = Path(__file__).parent\nYOLO(HERE / 'best.pt')", True),
        ("NAME = 'best'\nopen(os.path.join(os.path.dirname(__file__), f'{NAME}.pt'), 'rb')", True),
        ("load(settings.get('weights', 'job/best.pt'))", True),
        ("AT = 'job/best.pt'\ntorch.save(net, f=AT)", False),
        ("Path('job/best.pt').write_bytes(data)", False),
        ("open('job/best.pt', 'ab')", False),
        ("load('job/cache.pt')", False),
        ("A = B\nB = A\nload(A + '/best.pt')", False),
    ],
)
def test_weights_that_the_code_names_count_unless_it_writes_them(lines, counts):
    def now(text):
        write({"job/h.py": f"import os\nfrom pathlib import Path\n{lines}", "job/best.pt": text, "job/cache.pt": text})
        return facts(), facts(command=["cat", "job/h.py"])

    assert [one != other for one, other in zip(now("one"), now("two"), strict=True)] == [counts, counts]


def test_working_out_a_path_runs_nothing_else():
    lines = ["A = os.mkdir('a')", "sys.path.append(A)", "sys.path.append(os.mkdir('b'))", "x = [os.mkdir('c.pt')]"]
    write({"job/h.py": "\n".join(["import os, sys", *lines, "os.environ['SET_BY_HANDLER'] = 'a.pt'"])})
    assert set(facts()) == {"model", "code h.py"}
    assert os.listdir() == ["job"] and "SET_BY_HANDLER" not in os.environ


def test_the_main_block_counts_only_in_a_script_that_is_run():
    def both(number):
        write({"job/h.py": f"import b\nif __name__ == '__main__': main({number})", "job/b.py": ""})
        return code(), code(command=["cat", "job/h.py"]), code(command=[sys.executable, "-m", "job.h"])

    assert [one == other for one, other in zip(both(1), both(2), strict=True)] == [True, False, False]
    assert set(both(1)[1]) == {"h.py", "b.py"}


def test_another_script_counts_by_its_bytes_but_not_by_where_its_interpreter_is():
    def script(text):
        write({"run": text})
        return code(command=["sh", "run"])

    assert script("#!/a/sh\necho") == script("#!/b/sh\necho") != script("#!/a/sh\necho # why")


@pytest.mark.parametrize(
    "words",
    [
        ["sh", "job/beside.sh"],
        ["sh", "here.sh"],
        ["sh", "-c", "python job/h.py {in} >{out}"],
        ["env", "A=1", "python3", "-u", "-m", "job.h"],
        ["cat", "job/tool"],
    ],
)
def test_the_python_that_a_command_runs_counts_however_it_is_started(words):
    write({
        "job/h.py": "import b", "job/tool": "#!/usr/bin/env python3\nimport b", "job/old.py": "",
        "job/beside.sh": 'python "$DIR/h.py"\n  # not old.py', "here.sh": "cd . && python ./job/h.py",
    })  # fmt: skip
    folder = "." if "-m" in words else "job"

    def now(text):
        write({f"{folder}/b.py": text})
        return code(command=words)

    assert now("x = 1") == now("x = 1  # why") != now("x = 2")
    assert "old.py" not in now("")


def test_a_package_that_is_installed_as_editable_is_the_users_own(monkeypatch):
    class Finder:
        """It is named like the one that setuptools writes for a project without a src folder."""

        __module__ = "__editable___pkg_1_0_finder"

        @staticmethod
        def find_spec(name, path, target=None):
            return spec_from_file_location(name, "project/pkg/__init__.py") if name == "pkg" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder])
    write({"project/pkg/__init__.py": "", "project/pkg/a.py": "from . import b", "project/pkg/b.py": ""})
    write({"job/h.py": "import pkg.a"})
    package = {"pkg/__init__.py", "pkg/a.py", "pkg/b.py"}
    assert set(code("pkg.a:f")) == package
    assert set(code()) == set(code(command=["cat", "job/h.py"])) == package | {"h.py"}


@pytest.mark.parametrize(
    "data",
    [
        b'\xef\xbb\xbfx = """\xc3\xa9\n"""\n',
        b'x = """\xc3\xa9\r\n"""\r\n',
        b'# coding: latin-1\nx = """\xe9\n"""',
    ],
)
def test_a_files_encoding_and_line_ends_do_not_count(data):
    write({"job/h.py": 'x = """é\n"""\n'})
    before = code()
    Path("job/h.py").write_bytes(data)
    assert code() == before


@pytest.mark.parametrize("words", [None, ["cat", "w"], ["cat", "--weights", "w"], ["cat", "--weights=w"]])
def test_a_folder_counts_by_its_files(words):
    write({"job/h.py": "", "w/sub/model": "one"})
    now = (lambda: facts(command=words)) if words else (lambda: facts(weights="w"))
    before = now()
    write({"w/.lock": "x", "w/a.log": "x", "w/logs/a": "x", "w/__pycache__/a": "x", "w/new": "", "w/sub/model": "one"})
    assert now() == before
    write({"w/sub/model": "two"})
    assert now() != before


@pytest.mark.parametrize(
    ("name", "folder", "counts"),
    [
        *[(name, "w", False) for name in ("cache_dir", "outputDir", "logdir", "save_to", "tmp", "work")],
        *[(name, "w", True) for name in ("templates", "logos", "saved_model", "outliers")],
        *[("x", folder, False) for folder in (".", "..", "data", "data/in", "made", "made/out/w")],
    ],
)
def test_a_folder_that_a_run_may_write_to_does_not_count(name, folder, counts):
    write({"job/h.py": "", "w/a": "x", "data/in/a": "x", "made/out/w/a": "x"})
    assert ("content" in facts(**{name: folder})[f"-o {name}"]) == counts


def test_large_files_count_by_size_and_time_and_too_many_not_at_all(monkeypatch):
    monkeypatch.setattr(module, "_LARGEST_READ", 3)
    monkeypatch.setattr(module, "_MOST_FILES", 2)

    def now(text, time):
        write({"job/h.py": "", "w/large": text})
        os.utime("w/large", (time, time))
        return facts(weights="w")

    assert now("large", 5) == now("other", 5) != now("other", 6)
    write({"w/a": "a", "w/b": "b"})
    assert now("large", 5)["-o weights"] == {"text": "w"}


def test_only_the_weights_in_serve_count():
    def served(line):
        return fingerprint(parse_model("llm:m", None, {}), serve=line).get(SERVED, {}).get("content")

    write({"a.gguf": "a", "copy.gguf": "a", "b.gguf": "b", "m/config.json": "{}", "m/x.safetensors": "x", "t.j2": "t"})
    assert served("engine -m a.gguf") == served("engine --model=copy.gguf -c 9 --template t.j2 --x ''")
    assert len({served(f"engine -m {name}") for name in ("a.gguf", "b.gguf", "m", "gone.gguf")}) == 4
    assert served("vllm --download-dir .") is None


NOTEBOOK = """
import argparse, dataclasses, enum, functools, json, re, sys, threading
import numpy as np
import helpers
from shardrun.models.fingerprint import fingerprint
from shardrun.models.spec import parse_model

LABELS, PATTERN, TABLE, API_KEY, UNUSED = {"cat", "dog"}, re.compile("a+"), np.arange(3), "hunter22", 1
args = argparse.Namespace(cutoff=0.5, shard=1)
LOOP = [object()]
LOOP.append(LOOP)

@dataclasses.dataclass
class Config:
    size: int = 224

class Colour(enum.Enum):
    RED = "red"

class Base:
    PROMPT = "Describe"
    @staticmethod
    def scale(x): return x * 7

class Net(Base):
    def state_dict(self): return {"w": np.ones(2)}

CONFIG, NET, DEFAULT = Config(size=32), Net(), 11

@functools.cache
def helper(x):
    return helper(x - 1) + 100

def f(path, n=DEFAULT):
    # a comment
    return [helper(1), LABELS, PATTERN, TABLE, API_KEY, CONFIG, NET, LOOP, Colour.RED, args.cutoff, helpers.g, json]

def show(*models, limit):
    print(json.dumps([fingerprint(parse_model(print, None, {}), model) for model in models]))

show(f, lambda path: path + "x", limit=(lambda: 5))
"""


def test_a_notebooks_function_counts_with_all_that_it_reads_and_nothing_else():
    def run(old="", new="", seed=0):
        assert old in NOTEBOOK
        write({"notebook.py": NOTEBOOK.replace(old, new)})
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, "-B", "notebook.py"], env=environment, text=True)

    write({"helpers.py": "def g(): return 1"})
    before = run(seed=1)
    for old, new in [("# a comment", "\n\n"), ('22", 1', '22", 2'), ("shard=1", "shard=2"), ("lambda: 5", "lambda: 6")]:
        assert run(old, new) == before, old
    changes = {'"dog"': '"cow"', "a+": "a*", "arange(3)": "arange(4)", "size=32": "size=33", '"red"': '"blue"'}
    changes |= {
        "Describe": "Name",
        "ones(2)": "ones(3)",
        "100": "101",
        "11": "12",
        "0.5": "0.6",
        '"x"': '"y"',
        "7": "8",
    }
    for old, new in changes.items():
        assert run(old, new) != before, old
    write({"helpers.py": "def g(): return 2"})
    assert run() != before


def facts_of(model, **options):
    return fingerprint(parse_model(model, None, options), model)


def function_with(expression, labels, monkeypatch):
    write({"script.py": (source := f"def f(at): return {expression}")})
    exec(compile(source, os.path.abspath("script.py"), "exec"), names := {"__name__": "__main__", "LABELS": labels})
    monkeypatch.setattr(linecache, "cache", {})
    return names["f"]


@pytest.mark.parametrize(
    ("expression", "outer_counts", "inner_counts"),
    [
        ("list(LABELS)[at]", True, True),
        ("[LABELS[key] for key in LABELS]", True, True),
        ("max(LABELS, key=LABELS.get)", True, True),
        ("', '.join(LABELS['pets'])", False, True),
        ("LABELS.get(at)", False, True),
        ("LABELS[at].get(at) if at in LABELS[at] else len(LABELS[at])", False, False),
    ],
)
def test_a_dicts_order_counts_where_the_code_can_see_it(expression, outer_counts, inner_counts, monkeypatch):
    pets, turned = {"cat": 1, "dog": 2}, {"dog": 2, "cat": 1}
    tables = {"pets": pets, "wild": {}}, {"wild": {}, "pets": pets}, {"pets": turned, "wild": {}}
    first, outer, inner = (facts_of(function_with(expression, each, monkeypatch)) for each in tables)
    assert (outer != first, inner != first) == (outer_counts, inner_counts)


class Labeller:
    def __init__(self, labels):
        self.labels = labels

    def __call__(self, at):
        return list(self.labels)[at]


def label(at, labels):
    return list(labels)[at]


@pytest.mark.parametrize(
    "given",
    [
        lambda labels: facts_of(Labeller(labels)),
        lambda labels: facts_of(partial(label, labels=labels)),
        lambda labels: facts_of(lambda at: list(labels)[at]),
        lambda labels: facts_of(partial(label, labels=Namespace(labels=labels))),
        lambda labels: facts_of(label, labels=labels),
        lambda labels: facts_of(f"{__file__}:label", labels=[labels]),
    ],
)
def test_a_dicts_order_counts_however_the_code_gets_it(given):
    assert given({"b": 1, "a": 0}) == given({"b": 1, "a": 0}) != given({"a": 0, "b": 1})
