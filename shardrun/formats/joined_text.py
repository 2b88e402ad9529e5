"""The built-in join: the texts of an input's parts as one document, or as subtitles."""

import itertools
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.encode import encode, extension_of
from shardrun.formats.subtitles import subtitles

Parts = Iterator[tuple[dict[str, Any], Any]]
TIMED_EXTENSIONS = ("srt", "vtt")
_LONE_CUE_SECONDS = 2.0


def text_in(result: Any) -> str:
    """Return the text of a part's result: itself, what a program wrote, or the text of a built-in model's answer."""
    if isinstance(result, Mapping):
        result = result.get("text", result.get("generated_text", result))
    if isinstance(result, bytes):
        return result.decode("utf-8-sig", "surrogateescape")
    if not isinstance(result, str):
        kind = "None" if result is None else f"a {type(result).__name__}"
        raise ItemError(f"A part's result must be text to be joined, and this is {kind}. Return text, or use --join.")
    return result


def join_texts(suffix: str, item: object, parts: Parts, path: Path) -> None:
    """A blank line stands between two parts' texts."""
    with path.open("wb") as file:
        if (kind := extension_of(suffix)) in TIMED_EXTENSIONS:
            file.write(encode(subtitles(_cues(parts), kind), suffix))
            return
        texts = (text.lstrip("\r\n").rstrip() for text in (text_in(result) for _, result in parts))
        for at, text in enumerate(filter(None, texts)):
            file.write(encode(f"\n{text}\n" if at else f"{text}\n", suffix))


def _cues(parts: Parts) -> Iterator[tuple[float, float, str]]:
    """A part lasts from its `start` to its `end`, or else from its `time` to the next part's."""
    step = _LONE_CUE_SECONDS
    timed = ((_start_of(fields), fields.get("end"), text_in(result)) for fields, result in parts)
    groups = ((start, list(same)) for start, same in itertools.groupby(timed, lambda part: part[0]))
    for (start, same), (later, _) in itertools.pairwise(itertools.chain(groups, [(-math.inf, [])])):
        step = later - start if later > start else step
        yield from ((start, start + step if end is None else float(end), text) for _, end, text in same)


def _start_of(fields: Mapping[str, Any]) -> float:
    if not isinstance(start := fields.get("start", fields.get("time")), Real):
        raise ItemError("Subtitles need each part's time in seconds: give it the fields start and end, or time.")
    return float(start)
