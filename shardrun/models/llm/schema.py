"""`-o schema`: check the schema at the start, and each answer against it. No `$ref` is ever fetched."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

import referencing
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from shardrun.errors import BadAnswerError, UsageError


def check_schema(schema: dict[str, Any]) -> None:
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise UsageError(f"-o schema is not a valid JSON Schema: at {error.json_path}, {error.message}.") from None
    if not schema.keys() & kind.VALIDATORS.keys():
        raise UsageError(
            "-o schema asks for nothing, so any answer would fit. It must describe the answer, as in\n"
            '{"type": "object", "properties": {"label": {"enum": ["good", "bad"]}}, "required": ["label"]}'
        )
    root = referencing.Resource.from_contents(schema, DRAFT202012)
    for reference in _unresolvable(root, referencing.Registry().resolver_with_root(root)):
        raise UsageError(f"-o schema refers to {reference}, which is not in it. Put that under $defs.")


def _unresolvable(resource: referencing.Resource[Any], resolver: Any) -> Iterator[str]:
    if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            yield reference
    for inner in resource.subresources():
        yield from _unresolvable(inner, resolver.in_subresource(inner))


class AnswerParser:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._validator = validator_for(schema, Draft202012Validator)(schema, registry=referencing.Registry())

    def parse(self, text: str, is_cut_off: bool) -> Any:
        if is_cut_off:
            message = "The answer was cut off before its JSON ended. Raise -o max_tokens, or the engine's context."
            raise BadAnswerError(message, text)
        try:
            value = json.loads(text, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            raise BadAnswerError(f"The answer is not JSON ({error}). Does the engine follow schemas?", text) from None
        if misfit := best_match(self._validator.iter_errors(value)):
            message = f"The answer does not fit the schema: at {misfit.json_path}, {misfit.message[:300]}."
            raise BadAnswerError(message, text)
        return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")
