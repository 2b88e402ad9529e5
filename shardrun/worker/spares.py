"""Further copies of a worker's model, for batches that the first cannot run. Each is loaded when it is first needed."""

import logging
from dataclasses import replace

from shardrun.handler import Handler
from shardrun.models.loading import load_handler
from shardrun.worker.messages import Brief

log = logging.getLogger("shardrun")


class Spares:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._loaded: dict[str, Handler] = {}

    def in_float32(self) -> Handler:
        message = "An output is NaN or infinite in half precision. Such batches are run again in float32."
        log.warning(message, extra={"once": True})
        return self._on(self._brief.placement.device, precision="fp32", compile=False)

    def on_cpu(self) -> Handler:
        return self._on("cpu")

    def close(self) -> None:
        for handler in self._loaded.values():
            handler.close()

    def _on(self, device: str, **options: object) -> Handler:
        if (key := f"{device} {options}") not in self._loaded:
            spec = self._brief.model
            if spec.is_built_in:  # it is seldom used, so fast paths would not repay their trials and memory
                spec = replace(spec, options=spec.options | options | {"fast_paths": False})
            self._loaded[key] = load_handler(spec, replace(self._brief.placement, device=device))
        return self._loaded[key]
