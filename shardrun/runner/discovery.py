"""Find this run's items. The scan starts at once, so that it runs while the model loads."""

import enum
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.inputs.follow import Follower
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import open_root
from shardrun.inputs.scan import Group, Scan
from shardrun.job.kind import Job, shape_of
from shardrun.job.ops.larger_gpu import retry_rows_that_may_fit
from shardrun.job.protocol import layout
from shardrun.job.protocol.completion import Completion
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Filter
from shardrun.job.protocol.session import Session
from shardrun.job.shared_listings import shared_scan
from shardrun.job.sources.piece import Piece
from shardrun.job.sources.sample import RandomSample
from shardrun.job.sources.source import Planner, RunContext
from shardrun.models.spec import ModelSpec
from shardrun.runner.missing_flags import MissingFlags
from shardrun.runner.upstream import Upstream
from shardrun.storage import RetryingStorage, is_url, join
from shardrun.util.humanize import counted, first_few
from shardrun.util.logs import log, start_thread

_SHORTEST_PAUSE = 0.5


class ScanEvent(enum.Enum):
    PAUSE = "a scan has ended, and another will follow"
    END = "there will be no more items"


Discovered = Group | RandomSample | ScanEvent


class Discovery:
    def __init__(self, location: str, settings: Settings, session: Session, model: ModelSpec) -> None:
        self._root = root = open_root(location, may_come_later=settings.follow)
        self.location = root.storage.location
        self.identity = root.identity
        self._settings = settings
        out = session.storage
        self._job = job = Job(out, Manifest(shape_of(settings, "", model.cut), {}))
        """Until `items` is called, this is only as much as the settings say."""
        include = job.source.file_globs(root, settings.include)
        self._scan = Scan(root, out, include, settings.exclude, settings.files, settings.folders)
        if root.only is None and self._scan.is_out(""):
            raise UsageError(f"IN and OUT are the same folder, {self.location}. OUT may be a folder inside IN.")
        if _is_within(self.location, out.location) and not _is_within(self.location, join(out.location, layout.TABLE)):
            raise UsageError(
                f"IN lies inside OUT, where inputs could be taken for outputs.\n"
                f"Give OUT a folder of its own, such as {join(out.location, 'results')}."
            )
        self.unreadable = self._scan.unreadable
        self.sample: RandomSample | None = None
        self._left_out: Counter[str] = Counter()
        self._run = RunContext(
            root, settings, session, model, threading.Event(), threading.Lock(), job.manifest, source=location
        )
        self._planner = job.source.planner(self._run, job.sink)
        session.beat.reads = self.location
        self.flags = MissingFlags(settings, model)
        if root.only and not out.exists(layout.JOB):  # a job that has taken it whole goes on so
            self.flags.check_one_file(root.only)
        self.completion = Completion(out, session.peers, session.id, self._filter())
        session.beat.filter = self.completion.filter.digest
        self._shares_scan = session.peers.is_crowded and self._scan.listed is None
        self._early = None if settings.follow or self._shares_scan else _Early(self._scan, self.flags.see)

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
            raise self.nothing_to_do()
        if ended:
            self.flags.require_work(self.location)
        return ended or self.flags.may_have_work

    def items(
        self, job: Job, reuse: Sequence[tuple[RetryingStorage, Manifest]], gpu_gib: Callable[[], int]
    ) -> Iterator[Discovered]:
        """Return this job's items. Iterating takes as long as the scan does."""
        self._job, self._left_out = job, Counter()
        self._run.manifest, self._run.reuse = job.manifest, reuse
        self._planner = planner = job.source.planner(self._run, job.sink)
        narrow = partial(self._narrow, self._scan.file_types(job.source.file_types()), planner)
        return (
            self._follow(narrow, planner, job.source.naming)
            if self._settings.follow
            else self._find(narrow, planner, gpu_gib)
        )

    def _filter(self) -> Filter:
        settings, listed = self._settings, None
        if files := settings.files:
            listed = layout.digest(repr(self._scan.listed))
            files = os.path.realpath(files) if os.path.isfile(files) else listed
        globs = sorted(settings.include), sorted(settings.exclude)
        return Filter(self.location, self._root.only, *globs, files, listed, settings.follow)

    def _find(
        self, narrow: Callable[[Group], Group], planner: Planner, gpu_gib: Callable[[], int]
    ) -> Iterator[Discovered]:
        scanned: Iterable[Group] = self._early or self._scan
        self._early = None
        if self._shares_scan:
            about = self._settings.folders, self._job.source.file_globs(self._root, self._settings.include)
            scanned = shared_scan(self._scan, self._root, self._run.session, self._run.stopped, about)
        with self._run.planning:
            retry_rows_that_may_fit(self._run, self.completion.filter, gpu_gib)
        groups = planner.items(map(narrow, scanned))
        if size := self._settings.sample:
            groups = list(groups)
            self.sample = planner.sample(size)
            yield self.sample
        yield from groups
        self._root.require_present()  # a folder that has gone lists as empty
        if count := self.left_out_by_type + self._scan.excluded:
            why = f"({self._kinds()}); --include takes other types" if self._left_out else "by --include or --exclude"
            log.info("This run left out %s %s.", counted(count, "file"), why, extra={"once": True})
        yield ScanEvent.END

    def piece_of(self, item: str) -> Piece | None:
        piece = self._planner.piece_of(item)
        return piece._replace(only=self.sample.items.get(item)) if piece and self.sample else piece

    def population(self) -> tuple[int, str] | None:
        """Count and name what an estimate is scaled up to."""
        return (self.sample.population, self.sample.unit) if self.sample else self._planner.population()

    def piece_sizes(self) -> dict[str, int | None]:
        return self._planner.sizes.copy()

    def is_current(self) -> bool:
        return self._planner.is_current()

    @property
    def reused(self) -> int:
        return self._run.reused

    @property
    def model_id(self) -> str:
        return self._run.model_id

    def stop(self) -> None:
        self._run.stopped.set()

    def nothing_to_do(self) -> UsageError:
        settings, where = self._settings, join(self.location, self._root.only) if self._root.only else self.location
        if self._left_out:
            return self._wrong_types(where)
        if self._scan.excluded:
            return UsageError(
                f"--include and --exclude leave none of the {counted(self._scan.excluded, 'file')} in {where}."
            )
        what = "rows" if self._job.source.unit == "row" and self._early is None else "files"
        if settings.folders:
            what = f"folders {settings.folders} deep"
        return UsageError(f"{settings.files} lists no files." if settings.files else f"There are no {what} in {where}.")

    def _wrong_types(self, where: str) -> UsageError:
        job, hint, outline = self._job, self.flags.hint, self._run.model.outline
        types = first_few(job.manifest.include, 6)
        if job.source.unit == "row" or job.cutters.takes:
            taker, types = job.flag, "tables" if job.source.unit == "row" else types
            advice = f"Leave out {taker}. {hint}" if hint else f"Leave out {taker}, or take them anyway with --include."
        else:
            taker = "this model"
            advice = (
                hint or f"Name another --model, or take them anyway with --include. {outline.hint if outline else ''}"
            )
        problem = f"No file in {where} is of a type that {taker} takes ({types}); it has {self._kinds()}."
        return UsageError(f"{problem}\n{advice.rstrip()}")

    def _narrow(self, types: Globs, planner: Planner, group: Group) -> Group:
        names = types.select(group.folder, group.names) if types else group.names
        if len(names) < len(group.names):
            names = planner.also_takes(group, names)
        if len(names) < len(group.names) and not self._settings.follow:
            others = set(group.names).difference(names)
            self._left_out.update(os.path.splitext(name)[1].lower() or "no extension" for name in others)
        return group._replace(names=names)

    def _kinds(self) -> str:
        return ", ".join(f"{count:,} {extension}" for extension, count in self._left_out.most_common(4))

    def _follow(self, narrow: Callable[[Group], Group], planner: Planner, naming: Naming) -> Iterator[Discovered]:
        follower = Follower(self._scan, self._root.storage, naming.check)
        upstream: Upstream | None = None
        while True:
            started = time.monotonic()
            upstream = upstream or Upstream.at(self._root.storage, bool(self._settings.folders))
            # Asked before the scan, so that the last scan sees all that the job made.
            self._scan.fresh = complete = upstream is not None and upstream.look()
            is_whole = _always if self._root.storage.whole_files else None
            yield from planner.items(follower.look(narrow, upstream.is_whole if upstream else is_whole))
            if complete:
                yield ScanEvent.END
                return
            yield ScanEvent.PAUSE
            if self._run.stopped.wait(max(_SHORTEST_PAUSE, 5 * (time.monotonic() - started))):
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
