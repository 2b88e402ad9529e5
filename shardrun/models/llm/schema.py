"""`-o schema`: check the schema at the start, and each answer against it. No `$ref` is ever fetched."""

import json
from typing import Any, NoReturn

import referencing
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from shardrun.errors import BadAnswerError, UsageError, suggest

_SAMPLES: tuple[Any, ...] = ({}, [], "", 0, None)


def check_schema(schema: dict[str, Any]) -> None:
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
        root = referencing.Resource.from_contents(schema, DRAFT202012)
        _try_parts(kind(schema, registry=referencing.Registry()), root, referencing.Registry().resolver_with_root(root))
    except SchemaError as error:
        raise UsageError(f"-o schema is not a valid JSON Schema: at {error.json_path}, {error.message}.") from None
    except Unresolvable as error:
        raise UsageError(f"-o schema refers to {error.ref}, which is not in it. Put that under $defs.") from None
    except RecursionError:
        raise UsageError("-o schema is nested too deeply, or has a $ref that leads only to itself.") from None
    except (TypeError, AttributeError):
        raise UsageError("-o schema has a $ref to something that is not a schema.") from None
    if not schema.keys() & kind.VALIDATORS.keys():
        raise UsageError(
            "-o schema asks for nothing, so any answer would fit. It must describe the answer, as in\n"
            '{"type": "object", "properties": {"label": {"enum": ["good", "bad"]}}, "required": ["label"]}'
        )


def _try_parts(validator: Any, resource: referencing.Resource[Any], resolver: Any) -> None:
    """Use each part of a schema once, so that what would go wrong with every answer goes wrong now."""
    if not isinstance(part := resource.contents, dict):
        return
    for sample in _SAMPLES:
        list(validator.descend(sample, part, resolver=resolver))
    if part.get("enum") == []:
        raise UsageError("-o schema has an empty enum, which no answer can fit.")
    if part.get("additionalProperties") is False and "patternProperties" not in part:
        known = part.get("properties", {})
        for name in (each for each in part.get("required", ()) if each not in known):
            raise UsageError(
                f"-o schema requires {name!r} and forbids it: it is not in properties.{suggest(name, known)}"
            )
    for inner in resource.subresources():
        _try_parts(validator, inner, resolver.in_subresource(inner))


class AnswerParser:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._validator = validator_for(schema, Draft202012Validator)(schema, registry=referencing.Registry())

    def parse(self, text: str, is_cut_off: bool) -> Any:
        if is_cut_off:
            message = "The answer was cut off before its JSON ended. Raise -o max_tokens, or the engine's context."
            raise BadAnswerError(message, text)
        try:
            value = json.loads(text, parse_constant=_refuse)
            misfit = best_match(self._validator.iter_errors(value))
        except RecursionError:
            raise BadAnswerError("The answer is nested too deeply.", text) from None
        except ValueError as error:
            raise BadAnswerError(f"The answer is not JSON ({error}). Does the engine follow schemas?", text) from None
        if misfit:
            message = f"The answer does not fit the schema: at {misfit.json_path}, {misfit.message[:300]}."
            raise BadAnswerError(message, text)
        return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")
