"""Fingerprint whatever affects a model's results, identically on every machine."""

import hashlib
import inspect
import json
import os
import shutil
from collections.abc import Iterable
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

from shardrun.errors import UsageError
from shardrun.models.registry import RUNTIMES
from shardrun.models.spec import ModelSpec
from shardrun.storage import holds_secret

Facts = dict[str, dict[str, str]]
"""By label, a "text" to show, and for a file a "content" digest, which is compared instead of the text."""

_SCRIPTS = (".py", ".sh", ".bash", ".pl", ".r", ".rb", ".js", ".jl", ".m", ".awk", ".lua")
_VALUES = (str, os.PathLike, int, float, tuple, list, dict, set, frozenset)
_LONGEST_TEXT = 1000


def fingerprint(spec: ModelSpec, given: Any = None) -> tuple[Facts, str]:
    """Return the facts that must not change within a job, and a digest of the source, which may."""
    try:
        if spec.kind == "command":
            return _command(spec.command)
        facts = {"model": _model_fact(spec)}
        for key, value in (_bound_values(given) | spec.options).items():
            if spec.is_built_in and is_fast_path(key, value):
                continue
            text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else _as_text(value)
            facts[f"-o {key}"] = _argument_fact(text)
        return facts, _source_digest(spec, given)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None


def is_fast_path(key: str, value: Any) -> bool:
    """Whether a built-in model's option leaves its results the same, so that a job's runs may differ in it."""
    return key == "fast_paths" or (key == "precision" and str(value).lower() in ("auto", "fp32"))


@cache
def slow_hash(text: str) -> str:
    """Hash what may be a secret, so that guessing it is slow."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"shardrun", 100_000).hex()


def _bound_values(given: Any) -> dict[str, Any]:
    """A partial's arguments, a closure's variables or an instance's attributes, which count as options."""
    if isinstance(given, partial):
        return {f"argument {at}": value for at, value in enumerate(given.args, 1)} | given.keywords
    if inspect.isfunction(given):
        values = dict(inspect.getclosurevars(given).nonlocals)
    else:
        values = {} if inspect.isclass(given) else getattr(getattr(given, "__self__", given), "__dict__", {})
    return {key: value for key, value in values.items() if isinstance(value, _VALUES) or _is_numpy(value)}


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def _as_text(value: Any) -> str:
    try:
        text = json.dumps(_jsonable(value), sort_keys=True)
    except RecursionError:  # a circular reference
        return f"<{type(value).__name__}>"
    if len(text) > _LONGEST_TEXT or holds_secret(text):
        return f"<{slow_hash(text)[:32]}>"
    return text


def _jsonable(value: Any) -> Any:
    """Convert to JSON types, in the same order in every process. Any other object becomes its class name."""
    if _is_numpy(value):
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()] if value.dtype.kind != "O" else "<ndarray>"
    if isinstance(value, dict):
        return {key if isinstance(key, str) else _as_text(key): _jsonable(part) for key, part in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_as_text, value))
    if isinstance(value, list | tuple):
        return [_jsonable(part) for part in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


def _model_fact(spec: ModelSpec) -> dict[str, str]:
    name = os.path.basename(spec.target)
    if spec.is_built_in:
        if (files := RUNTIMES[spec.kind].files) and os.path.isabs(spec.target):
            return {"text": name, "content": _digest(files(spec.target))}
        return {"text": f"{spec.kind}:{spec.target}"}
    module = name if spec.kind == "file" else spec.target
    return {"text": f"{module}:{spec.attribute}" if module else spec.attribute}


def _command(words: tuple[str, ...]) -> tuple[Facts, str]:
    facts, scripts = {}, []
    for at, word in enumerate(words):
        path = (shutil.which(word) or word) if at == 0 else word
        if _is_script(path):
            scripts.append(path)
        # Programs are installed in different places, and built differently, on different machines.
        facts[f"word {at}"] = {"text": os.path.basename(word)} if at == 0 or path in scripts else _argument_fact(word)
    return facts, _digest(scripts)


def _argument_fact(word: str) -> dict[str, str]:
    """An argument that names a file, alone or as --flag=FILE, is fingerprinted by content. Logs are not."""
    flag, _, path = word.partition("=") if word.startswith("-") else ("", "", word)
    path = os.path.expanduser(path)
    if os.path.isfile(path) and os.path.getsize(path) and not path.endswith(".log") and not path.startswith("/dev/"):
        return {"text": word, "content": flag + _digest([path])}
    return {"text": word}


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.lower().endswith(_SCRIPTS) or file.read(2) == b"#!"


def _source_digest(spec: ModelSpec, given: Any) -> str:
    if spec.kind == "file":
        return _digest([spec.target])
    if spec.kind == "module":
        path: list[str] | None = list(spec.search_path)
        found = None
        for part in spec.target.split("."):  # importlib.util.find_spec would import the parent packages
            found = PathFinder.find_spec(part, path) if path else None
            path = list(found.submodule_search_locations or ()) if found else None
        return _digest([found.origin]) if found and found.origin and os.path.isfile(found.origin) else ""
    if spec.kind == "object":
        code = getattr(given, "func", given)
        try:
            code = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
            return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:32]
        except (OSError, TypeError):
            return ""
    return ""


def _digest(paths: Iterable[str]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]
