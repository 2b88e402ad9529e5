"""Count the lines of a job's pieces from listings and notes."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardrun.formats.piece_file import Line
from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.storage import RetryingStorage
from shardrun.summary import Counts


@dataclass(frozen=True)
class Census:
    total: int | None
    """None until every archive has been read to its end."""
    tallies: dict[str, Tally]
    """How far each piece that is begun has come."""
    error_lines: int
    """The failed rows, less those of pieces that failed as a whole."""

    @property
    def counts(self) -> Counts:
        tallies = self.tallies.values()
        return Counts(
            total=self.total, done=sum(one.done for one in tallies), failed=sum(one.failed for one in tallies)
        )

    @property
    def errors(self) -> list[Line]:
        return [line for _, tally in sorted(self.tallies.items()) for line in tally.errors]


def count_rows(
    storage: RetryingStorage,
    outputs: PieceOutputs,
    sizes: Mapping[str, int | None],
    fresh: bool = False,
    sweep: bool = False,
) -> Census:
    """`sizes` has the pieces to count, each with its size if that is known. Only with `sweep` is anything written."""
    listed = outputs.look_at(sizes, fresh)
    notes = {note.output: note for note in outputs.notes.errors(sizes, fresh, sweep)}
    noted = outputs.notes.sizes(fresh) if None in sizes.values() else {}
    known = {
        output: max(noted.get(layout.digest(output), ()), default=None) if size is None else size
        for output, size in sizes.items()
    }
    tallies, begun, uncounted, in_failed_pieces = dict[str, Tally](), dict[str, int](), list[str](), 0
    for output, name, survey in listed:
        size = known[output]
        if name in survey.names:
            tallies[output] = Tally()
            if size is None:
                uncounted.append(output)
        elif layout.stem(name) in survey.failures:  # an archive that cannot be read is one failure, as in `collect`
            known[output] = size = 1 if size is None else size
            tallies[output], in_failed_pieces = Tally(0, size), in_failed_pieces + size
        elif numbers := survey.checkpoints.get(layout.checkpoint_stem(name)):
            begun[output] = max(numbers)
    lines = storage.map(lambda output: migrate.lines_in(storage, outputs.file_of(output)), uncounted)
    known.update(zip(uncounted, lines, strict=True))
    for output in [output for output, tally in tallies.items() if not tally.failed]:
        failed, errors = (note.count, tuple(note.lines)) if (note := notes.get(output)) else (0, ())
        tallies[output] = Tally(max(0, (known[output] or 0) - failed), failed, errors)
    tallies.update(zip(begun, storage.map(lambda pair: outputs.checkpoints.tally(*pair), begun.items()), strict=True))
    total = None if None in known.values() or not known else sum(size or 0 for size in known.values())
    return Census(total, tallies, sum(tally.failed for tally in tallies.values()) - in_failed_pieces)
