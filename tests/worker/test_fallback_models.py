import pytest

from shardrun import Handler
from shardrun.config.settings import Settings
from shardrun.errors import ItemError
from shardrun.models.spec import ModelSpec
from shardrun.worker import fallback_models
from shardrun.worker.messages import WorkerConfig


def test_a_float32_copy_that_does_not_fit_is_not_loaded_for_every_item(monkeypatch):
    asked = []

    def load(spec, placement):
        asked.append(spec.options)
        raise MemoryError

    monkeypatch.setattr(fallback_models, "load_handler", load)
    copies = fallback_models.FallbackModels(
        WorkerConfig("me", "in", "out", ModelSpec("timm", options={"precision": "fp16", "top_k": 3}))
    )
    for _ in range(3):
        with pytest.raises(ItemError, match="does not fit in float32"):
            copies.in_float32()
    assert asked == [{"precision": "fp32", "top_k": 3, "compile": False, "fast_paths": False}]


def test_a_copy_writes_the_jobs_suffix(monkeypatch):
    monkeypatch.setattr(fallback_models, "load_handler", lambda *_: Handler())
    config = WorkerConfig("me", "in", "out", ModelSpec("hf"), Settings())
    assert fallback_models.FallbackModels(config, ".srt").on_cpu().suffix == ".srt"
