"""The rules of docs/architecture.md: imports point down its table, and a name means one thing."""

import ast
import functools
import graphlib
import re
from collections import Counter

from tests.lab import ROOT

LAYERS = [
    ["__init__", "__main__"],
    ["cli", "mapping"],
    ["api", "report", "doctor"],
    ["cluster", "console"],
    ["runner"],
    ["worker"],
    ["job"],
    ["config"],
    ["models"],
    ["cutters"],
    ["remote"],
    ["inputs", "devices"],
    ["storage", "handler"],
    ["formats"],
    ["util", "item", "summary"],
    ["errors", "_version"],
]
LAYER = {package: number for number, packages in enumerate(LAYERS) for package in packages}
ONLY_IN = {
    "models": {"torch", "timm", "onnxruntime", "transformers", "ctranslate2"},
    "storage": {"fsspec", "s3fs", "gcsfs", "azure"},
    "cli": {"click"},
}


@functools.cache
def modules():
    paths = (ROOT / "shardrun").rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


def imports():
    """Each module with the dotted name of each thing that it imports, inside functions too."""
    for module, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, start + name.name) for name in node.names)


def package_of(name):
    return name.split(".")[1]


def test_imports_point_down():
    ours = [(module, name) for module, name in imports() if name.startswith("shardrun.")]
    across = [(module, name) for module, name in ours if package_of(module) != package_of(name)]
    assert [(module, name) for module, name in across if LAYER[package_of(name)] <= LAYER[package_of(module)]] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for module, name in imports():
        owners = (name, name.rpartition(".")[0], name.rpartition(".")[0] + ".__init__")
        if (owner := next((each for each in owners if each in modules()), module)) != module:
            graph.add(module, owner)
    graph.prepare()


def test_each_library_stays_in_its_package():
    owner = {library: package for package, libraries in ONLY_IN.items() for library in libraries}
    used = [(module, name.split(".")[0]) for module, name in imports()]
    assert [(module, library) for module, library in used if owner.get(library) not in (None, package_of(module))] == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in modules().values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


KIND_FLAGS = "split|pack|frames|pages|dpi|from_|cut"
READS_A_FLAG = re.compile(
    rf"settings\.({KIND_FLAGS}|pieces)\b|shape(\[|\.get\()'({KIND_FLAGS})'|'({KIND_FLAGS})', '({KIND_FLAGS})'"
)


def test_at_most_eight_files_read_the_flags_that_decide_a_jobs_kind():
    readers = [module for module, tree in modules().items() if READS_A_FLAG.search(ast.unparse(tree))]
    assert "shardrun.job.kind" in readers and len(readers) <= 8, readers


def test_only_the_jobs_kind_chooses_among_sources_and_sinks():
    classes = ("FileSource", "TableSource", "StretchSource", "PackSource", "FileSink", "JoinSink", "LineSink")
    users = {(module, name.rpartition(".")[2]) for module, name in imports() if name.endswith(classes)}
    assert {user for user in users if user[0] != "shardrun.job.kind"} == {("shardrun.job.sinks.joined", "FileSink")}
