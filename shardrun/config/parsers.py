"""Read one setting's value, whether it was typed as text or given in TOML or Python. Each raises ValueError."""

import contextlib
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from datetime import time, timedelta
from typing import Any

from shardrun.summary import Price, RequestRate
from shardrun.util.logs import log

_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_AMOUNT = rf"{_NUMBER}(?:e[-+]?\d\d?)?"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES = {"k": 1, "m": 2, "g": 3, "t": 4}


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str):
        raise ValueError("it must be text")
    return value


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, value)) if isinstance(value, list | tuple) else (text(value),)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("it must be true or false")
    return word in ("1", "true", "yes", "on")


def count(value: object, least: int = 1) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", str(value).strip()) or int(str(value)) < least:
        raise ValueError(f"it must be a whole number, {least} or more")
    return int(str(value))


def count_or_auto(value: object, most: float = math.inf) -> int | None:
    try:
        if value != "auto" and count(value) > most:
            raise ValueError(f"it must be at most {most}")
        return None if value == "auto" else count(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def one_of(*legal: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if value not in legal:
            raise ValueError(f"it must be one of {', '.join(legal)}")
        return str(value)

    return read


def duration(value: object, least: float = 0.001) -> float:
    """Return the seconds in `90`, `90s`, `10m`, `3h50m` or `03:50:00`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    word = (value.isoformat() if isinstance(value, time) else str(value)).strip().lower()
    if re.fullmatch(_NUMBER, word):
        seconds = float(word)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", word):
        seconds = sum(int(part or 0) * size for part, size in zip(clock.groups(), _SECONDS.values(), strict=True))
    elif re.fullmatch(rf"({_NUMBER}[dhms] ?)+", word):
        seconds = sum(float(part) * _SECONDS[unit] for part, unit in re.findall(rf"({_NUMBER})([dhms])", word))
    else:
        raise ValueError("it must be a duration such as 90, 90s, 10m, 3h50m or 03:50:00")
    if not least <= seconds < math.inf:
        raise ValueError(f"it must be at least {least:g} s")
    return seconds


def interval(value: object) -> float | str:
    if str(value).strip().lower() == "all":
        return "all"
    try:
        milliseconds = re.fullmatch(rf"({_NUMBER})ms", str(value).strip())
        return duration(f"{float(milliseconds[1]) / 1000:.9f}" if milliseconds else value)
    except ValueError:
        raise ValueError("it must be the time between frames, such as 1s, 0.5s, 200ms or 2m, or else all") from None


def result_glob(value: object) -> str:
    glob = text(value).removeprefix("{out_dir}/").removeprefix("./").rstrip("/")
    if "{stem}" not in glob and "{name}" not in glob:
        raise ValueError("it must hold {stem} or {name}, as in 'runs/{stem}_seg.*'")
    if {"", "..", "**"}.intersection(glob.split("/")):
        raise ValueError("it must be a path below {out_dir}, with * for each folder that varies")
    return glob


def size(value: object) -> int:
    """Return the bytes in `6GiB`, `6G` (the same) or `500MB`."""
    found = re.fullmatch(rf"({_NUMBER}) ?([kmgt])(ib|i|b|)", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("it must be a size such as 6GiB or 500MB")
    return int(float(found[1]) * (1000 if found[3] == "b" else 1024) ** _BYTES[found[2]])


def fraction_or_size(value: object) -> float | int:
    """Return a float up to 1, or an int of bytes."""
    if re.fullmatch(_NUMBER, str(value)) and 0 < float(str(value)) <= 1:
        return float(str(value))
    try:
        return size(value)
    except ValueError:
        raise ValueError("it must be a fraction such as 0.4, or a size such as 6GiB") from None


def price(value: object) -> Price:
    words = [str(each).strip() for each in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if len(words) != 2 or not all(re.fullmatch(_AMOUNT, word) for word in words) or not any(map(float, words)):
        raise ValueError("it must be the prices of a million prompt and completion tokens, such as 0.15,0.60")
    return Price(*map(float, words))


def budget(value: object) -> float | int:
    """Return a float, or an int if it has the k or M of a number of tokens."""
    found = re.fullmatch(rf"({_AMOUNT}) ?([kmg]?)", str(value).strip().lower().replace("_", ""))
    if not found or not float(found[1]):
        raise ValueError("it must be a sum of money, such as 12.50, or tokens, such as 50k or 2M")
    return round(float(found[1]) * 1000 ** _BYTES[found[2]]) if found[2] else float(found[1])


def rate(value: object) -> RequestRate:
    found = re.fullmatch(rf"({_AMOUNT}) ?/ ?(s|sec|second|m|min|minute|h|hour|d|day)", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("it must be the requests in a time, such as 500/min or 10/s")
    return RequestRate(float(found[1]) / _SECONDS[found[2][0]], _SECONDS[found[2][0]])


def gpus(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def command_line(value: object) -> str:
    line = shlex.join(texts(value)) if isinstance(value, list | tuple) else text(value)
    try:
        words = shlex.split(line)
    except ValueError:
        raise ValueError("a quote in it is not closed") from None
    if not words:
        raise ValueError("it is empty")
    return line


def web_url(value: object) -> str:
    from urllib.parse import urlsplit

    with contextlib.suppress(ValueError):
        parts = urlsplit(url := text(value).strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("it must be a URL such as http://host:8000/v1")


def suffix(value: object) -> str:
    word = text(value)
    if "/" in word or "\0" in word or len(word) > 100:
        raise ValueError("it must be the end of a file's name, such as .json")
    return f".{word}" if word[:1].isalnum() else word


def options(value: object) -> dict[str, Any]:
    """Read a table, a list of KEY=VALUE words, or such words in one string."""
    if isinstance(value, Mapping):
        return {text(key): _plain(each) for key, each in value.items()}
    found = {}
    for word in shlex.split(value) if isinstance(value, str) else texts(value):
        key, equals, rest = word.partition("=")
        if not equals or not (key := key.strip().replace("-", "_")).isidentifier():
            raise ValueError("it must be KEY=VALUE, such as top_k=5")
        if key in found:
            log.warning("-o %s is given more than once, and only the last counts.", key)
        found[key] = _typed(rest)
    return found


def _typed(word: str) -> Any:
    """Numbers and booleans arrive typed. What a number would not keep, such as 007, stays text."""
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]*)", word):
        return int(word)
    if re.fullmatch(r"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", word):
        return float(word)
    return word


def _plain(value: object) -> Any:
    """Options go into the job's manifest, so they must be what JSON can hold."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {text(key): _plain(each) for key, each in value.items()}
    if isinstance(value, str | os.PathLike):
        return text(value)
    raise ValueError(f"its values must be numbers, text, paths, lists or dicts, and one is a {type(value).__name__}")
