"""What this run would write in the job's manifest."""

from dataclasses import replace

from shardrun.config.settings import DEFAULT_DPI, OPTIONS, Settings
from shardrun.cutters import PAGED_GLOBS, VIDEO_GLOBS
from shardrun.job.protocol.manifest import LATER_KEYS, Manifest
from shardrun.models.fingerprint import fingerprint, is_fast_path
from shardrun.models.spec import ModelSpec
from shardrun.worker.messages import Ready


def before_loading(settings: Settings, spec: ModelSpec, source: str, recorded: Manifest | None) -> Manifest:
    """As far as it is known without the model. The handler's suffix is assumed to be the recorded one."""
    facts, source_digest = fingerprint(spec, settings.model)
    if spec.task:
        facts["task"] = {"text": spec.task}
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.shapes_job}
    shape = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    shape |= {"dpi": settings.pages and (settings.dpi or DEFAULT_DPI)}
    shape = {name: value for name, value in shape.items() if value or name not in LATER_KEYS}
    if settings.produces:
        facts["--produces"] = {"text": settings.produces}
    stated = recorded.model.get("-o precision") if recorded and spec.is_built_in else None
    if stated and is_fast_path("precision", stated["text"]):  # a job that began before fp32 was left out of the facts
        facts.setdefault("-o precision", stated)
    own = Manifest(shape, facts, source_digest, spec.task, input=source)
    if recorded is None:
        return own
    cut = ("chunk" if "chunk" in spec.options else None) if spec.is_built_in else recorded.shape.get("cut")
    return _with_handler(own, settings, recorded.suffix, recorded.include, cut)


def after_loading(own: Manifest, settings: Settings, ready: Ready) -> Manifest:
    facts = dict(own.model)
    if ready.task:
        facts["task"] = {"text": ready.task}
    if ready.weights:
        facts["weights"] = {"text": f"download of {own.title}", "content": ready.weights}
    return _with_handler(replace(own, model=facts), settings, ready.suffix, list(ready.include), ready.cut_into)


def _with_handler(own: Manifest, settings: Settings, suffix: str, include: list[str], cut: str | None) -> Manifest:
    shape = {name: value for name, value in own.shape.items() if name != "cut"} | ({"cut": cut} if cut else {})
    shape["suffix"] = suffix if settings.suffix is None else settings.suffix
    include = list(VIDEO_GLOBS if settings.frames else PAGED_GLOBS if settings.pages else include)
    return replace(own, shape=shape, suffix=suffix, include=include)
