"""What this run would write in the job's manifest."""

import os
from dataclasses import replace

from shardrun.config.settings import Settings
from shardrun.cutters.registry import INNER_CUT, Cutters
from shardrun.errors import UsageError
from shardrun.job import migrate
from shardrun.job.kind import shape_of
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.fingerprint import add_function, fingerprint
from shardrun.models.spec import ModelSpec
from shardrun.storage import RetryingStorage, is_url, open_output
from shardrun.worker.messages import Ready


def before_loading(
    settings: Settings, spec: ModelSpec, location: str, recorded: Manifest | None, out: str = ""
) -> Manifest:
    """Return as much as is known without the model. The handler's own traits are assumed to be the recorded ones."""
    facts = fingerprint(spec, settings.model, settings.serve, location, out)
    for name, code in (("cut", spec.cut_code), ("join", spec.join_code)):
        if code:
            add_function(facts, f"--{name}", code, getattr(settings, name))
    source = migrate.source_digest(spec, settings.model) if recorded and recorded.format < 3 else ""
    if recorded and recorded.format >= 3:  # a path that held nothing when the job began is one that runs write to
        facts |= {at: bare for at, fact in facts.items() if recorded.model.get(at) == (bare := {"text": fact["text"]})}
    if spec.task:
        facts["task"] = {"text": spec.task}
    if settings.produces:
        facts["--produces"] = {"text": settings.produces}
    if recorded and spec.is_built_in:
        facts = migrate.dropped_facts(recorded.model) | facts
    own = Manifest({}, facts, source, spec.task, input=location)
    return _like(own, settings, spec, recorded) if recorded else _with_handler(own, settings, "", [], spec.cut)


def assuming(own: Manifest, settings: Settings, spec: ModelSpec, known: Manifest) -> Manifest | None:
    """Borrow from a job of the same model what only loading would tell. Return None if it may be another model."""
    own = _like(own, settings, spec, known)
    if known.differences(own) or own.task_asked not in (known.task_asked, known.model.get("task", {}).get("text", "")):
        return None
    loaded = {label: fact for label, fact in known.model.items() if label in ("task", "weights")}
    return replace(own, model=own.model | loaded, id="")


def reusable(
    settings: Settings, spec: ModelSpec, own: Manifest, out: RetryingStorage
) -> list[tuple[RetryingStorage, Manifest]]:
    """Open each folder of --reuse, and refuse one that could give this run no result."""
    jobs = []
    for storage in map(open_output, dict.fromkeys(settings.reuse)):
        start = f"--reuse {storage.location}"
        if len({place if is_url(place) else os.path.realpath(place) for place in (storage.location, out.location)}) < 2:
            raise UsageError(f"{start} is OUT itself, whose results are kept anyway. Leave it out.")
        if (job := Manifest.read(storage)) is None:
            raise UsageError(f"{start} holds no job. It must be the OUT of an earlier run.")
        if job.format < 3:
            raise UsageError(f"{start} was made by an earlier shardrun. Run its own command once, to give it keys.")
        if differences := job.cannot_give_to(_like(own, settings, spec, job)):
            raise UsageError(f"{start} has no result that this run can use. It was made with {differences}.")
        jobs.append((storage, job))
    return jobs


def _like(own: Manifest, settings: Settings, spec: ModelSpec, known: Manifest) -> Manifest:
    if inner := known.shape.get(INNER_CUT):
        return _with_handler(own, settings, known.suffix, known.include, spec.cut or inner, "" if spec.cut else "inner")
    cut, join = (spec.cut, "") if spec.is_built_in else (known.cut, "own" * (known.shape.get("join") == "own"))
    return _with_handler(own, settings, known.suffix, known.include, cut, join)


def after_loading(own: Manifest, settings: Settings, ready: Ready) -> Manifest:
    facts = dict(own.model)
    if ready.task:
        facts["task"] = {"text": ready.task}
    if ready.weights:
        facts["weights"] = {"text": f"download of {own.title}", "content": ready.weights}
    return _with_handler(replace(own, model=facts), settings, ready.suffix, list(ready.include), ready.cut, ready.join)


def _with_handler(
    own: Manifest, settings: Settings, suffix: str, include: list[str], cut: str | None, join: str = ""
) -> Manifest:
    shape = shape_of(settings, suffix, cut, join)
    cutters = Cutters(shape)
    include = list(cutters.takes or ([] if cutters.has_user_cut else include))  # the model's types are its parts'
    return replace(own, shape=shape, suffix=suffix, include=include, id="")
