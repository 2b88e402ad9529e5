"""Take things out of a job, so that the next run does them again: `retry` and `redo`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardrun.config.settings import DEFAULT_STALE_AFTER
from shardrun.errors import UsageError
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot, open_root
from shardrun.inputs.scan import Scan
from shardrun.inputs.split.stretch import Joining
from shardrun.inputs.version import Version
from shardrun.job.content.records import Record, Records
from shardrun.job.kind import Job
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claims
from shardrun.job.protocol.completion import await_outputs, mark_incomplete, stop_awaiting
from shardrun.job.protocol.failures import read_failures
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Selection
from shardrun.job.sources.listings import InputListings
from shardrun.job.sources.piece import Orphan, Piece
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import log


class Retried(NamedTuple):
    items: int
    rows: int


class Reset:
    def __init__(self, storage: RetryingStorage) -> None:
        self._storage = storage
        self._id = new_runner_id()
        self.job = Job.open(storage, self._id)
        self._sink = self.job.sink
        self._peers = Peers(storage, self._id, DEFAULT_STALE_AFTER)

    def retry(self, match: Globs) -> Retried:
        """Forget failures, and the errors in pieces."""
        rows = self._sink.retry_parts(match, self._changing)
        claims, freed = Claims(self._storage, self._sink.outputs, self._peers, self._id), list[str]()
        for folder, survey in self._sink.walk():
            self._sink.outputs.sweep(folder, survey)
            outputs = sorted(join(folder, stem) for stem in survey.failures)
            for output, failure in zip(outputs, read_failures(self._storage, outputs), strict=True):
                inputs = self._inputs_of(output) if match and failure.item == output else ()
                if match and not any(map(match.match_with_folders, (failure.item, output, *inputs))):
                    continue
                if not freed:
                    mark_incomplete(self._storage)
                # Placeholders first: with the failure record gone, one would make the item await a takeover.
                for number in survey.claims.get(output.rpartition("/")[2], ()):
                    if (holder := claims.holder(output, [number])).number and claims.is_gone(output, holder):
                        self._storage.remove(layout.placeholder(output, number))
                self._storage.remove(layout.failure_record(output))
                freed.append(output)
        self.job.source.reopen(freed, self._id)
        return Retried(len(freed), rows)

    def outputs(self) -> Iterator[str]:
        """Yield every output, in order."""
        return (join(folder, name) for folder, survey in self._sink.walk() for name in sorted(self._sink.names(survey)))

    def matching(self, match: Globs) -> list[str]:
        """Return the outputs that match by their own names, or by their inputs' as far as those can be told."""
        naming = self.job.source.naming
        try:
            if naming.loses_endings:
                open_root(self.job.manifest.input)
        except UsageError as error:
            log.warning("%s Only the outputs' own names are matched.", str(error).partition("\n")[0])

        def names(output: str) -> tuple[str, ...]:
            stem = output.removesuffix(naming.suffix)
            return output, stem, *(stem + ending for ending in self._sink.endings), *self._inputs_of(output)

        return [output for output in self.outputs() if any(map(match.match_with_folders, names(output)))]

    def _inputs_of(self, output: str) -> Sequence[str]:
        """A join also goes by the name of the file that it writes."""
        if (piece := self.job.source.piece(output)) and isinstance(piece.splitter, Joining):
            return [*piece.inputs, piece.splitter.joined]
        return piece.inputs if piece else ()

    def orphans(self, moved_to: str | None, trusts_empty: bool = False) -> list[Orphan]:
        inputs = InputListings(self._storage, self.job.manifest, moved_to, trusts_empty)
        found = [each for each in self.job.source.orphans(self._sink, inputs) if not each.is_users]
        if moved_to and found and {each.output for each in found if not each.is_shared}.issuperset(self.outputs()):
            raise UsageError(f"None of this job's inputs is in {moved_to}.")
        return found

    def older_than_inputs(self, root: InputRoot) -> list[str]:
        """Return the outputs whose inputs are newer. Tables and archives are left out."""
        source = Job(self._storage, self.job.manifest, inputs=root.storage).source
        pieces = [piece for piece in map(source.piece, self.outputs()) if piece and piece.splitter.version is None]
        # No plan vouches for an input that is told from an output's name: sub.json beside a folder sub is the user's.
        scan = () if all(piece.plan for piece in pieces) else Scan(root, self._storage, depth=source.depth)
        found = {join(folder, name) for folder, names, _ in scan for name in names}

        def is_older(piece: Piece) -> bool:
            made = self._storage.info(self._sink.file_of(piece.output))
            versions = (Version.of(root.storage, name) for name in piece.inputs if piece.plan or name in found)
            return made is not None and any(each.replaces(Version.before(made.modified)) for each in versions)

        return sorted(piece.output for piece in itertools.compress(pieces, self._storage.map(is_older, pieces)))

    def require_no_runner(self) -> None:
        if self._peers.look_around(fresh=True):
            log.info("Making sure that no runner is at work.", extra={"once": True})
        if living := self._peers.wait_for_verdicts():
            raise UsageError(
                f"A runner is at work on this job (process {living[0].pid} on {living[0].host}).\n"
                "Outputs are removed only while none is. Stop it, or wait for it."
            )

    def remove(self, outputs: list[str]) -> None:
        with self._changing(outputs):
            self.job.source.reopen(outputs, self._id)
            self._sink.remove(outputs)

    def remove_orphans(self, orphans: list[Orphan]) -> None:
        """Set orphans aside, and take them out of the job's counts too, so that a complete job stays complete."""
        storage, outputs = self._storage, sorted({each.output for each in orphans})
        failed = {each.output for each in orphans if each.is_failure}
        made = storage.map(self._sink.outputs.exists, outputs)  # a piece may be only begun
        with self._changing([]):
            stop_awaiting(storage, self._id, outputs)
            records = Records(storage, self._id)  # so that an input which comes back gets its result again
            records.add(Record(output, "", after=len(some)) for output, some in records.histories({*outputs}).items())
            self._sink.set_aside(outputs)
            storage.map(storage.remove, map(layout.failure_record, failed))
            if selection := Selection.read(storage):
                finished = set(itertools.compress(outputs, made)) - failed
                selection.without(finished, failed, outputs).write(storage, self._id)

    @contextlib.contextmanager
    def _changing(self, outputs: list[str]) -> Iterator[None]:
        """Make sure that no runner is at work, and note that the job awaits these outputs, before they go."""
        self.require_no_runner()
        try:
            if outputs:
                await_outputs(self._storage, self._id, outputs)
            yield
        finally:
            self._storage.retry(self._storage.raw.discard_draft, f"{layout.DRAFTS}/{self._id}")
