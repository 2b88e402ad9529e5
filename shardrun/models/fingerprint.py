"""Fingerprint whatever affects a model's results, identically on every machine."""

import contextlib
import hashlib
import inspect
import json
import os
import pickle
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import count, islice, pairwise
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from shardrun.errors import UsageError
from shardrun.models.live_objects import LiveObjects, as_json
from shardrun.models.named_paths import WEIGHTS
from shardrun.models.registry import RUNTIMES
from shardrun.models.source_code import Sources, is_own
from shardrun.models.spec import ModelSpec
from shardrun.storage import HIDDEN, holds_secret

Facts = dict[str, dict[str, str]]
"""By label, a "text" to show, and for a file a "content" digest, which is compared instead of the text."""

CODE, FILE, VARIABLE, SERVED = "code ", "file ", "variable ", "--serve weights"
"""The labels, or their beginnings, of the kinds of fact that format 3 added."""

_SCRIPTS = (".py", ".sh", ".bash", ".pl", ".r", ".rb", ".js", ".jl", ".m", ".awk", ".lua")
_VALUES = (str, os.PathLike, int, float, tuple, list, dict, set, frozenset)
_LONGEST_TEXT = 1000
_WRITTEN_TO = re.compile(
    r"(?<![a-z])(cache|o|out|output|log|tmp|temp|scratch|save|work|working|dest|dst|result|debug|dump)"
    r"s?(dir|folder|path)?(?![a-z])"
)
_PYTHON_FILE = re.compile(r"(?<![\w./-])[\w./-]+\.py\b")
_PYTHON_MODULE = re.compile(r"(?i:python|run)\S{0,9}(?: -\w+)* -m ([\w.]+)")
_INCIDENTAL = re.compile(r"\..*|logs?|__pycache__|.*\.log|(slurm-.*|nohup)\.out")
_MOST_FILES, _LARGEST_READ, _MOST_READ = 10_000, 256 << 20, 1 << 30


def fingerprint(spec: ModelSpec, given: Any = None, serve: str | None = None, source: str = "", out: str = "") -> Facts:
    """Return the facts that decide a model's results. A folder that holds IN (`source`) or OUT is not one of them."""
    folder_fact = partial(_folder_fact, source, out)
    try:
        if spec.kind == "command":
            return _command(spec.command, folder_fact)
        facts = {"model": _model_fact(spec)}
        sources = _sources_of(spec)
        objects = LiveObjects(sources)
        bound = _bound_values(given) if spec.kind == "object" else {}
        options = {key: each for key, each in bound.items() if isinstance(given, partial) or _is_plain(each)}
        if spec.kind == "object":
            objects.describe(given)
            objects.add_variables(_bound_values(given.func) if isinstance(given, partial) else bound)
        options |= spec.options
        if not spec.is_built_in:  # an option's own fact leaves out the order of its dicts
            objects.add_variables(options)
        for key, value in options.items():
            if not (spec.is_built_in and is_fast_path(key, value)):
                text = _as_text(objects.describe(value))
                folder = key in spec.options and not spec.is_built_in and folder_fact(key, text)
                facts[f"-o {key}"] = folder or _argument_fact(text)
        _add_code(facts, [*objects.code, *sources.digests], sources.weights)
        for name, value in objects.variables:
            if name not in options or _as_text(value) != facts[f"-o {name}"]["text"]:
                _add(facts, VARIABLE + name, _variable_fact(value))
        return facts | _served_weights(serve or "")
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None


def add_function(facts: Facts, flag: str, spec: ModelSpec, given: Any) -> None:
    """Add the facts of --cut or --join."""
    for label, fact in fingerprint(spec, given).items():
        is_shared = label.startswith((CODE, FILE, VARIABLE))
        _add(facts, flag if label == "model" else label if is_shared else f"{VARIABLE}{label[3:]} of {flag}", fact)


def own_files(spec: ModelSpec) -> set[tuple[str, str]]:
    """Return the name and the path of each of the user's modules that the model, --cut and --join import."""
    sources = _sources_of(spec)
    LiveObjects(sources).describe([spec.pickled and pickle.loads(spec.pickled), spec.options])
    return sources.files.union(*map(own_files, filter(None, (spec.cut_code, spec.join_code))))


def is_fast_path(key: str, value: Any) -> bool:
    """Whether a built-in model's option leaves its results the same, so that a job's runs may differ in it."""
    return key == "fast_paths" or (key == "precision" and str(value).lower() in ("auto", "fp32"))


@cache
def slow_hash(text: str, rounds: int = 100_000) -> str:
    """Hash what may be a secret, so that guessing it is slow."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(text), b"shardrun", rounds).hex()


def _bound_values(given: Any) -> dict[str, Any]:
    """A partial's arguments, a closure's variables or an instance's attributes. The plain ones count as options."""
    if isinstance(given, partial):
        return {f"argument {at}": value for at, value in enumerate(given.args, 1)} | given.keywords
    if inspect.isfunction(given):
        return dict(inspect.getclosurevars(given).nonlocals)
    return {} if inspect.isclass(given) else getattr(getattr(given, "__self__", given), "__dict__", {})


def _is_plain(value: Any) -> bool:
    return isinstance(value, _VALUES) or (type(value).__module__ == "numpy" and hasattr(value, "tolist"))


def _as_text(described: Any) -> str:
    if isinstance(described, str):
        return described
    text = as_json(described)
    return f"<{slow_hash(text)[:32]}>" if len(text) > _LONGEST_TEXT or holds_secret(text) else text


def _variable_fact(described: Any) -> dict[str, str]:
    """Only numbers are shown. The user never chose to publish a variable, and any text may be a secret."""
    if isinstance(described, str) and WEIGHTS.search(described) and os.path.isfile(described):
        return {"text": os.path.basename(described), "content": digest([described])}
    text = as_json(described)
    return {"text": HIDDEN, "content": slow_hash(text, 10_000)} if '"' in text or text[80:] else {"text": text}


def _add(facts: Facts, label: str, fact: dict[str, str]) -> None:
    """Add a fact once. Another of the same name, such as a second lambda, gets a number."""
    labels = (f"{label} {at}".removesuffix(" 1") for at in count(1))
    facts[next(each for each in labels if facts.get(each, fact) == fact)] = fact


def _add_code(facts: Facts, digests: Iterable[tuple[str, str]], weights: Iterable[str] = ()) -> None:
    for name, content in digests:
        _add(facts, CODE + name, {"text": name, "content": content})
    for path in dict.fromkeys(map(os.path.abspath, weights)):
        if not _WRITTEN_TO.search((name := os.path.basename(path)).lower()):
            _add(facts, FILE + name, {"text": name, "content": digest([path])})


def _model_fact(spec: ModelSpec) -> dict[str, str]:
    name = os.path.basename(spec.target)
    if spec.is_built_in:
        if (files := RUNTIMES[spec.kind].files) and os.path.isabs(spec.target):
            return {"text": name, "content": digest(files(spec.target))}
        return {"text": f"{spec.kind}:{spec.target}"}
    module = name if spec.kind == "file" else spec.target
    return {"text": f"{module}:{spec.attribute}" if module else spec.attribute}


def _sources_of(spec: ModelSpec) -> Sources:
    """Return the handler's own file, wherever it is installed, and the user's modules that it imports."""
    if spec.kind == "file":
        sources = Sources([os.path.dirname(spec.target), *filter(None, sys.path), os.getcwd()])
        sources.add_file(os.path.basename(spec.target), spec.target)
        return sources
    sources = Sources(spec.search_path)
    if spec.kind == "module":
        for name, path in list(sources.files_of(spec.target))[-1:]:
            sources.add_file(name, path)
        sources.add_modules([spec.target])
    return sources


def scripts_in(words: Sequence[str]) -> dict[int, str]:
    """Return the path of each script in a command, by the place of its word."""
    paths = [shutil.which(words[0]) or words[0], *words[1:]]
    return {at: path for at, path in enumerate(paths) if _is_script(path)}


def _command(words: tuple[str, ...], folder_fact: Callable[[str, str], dict[str, str] | None]) -> Facts:
    """The words count, with the scripts among them and the Python that a shell script or `sh -c` names."""
    facts, scripts = {}, scripts_in(words)
    for at, (before, word) in enumerate(pairwise(("", *words))):
        if at == 0 or at in scripts:  # programs are in different places, and built differently, on different machines
            facts[f"word {at}"] = {"text": os.path.basename(word)}
        else:
            flag = before if before.startswith("-") and "=" not in before else os.path.basename(word.rstrip("/"))
            facts[f"word {at}"] = folder_fact(_flag_and_path(word)[0] or flag, word) or _argument_fact(word)
    search_path = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *sys.path[1:]]
    mains, line, folders = [], " ".join(words), ["."]
    for path in scripts.values():
        if path.startswith(("/bin/", "/usr/bin/")):  # the system's scripts, and #! lines, differ between machines
            continue
        if path.lower().endswith(".py") or re.match(rb"#!.*python", data := Path(path).read_bytes()):
            mains.append(path)
        else:
            content = hashlib.sha256(re.sub(rb"\A#!.*", b"", data)).hexdigest()[:32]
            _add_code(facts, [(os.path.basename(path), content)])
            line += "\n" + re.sub(r"(?m)^\s*#.*|\$\w+", "", os.fsdecode(data))
            folders.append(os.path.dirname(os.path.realpath(path)))
    named = (at for name in _PYTHON_FILE.findall(line) for at in (name, *(f"{folder}/{name}" for folder in folders)))
    for path in dict.fromkeys([*mains, *filter(is_own, filter(_is_script, named))]):
        sources = Sources([os.path.dirname(os.path.realpath(path)), *search_path])
        sources.add_file(os.path.basename(path), path, is_main=True)
        _add_code(facts, sources.digests, sources.weights)
    sources = Sources([".", *search_path])
    sources.add_modules((f"{module}.__main__" for module in _PYTHON_MODULE.findall(line)), is_main=True)
    _add_code(facts, sources.digests, sources.weights)
    return facts


def _flag_and_path(word: str) -> tuple[str, str]:
    flag, _, path = word.partition("=") if word.startswith("-") else ("", "", word)
    return flag, os.path.expanduser(path)


def _argument_fact(word: str) -> dict[str, str]:
    """An argument that names a file, alone or as --flag=FILE, is fingerprinted by content. Logs are not."""
    flag, path = _flag_and_path(word)
    if os.path.isfile(path) and os.path.getsize(path) and not path.endswith(".log") and not path.startswith("/dev/"):
        return {"text": word, "content": flag + digest([path])}
    return {"text": word}


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return path.lower().endswith(_SCRIPTS) or file.read(2) == b"#!"


def _folder_fact(source: str, out: str, name: str, word: str) -> dict[str, str] | None:
    """Fingerprint the folder that the option `name` gives, unless a run may write to it or it has too many files."""
    flag, path = _flag_and_path(word)
    if not os.path.isdir(path) or _WRITTEN_TO.search(name.lower()):
        return None
    folder = Path(path).resolve()
    holds_the_job = any(Path(at).resolve().is_relative_to(folder) for at in (source, out, ".", gettempdir()))
    if holds_the_job or any(folder.is_relative_to(Path(at).resolve()) for at in (out, "/dev", "/proc", "/sys") if at):
        return None
    if len(paths := list(islice(_paths_in(folder), _MOST_FILES + 1))) > _MOST_FILES:
        return None
    listed, left = [], _MOST_READ
    for file in paths:
        with contextlib.suppress(OSError):  # the model cannot read it either
            if file.is_file() and (size := (stat := file.stat()).st_size):
                is_read = size <= min(left, _LARGEST_READ)
                left -= size * is_read
                listed.append(
                    [str(file.relative_to(folder)), digest([file]) if is_read else [size, int(stat.st_mtime)]]
                )
    content = hashlib.sha256(json.dumps(listed).encode()).hexdigest()[:32]
    return {"text": word, "content": flag + content, "kind": "folder"} if listed else None


def _paths_in(folder: Path) -> Iterator[Path]:
    for at, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _INCIDENTAL.fullmatch(name))
        yield from (Path(at, name) for name in sorted(folders + files) if not _INCIDENTAL.fullmatch(name))


def _served_weights(serve: str) -> Facts:
    """Fingerprint the weights that --serve names. They are sampled, since each node may have a fresh copy of them."""
    names, whole = [], hashlib.sha256()
    for path in (Path(_flag_and_path(word)[1] or os.devnull) for word in shlex.split(serve)):
        is_model = os.path.isdir(path) and any(path.glob("*config.json"))
        files = sorted(path.iterdir()) if is_model else [path]
        if files := [file for file in files if WEIGHTS.search(file.name) and os.path.isfile(file)]:
            names.append(path.name)
        for file in files:
            with file.open("rb") as opened:
                whole.update(b"%d:" % (size := file.stat().st_size))
                for offset in range(0, size, max(size // 64, 1 << 16)):
                    whole.update(os.pread(opened.fileno(), 1 << 16, offset))
    return {SERVED: {"text": ", ".join(names), "content": whole.hexdigest()[:32]}} if names else {}


def digest(paths: Iterable[str | Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:32]
