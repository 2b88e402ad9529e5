"""`--split`: the source whose pieces are stretches of the rows of tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardrun.formats.column_types import decode_types
from shardrun.inputs.tables import TABLE_GLOBS
from shardrun.job.protocol.selection import Filter
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.planned import PlannedSource
from shardrun.job.sources.source import Planner, RunContext

if TYPE_CHECKING:
    from shardrun.formats.export import InputTypes


class TableSource(PlannedSource):
    flag, unit, claimed_unit = "--split", "row", "piece"

    def planner(self, run: RunContext, sink: Sink) -> Planner:
        from shardrun.job.sources.table_planner import TablePlanner  # workers have no use for it

        return TablePlanner(run, self._cutters, self.piece_size, self._manifest.include)

    def file_types(self) -> Sequence[str]:
        return TABLE_GLOBS

    def needs_folder(self, name: str, chosen: Filter) -> bool:
        return self.would_take(name, chosen)

    def kept_types(self) -> "InputTypes":
        texts = {entry.table.kept_types for entry in self._entries if entry.table and entry.pieces}
        tables = [decode_types(text) for text in sorted(texts)]
        return {name: [table.get(name) for table in tables] for one in tables for name in one}
