"""The `-o` options of `llm:`. The runner reads and checks them before any engine starts, and workers get the result."""

import importlib.util
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError, UsageError, missing_extra
from shardrun.inputs.decode.images import IMAGE_GLOBS, MAX_PIXELS
from shardrun.inputs.decode.text import decode_user_file, lookup_encoding, read_user_bytes
from shardrun.inputs.tables.columns import normalised
from shardrun.models.llm.labels import as_written, label_schema
from shardrun.models.llm.replies import CHAT, EMBEDDINGS, RESPONSES
from shardrun.models.llm.template import Template
from shardrun.models.options import Options
from shardrun.models.spec import ModelSpec, Outline

_TEMPLATES = ("prompt", "system")
_OF_THE_ANSWER = ("schema", "choices", "n", "max_tokens", "temperature", "seed", "body")
_KNOWN = (*_TEMPLATES, *_OF_THE_ANSWER, "encoding", "size", "max_pixels")
TEXT_FILES = ("*.txt", "*.md")
_SET_HERE = {
    "messages": "give -o prompt and -o system",
    "model": "give --model llm:NAME",
    "stream": "answers are saved whole",
    "n": "give -o n",
}
_AGAINST_CHOICES = ("grammar", "json_schema", "structured_outputs", "regex", "stop", "logit_bias", "tools")
_AROUND_A_LABEL = 32
"""The tokens that are allowed for the JSON and the white space around a label."""
_MOST_ALTERNATIVES = 20
"""The most that OpenAI, vLLM and Ollama give for each token."""


class LlmOptions:
    """The options of `llm:`, read from values that `prepare` has checked."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        options = Options(values, _KNOWN, f"llm:{name}")
        self.prompt, self.system = (Template(options.text(key, "")) if key in options else None for key in _TEMPLATES)
        self.names = tuple(dict.fromkeys(name for each in (self.prompt, self.system) if each for name in each.names))
        self.schema: dict[str, Any] | None = json.loads(options.text("schema", "null"))
        self.choices: list[str] = json.loads(options.text("choices", "[]"))
        self.n = options.integer("n", 1)
        self.encoding = options.text("encoding", None)
        self.size = options.integer("size", None)
        self.max_pixels = options.integer("max_pixels", MAX_PIXELS)
        self._name = name
        self._body: dict[str, Any] = json.loads(options.text("body", "{}"))
        self._max_tokens = options.integer("max_tokens", None)
        self._sampling = {
            "temperature": options.number("temperature", None),
            "seed": options.integer("seed", None, minimum=0),
        }
        if not 0 <= (self._sampling["temperature"] or 0) <= 2:
            raise options.invalid("temperature", "from 0 to 2")
        for key, value in self._body.items():
            if key in _SET_HERE and value != {"stream": False, "n": 1}.get(key):
                raise UsageError(f"-o body cannot hold {key!r}: {_SET_HERE[key]}.")
            if key in self._own_fields(CHAT):
                raise UsageError(f"-o body cannot hold {key!r}: another -o has set that.")
            if self.choices and key in _AGAINST_CHOICES:
                raise UsageError(f"-o body cannot hold {key!r}: -o choices says what the answer may be.")
        if self.choices:
            options.refuse(["schema"], "does not go with -o choices, which says what the answer may be")
        temperature = self.fields(CHAT).get("temperature")
        if self.n > 1 and temperature == 0:
            raise UsageError(f"At temperature 0, -o n={self.n} would give one answer {self.n} times. Leave one out.")
        if self.choices and self.n == 1 and temperature:
            raise UsageError("-o choices gives the likeliest label, at any temperature. To draw labels, add -o n=5.")

    @property
    def is_fixed(self) -> bool:
        """Whether equal requests have one answer."""
        fields = self.fields(CHAT)
        return fields.get("temperature") == 0 or fields.get("seed") is not None

    def cells_read(self, row: Mapping[str, Any], has_file: bool) -> object:
        """Return as much of a row as its request depends on."""
        templates = [each for each in (self.system, self.prompt) if each]
        if has_file and "text" not in map(normalised, row):
            row = {**row, "text": ""}  # the file's text takes that name
        cells = {name: text for template in templates for name, text in template.cells(row).items()}
        return cells if has_file or (cells and self.prompt) else row

    def refuse_typos(self, columns: Collection[str]) -> None:
        try:
            for template in filter(None, (self.prompt, self.system)):
                template.also_named(columns)
        except ItemError as error:
            raise UsageError(str(error)) from None

    def fields(self, route: str) -> dict[str, Any]:
        """Return what every request to a route has beside its prompt, under that route's names."""
        implied = self.implied if route == CHAT else {}
        return {"model": self._name, **implied, **self._own_fields(route), **self._body}

    @property
    def implied(self) -> dict[str, Any]:
        """The fields that `choices` and `n` need, unless the user has given them."""
        given = self._own_fields(CHAT) | self._body
        fields: dict[str, Any] = {}
        if self.choices and "max_completion_tokens" not in given:
            fields["max_tokens"] = max(len(as_written(label)) for label in self.choices) + _AROUND_A_LABEL
        if self.n > 1:
            fields["temperature"] = 1  # by default, some engines do not sample
        elif self.choices:
            fields |= {"temperature": 0, "logprobs": True, "top_logprobs": _MOST_ALTERNATIVES}
        return {key: value for key, value in fields.items() if key not in given}

    def _own_fields(self, route: str) -> dict[str, Any]:
        if route == EMBEDDINGS:
            return {}
        schema = label_schema(self.choices) if self.choices else self.schema
        wanted = schema and {"name": "answer", "schema": schema, "strict": True}
        fields: dict[str, Any]
        if route == RESPONSES:
            fields = {
                "max_output_tokens": self._max_tokens,
                "text": wanted and {"format": {"type": "json_schema", **wanted}},
            }
        else:
            fields = {
                "max_tokens": self._max_tokens,
                "n": self.n if self.n > 1 else None,
                "response_format": wanted and {"type": "json_schema", "json_schema": wanted},
            }
        return {key: value for key, value in (fields | self._sampling).items() if value is not None}


def prepare(spec: ModelSpec, has_rows: bool, rows_give_files: bool) -> ModelSpec:
    """Put the files' contents in place of their names, so that the manifest and every worker have the same."""
    if not importlib.util.find_spec("jsonschema"):
        raise missing_extra(f"llm:{spec.target}", "llm")
    if spec.task:
        raise UsageError("--task does not go with llm:. The prompt says what is to be done.")
    values = {key: value for key, value in spec.options.items() if value is not None}
    given = Options(values, _KNOWN, f"llm:{spec.target}")
    for key in values.keys() & _TEMPLATES:
        if isinstance(values[key], dict | list) or not str(values[key]).strip():
            raise given.invalid(key, "text, or @FILE")
        values[key] = _read(str(values[key])[1:], key) if str(values[key]).startswith("@") else str(values[key])
    for key in values.keys() & {"schema", "body"}:
        values[key] = _as_json(values[key], key)
    if "choices" in values:
        values["choices"] = json.dumps(_labels(given), ensure_ascii=False)
    options = LlmOptions(spec.target, values)
    if options.schema is not None:
        from shardrun.models.llm.schema import check_schema

        check_schema(options.schema)
    if options.encoding:
        lookup_encoding(options.encoding, "-o encoding")
    if has_rows and not rows_give_files:
        given.refuse(["size", "max_pixels"], "is for images")
    if unknown := [name for name in options.names if name != "text" and not has_rows]:
        raise UsageError(
            f"The prompt has {{{unknown[0]}}}, but a file has only {{text}}.\n"
            f"For a table's columns, add --split ROWS. For the braces themselves, write {{{{{unknown[0]}}}}}."
        )
    if rows_give_files or not has_rows:
        options.refuse_typos(["text"])
    takes_images = options.prompt is not None and "text" not in options.names
    hint = "To give it text files, put {text} in the prompt." if takes_images else "For images, leave out {text}."
    hint = hint if options.prompt else "For images, give -o prompt."
    suffixes = (".json",) if options.n > 1 else (".json", ".txt", ".md")
    outline = Outline(".json", suffixes, IMAGE_GLOBS if takes_images else TEXT_FILES, hint)
    return replace(spec, options=values, outline=outline)


def _labels(options: Options) -> list[str]:
    """Return the labels of `choices`, which are a list, a list in JSON, or a text with commas."""
    if isinstance(value := options.value("choices"), str):
        try:
            value = json.loads(value) if value.startswith("[") else value.split(",")
        except ValueError:
            raise options.invalid("choices", 'a,b,c or a list in JSON, as in ["a, b", "c"]') from None
    is_list = isinstance(value, list) and all(isinstance(each, str | int | float) for each in value)
    labels = [each.strip() if isinstance(each, str) else json.dumps(each) for each in value] if is_list else []
    if (
        len(labels) < 2
        or len(set(labels)) < len(labels)
        or not all(labels)
        or re.search("[\ud800-\udfff]", "".join(labels))
    ):
        raise options.invalid("choices", "two or more different labels, with commas between them")
    return labels


def _read(name: str, what: str) -> str:
    """Return the text of a file that an option names, without its last line feed."""
    text = decode_user_file(read_user_bytes(Path(name), f"{what} file"), name).removesuffix("\n")
    if not text.strip():
        raise UsageError(f"The {what} file {name} is empty.")
    return text


def _as_json(value: Any, key: str) -> str:
    """Return the text of a JSON object that was given as a table, as JSON, or as a file's name."""
    where = f"-o {key}"
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        value = _read(where := value.removeprefix("@"), key)
    try:
        value = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a JSON object, in braces.")
    return text
