"""Run a model that cuts and joins its inputs as one that takes them whole, for a pack, a table or a user's part."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardrun.errors import ItemError
from shardrun.item import Item
from shardrun.models.base import BuiltIn, require_file

_LOADED_AHEAD = 2
_SHARED = ("task", "suffix", "include", "device", "runtime", "fast_paths", "weights", "other_suffixes", "batch_size")

_Part = tuple[dict[str, Any], Any]


class _Input(NamedTuple):
    item: Item
    parts: list[_Part] | None
    """Those of a short input, loaded. A longer one is cut while the model runs, so that memory stays flat."""

    @property
    def shape(self) -> tuple[bool]:
        return (self.parts is None,)


class WholeInputs(BuiltIn):
    def __init__(self, model: BuiltIn) -> None:
        self._model, self.first_batch, self.sure_batch = model, model.first_batch, model.sure_batch
        vars(self).update({name: getattr(model, name) for name in _SHARED})

    def set_threads(self, count: int) -> None:
        self._model.set_threads(count)

    def free_memory(self) -> None:
        self._model.free_memory()

    def load(self, item: Item) -> _Input:
        parts = list(itertools.islice(self._parts(require_file(item)), _LOADED_AHEAD + 1))
        return _Input(item, parts if len(parts) <= _LOADED_AHEAD else None)

    def predict(self, batch: list[_Input]) -> list[Any]:
        model, results = self._model, [list[_Part]() for _ in batch]
        model.suffix, model.between_steps = self.suffix, self.between_steps
        each_parts = (self._parts(item) if parts is None else parts for item, parts in batch)
        parts = ((own, *part) for own, some in zip(results, each_parts, strict=True) for part in some)
        while some := list(itertools.islice(parts, max(len(batch), model.batch_size or self.first_batch))):
            for (own, fields, _), result in zip(some, model.predict([value for *_, value in some]), strict=True):
                own.append((fields, result))
        assert model.joined
        return [model.joined(iter(own)) for own in results]

    def _parts(self, item: Item) -> Iterator[_Part]:
        assert self._model.cutter
        for fields, part in self._model.cutter.cut(item, item.name):
            if isinstance(part, ItemError):
                raise part
            yield fields, self._model.load(part)
