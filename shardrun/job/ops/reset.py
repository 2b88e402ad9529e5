"""Take things out of a job, so that the next run does them again: `retry` and `redo`."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from shardrun.config.settings import DEFAULT_STALE_AFTER
from shardrun.cutters.cutter import WholeFile
from shardrun.errors import UsageError
from shardrun.inputs.follow import signature
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.job.ops.orphans import Orphan, find_orphans, open_inputs
from shardrun.job.ops.own_outputs import OwnOutputs
from shardrun.job.ops.retry_rows import Origin, RowRetry
from shardrun.job.ops.status import read_failures
from shardrun.job.output_index import inputs_by_output, lost_names
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claims
from shardrun.job.protocol.completion import await_outputs, mark_incomplete, stop_awaiting
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.job.protocol.in_place import forget_empty_result
from shardrun.job.protocol.manifest import Manifest, upgrade_format
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Selection
from shardrun.job.protocol.side_files import SideFiles
from shardrun.job.sinks.notes import FORMATS
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.plans import Planned, by_piece
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import log


@dataclass(frozen=True)
class Retried:
    items: int
    rows: int


class Reset:
    def __init__(self, storage: RetryingStorage) -> None:
        self.manifest = Manifest.require(storage)
        self._storage = storage
        self._id = new_runner_id()
        self._own = OwnOutputs(storage, self.manifest, self._id)
        self._outputs = self._own.outputs
        self._peers = Peers(storage, self._id, DEFAULT_STALE_AFTER)

    def retry(self, match: Globs) -> Retried:
        """Forget failures, and the errors in pieces."""
        rows = self._retry_rows(self._outputs, match) if isinstance(self._outputs, PieceOutputs) else 0
        claims, count = Claims(self._storage, self._outputs, self._peers, self._id), 0
        for folder, survey in self._own.walk():
            self._outputs.sweep(folder, survey)
            outputs = sorted(join(folder, stem) for stem in survey.failures)
            for output, failure in zip(outputs, read_failures(self._storage, outputs), strict=True):
                inputs = self._inputs.get(output, ()) if match and self.manifest.has_pieces else ()
                if match and not any(map(match.match_with_folders, (failure.item, output, *inputs))):
                    continue
                if not count:
                    mark_incomplete(self._storage)
                # Placeholders first: with the failure record gone, one would make the item await a takeover.
                for number in survey.claims.get(output.rpartition("/")[2], ()):
                    if (holder := claims.holder(output, [number])).number and claims.is_gone(output, holder):
                        self._storage.remove(layout.placeholder(output, number))
                self._storage.remove(layout.failure_record(output))
                count += 1
        return Retried(count, rows)

    def _retry_rows(self, outputs: PieceOutputs, match: Globs) -> int:
        rows = RowRetry(self._storage, outputs, self._origin, self._own.walk(), match)
        if rows.unfinished:  # a runner that is at work on one would publish its errors all the same
            self.require_no_runner()
        with self._changing([note.output for note in rows.notes]):
            if rows.notes:
                upgrade_format(self._storage, self._id)
            return rows.forget_errors()

    def _origin(self, output: str) -> Origin | None:
        if not self.manifest.has_plans:
            return Origin(names := self._inputs.get(output) or [output], True, None, WholeFile(names[0]))
        entry = self._planned.get(output)
        return Origin(entry.inputs, bool(entry.stamp), entry.id, entry.splitter(output)) if entry else None

    def outputs(self) -> Iterator[str]:
        """Every output, in order."""
        return (join(folder, name) for folder, survey in self._own.walk() for name in sorted(self._own.names(survey)))

    def matching(self, match: Globs) -> list[str]:
        """The outputs that match by their own names, or by their inputs' as far as those can be told."""
        suffix = self.manifest.naming.suffix
        endings = FORMATS if self.manifest.has_pieces else ()

        def names(output: str) -> tuple[str, ...]:
            own = (output, output.removesuffix(suffix), *(output + ending for ending in endings))
            return (*own, *self._inputs.get(output, ()))

        return [output for output in self.outputs() if any(map(match.match_with_folders, names(output)))]

    def orphans(self, moved_to: str | None) -> list[Orphan]:
        found = list(find_orphans(self._storage, self.manifest, open_inputs(self._storage, self.manifest, moved_to)))
        if moved_to and found and {each.output for each in found if not each.is_shared}.issuperset(self.outputs()):
            raise UsageError(f"None of this job's inputs is in {moved_to}.")
        return found

    def older_than_inputs(self, source: InputRoot) -> list[str]:
        def is_older(output: str, inputs: list[str]) -> bool:
            info = self._storage.info(self._file_of(output))
            return info is not None and any(signature(source.storage, name)[1] > info.modified for name in inputs)

        pairs = list(self._made_from(source))
        older = self._storage.map(lambda pair: is_older(*pair), pairs)
        return sorted({output for (output, _), is_old in zip(pairs, older, strict=True) if is_old})

    def _made_from(self, source: InputRoot) -> Iterator[tuple[str, list[str]]]:
        """Pair outputs with their inputs. A table or an archive that changed is refused by a run, so is left out."""
        if self.manifest.has_plans:
            yield from ((piece, entry.inputs) for piece, entry in self._planned.items() if not entry.stamp)
            return
        for folder, found in inputs_by_output(self.manifest, source, self._storage):
            for output in found.keys() & self._outputs.survey(folder).names:
                yield join(folder, output), [join(folder, name) for name in found[output]]

    @cached_property
    def _planned(self) -> dict[str, Planned]:
        return by_piece(self._storage)

    @cached_property
    def _inputs(self) -> dict[str, list[str]]:
        """Inputs by output, where the output's name doesn't show them."""
        if self.manifest.has_plans:
            return {piece: entry.inputs for piece, entry in self._planned.items()}
        try:
            return lost_names(self.manifest, self._storage)
        except UsageError as error:
            log.warning("%s Only the outputs' own names are matched.", str(error).partition("\n")[0])
            return {}

    def _file_of(self, output: str) -> str:
        return (self._outputs.file_of(output) if isinstance(self._outputs, PieceOutputs) else None) or output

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
            self._remove(outputs)

    def remove_orphans(self, orphans: list[Orphan]) -> None:
        """Nothing will make them again, so they leave the job's counts too, and a complete job stays complete."""
        storage, outputs = self._storage, sorted({each.output for each in orphans})
        failed = {each.output for each in orphans if each.is_failure}
        # A piece that is only begun is no output yet.
        made = storage.map(self._outputs.exists, outputs) if self.manifest.has_pieces else [True] * len(outputs)
        self.require_no_runner()
        with self._changing([]):
            stop_awaiting(storage, self._id, outputs)
            self._remove(outputs)
            storage.map(storage.remove, map(layout.failure_record, failed))
            if selection := Selection.read(storage):
                finished = set(itertools.compress(outputs, made)) - failed
                selection.without(finished, failed, outputs).write(storage, self._id)

    def _remove(self, outputs: list[str]) -> None:
        if isinstance(self._outputs, PieceOutputs):
            # First, or an interruption would leave results that the next run starts from.
            self._outputs.remove_checkpoints(outputs)
        self._storage.map(self._remove_output, outputs)
        self._storage.map(self._storage.remove, map(layout.cut_mark, outputs))
        if isinstance(self._outputs, PieceOutputs):
            self._outputs.notes.forget(outputs)
            self._outputs.remove_placeholders(outputs)

    @contextlib.contextmanager
    def _changing(self, outputs: list[str]) -> Iterator[None]:
        """Within this, these outputs may be removed."""
        if outputs:
            self.require_no_runner()
        try:
            if outputs:
                await_outputs(self._storage, self._id, outputs)
            yield
        finally:
            self._storage.retry(self._storage.raw.discard_draft, f"{layout.DRAFTS}/{self._id}")

    def _remove_output(self, output: str) -> None:
        sides, output = SideFiles(self._storage, self._id, output), self._file_of(output)
        if (info := self._storage.info(output)) and info.is_folder:
            # Rename it away first: a half-removed folder must never have an output's name.
            aside = layout.draft(self._id, output)
            self._storage.publish(output, aside, replace=True)
            output = aside
        self._storage.remove_tree(output)
        sides.remove()
        if self.manifest.shape["placeholder"] == "empty":
            forget_empty_result(self._storage, output)
