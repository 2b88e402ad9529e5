"""The OUT of one call. Its table lies in its hidden folder, where every machine that sees OUT can read it."""

import contextlib
import shutil
from pathlib import Path

from shardrun.errors import UsageError
from shardrun.inputs.content import result_digest_at
from shardrun.inputs.globs import Globs
from shardrun.job.content.aside import stored_digest
from shardrun.job.ops.reset import Reset
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import new_runner_id
from shardrun.mapping.table_file import TABLE_NAMES
from shardrun.storage import join, open_output


class JobFolder:
    def __init__(self, out: str, table: Path, digest: str = "", is_found_again: bool = True) -> None:
        """`is_found_again` says that the same call in another process is sure to come to this folder."""
        self.out, self.name, self.is_found_again = out, table.name, is_found_again
        self._storage, self._table = open_output(out), table
        self._key, self._digest = join(layout.TABLE, table.name), digest or result_digest_at(table)
        base, mark, query = out.partition("?") if "://" in out else (out, "", "")
        self.source = join(base.rstrip("/"), self._key) + mark + query
        """The job's IN."""

    def put_table(self) -> None:
        """Leave an equal table as it is, so that the run need not look into it."""
        storage, runner = self._storage, new_runner_id()
        if not self.has_table():
            draft = layout.draft(runner, self._key)
            storage.retry(lambda: shutil.copyfile(self._table, storage.raw.draft_path(draft)))
            storage.retry(storage.raw.flush_draft, draft)
            storage.publish(draft, self._key, replace=True)
            storage.retry(storage.raw.discard_draft, join(layout.DRAFTS, runner))

    def tidy(self) -> None:
        """Set aside what came of a table in the other format, and forget failures, so that the run tries them again."""
        storage = self._storage
        others = [name for name in TABLE_NAMES if name != self.name and storage.exists(join(layout.TABLE, name))]
        storage.map(storage.remove, [join(layout.TABLE, name) for name in others])
        if storage.exists(layout.JOB):
            reset = Reset(storage)
            if others:
                reset.remove_orphans([each for each in reset.orphans(None) if each.item in others])
            with contextlib.suppress(UsageError):  # another runner is at work, and its failures are as good as ours
                reset.retry(Globs([]))

    def has_table(self) -> bool:
        return stored_digest(self._storage, self._key) == self._digest
