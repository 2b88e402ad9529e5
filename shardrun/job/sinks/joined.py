"""The sink in which an input's parts are joined into its one output. Until then, they wait in checkpoints."""

from collections.abc import Iterator

from shardrun.formats.piece_file import Line
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Survey
from shardrun.job.sinks.file import FileSink
from shardrun.job.sinks.resumable import ResumableOutputs
from shardrun.job.sorted_listing import BatchedSurveyor
from shardrun.job.sources.piece import Listed
from shardrun.storage import RetryingStorage
from shardrun.util.disk_dict import MOST_HELD


class JoinSink(FileSink):
    outputs: ResumableOutputs

    def __init__(self, storage: RetryingStorage, runner: str, manifest: Manifest, depth: int | None) -> None:
        super().__init__(storage, runner, manifest, manifest.shape["suffix"], depth, in_place=False, stale_after=None)
        self.outputs = ResumableOutputs(storage, runner)
        self.surveyor = BatchedSurveyor(storage, self.outputs)
        self.writer = self.outputs.writer
        self.writer.most_unsaved = MOST_HELD

    def names(self, survey: Survey) -> set[str]:
        return super().names(survey).union(survey.checkpoints)

    def has_results(self) -> bool:
        return super().has_results() or any(survey.checkpoints for _, survey in self.own_folders.walk(self.outputs))

    def records(self, listed: Iterator[Listed]) -> Iterator[Line]:
        return super().records(each for each in listed if not each.checkpoint or self.outputs.exists(each.output))

    def remove(self, outputs: list[str]) -> None:
        self.outputs.remove_checkpoints(outputs)
        super().remove(outputs)

    def set_aside(self, outputs: list[str]) -> None:
        checkpoints = self.outputs.checkpoints
        self._storage.map(lambda output: checkpoints.set_aside(output, checkpoints.numbers(output)), outputs)
        super().set_aside(outputs)
