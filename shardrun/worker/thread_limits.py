"""How many threads may run a handler's `load` or `save` at once, where the handler's code decides that."""

import sys

from shardrun.util.logs import log
from shardrun.worker.work.base import Context

_PYPLOT = "matplotlib.pyplot"


class ThreadLimits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._load, self._save = context.handler.load_threads, context.handler.save_threads
        self._has_warned = False

    def loaders(self, most: int) -> int:
        return min(most, self._load or most)

    def savers(self, most: int) -> int:
        if self._save or not self._context.traits.has_own_save:
            return min(most, self._save or most)
        if _PYPLOT in sys.modules:
            template = "pyplot is imported, so save() gets one thread. If it does not draw, set save_threads."
            log.info(template, extra={"once": True})
            return 1
        return most if "save" in self._context.seconds else 1  # the first call may be what imports pyplot

    def watch(self, loaders: int, savers: int) -> None:
        """Warn if pyplot has a figure open while several threads, unasked, run the handler's code."""
        if savers > 1 and self._context.traits.has_own_save and not self._save:
            stage = "save"
        elif loaders > 1 and self._context.traits.has_own_load and not self._load:
            stage = "load"
        else:
            return
        if not self._has_warned and getattr(sys.modules.get(_PYPLOT), "get_fignums", list)():
            self._has_warned = True
            template = "The handler uses pyplot, whose figures all threads share. If %s() draws, set %s_threads = 1."
            log.warning(template, stage, stage, extra={"once": True})
