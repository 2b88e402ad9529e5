"""The job's manifest. It keeps two models from mixing their results in one OUT by accident."""

import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from shardrun._version import __version__
from shardrun.errors import NoJobError, UsageError
from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.models.fingerprint import slow_hash
from shardrun.storage import HIDDEN, RetryingStorage, without_secrets

_SHOWN = 80


@dataclass(frozen=True)
class Manifest:
    shape: dict[str, Any]
    """The settings that decide the items and their outputs' names. They never change."""
    model: dict[str, dict[str, str]]
    """By label, what shapes results: a "text", and for a file its "content" digest. It changes only on request."""
    source: str = ""
    """A digest of the handler's source, which may change."""
    task_asked: str | None = None
    suffix: str = ""
    """The handler's own suffix and file types, so that a later run can find nothing to do without loading it."""
    include: list[str] = field(default_factory=list)
    input: str = ""
    """Where the runner that wrote this saw IN. `collect`, `redo` and `report` look there; a run never does."""
    format: int = layout.FORMAT
    written_by: str = __version__

    def __post_init__(self) -> None:
        """Keep only a hash of each secret, also of one that the stored manifest has in the clear."""
        words = [
            f"{label}={fact['text']}" if label.startswith("-o ") else fact["text"] for label, fact in self.model.items()
        ]
        for (label, fact), shown in zip(self.model.items(), without_secrets(words), strict=True):
            if shown == HIDDEN != fact["text"] and "content" not in fact:  # or it names a file
                self.model[label] = {"text": HIDDEN, "content": slow_hash(fact["text"])}

    @property
    def cut(self) -> str | None:
        """The name of the model's own cutter, if it has one."""
        return self.shape.get("cut")

    @property
    def digest(self) -> str:
        facts = {label: fact.get("content", fact["text"]) for label, fact in self.model.items()}
        return layout.digest(json.dumps([self.shape, facts], sort_keys=True))

    @property
    def title(self) -> str:
        """The model or the command, to display."""
        words = [fact["text"] for label, fact in self.model.items() if label.startswith("word ")]
        return shlex.join(words) if words else self.model["model"]["text"]

    @property
    def is_llm(self) -> bool:
        return self.title.startswith("llm:")

    def encode(self) -> bytes:
        return layout.dump({"format": self.format} | asdict(self))

    @classmethod
    def read(cls, storage: RetryingStorage) -> Self | None:
        data = storage.read(layout.JOB)
        if data is None:
            return None
        record = layout.parse(data) or {}
        if isinstance(version := record.get("format"), int) and version > layout.FORMAT:
            raise UsageError(
                f"{storage.location} is in format {version}, and shardrun {__version__} knows only formats up to "
                f"{layout.FORMAT}.\nUpgrade shardrun."
            )
        if not (isinstance(record.get("shape"), dict) and isinstance(record.get("model"), dict) and version):
            raise UsageError(
                f"The job's manifest, {storage.location}/{layout.JOB}, is damaged.\n"
                "Remove it and run the same command as before: the outputs are kept."
            )
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})

    @classmethod
    def require(cls, storage: RetryingStorage) -> Self:
        if record := cls.read(storage):
            return record
        if not storage.exists(""):
            raise NoJobError(f"{storage.location} does not exist.")
        raise NoJobError(f"{storage.location} holds no job: it has no {layout.JOB}. Is a run still loading its model?")

    def shape_change(self, new: Self) -> str | None:
        """Say how a run's output names or items differ from this job's, if they do."""
        for name in new.shape | self.shape:
            if (value := new.shape.get(name)) != self.shape.get(name):
                return f"{as_flag(name, self.shape.get(name))}, and this run has {as_flag(name, value)}"
        return None

    def model_change(self, new: Self) -> str | None:
        """Say how a run's model differs. The task and the weights count only once `new` knows them."""
        for label in self._changed(new):
            old_fact, new_fact = self.model.get(label), new.model.get(label)
            if old_fact and new_fact and old_fact["text"] == new_fact["text"]:
                old_hash, new_hash = old_fact["content"][-32:][:8], new_fact["content"][-32:][:8]
                what = old_fact["text"].replace(HIDDEN, f"value of {label}")
                return f"another {what} (hash {old_hash}), and this run's has hash {new_hash}"
            if label == "model" or label.startswith("word "):
                return f"{self.title}, and this run has {new.title}"
            pairs = zip(*(each["text"] if each else "" for each in (old_fact, new_fact)), strict=False)
            alike = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            return f"{_fact(label, old_fact, alike)}, and this run has {_fact(label, new_fact, alike)}"
        return None

    def _changed(self, new: Self) -> Iterator[str]:
        for label in self.model | new.model:
            old_fact, new_fact = self.model.get(label), new.model.get(label)
            if old_fact and new_fact:
                part = "content" if "content" in old_fact and "content" in new_fact else "text"
                if old_fact[part] != new_fact[part] and not migrate.are_one_secret(old_fact, new_fact):
                    yield label
            elif label not in ("task", "weights"):
                yield label


def as_flag(name: str, value: Any) -> str:
    if name == "cut":
        return f"a model that cuts its inputs into {value}s" if value else "a model that takes its inputs whole"
    flag = "--" + name.rstrip("_").replace("_", "-")
    if value is True:
        return flag
    return f"{flag} {shlex.quote(str(value))}" if value or name == "suffix" else f"no {flag}"


def _fact(label: str, fact: dict[str, str] | None, around: int) -> str:
    """Show a fact. Of a long value, such as a prompt, only the part `around` that character is shown."""
    if fact is None:
        return f"no {label}"
    text, start, end = fact["text"], max(0, around - _SHOWN), around + _SHOWN
    return f"{label.removeprefix('-o ')}={'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
