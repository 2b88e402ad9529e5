"""Judge whether results in half precision keep the promise of `-o precision=auto`. Each task has its own measure."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TRIAL_ITEMS = 64
_WINDOW = 256
"""Only this many of the latest items count, so that a change in the data soon shows. A trial fails if it needs more."""
_DEVIATIONS = 3
"""A lead is safe from this many times the root mean square of the leads' errors. If the errors' tails are exponential,
the label is then wrong for under 1 in 500 of as many items as are close calls."""
_MOST_CLOSE_CALLS = 0.3


class Predictions(dict[str, Any]):
    """The result of `classify`, and how far the model's output for the best class leads the next."""

    def __init__(self, classes: list[int], scores: list[float], names: Any, outputs: list[float]) -> None:
        """`outputs` holds at least the best two, where there are two."""
        pairs = zip(classes, scores, strict=False)
        super().__init__(predictions=[{"index": i, "label": names[i], "score": score} for i, score in pairs])
        self.output, self.lead = outputs[0], outputs[0] - outputs[1] if len(outputs) > 1 else math.inf


class Objects(list[dict[str, Any]]):
    """A detector's result, and how far the nearest score, kept or not, is from the threshold."""

    lead = math.inf


class Difference(NamedTuple):
    """How one item's results differ between the two precisions."""

    error: float
    is_same_choice: bool = True


def _of_labels(exact: Predictions, half: Predictions) -> Difference:
    best, ours = exact["predictions"][0], half["predictions"][0]
    return Difference(abs(best["score"] - ours["score"]), best["index"] == ours["index"])


def _of_objects(exact: Objects, half: Objects) -> Difference:
    def error(one: dict[str, Any], other: dict[str, Any]) -> float:
        corners, others = (np.array([*each["box"].values()]) for each in (one, other))
        shift = max(0, abs(corners - others).max() - 1) / max(1, *(corners[2:] - corners[:2]))  # they are rounded
        return float(max(abs(one["score"] - other["score"]), shift))

    if sorted(each["label"] for each in exact) != sorted(each["label"] for each in half):
        return Difference(0.0, False)
    errors = [min(error(one, other) for other in half if other["label"] == one["label"]) for one in exact]
    return Difference(statistics.fmean(errors or [0.0]))


def _of_vectors(exact: NDArray[Any], half: NDArray[Any]) -> Difference:
    """The error is at least one minus the cosine, and also grows with a difference in length."""
    one, other = (each.astype(np.float64).ravel() for each in (exact, half))
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return Difference(float(((one - other) ** 2).sum()) / max(2 * lengths, 1e-300))


def _of_depths(exact: NDArray[Any], half: NDArray[Any]) -> Difference:
    return Difference(float(abs(exact - half).mean() / max(abs(exact).mean(), 1e-30)))


def _of_masks(exact: NDArray[Any], half: NDArray[Any]) -> Difference:
    return Difference(float((exact != half).mean()))


@dataclass(frozen=True)
class Measure:
    compare: Callable[[Any, Any], Difference]
    limit: float
    describe: Callable[[float], str]
    is_for_each_item: bool = False
    """Whether the limit applies to each item's error, and not to their mean."""


LABELS = Measure(_of_labels, 0.01, "the best score within {:.4f} on average".format)
RANKS = Measure(lambda a, b: Difference(abs(a.output - b.output)), 0.01, "logits within {:.4f} on average".format)
"""For a reranker, whose sigmoid would hide a change of order among scores near 0 or 1."""
DEPTHS = Measure(_of_depths, 0.002, "depths within {:.2%} on average".format)
OBJECTS = Measure(_of_objects, 0.01, "scores and corners within {:.4f} on average".format)
MASKS = Measure(_of_masks, 0.001, lambda error: f"the same class for {100 - 100 * error:.3f} % of pixels")
VECTORS = Measure(_of_vectors, 0.0005 / 2, lambda error: f"a cosine of {1 - error:.6f} at the least", True)
"""Its limit is half of what is promised, since most items are never compared."""


class _Compared(NamedTuple):
    error: float
    is_same_choice: bool
    lead: float
    lead_error: float


class Agreement:
    """Compares the items that have run in both precisions, and says whether half precision is good enough."""

    def __init__(self, measure: Measure) -> None:
        self.compared = 0
        self._measure = measure
        self._latest: deque[_Compared] = deque(maxlen=_WINDOW)
        self._margin = 0.0

    def add(self, exact: Sequence[Any], half: Sequence[Any]) -> None:
        for one, other in zip(exact, half, strict=True):
            error, is_same = self._measure.compare(one, other)
            lead, ours = _lead(one), _lead(other)
            self._latest.append(_Compared(error, is_same, ours, abs(lead - ours) if is_same else lead + ours))
        self.compared += len(exact)
        errors = [each.lead_error**2 for each in self._latest if math.isfinite(each.lead_error)]
        self._margin = _DEVIATIONS * math.sqrt(statistics.fmean(errors or [0.0]))

    def is_close_call(self, half: Any) -> bool:
        return _lead(half) <= self._margin

    @property
    def close_calls(self) -> float:
        """The share of the items whose lead is too small to be trusted in half precision."""
        return statistics.fmean(each.lead <= self._margin for each in self._latest)

    def holds(self) -> bool | None:
        """Return whether the promise is kept, or None while more items could settle it either way."""
        if self._wrong_answers():
            return False
        error, doubt = self._error()
        is_clear = self.compared >= TRIAL_ITEMS
        if not error - doubt <= self._measure.limit or (is_clear and self.close_calls > _MOST_CLOSE_CALLS):
            return False
        if is_clear and error + doubt <= self._measure.limit:
            return True
        return False if self.compared >= _WINDOW else None

    def describe(self) -> str:
        parts = [self._measure.describe(self._error()[0])]
        if any(math.isfinite(each.lead) for each in self._latest):
            wrong = self._wrong_answers()
            others = f"{wrong} other answers" if wrong > 1 else f"{wrong or 'no'} other answer"
            parts += [f"{100 * self.close_calls:.0f} % close calls", others]
        return f"on {len(self._latest)} items, {', '.join(parts)}"

    def _wrong_answers(self) -> int:
        """Count the items whose answer differs although they are no close call, and so would not be run again."""
        return sum(not each.is_same_choice and each.lead > self._margin for each in self._latest)

    def _error(self) -> tuple[float, float]:
        """Return the error of the results as users would get them, and twice its standard error."""
        errors = np.array([0.0 if each.lead <= self._margin else each.error for each in self._latest])
        if self._measure.is_for_each_item:
            return float(errors.max()), 0.0
        return float(errors.mean()), 2 * float(errors.std(ddof=1)) / len(errors) ** 0.5 if len(errors) > 7 else math.inf


def _lead(result: Any) -> float:
    return result.lead if isinstance(result, Predictions | Objects) else math.inf
