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
from shardrun.models.llm.replies import json_object

_SAMPLES: tuple[Any, ...] = ({}, [], "", 0, None)


def check_schema(schema: dict[str, Any]) -> None:
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
        root = referencing.Resource.from_contents(schema, DRAFT202012)
        validator = kind(schema, registry=referencing.Registry())
        _try_parts(validator, root, referencing.Registry().resolver_with_root(root))
        _refuse_if_nothing_fits(validator, schema)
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
    for sample in _SAMPLES:
        list(validator.descend(sample, resource.contents, resolver=resolver))
    for inner in resource.subresources():
        if isinstance(inner.contents, dict):
            _try_parts(validator, inner, resolver.in_subresource(inner))


def _refuse_if_nothing_fits(validator: Any, part: dict[str, Any]) -> None:
    """Look for the usual slips, in the parts that every answer must have."""
    if "enum" in part and not any(map(validator.evolve(schema=part).is_valid, part["enum"])):
        raise UsageError(f"-o schema has an enum of which no value fits: {json.dumps(part)[:200]}")
    known = part.get("properties", {})
    for name in part.get("required", ()):
        if isinstance(known.get(name), dict):
            _refuse_if_nothing_fits(validator, known[name])
        elif name not in known and part.get("additionalProperties") is False and "patternProperties" not in part:
            problem = f"-o schema requires {name!r} and forbids it: it is not in properties."
            raise UsageError(problem + suggest(name, known))


class AnswerParser:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._validator = validator_for(schema, Draft202012Validator)(schema, registry=referencing.Registry())

    def parse(self, text: str, is_cut_off: bool) -> Any:
        if is_cut_off and not json_object(text):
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
