"""Parse `--model` without importing it: the runner's own process runs no model code."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardrun.errors import UsageError, suggest
from shardrun.models.registry import RUNTIMES, model_forms

FOLDER_SLOT = re.compile(r"(?<!\$)\{(in_dir|out_dir)\}")


class Outline(NamedTuple):
    """What is known of a handler without loading it. A run then finds its items first, so a typo costs no load."""

    suffix: str
    suffixes: tuple[str, ...]
    """All that it can write."""
    include: tuple[str, ...]
    hint: str
    """For when IN holds only other types of file."""


@dataclass(frozen=True)
class ModelSpec:
    kind: str
    """A key of `RUNTIMES`, or for the user's own code "file", "module", "object" or "command"."""
    target: str = ""
    """A hub's name, an absolute path, or a module."""
    attribute: str = ""
    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    pickled: bytes = b""
    """A function or class given in Python, pickled for the runner's own workers. It is never stored."""
    search_path: tuple[str, ...] = ()
    outline: Outline | None = None
    cut_code: "ModelSpec | None" = None
    join_code: "ModelSpec | None" = None
    """The functions of --cut and --join."""
    joins_in_call: bool = False
    """Whether a model that cuts and joins its inputs, as Whisper does, is to hide that."""

    @property
    def is_built_in(self) -> bool:
        return self.kind in RUNTIMES

    @property
    def knows_names(self) -> bool:
        """Whether the user's code sees the inputs, so that a result may depend on an input's name too."""
        return not self.is_built_in or bool(self.cut_code or self.join_code)

    @property
    def cut(self) -> str | None:
        """The name of its cutter, where that is known before it loads."""
        return "chunk" if self.kind == "hf" and "chunk" in self.options else None

    @property
    def reads_only_files(self) -> bool:
        return self.is_built_in and RUNTIMES[self.kind].reads_only_files

    @property
    def is_served(self) -> bool:
        return self.is_built_in and RUNTIMES[self.kind].is_served


def parse_model(model: Any, task: str | None, options: dict[str, Any], command: Sequence[str] = ()) -> ModelSpec:
    parse = _parse_string if isinstance(model, str) else _parse_object
    spec = ModelSpec(**(_parse_command(command, options) if command else parse(model)), task=task, options=options)
    if task and not spec.is_built_in:
        raise UsageError("--task is for built-in models. A handler or a command decides for itself what it writes.")
    return spec


def parse_function(given: Any, flag: str) -> ModelSpec | None:
    """Parse the value of --cut or --join."""
    if given is None:
        return None
    if not isinstance(given, str):
        return ModelSpec(**_parse_object(given))
    if not (code := _parse_code(given, flag)):
        raise UsageError(f"{flag} {given} must name a function, as FILE.py:NAME or MODULE:NAME.")
    return ModelSpec(**code)


def refuse_for_inputs(spec: ModelSpec, has_rows: bool, has_files: bool) -> None:
    """Refuse the options that a built-in model cannot apply to this kind of input. It never learns the kind."""
    if spec.is_built_in and "column" in spec.options and has_files:
        reason = (
            "does not go with --from, which gives the model files"
            if has_rows
            else "is for tables, and needs --split ROWS"
        )
        raise UsageError(f"-o column {reason}.")
    if spec.is_built_in and "encoding" in spec.options and not has_files:
        raise UsageError("-o encoding is for text files. Give a table's encoding with --encoding.")


def takes_folders(command: Sequence[str]) -> bool:
    """Whether a command runs on a batch, by {in_dir} and {out_dir}."""
    return len({slot for word in command for slot in FOLDER_SLOT.findall(word)}) == 2


def _parse_string(model: str) -> dict[str, Any]:
    prefix, _, name = model.partition(":")
    if (runtime := RUNTIMES.get(prefix)) and not runtime.suffixes:
        if not name:
            raise UsageError(f"--model {model} needs a name after the colon.")
        is_path = runtime.folders and (os.path.isdir(name) or name.startswith(("/", "./", "../", "~")))
        return {"kind": prefix, "target": _transformers_folder(name) if is_path else name}
    for kind, runtime in RUNTIMES.items():
        if os.path.splitext(model)[1].lower() in runtime.suffixes:
            return {"kind": kind, "target": _existing_file(model, "model")}
    if os.path.isdir(model):
        return {"kind": "hf", "target": _transformers_folder(model)}
    if code := _parse_code(model, "--model"):
        return code
    guess = f" Did you mean {'hf' if '/' in model else 'timm'}:{model}?" if not os.path.exists(model) else ""
    raise UsageError(f"--model {model} is not a kind of model that shardrun knows.{guess}\nIt takes {model_forms()}.")


def _parse_code(text: str, flag: str) -> dict[str, Any] | None:
    if text.endswith(".py"):
        raise UsageError(f"{flag} {text} needs the name of a function or class too: {text}:NAME.")
    where, _, attribute = text.rpartition(":")
    if where.endswith(".py"):
        what = "handler" if flag == "--model" else flag
        return {"kind": "file", "target": _existing_file(where, what), "attribute": attribute}
    if re.fullmatch(r"[\w.]+:[\w.]+", text):
        return {"kind": "module", "target": where, "attribute": attribute, "search_path": _search_path()}
    return None


def _existing_file(path: str, what: str) -> str:
    full = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(full):
        neighbours = os.listdir(folder) if os.access(folder := os.path.dirname(full), os.R_OK | os.X_OK) else []
        raise UsageError(f"The {what} file {path} does not exist.{suggest(os.path.basename(full), neighbours)}")
    return full


def _transformers_folder(path: str) -> str:
    full = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(os.path.join(full, "config.json")):
        raise UsageError(f"{path} is not a Transformers model's folder: there is no config.json in it.")
    return full


def _parse_object(model: Any) -> dict[str, Any]:
    import cloudpickle

    named = getattr(model, "func", model)  # a functools.partial is named after its function
    name = getattr(named, "__qualname__", type(named).__qualname__)
    try:
        pickled = cloudpickle.dumps(model)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be sent to a worker process: {error}.\n"
            "Open files, locks and models inside it (in a Handler's __init__), not in a variable that it uses."
        ) from None
    return {"kind": "object", "attribute": name, "pickled": pickled, "search_path": _search_path()}


def _parse_command(words: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    if options:
        raise UsageError("-o is for models and handlers. Give a command its options among its own words.")
    if words[0] != "{in}" and shutil.which(words[0]) is None:
        if os.path.isfile(words[0]):
            raise UsageError(f"Cannot run {words[0]}. Give it as ./{os.path.relpath(words[0])}, after chmod +x.")
        shell = " No shell is involved, so give each word on its own." if " " in words[0] else ""
        raise UsageError(f"The command {words[0]!r} was not found.{shell}")
    lacks_one = any(map(FOLDER_SLOT.fullmatch, words)) and not takes_folders(words)
    if lacks_one or (takes_folders(words) and any("{in}" in word or "{out}" in word for word in words)):
        raise UsageError("A command takes both {in_dir} and {out_dir}, for a batch; or {in} and {out}, for one item.")
    return {"kind": "command", "command": tuple(words)}


def _search_path() -> tuple[str, ...]:
    return tuple(dict.fromkeys(os.path.abspath(entry) for entry in (*sys.path, "")))
