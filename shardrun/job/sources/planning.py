"""Turn the selected inputs into pieces, by the job's plans, adding one for inputs that none has."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.inputs import tables
from shardrun.inputs.archives import ARCHIVE_GLOBS
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.inputs.scan import Group, Scan
from shardrun.inputs.split.packs import MemberGlobs
from shardrun.inputs.split.stamp import ContentHash
from shardrun.inputs.tables.dataset import Dataset, is_ignored, partition_folders
from shardrun.job.protocol import layout
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.session import Session
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.column_checks import ColumnChecks
from shardrun.job.sources.input_changes import InputChanges
from shardrun.job.sources.plans import Piece, Planned, Plans, pack_name
from shardrun.models.spec import ModelSpec
from shardrun.storage import join, split
from shardrun.util.humanize import counted
from shardrun.util.logs import log, start_thread

_HASHED_AT_ONCE = 256 << 20
"""Of Parquet, whose planning needs only the footer. The rest is hashed while the job runs."""


class Planning:
    def __init__(self, source: InputRoot, settings: Settings, session: Session, model: ModelSpec) -> None:
        self.sizes: dict[str, int | None] = {}
        """Of the selected pieces, once they are planned."""
        self._is_one_file = source.only is not None
        self._settings = settings
        self._session = session
        self._columns = ColumnChecks(source.storage, settings, model)
        self._plans = Plans(session.storage, session.id)
        self._claims = session.claims_on(self._plans.outputs)
        self._by_item: dict[str, Planned] = {}
        self._changes = InputChanges(source.storage, settings, session)
        self._parquet_bytes = 0
        self._hashing: threading.Thread | None = None
        self._busy = threading.Lock()
        self._dataset = Dataset(source.storage, Scan(source, session.storage), self._tables)

    def file_types(self, handlers: list[str]) -> tuple[str, ...]:
        if self._settings.split:
            return tables.TABLE_GLOBS
        return (*handlers, *ARCHIVE_GLOBS) if handlers else ()

    def with_unnamed_tables(self, group: Group, chosen: list[str]) -> list[str]:
        """Add to the names that were chosen by their type those of Parquet files without an extension."""
        if not self._settings.split:
            return chosen
        known = set(chosen)
        return [name for name in group.names if name in known or self._dataset.has(join(group.folder, name))]

    def piece_of(self, item: str) -> Piece:
        entry = self._by_item[item]
        now = entry.stamp and self._changes.stamps[entry.stamp.name]
        return Piece(entry.splitter(item, self._settings.keep, now), entry.place, entry.id, self._plans.count)

    def finish_hashing(self, seconds: float) -> None:
        if self._hashing:
            self._hashing.join(seconds)

    def pieces(self, found: Iterable[Group], handlers: list[str], stopped: threading.Event) -> Iterator[Group]:
        selected: dict[str, None] = {}
        for group in found:
            if self._settings.split:
                self._folder_naming().check(*group)
            selected |= dict.fromkeys(join(group.folder, name) for name in group.names)
        with self._busy:
            self._plans.read_new(fresh=self._session.has_heartbeat)
            if self._settings.split:
                selected = self._as_dataset(selected)
            entries = self._cover(selected, handlers, stopped)
        by_folder: dict[str, list[str]] = {}
        for entry in entries:
            self._check(entry, handlers)
            by_folder.setdefault(entry.folder, []).extend(split(piece)[1] for piece in entry.pieces)
            self._by_item |= dict.fromkeys(entry.pieces, self._with_hosts(entry))
        self.sizes = {piece: size for entry in entries for piece, size in entry.sizes.items()}
        self._hash_in_the_background([one for one in entries if one.table and not one.sha256], stopped)
        return (Group(folder, names) for folder, names in by_folder.items())

    def _hash_in_the_background(self, entries: list[Planned], stopped: threading.Event) -> None:
        stamps = [(entry.stamp, self._changes.stamps[entry.stamp.name]) for entry in entries if entry.stamp]
        if stamps and not self._hashing:
            record = partial(self._changes.contents.record_missing, stamps, self._session, stopped)
            self._hashing = start_thread("hashing", record)

    def _tables(self) -> Iterator[tables.Table]:
        return (entry.table for entry in self._plans.entries.values() if entry.table)

    def _as_dataset(self, selected: dict[str, None]) -> dict[str, None]:
        """Leave out the Parquet files that are no part of a dataset, and refuse those of a table with a log."""
        checked = {entry.inputs[0] for entry in self._plans.entries.values() if not entry.is_lone_parquet}
        is_text, is_listed = Globs(tables.TEXT_GLOBS).match, self._is_one_file or self._settings.files
        files = [name for name in selected if name not in checked and not is_text(name)]
        files = list(filter(self._dataset.is_parquet, files))
        ignored = set() if is_listed else set(filter(is_ignored, files))
        for name in files:
            if name in ignored:
                if not name.endswith("_metadata"):
                    message = (
                        "Leaving out %s and its like: names that begin with _ are no part of a Parquet dataset. "
                        "To take them anyway, list them with --files."
                    )
                    log.warning(message, name, extra={"once": True})
            elif table := self._dataset.logs.table_of(split(name)[0]):
                if not self._is_one_file:
                    raise UsageError(f"{table.problem}\n{table.advice}")
                log.warning("%s", table.problem, extra={"once": True})
        self._dataset.chosen = [name for name in files if name not in ignored]
        return {name: None for name in selected if name not in ignored}

    def _cover(self, selected: dict[str, None], handlers: list[str], stopped: threading.Event) -> list[Planned]:
        """Return the entries that hold these inputs, once every one of them is in some plan."""
        archives, takes_whole = Globs(ARCHIVE_GLOBS), Globs(handlers)
        found = archives.select("", list(selected)) if self._settings.pack else []
        shards = takes_whole.select("", found, matching=False)
        while True:
            new = dict(selected)
            entries = [one for one in self._plans.entries.values() if [new.pop(n) for n in one.inputs if n in new]]
            known = [*shards, *(one.stamp.name for one in self._plans.entries.values() if one.stamp and not one.table)]
            globs, names_archives = self._member_globs(shards, handlers), cache(partial(_names_archives, known))
            outdated = [one for one in entries if not self._is_current(one, globs, names_archives)]
            if not (new or outdated):
                return entries
            self._session.register()
            make = partial(self._plan, list(new), outdated, set(shards), globs)
            while not self._plans.read_new(fresh=self._session.has_heartbeat):
                try:
                    if self._plans.try_to_add(self._claims, make):
                        continue
                except UsageError:
                    if self._plans.has_new():  # we were taken for dead, and have seen the work of our successor
                        continue
                    raise
                log.info("Another runner is planning the pieces. Waiting for it.", extra={"once": True})
                if stopped.wait(0.3):
                    return []

    def _member_globs(self, shards: list[str], handlers: list[str]) -> MemberGlobs:
        """Each `--include` chooses either archives, or the files in them."""

        def chooses_archives(glob: str) -> bool:
            return Globs(ARCHIVE_GLOBS).match(glob) or (glob != "*" and any(map(Globs([glob]).match, shards)))

        include = tuple(glob for glob in self._settings.include if not chooses_archives(glob))
        return MemberGlobs(include or tuple(handlers), self._settings.exclude)

    def _is_current(self, entry: Planned, globs: MemberGlobs, names_archives: Callable[[str], bool]) -> bool:
        if entry.stamp is None:
            return True
        changed_excludes = set(entry.globs.exclude).symmetric_difference(globs.exclude)
        same_members = set(entry.globs.include) == set(globs.include) and all(map(names_archives, changed_excludes))
        return self._changes.is_unchanged(entry) and (entry.table is not None or same_members)

    def _plan(self, names: list[str], outdated: list[Planned], shards: set[str], globs: MemberGlobs) -> list[Planned]:
        revised = self._changes.revise(outdated, globs)
        anew = [entry for entry, kept in zip(outdated, revised, strict=True) if kept is None]
        if self._settings.split:
            again = [self._plan_table(entry.inputs[0]) for entry in anew]
            new = [self._plan_table(name) for name in names]
        else:
            size, loose = self._settings.pack or 1, [name for name in names if name not in shards]
            places = map(pack_name, itertools.count(len(self._plans.entries)))
            again = [Planned(entry.place, self._changes.stamp(entry.inputs[0]), globs=globs) for entry in anew]
            new = [Planned(next(places), names="\0".join(loose[at : at + size])) for at in range(0, len(loose), size)]
            new += [Planned(next(places), self._changes.stamp(name), globs=globs) for name in names if name in shards]
        entries = [*filter(None, revised), *again, *new]
        self._refuse_pieces_without_a_plan(entries)
        return entries

    def _refuse_pieces_without_a_plan(self, entries: list[Planned]) -> None:
        """They would count as done, whatever is in them."""
        storage = self._session.storage
        planned = {piece for entry in self._plans.entries.values() for piece in entry.pieces}
        outputs, folders = PieceOutputs(storage, self._session.id), sorted({entry.folder for entry in entries})
        for folder, survey in outputs.survey_each(folders, fresh=True):
            if stray := min({join(folder, name) for name in survey.names} - planned, default=None):
                raise UsageError(
                    f"{storage.location} holds {outputs.file_of(stray) or stray}, but not the plan that says what is "
                    f"in it.\nIf it was copied, copy the hidden folder {layout.HOME} too, in place of this one. "
                    "Or use another output folder."
                )

    def _plan_table(self, name: str) -> Planned:
        settings, stamp = self._settings, self._changes.stamp(name)
        options = tables.TableOptions(settings.delimiter, settings.encoding, settings.header)
        log.info("Planning the pieces of %s.", name, extra={"once": True})
        with self._columns.reading(name) as file:
            content, add_columns = ContentHash(file), partial(self._dataset.added_to, name)
            table = tables.plan_table(content.file, name, settings.split or 1, options, settings.keep, add_columns)
            holds_urls = self._columns.check_new(file, name, table)
            hosts = self._columns.hosts(file, name, table) if holds_urls else None
            self._parquet_bytes += stamp.size * (table.format == "parquet")
            is_cheap = table.format != "parquet" or self._parquet_bytes <= _HASHED_AT_ONCE
            sha256 = content.of_first(stamp.size) if is_cheap else None
        self._changes.require_unmoved(stamp)
        folder = self._folder_naming().output(name)
        if (other := self._plans.entries.get(folder)) and other.inputs != [name]:
            raise UsageError(f"{other.inputs[0]} and {name} would both become {folder}. Rename the second.")
        columns = f", with the columns {', '.join(table.columns[:12])}" if table.columns else ""
        log.info("%s has %s%s.", name, counted(table.rows, "row"), columns, extra={"once": True})
        return Planned(folder, stamp, table, sha256, holds_urls=holds_urls, hosts=hosts)

    def _with_hosts(self, entry: Planned) -> Planned:
        if not (entry.holds_urls and entry.hosts is None and entry.table):
            return entry
        with self._columns.reading(name := entry.inputs[0]) as file:
            return replace(entry, hosts=self._columns.hosts(file, name, entry.table))

    def _check(self, entry: Planned, handlers: list[str]) -> None:
        if entry.is_lone_parquet and partition_folders(entry.inputs[0]):
            message = (
                "An earlier shardrun planned %s without the columns that its folders name, and its rows stay so. "
                "To have those columns, use another output folder."
            )
            log.warning(message, entry.inputs[0], extra={"once": True})
        if entry.stamp and entry.table:
            self._columns.check(entry.stamp.name, entry.table, handlers)

    def _folder_naming(self) -> Naming:
        return Naming("", self._settings.drop_extension, self._settings.strip)


def _names_archives(archives: list[str], glob: str) -> bool:
    """Whether an `--exclude` is about whole archives. Adding or dropping such a one leaves the others' files alone."""
    return Globs(ARCHIVE_GLOBS).match(glob) or any(map(Globs([glob]).match_with_folders, archives))
