"""Work out the paths that the user's code spells out, such as `Path(__file__).parent / "best.pt"`.

Nothing of that code runs but the functions that join and split paths.
"""

import ast
import contextlib
import os
import pathlib
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

WEIGHTS = re.compile(r"\.(gguf|ggml|llamafile|safetensors|bin|pth?|onnx|ckpt|keras|joblib)$", re.I)

_MODULES = {"os": os, "os.path": os.path, "pathlib": pathlib}
_HARMLESS = re.compile(
    r"str|Path|fspath|as_posix|join|joinpath|with_name|split|dirname|(abs|real|norm|rel)path|expand(user|vars)"
    r"|resolve|absolute|home|cwd|getcwd|getenv|get|format|insert|append|extend"
)


class NamedPaths(dict[str, Any]):
    """It maps the code's names to their first values, each of which is worked out only if a path needs it."""

    def __init__(self, tree: ast.AST, file: str = "") -> None:
        super().__init__(__file__=os.path.abspath(file), str=str)
        self._tree, self._nodes, self._assigned = tree, list(ast.walk(tree)), dict[str, ast.expr]()
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    self._assigned.setdefault(name, value)
                case ast.alias(name, alias) if name in _MODULES:
                    self[alias or name] = _MODULES[name]
                    self["os"] = os
                case ast.ImportFrom(str(module), names) if module in _MODULES:
                    self.update(
                        {each.asname or each.name: getattr(_MODULES[module], each.name, None) for each in names}
                    )

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._run(self._assigned.pop(name)))

    def search_path(self, before: Sequence[str]) -> list[str]:
        """Return what the code makes of `sys.path`."""
        self["sys"] = stand_in = SimpleNamespace(path=list(before))
        for node in self._nodes:
            match node:
                case ast.Expr(ast.Call(target)) | ast.Assign([target]) | ast.AugAssign(target):
                    if ast.unparse(target).startswith("sys.path"):
                        self._path(node)
        return list(dict.fromkeys(each for each in stand_in.path if isinstance(each, str)))

    def weights(self) -> list[str]:
        """Return the files of weights that the code names, except those that it writes."""
        named, waiting = [], [self._tree]
        for node in filter(_names_weights, waiting):
            if isinstance(node, ast.expr) and (path := self._path(node)):
                named.append(path)
            else:
                waiting += ast.iter_child_nodes(node)
        written = {self._path(each) for node in self._nodes if named for each in _written_by(node)}
        return [path for path in named if path not in written and WEIGHTS.search(path) and os.path.isfile(path)]

    def _path(self, node: ast.expr | ast.stmt) -> str:
        """Return nothing for what is not a path, or depends on what only a run knows."""
        with contextlib.suppress(Exception):
            return os.fsdecode(self._run(node))
        return ""

    def _run(self, node: ast.expr | ast.stmt) -> Any:
        if not all(_HARMLESS.fullmatch(_called(each)) for each in ast.walk(node) if isinstance(each, ast.Call)):
            raise ValueError("It may do more than spell a path.")
        code = compile(ast.unparse(node), "", "eval" if isinstance(node, ast.expr) else "exec")
        return eval(code, {"__builtins__": {}}, self)


def _names_weights(node: ast.AST) -> bool:
    return any(isinstance(text := getattr(each, "value", 0), str) and WEIGHTS.search(text) for each in ast.walk(node))


def _written_by(node: ast.AST) -> list[ast.expr]:
    """Return the object and the arguments of a call that saves, or that opens a file for writing."""
    if not isinstance(node, ast.Call):
        return []
    given = [getattr(node.func, "value", node.func), *node.args, *(each.value for each in node.keywords)]
    has_mode = any(getattr(each, "value", None) in ("wb", "ab", "w+", "r+") for each in given)
    return given if has_mode or re.search("save|dump|write|export|tofile", _called(node)) else []


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
