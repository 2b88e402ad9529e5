"""Further copies of a worker's model, in another precision or on the CPU. Each is loaded when it is first needed."""

import time
from dataclasses import replace
from typing import cast

from shardrun.devices.limits import allotted_memory
from shardrun.errors import ItemError
from shardrun.handler import Handler
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.models.loading import load_handler
from shardrun.util.logs import log
from shardrun.worker.messages import WorkerConfig

_LOAD_AGAIN_AFTER = 60.0
_SELDOM = {"fast_paths": False}
"""For a copy that is seldom used, fast paths would not repay their trials and memory."""


class FallbackModels:
    def __init__(self, config: WorkerConfig, suffix: str = "") -> None:
        self._suffix = suffix
        self.placement = config.placement
        self._config = config
        self._in_float32: Handler | None = None
        self._on_cpu: Handler | None = None
        self._no_room_until = 0.0

    def in_float32(self) -> Handler:
        message = "An output is NaN or infinite in half precision. Such batches are run again in float32."
        log.warning(message, extra={"once": True})
        if self._in_float32 is None and time.monotonic() >= self._no_room_until:
            try:
                self._in_float32 = self._load(self.placement.device, precision="fp32", compile=False, **_SELDOM)
            except Exception as error:
                if faults.is_sticky_cuda_error(error) or not faults.is_out_of_memory(error):
                    raise
                self._no_room_until = time.monotonic() + _LOAD_AGAIN_AFTER
        if self._in_float32 is None:
            faults.free_memory()
            raise ItemError(
                "The output is NaN or infinite in half precision, and the model does not fit in float32 beside that.\n"
                "Try -o precision=bf16, which has float32's range, or --workers-per-gpu 1."
            )
        return self._in_float32

    def in_half(self, precision: str) -> BuiltIn:
        """A new copy for `-o precision=auto`, which its caller owns."""
        import psutil

        if self.placement.device == "cpu" and allotted_memory() < 2 * psutil.Process().memory_info().rss:
            raise MemoryError("the machine's memory may not hold a second copy of the model")  # the kernel would kill
        return cast(BuiltIn, self._load(self.placement.device, precision=precision))

    def on_cpu(self) -> Handler:
        self._on_cpu = self._on_cpu or self._load("cpu", **_SELDOM)
        return self._on_cpu

    def close(self) -> None:
        for handler in filter(None, (self._in_float32, self._on_cpu)):
            handler.close()

    def _load(self, device: str, **options: object) -> Handler:
        spec = self._config.model
        if spec.is_built_in:
            spec = replace(spec, options=spec.options | options)
        handler = load_handler(spec, replace(self.placement, device=device))
        handler.suffix = self._suffix or handler.suffix  # a result's form may go by it
        return handler
