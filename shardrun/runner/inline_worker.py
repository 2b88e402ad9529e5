"""`--debug`: a worker in the runner's own process and thread, so that `pdb` works and an error comes straight out."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import psutil

from shardrun.errors import HalfPrecisionError
from shardrun.models.fingerprint import own_files
from shardrun.models.spec import ModelSpec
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
        with ExitStack() as changes:
            changes.enter_context(_with_variables(environment))
            changes.enter_context(_without_edited_modules(config.model))
            self._context, suffix = set_up(config, post, self.board)
            self._changes = changes.pop_all()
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
            self._changes.close()
            self._post(Exited(0))


@contextmanager
def _with_variables(environment: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


@contextmanager
def _without_edited_modules(model: ModelSpec) -> Iterator[None]:
    """A job's identity comes from the files, so they are imported afresh if one may have changed since its import."""
    paths = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for name, path in own_files(model)
    }
    loaded = [
        name
        for name, path in paths.items()
        if os.path.realpath(getattr(sys.modules.get(name), "__file__", None) or "") == path
    ]
    began, hidden = psutil.Process().create_time(), {}
    if any(os.path.getctime(paths[name]) >= began for name in loaded):
        # Their packages go too, even those with no file, since a package holds its modules as attributes.
        names = {name.rsplit(".", up)[0] for name in loaded for up in range(name.count(".") + 1)}
        hidden = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    try:
        yield
    finally:
        sys.modules.update(hidden)  # or the caller could no longer reload them


def _reraise(entries: list[Entry], stage: str, error: BaseException) -> None:
    error.add_note(f"while processing {entries[0].name}")
    raise error
