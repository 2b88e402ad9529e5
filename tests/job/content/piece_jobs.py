"""Jobs of pieces that run in this process, and tell what each run has given to the model."""

import csv
import io
import itertools
import json
import queue
import shutil
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardrun
from shardrun.runner import runner
from shardrun.worker.calls import close
from tests.lab import PATIENCE
from tests.runner.threads import ThreadWorker, run  # noqa: F401
from tests.services.engine import StandInEngine, answer

UPPER = """
def work(given):
    text = given["text"] if isinstance(given, dict) else given.read_text()
    note(text)
    if text.startswith("bad") and not (HERE / "mended").exists():
        raise ValueError("a bad one")
    return text.upper()
"""
LOWER = UPPER.replace("upper()", "lower()")


def table(rows, extension="csv"):
    """Return the bytes of a table."""
    if extension == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if extension == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), data := io.BytesIO(), row_group_size=5)
        return data.getvalue()
    writer = csv.DictWriter(text := io.StringIO(), rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


class PieceJob:
    def __init__(self, lab, run, options, given):
        """`given` returns all that the model has been given so far."""
        self.lab, self.options, self._run, self._given = lab, options, run, given

    def write(self, texts, name="t.csv"):
        """Write a table of these rows, or of one column with these texts."""
        rows = [each if isinstance(each, dict) else {"text": each} for each in texts]
        self.lab.inputs({name: table(rows, name.rpartition(".")[2])})

    def run(self, code=0, **options):
        """Run the job, and return what the model was given, sorted."""
        before = len(self._given())
        options = {name: value for name, value in (self.options | options).items() if value is not None}
        self.summary = self._run(options.pop("model"), retries=0, **options)
        assert code in (None, self.summary.exit_code)
        return sorted(self._given()[before:])

    @property
    def counts(self):
        """What the latest run has kept, reused and computed."""
        return self.summary.kept, self.summary.reused, self.summary.computed

    def lines(self):
        return list(shardrun.results(self.lab.out))

    def results(self):
        """Each line's result or its answer's text, and None for an error."""
        results = (line.get("result") for line in self.lines())
        return [each["text"] if isinstance(each, dict) else each for each in results]

    def by_item(self):
        return {line["item"]: result for line, result in zip(self.lines(), self.results(), strict=True)}

    def aside(self):
        return sorted(path.name for path in self.lab.out.glob(".shardrun/aside/*"))

    def put_away(self, name="earlier"):
        """Move OUT, so that the next run begins another job."""
        return str(shutil.move(self.lab.out, self.lab.path / name))


@pytest.fixture
def job(lab, run, monkeypatch):
    """A handler that gives each text in capitals, and fails on those that begin with "bad"."""
    monkeypatch.chdir(lab.path)
    lab.handler(UPPER)
    return PieceJob(lab, run, {"model": "handler.py:work", "split": 3}, lab.notes)


def in_one_thread(config, environment, post):
    """Make a worker that runs on the event loop on which its client was made."""
    made = queue.SimpleQueue()

    class Worker(ThreadWorker):
        def _run(self):
            """The thread that made it runs it."""

    def work():
        made.put(worker := Worker(config, environment, post))
        ThreadWorker._run(worker)
        close(worker._context.handler)

    threading.Thread(target=work, daemon=True).start()
    return made.get(timeout=PATIENCE)


@pytest.fixture
def llm(lab, run, monkeypatch):
    """A built-in model whose answers are numbered, so that each can be told from any other: "3 PROMPT"."""
    monkeypatch.setattr(runner, "WorkerProcess", in_one_thread)
    numbers = itertools.count()

    def reply(asked):
        is_cut_off = len(asked.prompt) > asked.body.get("max_tokens", 1000) and not asked.is_trial
        return answer(f"{next(numbers)} {asked.prompt}", "length" if is_cut_off else "stop")

    with StandInEngine(reply) as engine:
        options = {"model": "llm:m", "endpoint": engine.url, "split": 3, "option": {"prompt": "{text}"}, "gpus": None}
        yield PieceJob(lab, run, options, lambda: engine.prompts)


def prompts(answers):
    return [each.partition(" ")[2] for each in answers]
