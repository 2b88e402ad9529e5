"""What a worker adds to each piece's splitter: `--from`, and the cutting of files into parts."""

import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.config.settings import DEFAULT_DPI
from shardrun.cutters.cutter import Cut, PartCutter
from shardrun.handler import Handler, PartsHandler
from shardrun.inputs.decode.images import MAX_PIXELS
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.rows import Rows
from shardrun.inputs.split.splitter import Splitter
from shardrun.models.base import BuiltIn
from shardrun.models.options import Options
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import Ticket, WorkerConfig

if TYPE_CHECKING:
    from shardrun.remote.downloads import Downloads


class Splitters:
    """One for each worker. Several threads may use it at once."""

    def __init__(self, config: WorkerConfig, handler: Handler, board: ActivityBoard, spare: Path) -> None:
        self.cutters = [*_from_options(config), *_from_handler(handler)]
        self._settings = config.settings
        self._board = board
        self._spare = spare
        self._downloads: Downloads | None = None
        self._starting = threading.Lock()

    def complete(self, ticket: Ticket) -> Splitter:
        splitter: Splitter = ticket.piece.splitter
        if (column := self._settings.from_) and isinstance(splitter, Rows):
            from shardrun.cutters.referenced import Referenced

            splitter = Referenced(splitter, column, self._shared_downloads)
        show = partial(self._board.show, ticket.id, stage="load")
        return Cut(splitter, self.cutters, self.make_ready, show, ticket.doomed or {}) if self.cutters else splitter

    def make_ready(self, subject: Any) -> None:
        """A download has a deadline of its own, and an outage must not count towards `--timeout`."""
        if isinstance(subject, HeldItem):
            subject.spare = self._spare
            with self._board.hidden():
                subject.wait()

    def _shared_downloads(self) -> "Downloads":
        with self._starting:
            if self._downloads is None:
                from shardrun.remote.downloads import Downloads

                self._downloads = Downloads(self._spare, self._settings.timeout)
            return self._downloads


def _from_options(config: WorkerConfig) -> list[PartCutter]:
    settings, values = config.settings, config.model.options if config.model.is_built_in else {}
    if settings.frames:
        from shardrun.cutters.frames import Frames

        most = Options(values, values, "").integer("max_pixels", MAX_PIXELS)
        return [Frames(settings.frames, most, config.placement.threads)]
    if settings.pages:
        from shardrun.cutters.pages import Pages

        return [Pages(settings.dpi or DEFAULT_DPI)]
    return []


def _from_handler(handler: Handler) -> list[PartCutter]:
    if isinstance(handler, PartsHandler):
        from shardrun.cutters.own import OwnParts

        return [OwnParts(handler.parts)]
    return [handler.cutter] if isinstance(handler, BuiltIn) and handler.cutter else []
