"""Whose fault an engine's error reply is, by its status and its words."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardrun.errors import DroppedError, ItemError, ServerError, ShardrunError, UnavailableError, UsageError
from shardrun.util.http import retry_after

_BUSY, _DROPPED = (409, 429, 503, 529), (408, 502, 504)
_TOO_LONG = re.compile(
    r"context.(size|length|window)|maximum (allowed|model) length|prompt (has \d+ tokens|is too long)"
    r"|request too large",
    re.IGNORECASE,
)
_NO_IMAGES = re.compile(r"image input is not supported|not a multimodal model|does not support image", re.IGNORECASE)
_LONGEST_MESSAGE = 500


class RejectedRequestError(ItemError):
    """The engine calls the request wrong. Whether that is the item's part of it or the job's is not known yet."""


def error_for(status: int, headers: Mapping[str, str], text: str) -> ShardrunError:
    """A `UsageError` is for the job as a whole."""
    kind, words = _kind_and_words(text)
    said = f"HTTP {status}" + (f": {words[:_LONGEST_MESSAGE].rstrip('.')}." if words else ".")
    if status == 402 or kind == "insufficient_quota":
        return UsageError(f"The account has no quota left ({said[:-1]}).")
    if status == 401:
        return UsageError(f"The engine refuses the key ({said[:-1]}).\nThe key of an --endpoint is in OPENAI_API_KEY.")
    if 300 <= status < 400:
        return UsageError(f"The engine's address redirects to {headers.get('Location')}. Give that as --endpoint.")
    if _NO_IMAGES.search(words):
        return UsageError(f"This model takes no images ({said[:-1]}).")
    if status == 413 or (status < 500 and _TOO_LONG.search(words)):
        return ItemError(f"The prompt is too long for the engine. {said}")
    if status in _DROPPED:
        return DroppedError(f"The engine gave no answer ({said[:-1]}).", retry_after(headers))
    if status in _BUSY:
        return UnavailableError(f"The engine is busy or away ({said[:-1]}).", retry_after(headers))
    if status >= 500 and status != 501:
        return ServerError(f"The engine failed. {said}")
    return RejectedRequestError(f"The engine refuses the request. {said}")


def _kind_and_words(text: str) -> tuple[Any, str]:
    """Each engine has its own shape: {"error": {"message"}}, {"error"}, {"message"}, {"detail"}, or plain text."""
    try:
        error = json.loads(text)
    except ValueError:
        return None, " ".join(re.sub(r"<[^>]*>", " ", text[: 10 * _LONGEST_MESSAGE]).split())
    error = error.get("error") or error if isinstance(error, dict) else error
    if not isinstance(error, dict):
        return None, " ".join(str(error).split())
    return error.get("type"), " ".join(str(error.get("message") or error.get("detail") or error).split())
