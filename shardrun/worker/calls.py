"""One call of a handler's `predict` or `close`. Results are counted, and copied out of the handler's reach."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.depth import TOO_DEEP
from shardrun.formats.encode import SCALAR_TYPES, is_a
from shardrun.handler import Handler
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.util import event_loop
from shardrun.worker.work.base import Context


def predict(context: Context, handler: Handler, values: list[Any]) -> list[Any]:
    """Return one result for each value, or raise."""
    if context.traits.loop == "async":
        return [event_loop.run(predict_one(context, value)) for value in values]
    count, results = len(values), handler.predict(values)
    if not context.traits.is_built_in:
        if type(results) is not list:
            _check_kind(results)
        # A handler's own `save` gets its tensors where `predict` left them.
        to_host = not context.traits.has_own_save
        if to_host and is_a(results, "torch", "Tensor"):
            results = _snapshot(results, to_host)  # one transfer for the whole batch
        results = [_snapshot(result, to_host) for result in results]
        if context.config.placement.device != "cpu":  # so that its time, and a kernel's fault, are this batch's
            faults.wait_for_device()
    return _one_each(results, count)


async def predict_one(context: Context, value: Any) -> Any:
    result = await context.handler.predict(value)
    return result if context.traits.is_built_in else _snapshot(result, not context.traits.has_own_save)


def close(handler: Handler) -> None:
    if inspect.isawaitable(closing := handler.close()):
        event_loop.run(closing)


def start(handler: BuiltIn, values: list[Any]) -> Callable[[], list[Any]]:
    """Give the values to the device. The function that is returned does the rest of `predict`."""
    wait = handler.start(values)
    return lambda: _one_each(wait(), len(values))


def _one_each(results: list[Any], count: int) -> list[Any]:
    """Results must never shift onto their neighbours."""
    if len(results) != count:
        raise ItemError(f"predict() returned {len(results)} results for a batch of {count}. It must return one each.")
    return results


def _snapshot(result: Any, to_host: bool) -> Any:
    """Copy a result's arrays and containers: it is saved later, and `predict` may reuse its buffers meanwhile."""
    kind = type(result)
    if kind in SCALAR_TYPES:
        return result
    try:
        if kind is dict:
            return {key: _snapshot(value, to_host) for key, value in result.items()}
        if kind is list or kind is tuple:
            floats = result and type(result[0]) is type(result[-1]) is float
            return kind(result if floats else (_snapshot(each, to_host) for each in result))
    except RecursionError:
        raise ItemError(TOO_DEEP) from None
    if is_a(result, "torch", "Tensor"):
        if result.is_cuda:  # a copy waits only for its own stream, and the handler may have used another
            faults.wait_for_device()
        return result.detach().to("cpu" if to_host else result.device, copy=True)
    return result.copy() if kind.__name__ in ("ndarray", "bytearray") else result


def _check_kind(results: Any) -> None:
    if isinstance(results, Mapping | Set | str | bytes) or not isinstance(results, Iterable):
        kind = "None" if results is None else f"a {type(results).__name__}"
        raise ItemError(f"predict() must return a list with one result for each item, and it returned {kind}.")
    if hasattr(results, "columns"):
        raise ItemError('predict() returned a table, whose items are its columns. Return table.to_dict("records").')
