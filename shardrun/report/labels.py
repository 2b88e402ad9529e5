"""How often each label occurs in a job's results, and which results the model was least sure of."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardrun.formats.flat import SCORES, cells_of, holds_dicts
from shardrun.job.sinks.sink import Found

_LABELS = ("label", "entity_group", "entity", "token_str")
_LONGEST_VALUE, _FEW_VALUES, _MOST_FIELDS = 60, 20, 32
_CHARTS, _BARS, _LEAST_SURE = 4, 12, 6
_GIVE_UP_AFTER = 300

Box = tuple[float, ...]
"""Its left, top, right and lower edge."""


class Prediction(NamedTuple):
    label: str
    score: float | None
    box: Box | None = None
    is_placed: bool = False
    """Whether it labels one place in the input, such as a box, and is not an alternative to the other labels."""


def is_answer(result: Any) -> bool:
    """Whether the result is the answer of an `llm:` model."""
    return isinstance(result, dict) and all(isinstance(result.get(key), str) for key in ("text", "finish_reason"))


def answers_in(result: Any) -> list[dict[str, Any]]:
    """Return the answers of an `llm:` model that was asked for several."""
    answers = result.get("answers") if isinstance(result, dict) else None
    return answers if isinstance(answers, list) and all(map(is_answer, answers)) else []


def predictions_in(result: Any) -> list[Prediction]:
    """Find the labels and scores in a result of `classify`, a Transformers pipeline or a typical handler."""
    match result:
        case {"labels": list(labels), "scores": list(scores)} if len(labels) == len(scores):
            rows = [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
        case dict() if not any(name in result for name in _LABELS):
            lists = list(filter(holds_dicts, result.values()))
            rows = lists[0] if len(lists) == 1 else []
        case dict():
            rows = [result]
        case _:
            rows = result if holds_dicts(result) else []
    found = list(filter(None, map(_prediction, rows)))
    return found if len(found) == len(rows) else []


def _prediction(row: dict[str, Any]) -> Prediction | None:
    if not isinstance(label := next((row[name] for name in _LABELS if name in row), None), str | int):
        return None
    score = next((float(row[name]) for name in SCORES if _is_number(row.get(name))), None)
    box = box_in(row)
    return Prediction(str(label)[:100], score, box, bool(box) or any(name in row for name in ("box", "bbox", "start")))


def box_in(fields: Mapping[str, Any]) -> Box | None:
    """Find where a prediction or a part says that it is: in its `box`, or else in its fields themselves."""
    box = fields.get("box")
    for place in (box.tolist() if isinstance(box, np.ndarray) else box, fields):
        match place:
            case {"xmin": x, "ymin": y, "xmax": right, "ymax": low} | [x, y, right, low] if _are_numbers(
                x, y, right, low
            ):
                return float(min(x, right)), float(min(y, low)), float(max(x, right)), float(max(y, low))
            case {"x": x, "y": y, "width": width, "height": height} if _are_numbers(x, y, width, height):
                return float(x), float(y), float(x + abs(width)), float(y + abs(height))
    return None


def _are_numbers(*values: Any) -> bool:
    return all(map(_is_number, values))


def _is_number(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float | np.floating) else type(value) is int and abs(value) < 2**63


class Chart(NamedTuple):
    name: str
    bars: list[tuple[str, int]]
    total: int
    other_values: int


class Overview(NamedTuple):
    read: int
    """How many results the charts and the least sure are taken from."""
    charts: list[Chart]
    least_sure: list[Found]


def summarise(results: Iterable[Found]) -> Overview:
    """Count the labels and the values of any field that has only a few short ones, and find the least sure results."""
    labels, fields, unsure, read = Counter[str](), dict[str, Counter[str]](), list[tuple[float, int, Found]](), 0
    could_have_labels = False
    for found in results:
        if "result" not in (line := found.line or {}):
            continue
        read += 1
        result = line["result"]
        if (answers := answers_in(result)) or is_answer(result):
            result = _what_is_said(result if "label" in result or not answers else answers[0])
        predictions = predictions_in(result)
        if predictions and not predictions[0].is_placed:
            predictions = [max(predictions, key=lambda each: each.score or 0)]
        labels.update(each.label for each in predictions)
        if scores := [each.score for each in predictions if each.score is not None]:
            (heapq.heappush if len(unsure) < _LEAST_SURE else heapq.heappushpop)(unsure, (-min(scores), -read, found))
        _count_fields(fields, result)
        could_have_labels |= isinstance(result, list) and not result
        if read == _GIVE_UP_AFTER and not (labels or could_have_labels or any(map(_has_few, fields.values()))):
            break
    counted = {"label": labels} if labels else {}
    counted |= {name: counts for name, counts in fields.items() if _has_few(counts) and name not in counted}
    charts = [
        Chart(name, counts.most_common(_BARS), counts.total(), max(0, len(counts) - _BARS))
        for name, counts in list(counted.items())[:_CHARTS]
    ]
    return Overview(read, charts, [found for *_, found in sorted(unsure, reverse=True)])


def _what_is_said(answer: dict[str, Any]) -> Any:
    if "label" in answer:
        return answer.get("predictions") or {"label": answer["label"]}
    return answer["json"] if "json" in answer else {"answer": answer["text"]}


def _count_fields(fields: dict[str, Counter[str]], result: Any) -> None:
    for path, value in cells_of(result).items():
        if isinstance(value, str | bool) and (
            (name := ".".join(path) or "result") in fields or len(fields) < _MOST_FIELDS
        ):
            counts = fields.setdefault(name, Counter())
            if len(counts) <= _FEW_VALUES:
                counts[str(value).lower() if isinstance(value, bool) else value.strip()[: _LONGEST_VALUE + 1]] += 1


def _has_few(counts: Counter[str]) -> bool:
    return len(counts) <= min(_FEW_VALUES, counts.total() // 2) and max(map(len, counts)) <= _LONGEST_VALUE
