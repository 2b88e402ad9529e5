"""`-o choices`: the schema that holds an engine to the labels, and the label that an answer gives."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from shardrun.errors import BadAnswerError
from shardrun.models.llm.replies import Answer

OPENING = r'\{\s*"label"\s*:\s*"'
"""What comes before the label in an answer that follows the schema."""
_IN_JSON = re.compile(rf'\s*(?:```(?:json)?\s*)?{OPENING}((?:[^"\\]|\\.)*)"')
_DRESSING = " \t\r\n\"'`*"


def label_schema(labels: Sequence[str]) -> dict[str, Any]:
    """Return the schema of an answer. OpenAI takes only an object at the top."""
    label = {"type": "string", "enum": list(labels)}
    return {"type": "object", "properties": {"label": label}, "required": ["label"], "additionalProperties": False}


def as_written(label: str) -> bytes:
    """Return what follows the opening for this label, up to its closing quote."""
    return json.dumps(label, ensure_ascii=False)[1:].encode()


def label_of(answer: Answer, labels: Sequence[str]) -> str:
    """Return the label that an answer is. An engine that is not held may add quotes or a full stop, or change case."""
    answer.check()
    said = "" if answer.is_cut_off else answer.text.strip()
    if found := _IN_JSON.match(answer.text):  # whole, even if white space then runs on to the limit
        with contextlib.suppress(ValueError):
            said = json.loads(f'"{found[1]}"')
    if len(alike := [said] if said in labels else [each for each in labels if _bare(each) == _bare(said) != ""]) == 1:
        return alike[0]
    advice = "The engine does not hold the model to them, so name them in the prompt, and ask for nothing else."
    raise BadAnswerError(f"The answer is none of the choices. {advice}", answer.text)


def _bare(text: str) -> str:
    return text.lstrip(_DRESSING).rstrip(_DRESSING + ".。").casefold()
