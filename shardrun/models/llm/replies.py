"""Read an engine's reply, on any route. It holds an answer, or else its status and its words say whose fault it is."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardrun.errors import (
    BadAnswerError,
    DroppedError,
    ItemError,
    ServerError,
    ShardrunError,
    UnavailableError,
    UsageError,
)
from shardrun.util.http import retry_after

CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES = "chat/completions", "completions", "embeddings", "responses"
TOKENIZE, TEMPLATE = "../tokenize", "../apply-template"
"""Routes of llama-server's own, which use no tokens."""

_BUSY, _DROPPED = (409, 429, 503, 529), (408, 502, 504)
_STATUS_OF_CODE = {
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "slow_down": 429,
    "server_is_overloaded": 503,
    "overloaded_error": 503,
    "invalid_api_key": 401,
    "authentication_error": 401,
    "context_length_exceeded": 413,
    "invalid_prompt": 400,
    "invalid_request_error": 400,
}
"""The status for each kind of error, since an error inside a 200 may give only its kind."""
_TOO_LONG = re.compile(
    r"context.(size|length|window)|maximum (allowed|model) length|prompt (has \d+ tokens|is too long)"
    r"|request too large",
    re.IGNORECASE,
)
_NO_IMAGES = re.compile(
    r"image input is not supported|not a multimodal model|does not support image|only supports text input",
    re.IGNORECASE,
)
_WHOLE = re.compile(r"(none|stop|eos|end|complete|finish|tool|function_call$)", re.IGNORECASE)
"""How the `finish_reason` of an answer that the model has ended begins. Each engine has its own words for the rest."""
_BESIDE_TEXT = ("tool_calls", "function_call", "audio", "images")
"""A message that has one of these needs no text."""
_TOKENS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
"""Maps the counts of tokens to their names in /v1/responses."""
_LONGEST_READ, _LONGEST_MESSAGE = 20_000, 500


class RejectedRequestError(ItemError):
    """The engine calls the request wrong. Whether that is the item's part of it or the job's is not known yet."""


class NoImagesError(UsageError):
    """The model takes only text."""


class Token(NamedTuple):
    """A token that the model wrote, or could have. Only llama-server gives its `id`."""

    text: bytes
    logprob: float
    id: Any
    alternatives: list["Token"]


@dataclass
class Answer:
    """One of the things that a model has said in reply to a request."""

    text: str = ""
    finish_reason: Any = None
    reasoning: str = ""
    refusal: str = ""
    more: dict[str, Any] = field(default_factory=dict)
    """What goes into the result as it came, such as tool calls."""
    needs_text: bool = True

    @property
    def is_cut_off(self) -> bool:
        return not _WHOLE.match(str(self.finish_reason or None))

    @property
    def tokens(self) -> list[Token]:
        """The tokens with their probabilities, or none where the engine gives none that can be read."""
        try:
            return list(map(_token, self.more["logprobs"]["content"]))
        except (KeyError, TypeError, ValueError, AttributeError):
            return []

    def check(self) -> None:
        if self.refusal or str(self.finish_reason).startswith("content_filter"):
            why = "" if self.refusal else f" ({str(self.finish_reason)[:100]})"
            raise BadAnswerError(f"The model or its content filter declined to answer{why}.", self.refusal or self.text)
        if self.text.strip() or not self.needs_text:
            return
        if self.is_cut_off:
            why = str(self.finish_reason)[:100]
            message = f"The model was stopped ({why}) before it began to answer. Raise -o max_tokens, or the context."
            raise BadAnswerError(message, self.reasoning)
        raise BadAnswerError("The model's answer is empty.", self.reasoning)


@dataclass(frozen=True)
class Reply:
    """The reply of an engine that has done the work. Its answers may still be blocked or empty."""

    body: dict[str, Any]
    answers: list[Answer]

    @property
    def is_from_transformers(self) -> bool:
        """`transformers serve` is known by its name for the model."""
        return str(self.body.get("model")).endswith("@main")

    @cached_property
    def usage(self) -> dict[str, int | None]:
        usage = _object(self.body.get("usage"))
        counts = {name: usage.get(name, usage.get(other)) for name, other in _TOKENS.items()}
        match *counts.values(), usage.get("total_tokens"):
            case int(prompt), int(completion), int(total):  # Gemini and Grok count their thinking only in the total
                counts["completion_tokens"] = max(completion, total - prompt)
        return {name: count if isinstance(count, int) else None for name, count in counts.items()}


def read_reply(route: str, status: int, headers: Mapping[str, str], data: bytes, clean: Callable[[str], str]) -> Reply:
    """Return the reply, or raise the error that it stands for. `clean` takes secrets out of the engine's words."""

    def quote(words: object) -> str:
        return " ".join(clean(str(words)[:_LONGEST_READ]).split())

    text = data.decode(errors="replace")
    body = json_object(text)
    if (error := _error_in(body)) or status >= 300:
        words = _words_of(error or body) if body else re.sub(r"<[^<>]*>", " ", text[:_LONGEST_READ])
        status = status if status >= 300 else _status_of(error)
        raise _blame(status, headers, error or body, quote(words))
    if answers := _READERS[route](body):
        return Reply(body | {"usage": dict.fromkeys(_TOKENS, 0)} if route in (TOKENIZE, TEMPLATE) else body, answers)
    raise ServerError(
        f"The engine's reply {'holds no whole answer' if body else 'is not a JSON object'}: {quote(text)[:300]}"
    )


def json_object(text: str) -> dict[str, Any]:
    """Return the JSON object in a text, or an empty one if the text is anything else."""
    try:
        return _object(json.loads(text, parse_constant=lambda _: None))
    except (ValueError, RecursionError):
        return {}


def _choices(body: dict[str, Any], is_chat: bool) -> list[Answer]:
    answers = []
    for choice in _objects(body.get("choices")):
        message, reason = _object(choice.get("message")), choice.get("finish_reason")
        if reason in ("abort", "error") or not (message or reason or "text" in choice):
            return []
        answer = Answer(finish_reason=reason, refusal=str(message.get("refusal") or ""))
        answer.reasoning = str(message.get("reasoning") or message.get("reasoning_content") or "")
        _add_content(answer, message.get("content") or choice.get("text"))
        answer.more = {key: message[key] for key in _BESIDE_TEXT if message.get(key)}
        answer.needs_text = not answer.more
        if logprobs := choice.get("logprobs"):
            answer.more["logprobs"] = logprobs
            # A request may be only for the scores of its prompt, or of one token.
            is_one_token = answer.is_cut_off and len(_objects(_object(logprobs).get("content"))) == 1
            answer.needs_text &= is_chat and not is_one_token
        answers.append(answer)
    return answers


def _token(entry: dict[str, Any]) -> Token:
    """Read an entry of `logprobs`. Minus infinity has become null by now."""
    text = bytes(list(entry.get("bytes") or entry["token"].encode()))
    logprob = -math.inf if entry["logprob"] is None else min(0.0, entry["logprob"])
    return Token(text, logprob, entry.get("id"), list(map(_token, entry.get("top_logprobs") or ())))


def _response(body: dict[str, Any]) -> list[Answer]:
    status = body.get("status", "completed")
    if status not in ("completed", "incomplete") or "output" not in body:
        return []
    why = _object(body.get("incomplete_details")).get("reason") or "max_output_tokens"
    answer = Answer(finish_reason="stop" if status == "completed" else why)
    kinds = ["message"]
    for item in _objects(body["output"]):
        kinds.append(item.get("type", "message"))
        if kinds[-1] == "message":
            _add_content(answer, item.get("content"))
    answer.needs_text = kinds[-1] in ("message", "reasoning") and "function_call" not in kinds
    return [answer]


def _embeddings(body: dict[str, Any]) -> list[Answer]:
    """Return an answer for each vector. A NaN has become null by now."""
    vectors = [each.get("embedding") for each in _objects(body.get("data"))]
    are_whole = all(
        each and (isinstance(each, str) or (isinstance(each, list) and None not in each)) for each in vectors
    )
    return [Answer(needs_text=False)] * len(vectors) if are_whole else []


_READERS: dict[str, Callable[[dict[str, Any]], list[Answer]]] = {
    CHAT: lambda body: _choices(body, is_chat=True),
    COMPLETIONS: lambda body: _choices(body, is_chat=False),
    RESPONSES: _response,
    EMBEDDINGS: _embeddings,
    TEMPLATE: lambda body: [Answer(needs_text=False)] if isinstance(body.get("prompt"), str) else [],
    TOKENIZE: lambda body: [Answer(needs_text=False)] if _objects(body.get("tokens")) else [],
}


def _add_content(answer: Answer, content: Any) -> None:
    """Content is text, or a list of parts. An engine without a reasoning parser leaves the thinking in the text."""
    answer.text += _text_of(content)
    for part in _objects(content):
        answer.reasoning += _text_of(part.get("thinking"))
        answer.refusal += _text_of(part.get("refusal"))
    text = answer.text.lstrip()
    if text.startswith("<think>") or ("\n</think>\n" in text and "<think>" not in text):  # a template may open the tag
        thinking, _, rest = text.removeprefix("<think>").partition("</think>")
        answer.reasoning, answer.text = answer.reasoning + thinking.strip(), rest.lstrip()


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = (part for part in _objects(content) if part.get("type") in ("text", "output_text", None))
    return "".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def _error_in(body: dict[str, Any]) -> dict[str, Any]:
    """Return a reply's error, which is the whole body, or is under "error" in the body or in a choice."""
    for place in (body, *_objects(body.get("choices"))):
        if error := place.get("error"):
            return error if isinstance(error, dict) else {"message": error}
    return body if body.get("object") == "error" else {}


def _status_of(error: dict[str, Any]) -> int:
    for code in map(str, (error.get("code"), error.get("type"))):
        if re.fullmatch("[45][0-9][0-9]", code):
            return int(code)
        if code in _STATUS_OF_CODE:
            return _STATUS_OF_CODE[code]
    return 500


def _words_of(error: dict[str, Any]) -> str:
    """Return an error's message. A gateway keeps its provider's message under "metadata"."""
    words, raw = error.get("message") or error.get("detail") or error, _object(error.get("metadata")).get("raw")
    return f"{words}: {raw}" if raw else str(words)


def _blame(status: int, headers: Mapping[str, str], error: dict[str, Any], words: str) -> ShardrunError:
    said = f"HTTP {status}" + (f": {words[:_LONGEST_MESSAGE].rstrip('.')}" if words else "")
    wait = retry_after(headers)
    if "insufficient_quota" in (error.get("type"), error.get("code")) or (status == 402 and wait is None):
        return UsageError(f"The account has no quota left ({said}).")
    if status == 401:
        return UsageError(f"The engine refuses the key ({said}).\nThe key of an --endpoint is in OPENAI_API_KEY.")
    if 300 <= status < 400:
        target = headers.get("Location", "").partition("?")[0]
        return UsageError(f"The engine's address redirects to {target}. Give that as --endpoint.")
    if _NO_IMAGES.search(words):
        return NoImagesError(f"This model takes no images ({said}).")
    if status == 413 or (status < 500 and _TOO_LONG.search(words)):
        return ItemError(f"The prompt is too long for the engine. {said}.")
    if status in _DROPPED:
        return DroppedError(f"The engine gave no answer ({said}).", wait)
    if status in _BUSY or status == 402:
        return UnavailableError(f"The engine is busy or away ({said}).", wait)
    if status >= 500 and status != 501:
        return ServerError(f"The engine failed. {said}.")
    return RejectedRequestError(f"The engine refuses the request. {said}.")


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[dict[str, Any]]:
    return list(map(_object, value)) if isinstance(value, list) else []
