"""Make a handler from the user's own function or class."""

import importlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from shardrun.errors import UsageError, suggest
from shardrun.handler import Handler
from shardrun.models.spec import ModelSpec
from shardrun.util import event_loop


class FunctionHandler(Handler):
    batch_size = 1

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options

    def predict(self, batch: list[Any]) -> list[Any]:
        return [self._function(each, **self._options) for each in batch]


class AsyncFunctionHandler(FunctionHandler):
    async def predict(self, value: Any) -> Any:  # type: ignore[override]
        return await self._function(value, **self._options)


def build(spec: ModelSpec, device: str) -> Handler:
    try:
        return _build(spec, device)
    except ImportError as error:
        if spec.kind != "file" or "attempted relative import" not in str(error):
            raise
        raise _relative_import(Path(spec.target), spec.attribute) from None


def load_function(spec: ModelSpec | None, flag: str, *arguments: str) -> Callable[..., Any] | None:
    """Return the function of --cut or --join, which must take these arguments."""
    if spec is None:
        return None
    found: Callable[..., Any] = _find(spec, may_be_loaded=True)
    if inspect.iscoroutinefunction(found) or inspect.isasyncgenfunction(found):
        raise UsageError(f"{flag} cannot take {spec.attribute}, which is async: it runs in a thread.")
    try:
        inspect.signature(found).bind(*arguments)
    except TypeError:
        raise UsageError(
            f"{flag} needs a function of ({', '.join(arguments)}), and {spec.attribute} is none."
        ) from None
    return found


def _relative_import(file: Path, name: str) -> UsageError:
    root = next(folder for folder in file.parent.parents or [file.parent] if not (folder / "__init__.py").exists())
    module = ".".join(file.relative_to(root).with_suffix("").parts)
    as_module = f"run --model {module}:{name} in {root}, or " if re.fullmatch(r"[\w.]+", module) else ""
    return UsageError(
        f"{file.name} runs as a script, so a relative import cannot work in it: "
        f"{as_module}leave out the dot, as in `from utils import x`."
    )


def _build(spec: ModelSpec, device: str) -> Handler:
    found = _find(spec)
    if inspect.isclass(found):
        return _instantiate(found, spec.options, device)
    if isinstance(found, Handler):
        _check_options(spec.attribute, lambda: None, spec.options)
        found.device = device
        return found
    if not callable(found):
        raise UsageError(f"{spec.attribute} must be a function that takes a path, or a shardrun.Handler class.")
    _check_options(spec.attribute, found, spec.options, "path")
    return (AsyncFunctionHandler if event_loop.is_async(found) else FunctionHandler)(found, spec.options)


def _instantiate(kind: type, options: dict[str, Any], device: str) -> Handler:
    name = kind.__name__
    if getattr(kind, "predict", Handler.predict) is Handler.predict:
        raise UsageError(f"The class {name} has no predict(self, batch) method.")
    if not issubclass(kind, Handler):
        kind = type(name, (kind, Handler), {})
    _check_options(name, kind, options)
    handler: Handler = object.__new__(kind)
    handler.device = device  # before __init__, which is where a model is moved to it
    initialise = partial(handler.__init__, **options)  # type: ignore[misc]
    event_loop.call_in_loop(initialise) if event_loop.is_async(handler.predict) else initialise()
    return handler


def _check_options(name: str, target: Callable[..., Any], options: dict[str, Any], *positional: object) -> None:
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):  # written in C
        return
    try:
        signature.bind(*positional, **options)
    except TypeError as error:
        known = list(signature.parameters)[len(positional) :]
        unknown = [key for key in options if key not in known]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            takes = f"It takes {', '.join(known)}." if known else "It takes none."
            raise UsageError(f"{name} has no option {unknown[0]!r}.{suggest(unknown[0], known)}\n{takes}") from None
        gets = "It gets one path, and further" if positional else "Its"
        raise UsageError(f"Cannot call {name}{signature}: {error}.\n{gets} arguments come from -o KEY=VALUE.") from None


def _find(spec: ModelSpec, may_be_loaded: bool = False) -> Any:
    """One file may hold the model, the cutter and the join, and it runs only once."""
    sys.path += [entry for entry in spec.search_path if entry not in sys.path]
    if spec.kind == "object":
        return pickle.loads(spec.pickled)
    found: Any = _import_file(spec.target, may_be_loaded) if spec.kind == "file" else _import_module(spec.target)
    for part in spec.attribute.split("."):
        if not hasattr(found, part):
            own = [k for k, v in vars(found).items() if callable(v) and getattr(v, "__module__", "") == found.__name__]
            hint = suggest(part, own) or (f" It has {', '.join(own)}." if own else "")
            raise UsageError(f"{os.path.basename(spec.target)} has no function or class {spec.attribute!r}.{hint}")
        found = getattr(found, part)
    return found


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module exists, but one of its imports is missing
            raise
        raise UsageError(f"There is no module {name!r}, here or installed. For a file, write FILE.py:NAME.") from None


def _import_file(path: str, may_be_loaded: bool) -> ModuleType:
    # As `python FILE.py` would: sibling modules can be imported, and processes that it starts can import it.
    folder, name = os.path.dirname(path), Path(path).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != path:
        name += "_"
    source = Path(path).read_bytes()
    if may_be_loaded and getattr(sys.modules.get(name), "__source__", None) == source:
        return sys.modules[name]
    found = importlib.util.spec_from_file_location(name, path)
    assert found
    sys.modules[name] = module = importlib.util.module_from_spec(found)
    # No .pyc: it is validated by size and mtime in whole seconds, and misses a quick one-character fix.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    vars(module)["__source__"] = source
    return module
