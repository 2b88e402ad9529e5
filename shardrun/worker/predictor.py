"""Call `predict`, and deal with a batch that does not fit."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

from shardrun.errors import ItemError
from shardrun.handler import Handler
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.models.loading import load_handler
from shardrun.worker.blame import summary
from shardrun.worker.board import Board
from shardrun.worker.sizing import Sizes
from shardrun.worker.work import Context, Entry

log = logging.getLogger("shardrun")

_ROOM_PAUSE = 0.5
"""Before an item that did not fit alone is tried again: a neighbour on the GPU may be about to finish a batch."""


def predict(handler: Handler, values: list[Any]) -> list[Any]:
    """Return one result for each value, or raise: results must never shift onto their neighbours."""
    count, results = len(values), handler.predict(values)
    if type(results) is not list:
        _check_kind(results)
    results = list(results if isinstance(handler, BuiltIn) else map(_snapshot, results))
    if len(results) != count:
        raise ItemError(f"predict() returned {len(results)} results for a batch of {count}. It must return one each.")
    return results


def _check_kind(results: Any) -> None:
    if isinstance(results, Mapping | Set | str | bytes) or not isinstance(results, Iterable):
        kind = "None" if results is None else f"a {type(results).__name__}"
        raise ItemError(f"predict() must return a list with one result for each item, and it returned {kind}.")
    if hasattr(results, "columns"):
        raise ItemError('predict() returned a table, whose items are its columns. Return table.to_dict("records").')


def _snapshot(result: Any) -> Any:
    """Copy a result's arrays and containers: it is saved later, and `predict` may reuse its buffers meanwhile."""
    kind = type(result)
    if kind is dict:
        return {key: _snapshot(value) for key, value in result.items()}
    if kind is list or kind is tuple:
        return kind(result if result and type(result[0]) is type(result[-1]) is float else map(_snapshot, result))
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":
        return result.detach().clone()
    return result.copy() if kind.__name__ in ("ndarray", "bytearray") else result


class Predictor:
    def __init__(
        self,
        context: Context,
        sizes: Sizes,
        board: Board,
        succeeded: Callable[[list[Entry]], None],
        failed: Callable[[list[Entry], str, BaseException], None],
    ) -> None:
        self.interrupted = False
        """A signal came. A program that had it too may have stopped half-way and still have reported success."""
        self._context = context
        self._sizes = sizes
        self._board = board
        self._succeeded = succeeded
        self._failed = failed
        self._on_cpu: Handler | None = None

    def run(self, batch: list[Entry]) -> float:
        """Return the seconds that it took."""
        search = self._sizes.latest = self._sizes.of(batch[0].shape, batch[0].value)
        started = time.monotonic()
        too_large = self._run_halving(batch)
        seconds = time.monotonic() - started
        if too_large is None:
            search.ran(len(batch), seconds)
        elif too_large > 1:  # one item that fits in no batch says nothing about the others
            search.ran_out_of_memory(too_large)
            log.debug("A batch of %d ran out of memory; going on with %d.", too_large, search.size)
        return seconds

    def _run_halving(self, batch: list[Entry]) -> int | None:
        """Return the smallest batch that ran out of memory, if one did; 0 after another error."""
        try:
            self._call(self._context.handler, batch)
            return None
        except BaseException as error:
            if faults.spoils_the_process(error) or not faults.is_out_of_memory(error):
                self._failed(batch, "predict", error)
                return 0
            message = summary(error)
        faults.free_memory()
        if len(batch) == 1:
            self._too_large_alone(batch, message)
            return 1
        half = len(batch) // 2
        return min(self._run_halving(part) or len(batch) for part in (batch[:half], batch[half:]))

    def _too_large_alone(self, batch: list[Entry], message: str) -> None:
        brief, entry = self._context.brief, batch[0]
        on_gpu = brief.placement.device != "cpu"
        if entry.attempts < brief.retries:
            time.sleep(_ROOM_PAUSE)
        elif brief.cpu_fallback and on_gpu:
            log.warning("%s does not fit the GPU even alone, so it runs on the CPU.", entry.name)
            try:
                self._on_cpu = self._on_cpu or load_handler(brief.model, replace(brief.placement, device="cpu"))
                self._call(self._on_cpu, batch)
            except BaseException as error:
                self._failed(batch, "predict", error)
            return
        mend = " --cpu-fallback would run it on the CPU." if on_gpu else ""
        self._failed(batch, "predict", ItemError(f"Out of memory even in a batch of one.{mend} {message}"))

    def _call(self, handler: Handler, batch: list[Entry]) -> None:
        self._board.show(batch[0].work.ticket.id, batch[0].part, "predict")
        began = time.monotonic()
        try:
            results = predict(handler, [entry.value for entry in batch])
        finally:
            self._board.clear()
            self._context.spend("predict", time.monotonic() - began)
        if self.interrupted:
            return
        for entry, result in zip(batch, results, strict=True):
            entry.value, entry.began = result, began
        self._succeeded(batch)

    def close(self) -> None:
        if self._on_cpu:
            self._on_cpu.close()
