"""The claim protocol for outputs that are made of many results, which wait in checkpoints until all are there."""

import contextlib
from collections.abc import Collection, Iterator

from shardrun.errors import ShardrunError
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
from shardrun.job.sinks.checkpoints import Checkpoints
from shardrun.storage import Listing, RetryingStorage, join, split


class ResumableOutputs(Outputs):
    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        super().__init__(storage, runner)
        self.checkpoints = Checkpoints(storage, runner)
        self.writer = CheckpointWriter(storage, self.checkpoints, self._exists_by_now)

    def survey_of(self, folder: str, listing: Listing) -> Survey:
        survey = super().survey_of(folder, listing)
        for each in filter(None, [layout.CHECKPOINT.fullmatch(name) for name in survey.names if name[0] == "."]):
            survey.checkpoints.setdefault(each["stem"], []).append(int(each["number"]))
            survey.names.remove(each[0])
        return survey

    def sweep(self, folder: str, survey: Survey) -> None:
        super().sweep(folder, survey)
        for name in sorted(survey.names.intersection(survey.checkpoints)):
            output = join(folder, name)
            if (file := self.file_of(output)) and self.checkpoints.are_void(output, file):
                self.checkpoints.remove(output, survey.checkpoints.pop(name))

    def file_of(self, output: str) -> str | None:
        return output if self.exists(output) else None

    def _exists_by_now(self, output: str) -> bool:
        self._storage.raw.refresh(split(output)[0])  # NFS remembers, from the claim, that the name was free
        return self.exists(output)

    def save(self, output: str) -> None:
        self.writer.close(output)

    def vacate(self, output: str) -> None:
        """If OUT takes no more, the claim must still go."""
        with contextlib.suppress(ShardrunError):
            self.save(output)

    def look_at(self, outputs: Collection[str], fresh: bool = True) -> Iterator[tuple[str, str, Survey]]:
        """Yield each output, its name in its folder, and a survey of that."""
        surveys = dict(self.survey_each(sorted({split(output)[0] for output in outputs}), fresh))
        return ((output, split(output)[1], surveys[split(output)[0]]) for output in outputs)

    def remove_checkpoints(self, outputs: list[str]) -> None:
        looks = self.look_at(outputs)
        found = [(output, survey.checkpoints.get(layout.checkpoint_stem(name), ())) for output, name, survey in looks]
        self._storage.map(lambda pair: self.checkpoints.remove(*pair), found)
