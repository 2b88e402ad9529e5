"""The `-o` options of `llm:`. The runner reads and checks them before any engine starts, and workers get the result."""

import importlib.util
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError, UsageError, missing_extra
from shardrun.inputs.decode.images import IMAGE_GLOBS, MAX_PIXELS
from shardrun.inputs.decode.text import decode_user_file, lookup_encoding, read_user_bytes
from shardrun.inputs.tables.columns import normalised
from shardrun.models.llm.replies import CHAT, EMBEDDINGS, RESPONSES
from shardrun.models.llm.template import Template
from shardrun.models.options import Options
from shardrun.models.spec import ModelSpec, Outline

_TEMPLATES = ("prompt", "system")
_KNOWN = (*_TEMPLATES, "schema", "max_tokens", "temperature", "seed", "body", "encoding", "size", "max_pixels")
TEXT_FILES = ("*.txt", "*.md")
_SET_HERE = {
    "messages": "give -o prompt and -o system",
    "model": "give --model llm:NAME",
    "stream": "answers are saved whole",
    "n": "a result holds one answer",
}


class LlmOptions:
    """The options of `llm:`, read from values that `prepare` has checked."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        options = Options(values, _KNOWN, f"llm:{name}")
        self.prompt, self.system = (Template(options.text(key, "")) if key in options else None for key in _TEMPLATES)
        self.names = tuple(dict.fromkeys(name for each in (self.prompt, self.system) if each for name in each.names))
        self.schema: dict[str, Any] | None = json.loads(options.text("schema", "null"))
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
        return {"model": self._name, **self._own_fields(route), **self._body}

    def _own_fields(self, route: str) -> dict[str, Any]:
        if route == EMBEDDINGS:
            return {}
        wanted = self.schema and {"name": "answer", "schema": self.schema, "strict": True}
        fields: dict[str, Any]
        if route == RESPONSES:
            fields = {
                "max_output_tokens": self._max_tokens,
                "text": wanted and {"format": {"type": "json_schema", **wanted}},
            }
        else:
            fields = {
                "max_tokens": self._max_tokens,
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
    outline = Outline(".json", (".json", ".txt", ".md"), IMAGE_GLOBS if takes_images else TEXT_FILES, hint)
    return replace(spec, options=values, outline=outline)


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
