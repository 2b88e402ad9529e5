"""The hidden mark beside an output that holds results which a model has cut off, since not every format can say so."""

from collections.abc import Callable, Sequence
from typing import Any

from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage

_MOST_NAMED = 100


def publish_marked(
    storage: RetryingStorage, runner: str, output: str, names: Sequence[str] | None, publish: Callable[[], bool]
) -> bool:
    """Mark an output before it is published, and afterwards clear a mark that is untrue. Return what `publish` does.

    `names` are those of the results that were cut off, or None if the model never cuts any.
    """
    if names is None:
        return publish()
    mark, data = layout.cut_mark(output), layout.dump({"count": len(names), "names": names[:_MOST_NAMED], "by": runner})
    is_new = bool(names) and storage.create(mark, data)
    if names and not is_new:
        storage.put(layout.draft(runner, output), mark, data, replace=True)
    is_first = publish()
    if (is_first and not names) or (is_new and not is_first and storage.read(mark) == data):
        storage.remove_if_allowed(mark)
    return is_first


def read_marks(storage: RetryingStorage, outputs: Sequence[str], may_hold_many: bool) -> dict[str, Any]:
    """Return the `count` of the results that were cut off in these marked outputs, and the first of their `names`."""
    some = sorted(outputs)[: None if may_hold_many else _MOST_NAMED]
    marks = storage.map(lambda output: layout.parse(storage.peek(layout.cut_mark(output))) or {}, some)
    return {
        "count": sum(mark.get("count", 1) for mark in marks) + len(outputs) - len(some),
        "names": [name for mark in marks for name in mark.get("names", ())][:_MOST_NAMED],
    }
