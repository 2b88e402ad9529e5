"""The job's manifest. It keeps two models from mixing their results in one OUT by accident."""

import json
import math
import shlex
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import takewhile
from typing import Any, Self

from shardrun._version import __version__
from shardrun.cutters.registry import INNER_CUT
from shardrun.errors import NoJobError, UsageError
from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.models.fingerprint import CODE, FILE, SERVED, VARIABLE, Facts, slow_hash
from shardrun.storage import HIDDEN, RetryingStorage, without_secrets

_SHOWN = 80
_DECIDES_RESULTS = ("suffix", "frames", "pages", "dpi", "cut", "user_cut", "join", "part_files")
_NOT_ALWAYS_KNOWN = ("task", "weights", SERVED, FILE)
"""Facts whose labels begin so count only between two models that both have them. Code may download its weights."""
_LIMIT = "-o max_tokens"
_IN_WORDS = {
    "user_cut": ("--cut", "no --cut"),
    "join": ("a join of each file's parts", "no join"),
    "part_files": ("a file for each result", "a line for each result"),
}


@dataclass(frozen=True)
class Manifest:
    shape: dict[str, Any]
    """The settings that decide the items and their outputs' names. They never change."""
    model: Facts
    """By label, what shapes results: a "text", and for a file its "content" digest. It changes only on request."""
    source: str = ""
    """The digest of the handler's source that formats 1 and 2 had in place of facts about its code."""
    task_asked: str | None = None
    suffix: str = ""
    """The handler's own suffix and file types, so that a later run can find nothing to do without loading it."""
    include: list[str] = field(default_factory=list)
    input: str = ""
    """Where the runner that wrote this saw IN. `collect`, `redo` and `report` look there; a run never does."""
    format: int = layout.FORMAT
    written_by: str = __version__
    id: str = ""
    """The current model's name. It is derived only once, so it stays when facts are added."""
    earlier: list[dict[str, Any]] = field(default_factory=list)
    """Each former model's "id", its facts as "model", "until" on OUT's clock, and whether its results are "kept"."""
    epoch: int = 0
    """How often results have stopped being acceptable."""
    recomputed_at: float = 0.0
    """When that last happened, on OUT's clock."""
    first_format: int = layout.FORMAT

    def __post_init__(self) -> None:
        """Keep only a hash of each secret, also of one that the stored manifest has in the clear."""
        words = [
            f"{label}={fact['text']}" if label.startswith(("-o ", VARIABLE)) else fact["text"]
            for label, fact in self.model.items()
        ]
        for (label, fact), shown in zip(self.model.items(), without_secrets(words), strict=True):
            if shown == HIDDEN != fact["text"] and "content" not in fact:  # or it names a file
                self.model[label] = {"text": HIDDEN, "content": slow_hash(fact["text"])}
        if not self.id:
            facts = {label: fact.get("content", fact["text"]) for label, fact in self.model.items()}
            whole = json.dumps([self._deciding_shape, facts, self.source if self.format < 3 else ""], sort_keys=True)
            object.__setattr__(self, "id", layout.digest(whole)[:12])

    @property
    def _deciding_shape(self) -> dict[str, Any]:
        return {name: self.shape[name] for name in _DECIDES_RESULTS if self.shape.get(name)}

    @property
    def cut(self) -> str | None:
        """The name of the model's own cutter, if it has one."""
        return self.shape.get("cut")

    @property
    def digest(self) -> str:
        """What a runner's heartbeat says of its model."""
        shape = {name: value for name, value in self.shape.items() if value and name != INNER_CUT}
        return layout.digest(json.dumps([shape, self.id], sort_keys=True))

    @property
    def title(self) -> str:
        """The model or the command, to display."""
        return _title(self.model)

    @property
    def is_mixed(self) -> bool:
        """Whether the user has accepted the results of a model that is not the current one."""
        return any(each["kept"] and each["id"] != self.id for each in self.earlier)

    @property
    def is_llm(self) -> bool:
        return self.title.startswith("llm:")

    def encode(self) -> bytes:
        return layout.dump({"format": self.format} | {k: v for k, v in asdict(self).items() if k != "source"})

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
        record.setdefault("first_format", version)
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})

    @classmethod
    def require(cls, storage: RetryingStorage) -> Self:
        if record := cls.read(storage):
            return record
        if not storage.exists(""):
            raise NoJobError(f"{storage.location} does not exist.")
        raise NoJobError(f"{storage.location} holds no job: it has no {layout.JOB}. Is a run still loading its model?")

    def shape_change(self, new: Self, names: Collection[str] = ()) -> str | None:
        """Say how a run's output names or items differ from this job's, if they do."""
        for name in names or new.shape | self.shape:
            old, value = self.shape.get(name), new.shape.get(name)
            # An earlier format left out the settings that were not set.
            if old != value and name != INNER_CUT and (old or value or (name in self.shape and name in new.shape)):
                return f"{as_flag(name, old)}, and this run has {as_flag(name, value)}"
        return None

    def differences(self, new: Self) -> list[str]:
        """Name every way in which a run's model differs. Each phrase can follow "was made with"."""
        old, phrases = self._facts_beside(new), []
        labels = _changed(old, new.model)
        for label in [each for each in labels if not ("model" in labels and each.startswith(CODE))]:
            ours, theirs = old.get(label), new.model.get(label)
            if ours and theirs and ours["text"] == theirs["text"]:
                what = ours["text"].replace(HIDDEN, f"value of {label}")
                phrases.append(f"another {what} (hash {_short(ours)}), and this run's has hash {_short(theirs)}")
            else:
                before, now = (_show(label, facts, [old, new.model]) for facts in (old, new.model))
                phrases.append(f"{before}, and this run has {now}")
        if shape := self.shape_change(new, _DECIDES_RESULTS):
            phrases.append(shape)
        return list(dict.fromkeys(phrases))

    def is_raised_by(self, new: Self) -> bool:
        """Whether a run's model differs only in allowing longer answers."""
        return _has_lower_limit(self._facts_beside(new), new.model)

    def _facts_beside(self, new: Self) -> Facts:
        return self.model if self.format >= 3 else migrate.upgrade_facts(self.model, self.source, new.model, new.source)

    def completed_by(self, own: Self) -> Self:
        """Return this manifest in the current format, with what a run of the same model adds to it."""
        facts = self._facts_beside(own)
        facts = facts | {label: fact for label, fact in own.model.items() if label not in facts}
        traits: dict[str, Any] = {"shape": own.shape, "suffix": own.suffix, "include": own.include}
        return replace(self, model=facts, source="", format=layout.FORMAT, **traits)

    def followed_by(self, own: Self, now: float, keep: bool, keep_earlier: bool) -> Self:
        """Return the manifest in which a run's model takes over at `now`. `keep` is about this model's results."""
        earlier: list[dict[str, Any]] = [each | {"kept": each["kept"] and keep_earlier} for each in self.earlier]
        if not self.differences(own):
            new = self.completed_by(own)
        else:
            facts, old = dict(own.model), self._facts_beside(own)
            if SERVED in old and _title(old) == own.title:  # an endpoint is taken to serve the same weights
                facts.setdefault(SERVED, old[SERVED])
            name = next((each["id"] for each in earlier if not _changed(each["model"], facts)), own.id)
            new = replace(own, model=facts, source="", id=name, first_format=self.first_format)
            earlier.append({"id": self.id, "model": old, "until": now, "kept": keep})
        epoch, since = (self.epoch, self.recomputed_at) if keep else (self.epoch + 1, now)
        return replace(new, earlier=earlier, epoch=epoch, recomputed_at=since)

    def usable(self, source: Self) -> Callable[[str, bool], str | None]:
        """Return a function that gives the id under which this job may keep or take a result of `source`, or None.

        It takes the id of the model that made the result, and whether the result was cut off.
        """
        accepted = [(self.id, self.model, True)]
        if source == self:
            for each in reversed(self.earlier):
                # A higher limit asks again for every answer that was cut off before it, in a mix too.
                is_raised = each["until"] <= self.recomputed_at and _limit(each["model"]) < _limit(self.model)
                accepted += [(each["id"], each["model"], not is_raised)] * each["kept"]
        table: dict[tuple[str, bool], str] = {}
        for name, facts in ({} if source.shape_change(self, _DECIDES_RESULTS) else source._history).items():
            for target, wanted, takes_cut_off in accepted:
                is_same = not _changed(facts, wanted)
                if is_same or _has_lower_limit(facts, wanted):
                    table.setdefault((name, False), target)
                if is_same and takes_cut_off:
                    table.setdefault((name, True), target)
        return lambda name, is_cut_off: table.get((name, is_cut_off))

    def cannot_give_to(self, new: Self) -> str:
        """Say why another job can reuse none of this one's results, in words that can follow "was made with"."""
        if len({bool(each.shape.get("split") or each.shape.get("pack")) for each in (self, new)}) > 1:
            return self.shape_change(new, ("split", "pack")) or ""
        usable = new.usable(self)
        return "" if any(usable(name, False) for name in self._history) else "; ".join(self.differences(new))

    def model_at(self, time: float) -> str:
        """Return the id of the model that was current at that time on OUT's clock."""
        return next((each["id"] for each in self.earlier if time < each["until"]), self.id)

    @property
    def _history(self) -> dict[str, Facts]:
        """Every model's facts by its id, with the current one last."""
        return {each["id"]: each["model"] for each in self.earlier if each["id"] != self.id} | {self.id: self.model}

    def models(self) -> list[dict[str, Any]]:
        """Describe every model that the job has had, the oldest first."""
        return [
            {
                "id": name,
                "model": _title(facts),
                "options": {label[3:]: fact["text"] for label, fact in facts.items() if label.startswith("-o ")},
                "code": {fact["text"]: _short(fact) for label, fact in facts.items() if label.startswith(CODE)},
            }
            for name, facts in self._history.items()
        ]

    def describe_mix(self, ids: Collection[str]) -> str:
        """Say in one sentence what tells these models apart. It is empty unless there are several."""
        models = [facts for name, facts in self._history.items() if name in ids]
        if len(models) < 2:
            return ""
        labels = sorted({label for one in models for other in models for label in _changed(one, other)})
        *first, last = (", ".join(dict.fromkeys(_show(label, one, models) for label in labels)) for one in models)
        return f"The results are mixed: some were made with {', some with '.join(first)}, and some with {last}."


def _title(facts: Facts) -> str:
    words = [fact["text"] for label, fact in facts.items() if label.startswith("word ")]
    return shlex.join(words) if words else facts["model"]["text"]


def _changed(old: Facts, new: Facts) -> list[str]:
    """Return the labels that differ. Where `submit` cannot find a model's code, that is not compared."""
    both_have_code = all(any(label.startswith(CODE) for label in facts) for facts in (old, new))
    labels = []
    for label in old | new:
        if label in old and label in new:
            part = "content" if "content" in old[label] and "content" in new[label] else "text"
            if old[label][part] != new[label][part] and not migrate.are_one_secret(old[label], new[label]):
                labels.append(label)
        elif not label.startswith(_NOT_ALWAYS_KNOWN) and (both_have_code or not label.startswith(CODE)):
            labels.append(label)
    return labels


def _limit(facts: Facts) -> float:
    text = facts.get(_LIMIT, {}).get("text", "")
    return int(text) if text.isdecimal() else math.inf


def _has_lower_limit(old: Facts, new: Facts) -> bool:
    return _limit(old) < _limit(new) and _title(new).startswith("llm:") and _changed(old, new) == [_LIMIT]


def _short(fact: dict[str, str]) -> str:
    return fact.get("content", "")[-32:][:8]


def _show(label: str, facts: Facts, among: list[Facts]) -> str:
    """Show one model's fact. Of a long value, such as a prompt, only the part where the models differ is shown."""
    texts, fact = [each.get(label, {}).get("text", "") for each in among], facts.get(label)
    hashed = f" (hash {_short(fact)})" if fact and "content" in fact and texts.count(fact["text"]) > 1 else ""
    if label == "model" or label.startswith("word "):
        return _title(facts) + hashed
    if fact is None:
        return f"no {label.removeprefix(CODE)}"
    around = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))
    text, start, end = fact["text"], max(0, around - _SHOWN), around + _SHOWN
    name = "" if label.startswith((CODE, FILE)) else label.removeprefix("-o ").removeprefix(VARIABLE) + "="
    return f"{name}{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}{hashed}"


def as_flag(name: str, value: Any) -> str:
    if name == "cut":
        return f"a model that cuts its inputs into {value}s" if value else "a model that takes its inputs whole"
    if name in _IN_WORDS:
        return _IN_WORDS[name][not value]
    flag = "--" + name.rstrip("_").replace("_", "-")
    if value and isinstance(value, list):
        return shlex.join(word for each in value for word in (flag, each))
    if value is True:
        return flag
    return f"{flag} {shlex.quote(str(value))}" if value or name == "suffix" else f"no {flag}"
