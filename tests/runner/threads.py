"""A real run on a real folder, whose worker is the real pipeline in a thread of this process."""

import threading

import pytest

from shardrun.api import execute, read_settings
from shardrun.runner import runner
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import Exited, Fatal, Report
from shardrun.worker.pipeline import Pipeline
from shardrun.worker.setup import describe, set_up, work_for


class ThreadWorker:
    def __init__(self, config, environment, post):
        self.board, self._post = ActivityBoard(), post
        self._context, suffix = set_up(config, post, self.board)
        self._pipeline = Pipeline(self._context, self.board, self)
        ready = describe(self._context, suffix, self._pipeline.sizes.latest.size, self._pipeline.prefetch)
        post(self._pipeline.loop.describe(ready))
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        try:
            self._pipeline.run()
        except Exception as error:
            self.abort(error)
            self._pipeline.queues.stop()
        self._post(Exited(0))

    def give(self, tickets):
        self._pipeline.add([work_for(self._context, ticket) for ticket in tickets])

    def stop(self):
        threading.Thread(target=self._pipeline.queues.stop, daemon=True).start()

    kill = stop

    def outcomes(self, outcomes):
        self._post(Report(outcomes, self._pipeline.sizes.latest.size))

    def crowded(self):
        pass

    def abort(self, error):
        self._post(Fatal(error))


@pytest.fixture
def run(lab, monkeypatch):
    monkeypatch.setattr(runner, "WorkerProcess", ThreadWorker)

    def run(model, source=lab.inp, **options):
        settings = read_settings({"model": model, "gpus": "none", "no_fsync": True} | options)
        return execute(str(source), str(lab.out), settings, owns_process=False)

    return run
