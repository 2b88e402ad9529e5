"""Notice, by their sizes alone, the tables that are no longer what the job's results were made from."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from shardrun.errors import ShardrunError
from shardrun.job.output_index import input_locations
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Selection
from shardrun.job.sources.plans import Planned, Plans
from shardrun.storage import RetryingStorage, open_input
from shardrun.util.humanize import size


def changed_tables(storage: RetryingStorage, manifest: Manifest, selection: Selection) -> list[str]:
    """A message for each of the latest run's tables that has another size now. IN need not be within reach."""
    folders = set(selection.folders)
    with contextlib.suppress(ShardrunError, OSError):
        entries = [entry for entry in Plans(storage).read_new() if entry.table and entry.folder in folders]
        source = open_input(input_locations(storage, manifest)[0])
        with ThreadPoolExecutor(source.parallel) as threads:
            found = threads.map(source.info, (entry.inputs[0] for entry in entries))
            messages = [_describe(entry, info.size) for entry, info in zip(entries, found, strict=True) if info]
        return list(filter(None, messages))
    return []


def _describe(entry: Planned, now: int) -> str | None:
    assert entry.stamp and entry.table
    name, more = entry.stamp.name, now - entry.stamp.size
    if more > 0 and entry.table.can_grow:
        return f"{name} has grown by {size(more)} since the job ran. Run the same command again to do its new rows."
    if more:
        change = "grown" if more > 0 else "changed"
        return f"{name} has {change} since the job ran. The results are those of the rows that it had then."
    return None
