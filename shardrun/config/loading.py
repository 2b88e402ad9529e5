"""Gather a run's settings: flags or keywords first, then `SHARDRUN_*` variables, then `shardrun.toml`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardrun.config import parsers
from shardrun.config.results import refuse_for_pieces
from shardrun.config.settings import OPTIONS, Settings
from shardrun.errors import UsageError, suggest
from shardrun.inputs.decode.text import decode_user_file, read_user_bytes

_DEFAULT_FILE = "shardrun.toml"
_ALIASES = {"options": "option", "from": "from_"}


def gather(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> tuple[Settings, str | None]:
    """Return the settings, and the name of the file that was read, if one was. None means "not given"."""
    given = {name: value for name, value in given.items() if value is not None}
    command = _command(given.pop("command", ()))
    if command and "model" in given:
        raise UsageError("A command after -- takes the place of a model. Give one or the other.")
    file = given.pop("config", None) or environ.get("SHARDRUN_CONFIG")
    default = _DEFAULT_FILE if os.path.isfile(_DEFAULT_FILE) else None
    file = os.fspath(file) if file else default
    variables = {name: environ[option.variable] for name, option in OPTIONS.items() if environ.get(option.variable)}
    merged: dict[str, Any] = {}
    labels: dict[str, str] = {}
    for source, where in ((_read_file(file), "{key} in {file}"), (variables, "{variable}"), (given, "{flag}")):
        for key, value in source.items():
            name, labels[name], value = _read(key, value, where, file)
            merged[name] = merged.get(name, {}) | value if name == "option" else value
    settings = Settings(command=command, **merged)
    _check_together(settings, labels)
    return settings, file


def _check_together(settings: Settings, labels: Mapping[str, str]) -> None:
    """Refuse settings that conflict. `labels` names each as it was given: a flag, a variable or a key in the file."""
    for name, option in OPTIONS.items():
        for other in option.conflicts:
            if getattr(settings, name) and getattr(settings, other):
                raise UsageError(f"{labels[name]} does not go with {labels[other]}.")
        if option.needs_split and getattr(settings, name) not in (None, ()) and not settings.has_rows:
            needs = "--from COLUMN, to name the files that are cut" if settings.split else "--split ROWS"
            raise UsageError(f"{labels[name]} is for tables, and needs {needs}.")
    if settings.dpi and not settings.pages:
        raise UsageError(f"{labels['dpi']} is for --pages.")
    if settings.pieces:
        refuse_for_pieces(settings, labels[settings.pieces.removeprefix("--")], settings.has_parts)


def _command(words: Any) -> tuple[str, ...]:
    if isinstance(words, str):
        raise UsageError('command must be a list of words, such as ["cp", "{in}", "{out}"]: no shell is involved.')
    return parsers.texts(words)


def _read(key: str, value: Any, where: str, file: str | None) -> tuple[str, str, Any]:
    name = key.replace("-", "_")
    option = OPTIONS.get(_ALIASES.get(name, name))
    if option is None:
        place = f" in {file}" if "{file}" in where else ""
        raise UsageError(f"There is no setting {key!r}{place}.{suggest(name, OPTIONS)}")
    label = where.format(key=key, file=file, variable=option.variable, flag=option.flag)
    try:
        return option.name, label, option.read(value)
    except ValueError as error:
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        raise UsageError(f"{label} cannot be {shown!r}: {error}.") from None


def _read_file(file: str | None) -> dict[str, Any]:
    if file is None:
        return {}
    try:
        return tomllib.loads(decode_user_file(read_user_bytes(Path(file), "settings file"), file))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{file} is not valid TOML: {error}.\nText needs straight quotes: model = "net.onnx".'
        ) from None
