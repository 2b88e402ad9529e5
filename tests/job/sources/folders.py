"""An IN and an OUT on which tests drive the planners, with no runner and no model."""

import io
import itertools
import os
import threading
import zipfile

import pyarrow
import pyarrow.parquet

from shardrun.config.loading import gather
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import open_root
from shardrun.inputs.scan import Scan
from shardrun.job.kind import Job, shape_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.session import Session
from shardrun.job.sources.source import RunContext
from shardrun.models.spec import ModelSpec
from shardrun.storage import join, open_output

HANDLER = ModelSpec("object")
TRACES = {
    "output": lambda piece: f"{piece}.jsonl",
    "claim": layout.placeholder,
    "checkpoint": lambda piece: layout.checkpoint(piece, 1),
    "failure": layout.failure_record,
}


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), compression="none")
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return file.getvalue()


class Run:
    """The planner of one run. `types` are the files that its model takes."""

    def __init__(self, inp, out, model=HANDLER, types=(), **options):
        settings, _ = gather(options)
        storage, root = open_output(str(out), fsync=False), open_root(str(inp))
        self.session = Session(storage, new_runner_id(), 60, settings.accept_change, on_error=lambda error: None)
        manifest = Manifest(shape_of(settings, ".json", model.cut), {}, include=list(types), input=str(inp))
        self.context = RunContext(root, settings, self.session, model, threading.Event(), threading.Lock(), manifest)
        self.job = Job(storage, manifest, self.session.id, root.storage)
        self.planner = self.job.source.planner(self.context, self.job.sink)
        include = self.job.source.file_globs(root, settings.include)
        self._scan = Scan(root, storage, include, settings.exclude, settings.files)

    def plan(self):
        """Return the names of the run's pieces."""
        types = self._scan.file_types(self.job.source.file_types())
        groups = self.planner.items([self._of_types(types, group) for group in self._scan])
        return [join(group.folder, name) for group in groups for name in group.names]

    def _of_types(self, types: Globs, group):
        names = types.select(group.folder, group.names) if types else group.names
        return group._replace(names=self.planner.also_takes(group, names))

    def parts(self, piece):
        """Read a piece as a worker would."""
        return list(self.planner.piece_of(piece).splitter.parts(self.context.root.storage, lambda name: name))

    def contents(self):
        """Plan, and return the rows, or the names of the files, in each piece."""
        return {piece: [line.get("item", row) for line, row in self.parts(piece)] for piece in self.plan()}

    def end(self):
        self.session.release()
        self.session.leave()


class Folders:
    def __init__(self, path):
        self.inp, self.out = path / "in", path / "out"
        self.inp.mkdir(parents=True)
        self._runs = []
        self._times = itertools.count(10**9, 10)

    def write(self, name, content, mode="wb"):
        (self.inp / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.inp / name).open(mode) as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        self.touch(name)

    def append(self, name, content):
        self.write(name, content, "ab")

    def touch(self, name):
        os.utime(self.inp / name, (next(self._times),) * 2)

    def leave(self, piece, *traces):
        """Put into OUT what work on a piece leaves there: some of `TRACES`."""
        for trace in traces:
            (path := self.out / TRACES[trace](piece)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def traces(self, piece):
        return [trace for trace, key in TRACES.items() if (self.out / key(piece)).exists()]

    def plans(self):
        return len(list((self.out / layout.PLANS).glob("[0-9]*")))

    def start(self, source="", **options):
        self._runs.append(Run(self.inp / source, self.out, **options))
        return self._runs[-1]

    def contents(self, source="", **options):
        """Plan in a run of its own, which then ends."""
        run = self.start(source, **options)
        try:
            return run.contents()
        finally:
            self._runs.pop().end()

    def close(self):
        for run in self._runs:
            run.end()
