"""What this run would write in the job's manifest."""

from dataclasses import replace

from shardrun.config.settings import Settings
from shardrun.cutters.registry import Cutters
from shardrun.job import migrate
from shardrun.job.kind import shape_of
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.fingerprint import fingerprint
from shardrun.models.spec import ModelSpec
from shardrun.worker.messages import Ready


def before_loading(settings: Settings, spec: ModelSpec, location: str, recorded: Manifest | None) -> Manifest:
    """Return as much as is known without the model. The handler's own traits are assumed to be the recorded ones."""
    facts, source_digest = fingerprint(spec, settings.model)
    if spec.task:
        facts["task"] = {"text": spec.task}
    if settings.produces:
        facts["--produces"] = {"text": settings.produces}
    if recorded and spec.is_built_in:
        facts = migrate.dropped_facts(recorded.model) | facts
    own = Manifest({}, facts, source_digest, spec.task, input=location)
    if recorded is None:
        return _with_handler(own, settings, "", [], spec.cut)
    cut = spec.cut if spec.is_built_in else recorded.cut
    return _with_handler(own, settings, recorded.suffix, recorded.include, cut)


def after_loading(own: Manifest, settings: Settings, ready: Ready) -> Manifest:
    facts = dict(own.model)
    if ready.task:
        facts["task"] = {"text": ready.task}
    if ready.weights:
        facts["weights"] = {"text": f"download of {own.title}", "content": ready.weights}
    return _with_handler(replace(own, model=facts), settings, ready.suffix, list(ready.include), ready.cut)


def _with_handler(own: Manifest, settings: Settings, suffix: str, include: list[str], cut: str | None) -> Manifest:
    shape = shape_of(settings, suffix, cut)
    include = list(Cutters(shape).takes or include)
    return replace(own, shape=shape, suffix=suffix, include=include, format=migrate.format_of(shape))
