"""Read a job's results for `collect` and `shardrun.results`, and warn of inputs that are gone or have changed."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Any

from shardrun.errors import UsageError
from shardrun.formats.flat import flatten
from shardrun.formats.piece_file import Line
from shardrun.job.kind import Job
from shardrun.job.ops.input_rows import InputRows
from shardrun.job.ops.status import read_status
from shardrun.job.protocol.completion import is_complete
from shardrun.job.sources.listings import InputListings
from shardrun.job.sources.piece import Orphan
from shardrun.storage import open_output, scrub
from shardrun.util.humanize import counted
from shardrun.util.logs import log

_TABLES_NAMED = 3


class Collector:
    def __init__(self, out: str, with_input: bool = False, prefix: str = "", as_json: bool = False) -> None:
        """The input's cells are Python's values, or `as_json` for a file."""
        if prefix and not with_input:
            raise UsageError("--prefix needs --with-input (in Python, with_input=True).")
        self.job = Job.open(open_output(out))
        self.input = InputRows(self.job, prefix, as_json) if with_input else None
        self.failed = 0
        """How many items, rows or parts have an error. It is known once `records` has been called."""
        self._out = scrub(out)

    def records(self, partial: bool, flat: bool, top: int | None, spool_in: Path | None = None) -> Iterator[Line]:
        """Check the job now, and read its outputs as the records are asked for."""
        if top is not None and not (flat and isinstance(top, int) and top > 0):
            raise UsageError("--top takes a number from 1, and needs --flat (in Python, flat=True).")
        users_files = set[str]()
        listed = (each for each in self.job.source.listed(self.job.sink) if each.output not in users_files)
        records = self.job.sink.records(listed)
        now = read_status(self.job.storage, in_flat_memory=True)
        # A task that starts late scans IN again, perhaps while --on-end collects. It reopens the job if it finds work.
        if now["scanning"] and now["done"] + now["failed"] == now["total"]:
            now["complete"] = is_complete(self.job.storage, self.job.sink.outputs)
        if not (partial or now["complete"]):
            raise _unfinished(now)
        self.failed = (now["rows"] or now)["failed"]
        about_orphans = _about_orphans(self.job, self._out, users_files)
        for message in filter(None, (now["mix"], *now["changed_tables"][:_TABLES_NAMED], *about_orphans)):
            log.warning("%s", message)
        kept = self.job.manifest.shape.get("keep") or ()
        if self.input:
            self.input.check(flat, now["complete"])
            copies, kept = set(kept), ()
            records = ({name: value for name, value in each.items() if name not in copies} for each in records)
        if has_parts := (cutters := self.job.cutters).splitting and not cutters.are_joined:
            keys = (name for kind in cutters for name in kind.key)
            nulls = dict.fromkeys((*kept, *cutters.own_fields, *keys, *(() if flat else ("result",))))
            records = (each if "result" in each or "error" in each else each | nulls | each for each in records)
        records = flatten(records, top, spool_in, kept if has_parts else None) if flat else records
        return self.input.before(records) if self.input else records


def _unfinished(now: dict[str, Any]) -> UsageError:
    rows = now["rows"] and now["rows"]["total"]
    measure, unit = (now["rows"], now["unit"]) if rows else (now, now["claimed_unit"])
    left = measure["total"] - measure["done"] - measure["failed"]
    counts = f": {left:,} of {counted(measure['total'], unit)} still to do" if left > 0 else ""
    advice = "Let it finish, or take the results so far with --partial (in Python, partial=True)."
    return UsageError("\n".join([f"The job is not finished{counts}.", *now["unfinished_runs"][:3], advice]))


def _about_orphans(job: Job, out: str, users_files: set[str]) -> Iterator[str]:
    """Files that the job has not made are added to `users_files`."""
    try:
        inputs = InputListings(job.storage, job.manifest)
    except UsageError:  # results are often copied to a machine that has no IN
        return
    counts, first, latest = Counter[bool](), dict[bool, Orphan](), None
    for orphan in job.source.orphans(job.sink, inputs):
        if orphan.is_users:
            users_files.add(orphan.output)
            continue
        first.setdefault(orphan.is_shared, orphan)
        counts[orphan.is_shared] += orphan.item != latest  # a table's pieces come one after another
        latest = orphan.item
    for is_shared, orphan in first.items():
        count = counts[is_shared]
        name = f"The input of {orphan.output}" if job.source.naming.loses_endings else orphan.item
        gone = f"{name} and {counted(count - 1, 'other input')} are" if count > 1 else f"{name} is"
        fix = (
            "They share their packs with other files, so `shardrun redo --orphans` leaves them."
            if is_shared
            else f"To set them aside, run: shardrun redo --orphans {quote(out)}"
        )
        whose = "their" if count > 1 else "its"
        yield f"{gone} no longer in {inputs.roots[0].location}, but {whose} results are included. {fix}"
