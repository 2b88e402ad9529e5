"""From a row, a text file or an image to the request that is sent for it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from shardrun.errors import ItemError
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.inputs.decode.text import read_text
from shardrun.inputs.globs import Globs
from shardrun.inputs.tables.columns import normalised
from shardrun.item import Item
from shardrun.models.base import MayBeCut
from shardrun.models.llm.options import TEXT_FILES, LlmOptions
from shardrun.models.llm.replies import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, Reply
from shardrun.models.llm.template import cell_text
from shardrun.util.logs import log

OWN_REQUESTS = "-o choices and -o n do not go with batch requests, whose body says what the answer may be."
_TRIAL = "Say OK."
_TRIALS: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": _TRIAL}]},
    COMPLETIONS: {"prompt": _TRIAL, "max_tokens": 1},
    EMBEDDINGS: {"input": _TRIAL},
    RESPONSES: {"input": _TRIAL},
}
"""For each route that a batch file may name, a request that any engine which has the route can answer."""
_KEEP_PROMPTS_WHOLE: dict[str, Any] = {"transforms": [], "plugins": [{"id": "context-compression", "enabled": False}]}
"""OpenRouter otherwise drops the middle of a long prompt. It has had both ways to say this."""
_NOT_FROM_A_ROW = ("model", "stream", "stream_options", "background")
_ABOUT_THE_SCHEMA = "schema|strict|response_format"
_FEW_ALTERNATIVES = 5
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


@dataclass
class EngineRequest(MayBeCut):
    route: str
    body: bytes
    is_from_batch: bool = False
    has_image: bool = False
    replies: list[Reply] = field(default_factory=list)
    """Where an item takes several requests, the replies so far, so that a new attempt does not pay for them again."""

    def varied(self, route: str, **fields: Any) -> "EngineRequest":
        """Return this request with other fields. Those that are None are left out."""
        body = {key: value for key, value in (json.loads(self.body) | fields).items() if value is not None}
        return replace(self, route=route, body=as_bytes(body))

    @property
    def nbytes(self) -> int:
        return len(self.body)


class RequestMaker:
    """Makes the request for each item. Several threads may use it at once."""

    def __init__(self, options: LlmOptions, address: str = "") -> None:
        self.adaptations: frozenset[str] = frozenset()
        """The fields that the engine has refused, and which `adapted` puts another way."""
        self._options = options
        is_openrouter = f".{urlsplit(address).hostname}".endswith(".openrouter.ai")
        self._fields = {
            route: (_KEEP_PROMPTS_WHOLE if is_openrouter and route != EMBEDDINGS else {}) | options.fields(route)
            for route in _TRIALS
        }
        self._templates = [each for each in (options.system, options.prompt) if each]
        self._is_image = Globs(IMAGE_GLOBS).match
        self._is_text = Globs(TEXT_FILES).match

    def is_batch_row(self, row: Any) -> bool:
        return not self._options.prompt and isinstance(row, dict) and "custom_id" in row

    def for_item(self, item: Any) -> EngineRequest:
        if self.is_batch_row(item) and "body" in item:
            return self._from_batch(item)
        if isinstance(item, Item):
            row = item.row if isinstance(item.row, Mapping) else {}
            if self._is_about_an_image(item, row):
                return self._about_image(item, self._cells(row))
            text = read_text(item, encoding=self._options.encoding).removesuffix("\n")
            if "text" not in self._options.names or self._has_text_column(row):
                return self._about_text(self._cells(row), {"text": text})
            item = {**row, "text": text}
        row = item if isinstance(item, Mapping) else {"text": item}
        cells = self._cells(row)
        return self._about_text(cells, None if cells and self._options.prompt else row)

    def _cells(self, row: Mapping[str, Any]) -> dict[str, str]:
        return {name: text for template in self._templates for name, text in template.cells(row).items()}

    def _has_text_column(self, row: Mapping[str, Any]) -> bool:
        return "text" in map(normalised, row)

    def _is_about_an_image(self, item: Item, row: Mapping[str, Any]) -> bool:
        """Whether an item is sent as an image. {text} asks for its text instead, unless a column has that name."""
        if "text" in self._options.names and not self._has_text_column(row):
            return False
        has_no_type = item.part is not None or (item.row is not None and not self._is_text(item.name))
        return bool(self._options.prompt) if has_no_type else self._is_image(item.name)

    def _about_text(self, cells: dict[str, str], unplaced: Mapping[str, Any] | None) -> EngineRequest:
        prompt = [self._options.prompt.fill(cells)] if self._options.prompt else []
        if unplaced is not None:  # nothing says where the text goes, so it comes last
            name, text = self._only_cell(unplaced)
            cells, prompt = {name: text} | cells, [*prompt, text]
        if empty := [name for name, text in cells.items() if not text.strip()]:
            if len(empty) == len(cells):
                raise ItemError(f"There is no text to send: {{{empty[0]}}} is empty.")
            log.warning("{%s} is empty in some rows. They are sent with nothing there.", empty[0], extra={"once": True})
        return self._chat(cells, "\n\n".join(prompt))

    def trial(self, route: str) -> EngineRequest:
        """Make a request with the job's options and none of its data. If it fails, no item is at fault."""
        body = self._fields[route] | _TRIALS[route]
        if route == CHAT and "response_format" in body and not (self._options.schema or self._options.choices):
            # JSON mode needs the word
            body["messages"] = [{"role": "user", "content": f"{_TRIAL} Use JSON."}]
        return EngineRequest(route, as_bytes(body))

    def adapt_to(self, refusal: str) -> bool:
        """Learn from the refusal of a trial, and return whether there is another way to ask.

        OpenAI's reasoning models have another name for the limit, and `strict` goes with only some schemas. The rest is
        what `choices` and `n` can do without.
        """
        options = self._options
        ways = {
            "max_tokens": "max_completion_tokens",
            "strict": (options.schema or options.choices) and _ABOUT_THE_SCHEMA,
            "response_format": options.choices and _ABOUT_THE_SCHEMA,
            "top_logprobs": "top_logprobs" in options.implied and "log.?prob",
            "logprobs": "logprobs" in options.implied and "log.?prob",
            "temperature": "temperature" in options.implied and "temperature",
            "n": options.n > 1 and r"\bn\b|n_cmpl|candidate",
        }
        for way, words in ways.items():
            if words and way not in self.adaptations and re.search(str(words), refusal, re.IGNORECASE):
                self.adaptations |= {way}
                return True
        return False

    def adapted(self, request: EngineRequest) -> bytes:
        if not self.adaptations:
            return request.body
        body = json.loads(request.body)
        if "max_tokens" in self.adaptations and "max_tokens" in body and request.route == CHAT:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if "strict" in self.adaptations:
            match body:
                case {"response_format": {"json_schema": dict(wanted)}} | {"text": {"format": dict(wanted)}}:
                    wanted.pop("strict", None)
        if "top_logprobs" in self.adaptations and body.pop("top_logprobs", None) and "logprobs" not in self.adaptations:
            body["top_logprobs"] = _FEW_ALTERNATIVES
        if "do_sample" in self.adaptations:
            body.setdefault("generation_config", '{"do_sample": true}')
        for key in self.adaptations & {"response_format", "logprobs", "temperature", "n"}:
            body.pop(key, None)
        return as_bytes(body)

    def _only_cell(self, row: Mapping[str, Any]) -> tuple[str, str]:
        if not self._options.prompt and ("custom_id" in row or isinstance(row.get("body"), dict)):
            raise ItemError("This row is no batch request: it needs both custom_id and body.")
        if len(row) != 1:
            raise ItemError(f"This row has {len(row)} columns, and no -o prompt says which the model is to see.")
        ((name, value),) = row.items()
        return name, cell_text(value, name)

    def _about_image(self, item: Item, cells: Mapping[str, str]) -> EngineRequest:
        from shardrun.models.llm.images import data_url

        image = {"url": data_url(item, self._options.size, self._options.max_pixels)}
        words = [{"type": "text", "text": self._options.prompt.fill(cells)}] if self._options.prompt else []
        return self._chat(cells, [{"type": "image_url", "image_url": image}, *words])

    def _chat(self, cells: Mapping[str, str], content: object) -> EngineRequest:
        messages = [*self._system(cells), {"role": "user", "content": content}]
        return EngineRequest(
            CHAT, as_bytes(self._fields[CHAT] | {"messages": messages}), has_image=isinstance(content, list)
        )

    def _system(self, cells: Mapping[str, str]) -> list[dict[str, object]]:
        return [{"role": "system", "content": self._options.system.fill(cells)}] if self._options.system else []

    def _from_batch(self, row: dict[str, Any]) -> EngineRequest:
        """Make the request that a row of a batch file holds. Its fields win over the options, except for the model."""
        body, url = row["body"], row.get("url", f"/v1/{CHAT}")
        if self._options.choices or self._options.n > 1:
            raise ItemError(OWN_REQUESTS)
        if not isinstance(body, dict):
            raise ItemError("This batch request's body is not a JSON object.")
        if (route := str(url).removeprefix("/v1/")) not in _TRIALS or row.get("method", "POST") != "POST":
            raise ItemError(f"A batch request must be a POST to one of /v1/{', /v1/'.join(_TRIALS)}.")
        fields = self._fields[route]
        if body.get("model", fields["model"]) != fields["model"]:
            template = "Some requests name the model %s. They all go to %s."
            log.warning(template, body["model"], fields["model"], extra={"once": True})
        body = fields | {key: value for key, value in body.items() if key not in _NOT_FROM_A_ROW}
        if "max_completion_tokens" in body:
            body.pop("max_tokens", None)
        if route == RESPONSES and isinstance(body.get("text"), dict):
            body["text"] = fields.get("text", {}) | body["text"]
        if self._options.system and route != EMBEDDINGS:
            (system,) = self._system(self._options.system.cells(row))
            if route == RESPONSES:
                body["instructions"] = "\n\n".join(
                    map(str, filter(None, (system["content"], body.get("instructions"))))
                )
            elif isinstance(body.get("messages"), list):
                body["messages"] = [system, *body["messages"]]
            else:
                raise ItemError(f"This request to /v1/{route} has no messages, so -o system cannot be added to it.")
        return EngineRequest(route, as_bytes(body), is_from_batch=True)


def as_bytes(body: dict[str, Any]) -> bytes:
    try:
        return _encode(body).encode()
    except UnicodeEncodeError as error:  # engines answer that with a 500
        odd = error.object[error.start]
        raise ItemError(f"The text is not valid Unicode: it holds the lone surrogate {odd!a}.") from None
    except ValueError:
        raise ItemError("This request holds NaN or Infinity, which JSON cannot.") from None
