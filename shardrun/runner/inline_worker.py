"""`--debug`: a worker in the runner's own process and thread, so that `pdb` works and an error comes straight out."""

import os
from collections import Counter
from collections.abc import Mapping

from shardrun.errors import HalfPrecisionError
from shardrun.runner.worker_process import Post
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.calls import close, predict
from shardrun.worker.fallback_models import FallbackModels
from shardrun.worker.messages import Exited, Outcome, Recall, Report, Share, Ticket, WorkerConfig
from shardrun.worker.saver import Saver
from shardrun.worker.setup import describe, set_up, work_for
from shardrun.worker.work.base import Entry


class InlineWorker:
    def __init__(self, config: WorkerConfig, environment: Mapping[str, str], post: Post) -> None:
        self.board = ActivityBoard()
        self._post = post
        self._open = True
        self._counted: Counter[str] = Counter()
        self._environment_before = {name: os.environ.get(name) for name in environment}
        os.environ.update(environment)
        try:
            self._context, suffix = set_up(config, post, self.board)
        except BaseException:
            self._restore_environment()
            raise
        self._fallbacks = FallbackModels(config)
        self._saver = Saver(self._context, self.board, self._report, _reraise)
        post(describe(self._context, suffix))

    def give(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            work = work_for(self._context, ticket)
            while not work.exhausted:
                work.prepare()
                entry = work.next()
                try:
                    if not entry.skip:
                        entry.value = work.load(entry)
                        entry.take_result(self._predict(entry.value))
                        work.keep([entry])
                except Exception as error:
                    _reraise([entry], "predict", error)
                self._saver.save([entry])

    def _report(self, entries: list[Entry], outcomes: list[Outcome]) -> None:
        before, self._counted = self._counted, Counter(self._context.traits.counts)
        for entry in entries if self._counted != before else ():
            self._context.measure(entry.name, **self._counted - before)
        self._post(Report(outcomes, 1, counts=self._counted - before, measurements=self._context.measured()))

    def _predict(self, value: object) -> object:
        try:
            return predict(self._context, self._context.handler, [value])[0]
        except HalfPrecisionError:
            return predict(self._context, self._fallbacks.in_float32(), [value])[0]

    def send(self, message: Share | Recall) -> None:
        """It has one thread, whatever its share, and no ticket ever waits in it."""

    def stop(self) -> None:
        if self._open:
            self.kill()
            close(self._context.handler)

    def kill(self) -> None:
        if self._open:
            self._open = False
            self._restore_environment()
            self._post(Exited(0))

    def _restore_environment(self) -> None:
        for name, value in self._environment_before.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


def _reraise(entries: list[Entry], stage: str, error: BaseException) -> None:
    error.add_note(f"while processing {entries[0].name}")
    raise error
