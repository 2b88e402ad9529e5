"""Describe the values, functions and classes that were given in Python, identically in every process."""

import ast
import contextlib
import dataclasses
import dis
import hashlib
import inspect
import json
import linecache
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property, partial
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from shardrun.models.source_code import Sources, digest_of, is_own, parse

_PRINTED_WHOLE = re.compile(r"complex|range|date(time)?|timedelta|Timestamp|Decimal|Fraction|ufunc|dtype|itemgetter")
_READ_WHOLE = re.compile(r"(sklearn|scipy\.sparse|xgboost|lightgbm|torchvision\.transforms|string)\b")
_VARYING = re.compile(r"_sklearn_version|_stop_words_id|_has_|cv_results_|refit_time_")
"""The attributes of those libraries' objects that hold versions, addresses, timings and what is noted on use."""
_FILLS = r"(?sm)if {0} is None:.*^ *{0} = |if (\w+) (?:not )?in {0}:.*^ *{0}\[\1\] = (?!None|\W|\d)|^ *{0} \+= 1$"
_WRITES = r"(?m)^ *(global .*|{0}(\.(append|add|extend)\(|(\[[^]]*\])? \+= ))"
"""How a function fills the global {0} on demand or counts in it, and how it adds to it without reading it."""

as_json = partial(json.dumps, sort_keys=True, default=lambda later: later())


class LiveObjects:
    def __init__(self, sources: Sources) -> None:
        self.code: list[tuple[str, str]] = []
        """The name and digest of each function that workers get by value. What they import goes to `sources`."""
        self.variables: list[tuple[str, Any]] = []
        """The name and the description of each value that those functions can read."""
        self._sources = sources
        self._seen: dict[int, object] = {}
        self._inside: set[int] = set()
        self._attributes: set[str] = set()
        self._filled: set[str] = set()
        """The globals that are counters, caches or loaded on demand. Trying a function out changes them."""

    def describe(self, value: Any) -> Any:
        """Convert to JSON types, and note the user's code that is met. An unknown object becomes its class name."""
        if isinstance(value, str | int | None) or type(value) is float:
            return value
        if id(value) not in self._inside:
            self._inside.add(id(value))
            try:
                # Any library's object may refuse to be read, and that must not stop a run.
                with contextlib.suppress(Exception):
                    return self._describe(value)
            finally:
                self._inside.remove(id(value))
        return f"<{type(value).__name__}>"

    def add_variables(self, values: Mapping[str, Any], code: ast.AST | None = None) -> None:
        """A dict's order counts unless `code` only looks keys up in it, since one made from a set has any order."""
        depths = _lookup_depths(code) if code else {}
        for name, value in sorted(values.items(), key=lambda each: (not inspect.isfunction(each[1]), each[0])):
            described = f"<{name}>" if name in self._filled else self.describe(value)
            if not (isinstance(value, ModuleType) or described == f"<{name}>"):
                self.variables.append((name, _with_order(described, depths.get(name, 0))))

    def _describe(self, value: Any) -> Any:
        kind, describe = type(value), self.describe
        if isinstance(value, dict | MappingProxyType):
            return {key if isinstance(key, str) else self._text(key): describe(part) for key, part in value.items()}
        if isinstance(value, set | frozenset):
            return sorted(map(self._text, value))
        if isinstance(value, list | tuple | deque):
            return [describe(part) for part in value]
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if inspect.isroutine(value) and not isinstance(owner := getattr(value, "__self__", None), ModuleType | None):
            return describe([getattr(value, "__func__", value.__name__), owner])
        if isinstance(value, ModuleType | FunctionType | type) or inspect.isbuiltin(value):
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._add_code(value)
            return f"<{value.__name__}>"
        if kind.__name__ in ("Namespace", "SimpleNamespace"):
            # A script's other arguments may differ between tasks. Which are read is known once all code has been met.
            known = describe({key: each for key, each in vars(value).items() if self._reads(key) or not callable(each)})
            return lambda: {key: part for key, part in known.items() if self._reads(key)}
        describe(kind)
        content = self._content(value)
        return f"<{kind.__name__}>" if content is None else describe(content)

    def _text(self, value: Any) -> str:
        return as_json(self.describe(value))

    def _reads(self, attribute: str) -> bool:
        return attribute in self._sources.attributes or attribute in self._attributes or "vars" in self._attributes

    def _content(self, value: Any) -> Any:
        """Return what an object holds, if it is of a kind whose content is the same in every process."""
        if _PRINTED_WHOLE.fullmatch((kind := type(value)).__name__):
            return str(value)
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            if value.dtype.names:  # the padding between its fields is arbitrary
                return {name: value[name] for name in value.dtype.names}
            return value.tolist() if value.dtype.hasobject else [value.shape, value.tobytes()]
        if hasattr(kind, "state_dict"):
            layers = list(value.modules()) if hasattr(kind, "modules") else [value]
            settings = [{key: part for key, part in vars(each).items() if key[0] != "_"} for each in layers]
            return [value.state_dict(), list(map(type, layers)), settings]
        if hasattr(kind, "detach") and hasattr(kind, "numpy"):
            tensor = value.detach().cpu()
            return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
        if hasattr(kind, "to_numpy"):
            names = list(getattr(value, "columns", ()))  # a table's columns together would become Python objects
            cells = [value[name].to_numpy() for name in names] or value.to_numpy()
            return [names, getattr(value, "index", None), cells]
        if _READ_WHOLE.match(kind.__module__) or hasattr(kind, "get_params"):
            return [kind, {key: part for key, part in value.__getstate__().items() if not _VARYING.match(key)}]
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, Enum):
            return [value.name, value.value]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        is_known = _is_users(kind) or dataclasses.is_dataclass(value)
        return value.__getstate__() if is_known else vars(value).get("__wrapped__")  # the state has its slots too

    def _add_code(self, value: Any) -> None:
        if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
            self.describe(value.__wrapped__)
        if not _is_users(value):
            return
        if isinstance(value, ModuleType):
            self._sources.add_modules([value.__name__, *(f"{value.__name__}.{name}" for name in self._attributes)])
        elif value.__module__ != "__main__" and "<" not in value.__qualname__ and _file_of(value):
            self._sources.add_modules([value.__module__])  # a worker imports it afresh, so only its files count
            now = vars(sys.modules[value.__module__]).get(value.__qualname__, value)
            if inspect.unwrap(now) is not inspect.unwrap(value):  # as after a reload: then workers get the old code
                self.variables.append((value.__qualname__, "replaced in its module"))
        elif isinstance(value, FunctionType):
            self._add_function(value)
        else:
            self.describe(value.__bases__)
            members = {name: getattr(each, "__func__", each) for name, each in sorted(vars(value).items())}
            self.describe([each for each in members.values() if inspect.isfunction(each)])
            if value.__doc__ and not dataclasses.is_dataclass(value):
                members["docstring"] = inspect.cleandoc(value.__doc__)
            if hasattr(value, "model_json_schema"):  # pydantic keeps the fields, which may be a prompt, elsewhere
                members["schema"] = value.model_json_schema()
            for name, each in members.items():
                if not (re.fullmatch("_.*_|_abc_impl", name) or inspect.isfunction(each)):
                    self.add_variables({f"{value.__name__}.{name}": each})

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if code.co_qualname.startswith("__create_fn__"):  # a dataclass wrote it
            return
        codes = list(_nested(code))
        self._attributes.update(name for each in codes for name in each.co_names)
        self._sources.attributes.update(text for each in codes for text in each.co_consts)  # for `getattr`
        steps = [step for each in codes for step in dis.get_instructions(each)]
        if node := _definition(function):
            self.code.append((code.co_qualname, digest_of(node)))
            self._sources.add_function(node)
        else:  # it was typed at a prompt or its file has been edited, so only the same Python will agree
            done = [(step.opname, None if step.opcode in dis.hasjrel else step.argval) for step in steps]
            text = self._text([[each for each in done if each[0] != "NOP"], function.__doc__])
            self.code.append((code.co_qualname, hashlib.sha256(text.encode()).hexdigest()[:32]))
            self._sources.add_modules(step.argval for step in steps if step.opname == "IMPORT_NAME")
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        values, text = {}, ast.unparse(node) if node else ""
        for name in names & function.__globals__.keys():
            if re.search(_FILLS.format(name), text) and not isinstance(function.__globals__[name], str | float):
                self._filled.add(name)
            elif name[:2] != "__" and (name not in text or name in re.sub(_WRITES.format(name), "", text)):
                values[name] = function.__globals__[name]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                values[name] = cell.cell_contents
        arguments = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        self.add_variables(values | defaults | (function.__kwdefaults__ or {}), node)


def _lookup_depths(code: ast.AST) -> dict[str, int]:
    """Return, for each name, through how many levels of dicts every use of it only looks up keys."""
    looked_in: dict[ast.AST, ast.AST] = {}
    for node in ast.walk(code):
        match node:
            case (
                ast.Subscript(within)
                | ast.Call(ast.Attribute(within, "get"))
                | ast.Call(ast.Name("len"), [within])
                | ast.Compare(_, [ast.In() | ast.NotIn()], [within])
            ):
                looked_in[within] = node

    def depth(node: ast.AST) -> int:
        return 1 + depth(looked_in[node]) if node in looked_in else 0

    uses = sorted(((depth(node), node.id) for node in ast.walk(code) if isinstance(node, ast.Name)), reverse=True)
    return {name: least for least, name in uses}


def _with_order(described: Any, skipped: int) -> Any:
    """Add the order of each dict below the first `skipped` levels, since `as_json` sorts the keys."""
    if callable(described):
        return lambda: _with_order(described(), 1)
    if isinstance(described, list):
        return [_with_order(part, skipped - 1) for part in described]
    if not isinstance(described, dict):
        return described
    parts = {key: _with_order(part, skipped - 1) for key, part in described.items()}
    return parts if skipped > 0 or list(parts) == sorted(parts) else ["in order", list(parts), parts]


def _file_of(value: Any) -> str | None:
    return getattr(sys.modules.get(value.__module__), "__file__", None)


def _is_users(value: Any) -> bool:
    if isinstance(value, FunctionType):  # a library's decorator gives its wrapper the name of the user's module
        return not value.__code__.co_filename.startswith("<frozen") and is_own(value.__code__.co_filename)
    if isinstance(value, ModuleType):
        return value.__name__ != "__main__"  # `Sources` judges its files
    return isinstance(value, type) and (value.__module__ == "__main__" or is_own(_file_of(value) or os.__file__))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _compiles_to(tree: ast.Module, code: CodeType) -> bool:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError):
        return code in _nested(compile(tree, code.co_filename, "exec", dont_inherit=True))
    return False


def _definition(function: FunctionType) -> ast.AST | None:
    """Find a function in its file or notebook cell. `inspect` would give the whole line that a lambda is in."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    tree = parse("".join(linecache.getlines(code.co_filename)))
    if not tree or (os.path.isfile(code.co_filename) and not _compiles_to(tree, code)):
        return None
    is_lambda = code.co_name == "<lambda>"  # a line may have several
    ends = [(line, column) for _, line, _, column in code.co_positions() if is_lambda and line and column]
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        and all((node.lineno, node.col_offset) <= end <= (node.end_lineno, node.end_col_offset) for end in ends[-1:])
    ]
    return found[0] if found else None
