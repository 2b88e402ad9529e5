"""A worker's context and a runner's checkpoints in one thread, to take a piece through its steps by hand.

A file's words are its parts, or without a cutter its text is. A word's result is that word in capitals.
"""

import io
import json
import tarfile

from shardrun.config.settings import Settings
from shardrun.handler import Handler, PartsHandler
from shardrun.inputs.content import digest_of
from shardrun.inputs.root import open_root
from shardrun.inputs.split.packs import Archive, MemberGlobs, Pack
from shardrun.inputs.split.splitter import WholeFile
from shardrun.inputs.version import Version
from shardrun.job.kind import Job, shape_of
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sinks.checkpoint_file import decode_lines
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sources.piece import Piece
from shardrun.models.spec import ModelSpec
from shardrun.models.traits import traits_of
from shardrun.storage import open_output
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import PartFailed, PartsDone, Resumed, Ticket, WorkerConfig
from shardrun.worker.setup import work_for
from shardrun.worker.work.base import Context
from shardrun.worker.work.cutting import Cutting


class Texts(Handler):
    def __init__(self):
        self.calls, self.raises = [], {}

    def load(self, item):
        with item.open() as file:
            return file.read().decode()

    def predict(self, batch):
        self.calls += batch
        if error := self.raises.get(batch[0]):
            raise error
        return [batch[0].upper()]


class Words(Texts, PartsHandler):
    def __init__(self):
        super().__init__()
        self.cut_stops_at = {}

    def parts(self, item):
        for word in self.load(item).split():
            if error := self.cut_stops_at.get(word):
                raise error
            yield {}, word


class Bench:
    def __init__(self, folder, handler, **settings):
        self.inp, self.out, self.handler, self.journal = folder / "in", folder / "out", handler, []
        self.inp.mkdir()
        self.out.mkdir()
        config = WorkerConfig("me", str(self.inp), str(self.out), ModelSpec("object"), Settings(**settings))
        storage, root, traits = open_output(config.out, False), open_root(config.root), traits_of(handler, config.model)
        self.job = Job(storage, Manifest(shape_of(config.settings, ".json", traits.cut), {}), "me")
        self.outputs, self.board = self.job.sink.outputs, ActivityBoard()
        cutting = Cutting(self.job, config, handler, traits, root.storage, self.board, folder / "spare")
        self.context = Context(config, handler, traits, root, storage, self.outputs, self.journal.append, cutting)

    def write(self, **files):
        for name, text in files.items():
            (self.inp / name).write_text(text)

    def pack(self, **files):
        self.write(**files)
        self._plan(Pack(list(files)))

    def archive(self, *members):
        with tarfile.open(self.inp / "a.tar", "w") as archive:
            for name, text in members:
                info = tarfile.TarInfo(name)
                info.size = len(text)
                archive.addfile(info, io.BytesIO(text.encode()))
        self._plan(Archive("a.tar", self.version("a.tar"), MemberGlobs()))

    def one_file(self, text):
        self.write(a=text)
        self.piece = Piece("a", WholeFile("a"), self.job.cutters.place_fields)

    def _plan(self, splitter):
        size = None if self.job.cutters.splitting else splitter.size
        self.piece = Piece("pack-00000", splitter, self.job.cutters.place_fields, size, "plan", plans_read=1)

    def version(self, name):
        return Version.of(self.context.root.storage, name)

    def digest(self, name):
        return digest_of((self.inp / name).read_bytes())

    def begin(self, **ticket):
        self.journal.clear()
        self.handler.calls.clear()
        return work_for(self.context, Ticket(1, Claim(self.piece.output, self.piece.output), self.piece, **ticket))

    def take(self, work):
        if not work.is_prepared:
            work.prepare()
        return work.next()

    def compute(self, entry):
        work = entry.work
        try:
            if not entry.skip:
                entry.take_result(self.handler.predict([work.load(entry)])[0], began=2.0)
                work.keep([entry])
        except Exception as error:
            work.undo(entry, error)
            entry.failed_at = 1.0
            work.give_up(entry, Failure(entry.name, str(error), "predict"))
        return entry

    def step(self, work):
        return work.finish(self.compute(self.take(work)))

    def complete(self, work):
        while not (outcome := self.step(work)):
            pass
        return outcome

    def run(self, **ticket):
        return self.complete(self.begin(**ticket))

    def stop_after(self, parts):
        """Run so many parts, and keep what the runner was told in a checkpoint."""
        work = self.begin()
        for _ in range(parts):
            assert self.step(work) is None
        self.save(self.records())

    def told(self, kind):
        return [message for message in self.journal if isinstance(message, kind)]

    def records(self):
        return [each[1] for each in self.told(PartsDone | PartFailed)]

    def numbers(self):
        return [each.part for each in decode_lines(b"".join(self.records()))]

    def save(self, records):
        plan = next((each.plan for each in self.told(Resumed)), self.piece.plan)
        self.outputs.checkpoints.add(self.piece.output, plan, Tally(), b"".join(records), 0)

    @property
    def file(self):
        return self.out / f"{self.piece.output}.jsonl"

    def lines(self):
        return [json.loads(line) for line in self.file.read_text().splitlines()]

    def results(self):
        """Return the published piece's results, with None for each error."""
        return [line.get("result") for line in self.lines()]

    def start_afresh(self):
        self.file.unlink(missing_ok=True)
        for path in self.out.glob(".*.checkpoint*"):
            path.unlink()
