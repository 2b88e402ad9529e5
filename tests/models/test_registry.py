import subprocess
import sys
from types import SimpleNamespace

import pytest

from shardrun.errors import UsageError
from shardrun.models import loading
from shardrun.models.base import Placement
from shardrun.models.fingerprint import fingerprint
from shardrun.models.registry import RUNTIMES, Runtime
from shardrun.models.spec import parse_model


@pytest.fixture
def downloaded(monkeypatch):
    """Provide the loader module `toy_loader`, whose handler is the arguments of `build`, and list its downloads."""
    names = []
    monkeypatch.setitem(sys.modules, "toy_loader", SimpleNamespace(build=lambda *given: given, download=names.append))
    monkeypatch.setattr(loading, "_keep_freed_memory", lambda: None)  # these two would outlast the test
    monkeypatch.setattr("gc.freeze", lambda: None)
    return names


def test_one_line_adds_a_runtime_with_a_prefix(monkeypatch, downloaded):
    monkeypatch.setitem(RUNTIMES, "toy", Runtime("toy:NAME", "toy_loader", downloader="toy_loader"))

    spec = parse_model("toy:small", "embed", {"size": 3})
    assert (spec.kind, spec.target, spec.is_built_in) == ("toy", "small", True)
    with pytest.raises(UsageError, match=r"It takes timm:NAME, .*, toy:NAME, FILE\.py:NAME or"):
        parse_model("unknown", None, {})
    assert fingerprint(spec) == {"model": {"text": "toy:small"}, "-o size": {"text": "3"}}
    loading.download(spec)
    assert downloaded == ["small"]
    assert loading.load_handler(spec, Placement()) == ("small", "embed", {"size": 3}, Placement())


def test_one_line_adds_a_runtime_with_a_file_type(monkeypatch, downloaded, tmp_path):
    monkeypatch.setitem(RUNTIMES, "toy", Runtime("FILE.toy", "toy_loader", (".toy",), lambda path: [path]))

    (file := tmp_path / "net.TOY").write_text("one")
    spec = parse_model(str(file), None, {})
    before = fingerprint(spec)
    file.write_text("two")
    assert fingerprint(spec) != before
    loading.download(spec)
    assert downloaded == []
    assert loading.load_handler(spec, Placement())[0] == str(file)
    assert parse_model("toy:function", None, {}).kind == "module"


@pytest.mark.parametrize(
    ("model", "fact"),
    [
        ("timm:resnet18", {"text": "timm:resnet18"}),
        ("hf:owner/name@v1", {"text": "hf:owner/name@v1"}),
        ("net.onnx", {"text": "net.onnx", "content": "f16b24ae0d3a6656178dcadd244d492b"}),
        ("net.pt2", {"text": "net.pt2", "content": "ca0edabcfb6fbb0157764c82f68c684c"}),
        ("hf:bert", {"text": "bert", "content": "b583eb78cfe1b91609d0022441c3a137"}),
    ],
)
def test_fingerprints_are_those_stored_in_existing_output_folders(monkeypatch, tmp_path, model, fact):
    monkeypatch.chdir(tmp_path)
    for name in ("net.pt2", "net.data", "bert/config.json", "bert/README.md", "bert/1_Pooling/a", "bert/checkpoint/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "net.onnx").write_bytes(b"\x0a\x08location\x12\x08net.data")
    assert fingerprint(parse_model(model, None, {})) == {"model": fact}


def test_the_registry_imports_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import shardrun.models.registry;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["shardrun"]
