"""The failure record, written in place of a failed item's output."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage

_PARTICULARS = re.compile(r"""(?<!\w)/[^\s'"]+|0x[0-9a-f]+|\d+(\.\d+)?""")
_TRIED_WITH = re.compile(r"Out of memory[a-z, ]* with (\d+) GiB")


@dataclass(frozen=True)
class Failure:
    item: str
    error: str
    stage: str = ""
    """"load", "predict" or "save"."""
    traceback: str = ""
    host: str = ""
    device: str = ""
    attempts: int = 1
    input_changed: float | None = None
    """When the file that failed had last changed, or 0 if it was missing. Its record may be written much later."""
    gpu_gib: int = 0
    """If it ran out of GPU memory, how much its worker had, where that is known."""

    def encode(self) -> bytes:
        return layout.dump(asdict(self))

    @classmethod
    def decode(cls, data: bytes | None, output: str) -> Self:
        """Read a record. A damaged one still counts as a failure, under its output's name."""
        record = {"item": output, "error": "its failure record cannot be read"} | (layout.parse(data) or {})
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})  # type: ignore[arg-type]


def may_fit(line: dict[str, Any], gpu_gib: Callable[[], int]) -> bool:
    """Whether a piece's line is an error for lack of GPU memory, with less than this. Only its words can tell."""
    return bool((tried := _TRIED_WITH.match(str(line.get("error")))) and int(tried[1]) < gpu_gib())


def by_cause(failures: list[dict[str, Any]]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Group failures whose errors differ only in the item's name, paths and numbers. The largest group is first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for failure in failures:
        error, item = str(failure["error"]).partition("\n")[0], str(failure["item"])
        for name in (item, item.rpartition("/")[2]):
            error = error.replace(name, "ITEM") if len(name) > 3 else error  # a short one may be part of a word
        groups.setdefault(_PARTICULARS.sub("#", error), []).append(failure)
    ranked = sorted(groups.values(), key=len, reverse=True)
    return [(str(group[0]["error"]).partition("\n")[0], group) for group in ranked]


def read_failures(storage: RetryingStorage, outputs: list[str]) -> list[Failure]:
    return storage.map(lambda output: Failure.decode(storage.peek(layout.failure_record(output)), output), outputs)
