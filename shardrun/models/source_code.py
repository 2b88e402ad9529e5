"""Digest the user's own Python without its comments or layout, and follow its imports without running them."""

import ast
import hashlib
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from shardrun.models.named_paths import NamedPaths

_NOT_OWN = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


class Sources:
    def __init__(self, search_path: Sequence[str]) -> None:
        self.digests: list[tuple[str, str]] = []
        """Each has its file's name under the folder that it is imported from, so its place does not count."""
        self.weights: list[str] = []
        """The paths of the weights that the code names."""
        self.attributes: set[object] = set()
        """The names of the attributes that the code may read, of any object."""
        self.files: set[tuple[str, str]] = set()
        """Each file's name, as in `digests`, and its real path."""
        self._search_path = list(dict.fromkeys(search_path))
        self._imported: set[str] = set()

    def add_file(self, name: str, path: str, is_main: bool = False) -> None:
        """Add a file and what it imports. `if __name__ == "__main__"` counts only in a file that is run."""
        waiting = [(name, path)]
        for at, (name, path) in enumerate(waiting):
            if (file := (name, os.path.realpath(path))) in self.files:
                continue
            self.files.add(file)
            if (tree := parse(data := Path(path).read_bytes())) is None:
                self.digests.append((name, hashlib.sha256(data).hexdigest()[:32]))
                continue
            if at or not is_main:
                tree.body = [kept for node in tree.body for kept in _when_imported(node)]
            self.digests.append((name, digest_of(tree)))
            self.attributes.update(node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute))
            waiting += self._named_by(tree, name, path)

    def add_function(self, tree: ast.AST) -> None:
        """Add what a function that has no file imports and names."""
        for name, path in self._named_by(tree):
            self.add_file(name, path)

    def _named_by(self, tree: ast.AST, name: str = "", path: str = "") -> list[tuple[str, str]]:
        """Note the weights that the code names, and return the files that it imports."""
        named, modules = NamedPaths(tree, path), set(imports(tree, name.split("/")[:-1]))
        self.weights += named.weights()
        self._imported |= modules
        files = self._own_files(modules)
        if (longer := named.search_path(self._search_path)) != self._search_path:
            self._search_path = longer  # any import may come after that, also another file's
            files += self._own_files(self._imported)
        return files

    def add_modules(self, modules: Iterable[str], is_main: bool = False) -> None:
        for name, path in self._own_files(modules):
            self.add_file(name, path, is_main)

    def files_of(self, module: str) -> Iterator[tuple[str, str]]:
        """Yield the name and path of each file that importing the module runs, beginning with its packages'."""
        folders, parts = self._search_path, module.split(".")
        for at, part in enumerate(parts, 1):
            places = [os.path.join(folder, part) for folder in folders] + _editable(".".join(parts[:at]))
            folders = list(filter(os.path.isdir, places))  # a namespace package, unless a file is found
            options = ((place, end) for place in places for end in ("/__init__.py", ".py"))
            if found := next((each for each in options if os.path.isfile("".join(each))), None):
                yield "/".join(parts[:at]) + found[1], "".join(found)
                folders = [found[0]]

    def _own_files(self, modules: Iterable[str]) -> list[tuple[str, str]]:
        return [file for module in sorted(set(modules)) for file in self.files_of(module) if is_own(file[1])]


def _editable(module: str) -> list[str]:
    """Return where setuptools' `pip install -e` has a module, which is often not on the search path."""
    found = (finder.find_spec(module, None) for finder in sys.meta_path if "__editable__" in str(finder))
    return [each.origin.removesuffix(".py").removesuffix("/__init__") for each in found if each and each.origin]


def is_own(path: str) -> bool:
    """Whether a file is the user's own, and not Python's, an installed package's or shardrun's."""
    real = Path(path).resolve()
    return {"site-packages", "dist-packages"}.isdisjoint(real.parts) and not any(map(real.is_relative_to, _NOT_OWN))


def parse(source: str | bytes) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):  # the worker that runs it gives them
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def digest_of(tree: ast.AST) -> str:
    """Digest a syntax tree alike in every Python. Newer ones add empty fields, and empty texts in f-strings."""
    whole, waiting = hashlib.sha256(), list[object]([tree])
    while waiting:
        if isinstance(node := waiting.pop(), ast.AST):
            fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
            if isinstance(node, ast.JoinedStr):
                fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
            names = sorted(fields.keys() - {"kind"})  # the u of u"text"
            token = f"{type(node).__name__}({names})"
            waiting += map(fields.get, names)
        elif isinstance(node, list):
            token = f"[{len(node)}]"
            waiting += node
        else:
            token = hex(node) if type(node) is int else ascii(node)
        whole.update(f"{token}\n".encode())
    return whole.hexdigest()[:32]


def imports(tree: ast.AST, package: Sequence[str] = ()) -> Iterator[str]:
    """Yield the full name of whatever is imported anywhere in the tree, which need not be a module."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module, names, level) if level <= len(package):
                start = package[: len(package) + 1 - level] if level else ()
                yield from (".".join(filter(None, (*start, module, each.name))) for each in names)
            case ast.Call(ast.Attribute(_, "import_module") | ast.Name("import_module"), [ast.Constant(str(name))]):
                yield name


def _when_imported(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return node.orelse
    return [node]
