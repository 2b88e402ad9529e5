"""What a worker's rows and files were given, for their keys, and the answers that equal rows share."""

import itertools
import random
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from shardrun.inputs.content import Reading
from shardrun.job.content.keys import Basis, given_digest
from shardrun.storage import Storage

_MOST_REMEMBERED = 64 << 20
_samples = itertools.count(random.SystemRandom().getrandbits(31))


class Subject:
    """One row or file, which all its parts share."""

    __slots__ = ("_basis", "_model", "_path", "_reading", "_sample", "_text", "given")

    def __init__(self, found: tuple[str, str | None] | None, model: str) -> None:
        """`found` is what `Given.of` returns."""
        self._text, self._path = found or ("", None)
        self._model, self._sample = model, f"{next(_samples) & 0xFFFFFFFF:08x}"
        self._reading: Reading | None = None
        self.given = given_digest(self._text) if found and not self._path else ""
        """It is known at once, unless a file has to be read for it."""
        self._basis = None if self._path else Basis(self.given and self.given + model + self._sample)

    def begin(self, root: Storage, item: Any) -> None:
        """Call this before the item is read, for each attempt."""
        if self._path:
            item.reading = self._reading = Reading(root, self._path)
            self._basis = None

    def share(self, answer: "SharedAnswer") -> None:
        """Take an equal row's key with its answer, so that `redo` of either voids both."""
        self._basis = answer.basis

    def basis(self, is_final: bool) -> Basis:
        """Call this once the model has run. A file on a filesystem is looked at each time, unless that `is_final`."""
        if basis := self._basis:
            return basis
        stamp, digest = self._reading.content() if self._reading else ("", "")
        key = digest and given_digest(self._text, digest) + self._model + self._sample
        basis = Basis(key, (self._path or "", stamp, digest))
        self._basis = basis if is_final else None
        return basis


@dataclass(eq=False)
class SharedAnswer:
    """The outcome of the first of some equal rows."""

    waiting: list[Any] | None = field(default_factory=list)
    """The entries of the others, until it is known."""
    outcome: Any = None
    """The result and whether it was cut off, or the failure."""
    basis: Basis | None = None
    began: float = 0.0
    size: int = 0


class SharedAnswers:
    """The answers of one worker, by what the model was given. The oldest are forgotten. Threads may share it."""

    def __init__(self) -> None:
        self._answers = OrderedDict[str, SharedAnswer]()
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._lock = threading.Lock()

    def find(self, given: str) -> tuple[SharedAnswer, bool]:
        """Return the answer, and whether the caller is the first to ask, and must `settle` it."""
        with self._lock:
            if answer := self._answers.get(given):
                self._answers.move_to_end(given)
                return answer, False
            self._answers[given] = answer = SharedAnswer()
            return answer, True

    def must_wait(self, answer: SharedAnswer, entry: Any) -> bool:
        with self._lock:
            if answer.waiting is not None:
                answer.waiting.append(entry)
            return answer.waiting is not None

    def settle(self, given: str, answer: SharedAnswer, outcome: Any, size: int | None) -> list[Any]:
        """Return the entries that have waited. Without a size, as for a failure, it is not remembered."""
        with self._lock:
            waiting, answer.waiting, answer.outcome = answer.waiting or [], None, outcome
            if size is None:
                self._answers.pop(given, None)
            elif given in self._answers:
                self._sizes[given] = 4 * size + 500
                self._size += self._sizes[given]
            while self._size > _MOST_REMEMBERED:
                self._size -= self._sizes.pop(self._answers.popitem(last=False)[0], 0)
            return waiting
