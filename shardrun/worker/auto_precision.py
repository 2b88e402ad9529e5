"""`-o precision=auto`: run in half precision, but only while that agrees with float32 on the job's own items.

A worker starts in float32, and keeps some items with their results. Once it has worked long enough for a trial to pay,
it loads the model again in half precision and compares. From then on, close calls and a few items now and then also run
in float32. If half precision ever fails a comparison, it is given up for good.
"""

import gc
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from shardrun.models import faults
from shardrun.models.agreement import TRIAL_ITEMS, Agreement
from shardrun.models.base import BuiltIn
from shardrun.util.logs import log
from shardrun.util.nbytes import bytes_in
from shardrun.worker.messages import Arithmetic

_WORK_BEFORE_TRIAL = 2.0
_MOST_KEPT_BYTES = 256 * 2**20
_CHECK_ONE_IN, _LEAST_CHECKED, _MOST_CHECKED = 128, 4, 32
_SECONDS_BETWEEN_CHECKS = 2.0
_TIMED_ITEMS = 8
_NAMES = {"fp16": "float16", "bf16": "bfloat16"}


class AutoPrecision(BuiltIn):
    """Stands in for a float32 handler in `predict`, for one thread."""

    def __init__(
        self, exact: BuiltIn, load_half: Callable[[str], BuiltIn], clock: Callable[[], float] = time.monotonic
    ) -> None:
        assert exact.measure and exact.half_precision is not None
        self._exact, self._load_half, self._clock = exact, partial(load_half, exact.half_precision), clock
        self._name = _NAMES.get(exact.half_precision)
        reason = f"{self._name} has not been tried yet" if self._name else "the device has no faster arithmetic"
        self.arithmetic = Arithmetic("float32", reason)
        self._agreement = Agreement(exact.measure)
        self._half: BuiltIn | None = None
        self._is_trusted, self._is_over = False, self._name is None
        self._kept: list[tuple[list[Any], list[Any]]] = []
        """Batches with their float32 results, to be compared."""
        self._seconds = self._checked_at = 0.0
        self._in_half = self._unchecked = 0

    @property
    def wants_trial(self) -> bool:
        is_ripe = self._half is not None or (self._has_kept_enough and self._seconds >= _WORK_BEFORE_TRIAL)
        return bool(self._kept) and is_ripe

    def run_trial(self) -> None:
        """Call it between batches. Whatever goes wrong here costs no item anything."""
        kept, self._kept = self._kept, []
        try:
            half = self._half = self._half or self._load_half()
            for batch, results in kept:
                self._agreement.add(results, half.predict(batch))
            if self._agreement.holds() and self._exact.device == "cpu" and not self._gains(half, kept[0][0]):
                self.give_up("is no faster for this model")
            else:
                self._judge()
        except Exception as error:
            self.give_up(f"failed: {faults.first_line(error).rstrip('.')}")

    def start(self, batch: list[Any]) -> Callable[[], list[Any]]:
        if not (self._is_trusted and self._half):
            return self._start_exact(batch)
        try:
            wait = self._half.start(batch)
        except Exception as error:
            results = self._after_failure(batch, error)
            return lambda: results
        return lambda: self._finish(batch, wait)

    def free_memory(self) -> None:
        for handler in filter(None, (self._exact, self._half)):
            handler.free_memory()

    def make_room(self) -> bool:
        """An item does not fit alone. Return whether there was a second copy of the model to free."""
        if had_copy := self._half is not None:
            self.give_up("takes memory that an item needs")
        return had_copy

    def give_up(self, reason: str) -> None:
        self._half, self._kept, self._is_trusted, self._is_over = None, [], False, True
        gc.unfreeze()  # loading froze the copy's objects
        faults.free_memory()
        so_far = f", after {self._in_half:,} items in it" if self._in_half else ""
        self.arithmetic = Arithmetic("float32", f"{self._name} {reason}{so_far}")
        log.info("Running in float32, since %s.", self.arithmetic.evidence, extra={"once": True})

    @property
    def _has_kept_enough(self) -> bool:
        items = [item for batch, _ in self._kept for item in batch]
        return len(items) >= TRIAL_ITEMS or sum(map(bytes_in, items)) >= _MOST_KEPT_BYTES

    def _start_exact(self, batch: list[Any]) -> Callable[[], list[Any]]:
        began, wait = self._clock(), self._exact.start(batch)

        def finish() -> list[Any]:
            results = wait()
            self._seconds += self._clock() - began
            if not (self._is_over or self._is_trusted or self._has_kept_enough):
                some = _spread(len(batch), TRIAL_ITEMS)
                self._kept.append(([batch[at] for at in some], [results[at] for at in some]))
            return results

        return finish

    def _finish(self, batch: list[Any], wait: Callable[[], list[Any]]) -> list[Any]:
        try:
            results = wait()
        except Exception as error:
            return self._after_failure(batch, error)
        checked = self._due_for_check(len(batch))
        again = sorted({*checked, *(at for at, result in enumerate(results) if self._agreement.is_close_call(result))})
        exact = dict(zip(again, self._exact.predict([batch[at] for at in again]), strict=True)) if again else {}
        if checked and self._is_trusted:
            self._agreement.add([exact[at] for at in checked], [results[at] for at in checked])
            self._judge()
        if not self._is_trusted:  # by that check, or by one of the batch before
            return list(self._exact.predict(batch))
        self._in_half += len(batch) - len(exact)
        return [exact.get(at, result) for at, result in enumerate(results)]

    def _due_for_check(self, count: int) -> list[int]:
        self._unchecked += count
        due = min(self._unchecked // _CHECK_ONE_IN, _MOST_CHECKED)
        if due < min(_LEAST_CHECKED, count) or self._clock() < self._checked_at + _SECONDS_BETWEEN_CHECKS:
            return []
        self._unchecked, self._checked_at = 0, self._clock()
        return _spread(count, due)

    def _after_failure(self, batch: list[Any], error: Exception) -> list[Any]:
        if faults.is_device_fault(faults.true_cause(error)):
            raise error
        results = list(self._exact.predict(batch))  # if this raises too, the fault is an item's
        self.give_up(f"failed: {faults.first_line(error).rstrip('.')}")
        return results

    def _judge(self) -> None:
        holds, evidence = self._agreement.holds(), self._agreement.describe()
        if holds is False:
            self.give_up(f"differs too much from it: {evidence}")
        elif holds is None or not self._name:
            self.arithmetic = Arithmetic("float32", f"{self._name} is on trial: {evidence}")
        else:
            self.arithmetic = Arithmetic(self._name, f"it agrees with float32: {evidence}")
            if not self._is_trusted:
                log.info("Switching to %s, since %s.", *self.arithmetic, extra={"once": True})
        self._is_trusted = bool(holds)

    def _gains(self, half: BuiltIn, batch: list[Any]) -> bool:
        """Not every processor that has bfloat16 is quicker in it, and close calls run twice."""

        def seconds(handler: BuiltIn) -> float:
            began = self._clock()
            handler.predict(batch[:_TIMED_ITEMS])
            return self._clock() - began

        return min(seconds(half), seconds(half)) < (1 - self._agreement.close_calls) * seconds(self._exact)


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` places in a batch, evenly apart."""
    return sorted({at * length // count for at in range(count)})
