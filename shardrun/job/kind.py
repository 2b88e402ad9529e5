"""A job is a source, cutters, a model and a sink. This file chooses them, and the rest of the code asks them."""

from typing import Any, Self

from shardrun.config.results import asks_for_files, joins_in_call, joins_texts
from shardrun.config.settings import DEFAULT_DPI, OPTIONS, Settings
from shardrun.cutters.registry import INNER_CUT, Cutters
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.manifest import Manifest, as_flag
from shardrun.job.sinks.file import FileSink
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.files import FileSource
from shardrun.job.sources.source import Source
from shardrun.storage import RetryingStorage, Storage


class Job:
    """Making one reads and writes nothing."""

    def __init__(
        self,
        storage: RetryingStorage,
        manifest: Manifest,
        runner: str = "",
        inputs: Storage | None = None,
        stale_after: float | None = None,
    ) -> None:
        """`inputs` is IN, if it is not where the manifest says."""
        self.storage = storage
        self.manifest = manifest
        self.cutters = Cutters(manifest.shape)
        self.source = self._choose_source(inputs)
        self.flag = self.source.flag or next((kind.flag for kind in self.cutters), "")
        """The option that puts many results in one output, for messages."""
        self.sink = self._choose_sink(runner, stale_after)

    @classmethod
    def open(cls, storage: RetryingStorage, runner: str = "") -> Self:
        return cls(storage, Manifest.require(storage), runner)

    @property
    def unit(self) -> str:
        """What people count in this job."""
        return self.source.unit if self.cutters.are_joined else self.cutters.unit or self.source.unit

    @property
    def gives_rows(self) -> bool:
        """Whether the model is given rows as they are, and not items."""
        return self.source.unit == "row" and not self.cutters

    @property
    def flags(self) -> list[str]:
        """The options that decide what the model is given, as they would be typed."""
        names, shape = ("folders", "split", "pack", "from_", "frames", "pages", "dpi"), self.manifest.shape
        return [as_flag(name, shape[name]) for name in names if shape.get(name)]

    def _choose_source(self, inputs: Storage | None) -> Source:
        shape, common = self.manifest.shape, (self.storage, self.manifest, self.cutters, inputs)
        if (parts := shape.get("split")) and self.cutters.split_files:
            from shardrun.job.sources.stretches import StretchSource

            return StretchSource(*common, piece_size=parts)
        if rows := shape.get("split"):
            from shardrun.job.sources.tables import TableSource

            return TableSource(*common, piece_size=rows)
        if files := shape.get("pack"):
            from shardrun.job.sources.packs import PackSource

            return PackSource(*common, piece_size=files, depth=shape["folders"])
        # A piece is claimed without an extension, since its format depends on its results.
        suffix = "" if self.cutters and not self.cutters.are_joined else shape["suffix"]
        naming = Naming(suffix, shape["drop_extension"], shape["strip"])
        return FileSource(*common, naming=naming, depth=shape["folders"])

    def _choose_sink(self, runner: str, stale_after: float | None) -> Sink:
        shape = self.manifest.shape
        if self.cutters.are_joined:
            from shardrun.job.sinks.joined import JoinSink

            return JoinSink(self.storage, runner, self.manifest, self.source.depth)
        if self.source.flag or self.cutters:
            from shardrun.job.sinks.lines import LineSink

            return LineSink(
                self.storage, runner, self.source.piece, bool(self.source.flag), len(self.cutters.splitting)
            )
        return FileSink(
            self.storage,
            runner,
            self.manifest,
            self.source.naming.suffix,
            depth=self.source.depth,
            in_place=shape["placeholder"] == "empty",
            stale_after=stale_after,
        )


def has_results(storage: RetryingStorage, manifest: Manifest) -> bool:
    return Job(storage, manifest).sink.has_results()


def shape_of(settings: Settings, suffix: str, cut: str | None, join: str = "") -> dict[str, Any]:
    """Return the settings that decide a job's items and names. The other arguments are its model's traits."""
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.shapes_job}
    shape = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    shape["dpi"] = settings.pages and (settings.dpi or DEFAULT_DPI)
    shape["suffix"] = suffix if settings.suffix is None else settings.suffix
    if join == "inner":
        return shape_of(settings, suffix, None) | ({} if joins_in_call(settings) else {INNER_CUT: cut})
    join = "own" if join else "asked" * bool(settings.join or joins_texts(settings, settings.has_parts or bool(cut)))
    files = bool(settings.pieces or cut) and asks_for_files(settings) and not join
    more = {"user_cut": bool(settings.cut), "join": join, "part_files": files, "sheet": shape.pop("sheet")}
    return shape | {"cut": cut} | {name: value for name, value in more.items() if value}
