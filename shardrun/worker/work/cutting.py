"""What all the pieces of one worker share: the job's cutters, and what becomes of their parts' results."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from shardrun.config.results import refuse_for_pieces
from shardrun.config.settings import Settings
from shardrun.cutters.cutter import Cutter
from shardrun.cutters.registry import CutterSetup
from shardrun.cutters.stretches import Cursors
from shardrun.errors import UsageError
from shardrun.formats.encode import encode
from shardrun.formats.joined_text import Parts, join_texts
from shardrun.handler import Handler, PartsHandler
from shardrun.inputs.items import MAX_PIXELS, HeldItem
from shardrun.inputs.split.splitter import Splitter
from shardrun.inputs.split.stretch import FileStretch
from shardrun.item import Item
from shardrun.job.content.keys import Given
from shardrun.job.kind import Job
from shardrun.models.base import BuiltIn
from shardrun.models.options import Options
from shardrun.models.spec import ModelSpec
from shardrun.models.traits import ModelTraits
from shardrun.models.user.python import load_function
from shardrun.storage import Storage
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import WorkerConfig

if TYPE_CHECKING:
    from shardrun.remote.downloads import Downloads

_MOST_SHARED_FILES = 2


class Cutting:
    """Several threads may use it at once."""

    def __init__(
        self,
        job: Job,
        config: WorkerConfig,
        handler: Handler,
        traits: ModelTraits,
        root: Storage,
        board: ActivityBoard,
        spare: Path,
    ) -> None:
        """`spare` is a folder for local copies."""
        _refuse_conflicts(job, settings := config.settings, handler, traits)
        self.job, self.root, self.board = job, root, board
        self._config, self._models, self._spare = config, traits.cutter, spare
        options = config.model.options if config.model.is_built_in else {}
        self._max_pixels = Options(options, options, "").integer("max_pixels", MAX_PIXELS)
        self.given = Given(config.model, job.cutters, self.root)
        self._user_cut = load_function(config.model.cut_code, "--cut", "item")
        self.joins_texts = job.cutters.join == "asked" and not settings.join
        self.join = partial(join_texts, handler.suffix) if self.joins_texts else _join_of(config.model, handler, traits)
        self.writes_files = bool(job.cutters.has_part_files or settings.command or traits.has_own_save)
        """Whether every result is a file. Otherwise only those are that the handler writes at `item.out`."""
        self.file_suffix = handler.suffix
        self._downloads: Downloads | None = None
        self._files: dict[object, tuple[Item, Cursors]] = {}
        self._lock = threading.Lock()

    def shared_file(self, stretch: FileStretch, make: Callable[[str], Item]) -> tuple[Item, Cursors]:
        with self._lock:
            key = stretch.name, stretch.version, stretch.content
            found = self._files.pop(key) if key in self._files else (make(stretch.name), Cursors())
            self._files[key] = found
            if len(self._files) > _MOST_SHARED_FILES:
                del self._files[next(iter(self._files))]
            return found

    def cutters_for(self, splitter: Splitter) -> list[Cutter]:
        shape, threads = self.job.manifest.shape, self._config.placement.threads
        setup = CutterSetup(
            shape, self.root, splitter.references, self._shared_downloads, threads, self._max_pixels, self._user_cut
        )
        return list(filter(None, (kind.make(setup) if kind.option else self._models for kind in self.job.cutters)))

    def make_ready(self, subject: Any) -> None:
        """Wait for a download. It has a deadline of its own, and an outage must not count towards `--timeout`."""
        if isinstance(subject, HeldItem):
            subject.spare = self._spare
            with self.board.hidden():
                subject.wait()

    def _shared_downloads(self) -> "Downloads":
        with self._lock:
            if self._downloads is None:
                from shardrun.remote.downloads import Downloads

                self._downloads = Downloads(self._spare, self._config.settings.timeout)
            return self._downloads


def _refuse_conflicts(job: Job, settings: Settings, handler: Handler, traits: ModelTraits) -> None:
    name = type(handler).__name__
    if traits.join != "inner":
        cause = job.flag or f"{name}.parts()"
        refuse_for_pieces(settings, cause, bool(job.cutters.splitting), traits.join == "own")
    if traits.has_own_save and not job.source.allows_files:
        raise UsageError(f"{name} has a save(), and --pack puts many results in one file. Return them instead.")
    if job.cutters.has_user_cut and isinstance(handler, PartsHandler):
        raise UsageError(f"--cut does not go with {name}, which has its own parts(). Cut in one of the two.")
    if job.cutters.split_files and job.cutters.join and not handler.suffix:
        raise UsageError("With --split, a joined file lies beside its pieces' folder, so it needs a --suffix.")


def _join_of(model: ModelSpec, handler: Handler, traits: ModelTraits) -> Callable[[Item, Parts, Path], object] | None:
    if traits.join == "inner" and (joined := cast(BuiltIn, handler).joined):
        return lambda item, parts, path: path.write_bytes(encode(joined(parts), handler.suffix))
    own = cast(PartsHandler, handler).join if traits.join else None
    return load_function(model.join_code, "--join", "item", "parts", "path") or own
