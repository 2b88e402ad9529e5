"""Find this run's items. The scan starts at once, so that it runs while the model loads."""

import enum
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.inputs.follow import Follower
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import open_root
from shardrun.inputs.scan import Group, Scan
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import Completion
from shardrun.job.protocol.endings import Endings
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Filter
from shardrun.job.protocol.session import Session
from shardrun.models.spec import ModelSpec
from shardrun.runner.missing_flags import MissingFlags
from shardrun.runner.upstream import Upstream
from shardrun.storage import is_url, join
from shardrun.util.humanize import counted
from shardrun.util.logs import log, start_thread

_SHORTEST_PAUSE = 0.5


class ScanEvent(enum.Enum):
    PAUSE = "a scan has ended, and another will follow"
    END = "there will be no more items"


class Discovery:
    def __init__(self, location: str, settings: Settings, session: Session, model: ModelSpec) -> None:
        self._source = source = open_root(location, may_come_later=settings.follow)
        self.location = source.storage.location
        self.identity = source.identity
        self._settings = settings
        out = session.storage
        include = () if source.only and settings.pack else settings.include  # there it chooses the archive's members
        self._scan = Scan(source, out, include, settings.exclude, settings.files, settings.folders)
        if source.only is None and self._scan.is_out(""):
            raise UsageError(f"IN and OUT are the same folder, {self.location}. OUT may be a folder inside IN.")
        if _is_within(self.location, out.location):
            raise UsageError(
                f"IN lies inside OUT, where inputs could be taken for outputs.\n"
                f"Give OUT a folder of its own, such as {join(out.location, 'results')}."
            )
        self.unreadable = self._scan.unreadable
        self._left_out: Counter[str] = Counter()
        self._stopped = threading.Event()
        self._planning = None
        self._manifest: Manifest | None = None
        self._files: dict[str, int | None] = {}
        """In a job whose pieces are files, their outputs."""
        if settings.has_plans:
            from shardrun.job.sources.planning import Planning

            self._planning = Planning(source, settings, session, model)
        self._hint = (
            f" {model.outline.hint}"
            if model.outline and not (settings.split or settings.frames or settings.pages)
            else ""
        )
        self.flags = MissingFlags(settings, model)
        if source.only and not out.exists(layout.JOB):  # a job that has taken it whole goes on so
            self.flags.check_one_file(source.only)
        self._session = session
        self.completion = Completion(out, session.peers, session.id, self._filter())
        session.beat.filter = self.completion.filter.digest
        self._early = None if settings.follow else _Early(self._scan, self.flags.see)

    @property
    def left_out_by_type(self) -> int:
        return self._left_out.total()

    def has_candidates(self) -> bool:
        """Whether loading the model could be of use. Raise once it is known that it could not."""
        if self._early is None:
            return True
        ended = self._early.ended
        if self._early.error:
            raise self._early.error
        if ended and not self._early.found_any:
            raise self.nothing_to_do([])
        if ended:
            self.flags.require_work(self.location)
        return ended or self.flags.may_have_work

    def items(self, manifest: Manifest) -> Iterator[Group | ScanEvent]:
        """Give the items, for a handler with the manifest's file types. It takes as long as the scan does."""
        self._manifest, self._files, handlers, naming = manifest, {}, manifest.include, manifest.naming
        types = self._scan.file_types(self._planning.file_types(handlers) if self._planning else handlers)
        self._left_out = Counter()
        session = self._session
        sources = Endings(session.storage, session.id, naming, self._source.storage, self._has_rivals)
        for found in self._find(types, handlers, naming):
            if naming.loses_endings and isinstance(found, Group):
                naming.check(*found)
                sources.take(found.folder, found.names)
            if manifest.claimed_unit == "file" and isinstance(found, Group):
                self._files |= dict.fromkeys(join(found.folder, name) for name in naming.outputs(found.names))
            yield found

    def _filter(self) -> Filter:
        settings, listed = self._settings, None
        if files := settings.files:
            listed = layout.digest(repr(self._scan.listed))
            files = os.path.realpath(files) if os.path.isfile(files) else listed
        globs = sorted(settings.include), sorted(settings.exclude)
        return Filter(self.location, self._source.only, *globs, files, listed, settings.follow)

    def _has_rivals(self) -> bool:
        session = self._session
        others = Peers(session.storage, session.id, session.beat.stale_after).look_around(fresh=True)
        return any(peer.beat and peer.beat.filter != session.beat.filter for peer in others)

    def _find(self, types: Globs, handlers: list[str], naming: Naming) -> Iterator[Group | ScanEvent]:
        if self._settings.follow:
            yield from self._follow(partial(self._narrow, types), naming)
        else:
            scanned: Iterable[Group] = self._early or self._scan
            self._early = None
            groups = (self._narrow(types, group) for group in scanned)
            yield from self._planning.pieces(groups, handlers, self._stopped) if self._planning else groups
            self._source.require_present()  # a folder that has gone lists as empty
            if count := self.left_out_by_type + self._scan.excluded:
                why = (
                    f" ({self._kinds()}); --include takes other types"
                    if self._left_out
                    else " by --include or --exclude"
                )
                log.info("This run left out %s%s.", counted(count, "file"), why, extra={"once": True})
        yield ScanEvent.END

    def piece_of(self, item: str) -> Any:
        if self._planning:
            return self._planning.piece_of(item)
        if not (self._manifest and self._manifest.cut_into):
            return None
        from shardrun.cutters.cutter import WholeFile
        from shardrun.job.sources.plans import Piece

        return Piece(WholeFile(item), self._manifest.naming.output(item))

    def piece_sizes(self) -> dict[str, int | None]:
        if self._planning and not (self._manifest and self._manifest.cut_into):
            return self._planning.sizes
        return dict.fromkeys(self._planning.sizes) if self._planning else self._files.copy()

    def stop(self, wait: float = 0.0) -> None:
        if self._planning:
            self._planning.finish_hashing(wait)
        self._stopped.set()

    def nothing_to_do(self, handlers: list[str]) -> UsageError:
        settings, where = self._settings, join(self.location, self._source.only) if self._source.only else self.location
        if self._left_out:
            types = "tables" if settings.split else " ".join(handlers[:6]) + (" …" if len(handlers) > 6 else "")
            taker = settings.pieces if settings.split or settings.frames or settings.pages else "this model"
            fix = "Name another --model, or take" if taker == "this model" else f"Leave out {taker}, or take"
            advice = self.flags.hint and f"Leave out {taker}. " * (taker != "this model") + self.flags.hint
            return UsageError(
                f"No file in {where} is of a type that {taker} takes ({types}); it has {self._kinds()}.\n"
                + (advice or f"{fix} them anyway with --include.{self._hint}")
            )
        if self._scan.excluded:
            return UsageError(
                f"--include and --exclude leave none of the {counted(self._scan.excluded, 'file')} in {where}."
            )
        what = (
            f"folders {settings.folders} deep"
            if settings.folders
            else "rows"
            if settings.split and self._early is None
            else "files"
        )
        return UsageError(f"{settings.files} lists no files." if settings.files else f"There are no {what} in {where}.")

    def _narrow(self, types: Globs, group: Group) -> Group:
        names = types.select(group.folder, group.names) if types else group.names
        if self._planning and len(names) < len(group.names):
            names = self._planning.with_unnamed_tables(group, names)
        if len(names) < len(group.names) and not self._settings.follow:
            others = set(group.names).difference(names)
            self._left_out.update(os.path.splitext(name)[1].lower() or "no extension" for name in others)
        return group._replace(names=names)

    def _kinds(self) -> str:
        return ", ".join(f"{count:,} {extension}" for extension, count in self._left_out.most_common(4))

    def _follow(self, narrow: Callable[[Group], Group], naming: Naming) -> Iterator[Group | ScanEvent]:
        follower = Follower(self._scan, self._source.storage, naming.check)
        upstream: Upstream | None = None
        while True:
            started = time.monotonic()
            upstream = upstream or Upstream.at(self._source.storage, bool(self._settings.folders))
            # Asked before the scan, so that the last scan sees all that the job made.
            self._scan.fresh = complete = upstream is not None and upstream.look()
            is_whole = upstream.is_whole if upstream else _always if self._source.storage.whole_files else None
            yield from follower.look(narrow, is_whole)
            if complete:
                return
            yield ScanEvent.PAUSE
            if self._stopped.wait(max(_SHORTEST_PAUSE, 5 * (time.monotonic() - started))):
                return


def _always(item: str) -> bool:
    return True


def _is_within(inner: str, outer: str) -> bool:
    inner, outer = (join(place if is_url(place) else os.path.realpath(place), "") for place in (inner, outer))
    return inner.startswith(outer)


class _Early:
    """A scan that runs ahead in a thread, and can be iterated once."""

    def __init__(self, scan: Scan, see: Callable[[list[str]], None]) -> None:
        self._see = see
        self.found_any = self.ended = False
        self.error: BaseException | None = None
        self._groups: queue.SimpleQueue[Group | None] = queue.SimpleQueue()
        start_thread("scan", lambda: self._run(scan))

    def __iter__(self) -> Iterator[Group]:
        yield from iter(self._groups.get, None)
        if self.error:
            raise self.error

    def _run(self, scan: Scan) -> None:
        try:
            for group in scan:
                self._see(group.names)
                self.found_any |= bool(group.names)
                self._groups.put(group)
        except BaseException as error:
            self.error = error
        self.ended = True
        self._groups.put(None)
