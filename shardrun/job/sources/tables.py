"""`--split`: the source whose pieces are stretches of the rows of tables."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from shardrun.errors import ShardrunError
from shardrun.formats.column_types import decode_types
from shardrun.inputs.tables import TABLE_GLOBS
from shardrun.job.protocol.selection import Filter, Selection
from shardrun.job.sources.listings import input_locations
from shardrun.job.sources.planned import PlannedSource
from shardrun.job.sources.plans import Planned
from shardrun.job.sources.source import Planner, RunContext
from shardrun.storage import open_input
from shardrun.util.humanize import size

if TYPE_CHECKING:
    from shardrun.formats.export import InputTypes


class TableSource(PlannedSource):
    flag, unit, claimed_unit = "--split", "row", "piece"

    def planner(self, run: RunContext) -> Planner:
        from shardrun.job.sources.table_planner import TablePlanner  # workers have no use for it

        return TablePlanner(run, self._cutters, self.piece_size, self._manifest.include)

    def file_types(self) -> Sequence[str]:
        return TABLE_GLOBS

    def needs_folder(self, name: str, chosen: Filter) -> bool:
        return self.would_take(name, chosen)

    def changes(self, selection: Selection) -> list[str]:
        """Tables are compared by their sizes alone. IN need not be within reach."""
        folders = set(selection.folders)
        with contextlib.suppress(ShardrunError, OSError):
            entries = [entry for entry in self._entries if entry.folder in folders]
            root = open_input(input_locations(self._storage, self._manifest)[0])
            with ThreadPoolExecutor(root.parallel) as threads:
                found = threads.map(root.info, (entry.name for entry in entries))
                messages = [_describe(entry, info.size) for entry, info in zip(entries, found, strict=True) if info]
            return list(filter(None, messages))
        return []

    def kept_types(self) -> "InputTypes":
        texts = {entry.table.kept_types for entry in self._entries if entry.table and entry.pieces}
        tables = [decode_types(text) for text in sorted(texts)]
        return {name: [table.get(name) for table in tables] for one in tables for name in one}


def _describe(entry: Planned, now: int) -> str | None:
    assert entry.version and entry.table
    name, more = entry.name, now - entry.version.size
    if more > 0 and entry.table.can_grow:
        return f"{name} has grown by {size(more)} since the job ran. Run the same command again to do its new rows."
    if more:
        change = "grown" if more > 0 else "changed"
        return f"{name} has {change} since the job ran. The results are those of the rows that it had then."
    return None
