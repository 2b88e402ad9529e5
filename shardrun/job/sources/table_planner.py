"""Plan the pieces of tables: new ones, those that have grown, and the files of a Parquet dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from shardrun.cutters.cells import holds_urls, web_hosts
from shardrun.cutters.registry import Cutters
from shardrun.errors import ItemError, UsageError
from shardrun.inputs import tables
from shardrun.inputs.content import ContentHash
from shardrun.inputs.globs import Globs
from shardrun.inputs.scan import Group, Scan
from shardrun.inputs.tables.dataset import Dataset, is_ignored
from shardrun.inputs.tables.workbook import is_lock_file
from shardrun.job import migrate
from shardrun.job.protocol.layout import Naming
from shardrun.job.sources.column_checks import ColumnChecks
from shardrun.job.sources.input_changes import reading
from shardrun.job.sources.planner import PiecePlanner
from shardrun.job.sources.plans import Planned
from shardrun.job.sources.source import RunContext
from shardrun.storage import join, split
from shardrun.util.humanize import counted
from shardrun.util.logs import log


class TablePlanner(PiecePlanner):
    def __init__(self, run: RunContext, cutters: Cutters, piece_size: int, file_types: list[str]) -> None:
        super().__init__(run, cutters, piece_size, file_types)
        settings, self._root = run.settings, run.root.storage
        self._options = tables.TableOptions(settings.delimiter, settings.encoding, settings.header, settings.sheet)
        self._folder_naming = Naming("", settings.drop_extension, settings.strip)
        self._columns = ColumnChecks(settings.keep, cutters, run.model)
        self._dataset = Dataset(self._root, Scan(run.root, run.session.storage), self._tables)

    def also_takes(self, group: Group, chosen: list[str]) -> list[str]:
        """Add a Parquet dataset's files that have no extension, and leftovers, which `_select` drops unannounced."""
        known, dataset = set(chosen), self._dataset
        paths = ((name, join(group.folder, name)) for name in group.names)
        with reading("IN"):
            return [name for name, path in paths if name in known or dataset.has(path) or self._is_leftover(path)]

    def _is_leftover(self, name: str) -> bool:
        is_listed = self._run.root.only is not None or self._run.settings.files
        return not is_listed and (is_lock_file(name) or self._dataset.is_leftover(name))

    def items(self, found: Iterable[Group]) -> Iterator[Group]:
        for group in (groups := list(found)):
            self._folder_naming.check(*group)
        return super().items(groups)

    def _tables(self) -> Iterator[tables.Table]:
        return (entry.table for entry in self._plans.entries.values() if entry.table)

    def _select(self, names: list[str]) -> list[str]:
        """Leave out lock files and the files that are no part of a dataset, and refuse those of a table with a log."""
        is_text, is_one_file = Globs(tables.TEXT_GLOBS).match, self._run.root.only is not None
        with reading("IN"):
            names = [name for name in names if not self._is_leftover(name)]
        checked = {entry.name for entry in self._plans.entries.values() if not migrate.is_lone_parquet(entry.table)}
        files = [
            name for name in names if name not in checked and not is_text(name) and self._dataset.is_columnar(name)
        ]
        ignored = set() if is_one_file or self._run.settings.files else set(filter(is_ignored, files))
        for name in files:
            if name in ignored:
                if not name.endswith("_metadata"):
                    message = (
                        "Leaving out %s and its like: names that begin with _ are no part of a Parquet dataset. "
                        "To take them anyway, list them with --files."
                    )
                    log.warning(message, name, extra={"once": True})
            elif table := self._dataset.logs.table_of(split(name)[0]):
                if not is_one_file:
                    raise UsageError(f"{table.problem}\n{table.advice}")
                log.warning("%s", table.problem, extra={"once": True})
        self._dataset.chosen = [name for name in files if name not in ignored]
        return [name for name in names if name not in ignored]

    def _new_entries(self, names: list[str]) -> list[Planned]:
        return list(map(self._plan_table, names))

    def _entry_anew(self, entry: Planned) -> Planned:
        return self._checked(self._plan_table(entry.name))  # a table that is refused displaces no result

    def _plan_table(self, name: str) -> Planned:
        stamp = self._changes.stamp(name)
        version, keep, column = self._changes.version(name), self._run.settings.keep, self._cutters.file_column
        log.info("Planning the pieces of %s.", name, extra={"once": True, "not_for_map": True})
        with reading(name), self._root.open(name) as file:
            content, add_columns = ContentHash(file), partial(self._dataset.added_to, name)
            table = tables.plan_table(content.file, name, self._piece_size, self._options, keep, add_columns)
            self._columns.check_new(file, name, table)
            rows = partial(tables.good_rows, file, name, table)
            hosts = web_hosts(rows(), column) if column and holds_urls(rows(), column) else None
            sha256 = content.of_first(version.size) if table.is_text else None  # others are not read in order
        folder = self._folder_naming.output(name)
        entry = Planned(folder, name, version, table, sha256, holds_urls=hosts is not None, hosts=hosts, stamp=stamp)
        entry = entry if table.is_text else self._fingerprinted(entry)
        self._changes.require_unmoved(name, version)
        if (other := self._plans.entries.get(folder)) and other.name != name:
            raise UsageError(f"{other.name} and {name} would both become {folder}. Rename the second.")
        columns = f", with the columns {', '.join(table.columns[:12])}" if table.columns else ""
        log.info("%s has %s%s.", name, counted(table.rows, "row"), columns, extra={"once": True, "not_for_map": True})
        return entry

    def _carry_over(self, entry: Planned) -> Planned | None:
        assert entry.table and entry.version
        if not entry.table.can_grow:
            return entry
        with reading(name := entry.name), self._root.open(name) as file:
            try:
                grown = tables.extend_text(file, name, entry.table, self._piece_size, self._options)
            except tables.NotAppendedError:
                return None
            except ItemError as error:
                raise UsageError(str(error)) from None
            sha256 = ContentHash(file).of_first(entry.version.size)
        self._changes.require_unmoved(name, entry.version)
        if (more := grown.rows - entry.table.rows) > 0:
            now = f"{counted(more, 'new row')}, and {grown.rows:,} in all"
            log.info("%s has %s.", name, now, extra={"not_for_map": True})
        return replace(entry, table=grown, sha256=sha256, hosts=None)

    def _ready(self, entries: list[Planned]) -> list[Planned]:
        return list(map(self._checked, entries))

    def _checked(self, entry: Planned) -> Planned:
        """Check a table at every start, since the model may differ from that of the run which made the plan."""
        assert entry.table
        migrate.warn_of_missing_columns(name := entry.name, entry.table)
        with reading(name):
            self._columns.check(partial(self._root.open, name), name, entry.table, self._file_types)
            if entry.holds_urls and entry.hosts is None and (column := self._cutters.file_column):
                with self._root.open(name) as file:
                    return replace(entry, hosts=web_hosts(tables.good_rows(file, name, entry.table), column))
        return entry
