"""Tables, videos, PDFs and archives each need a flag. Say which, and before a model loads where that can be known."""

import importlib.util
from collections import Counter
from typing import NamedTuple

from shardrun.config.settings import Settings
from shardrun.cutters.registry import VIDEO_GLOBS
from shardrun.errors import UsageError, missing_extra
from shardrun.inputs.archives import ARCHIVE_GLOBS
from shardrun.inputs.decode import ARRAY_GLOBS, AUDIO_GLOBS
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.inputs.globs import Globs
from shardrun.inputs.tables import TABLE_GLOBS, TEXT_GLOBS
from shardrun.inputs.tables.other_formats import refusal_by_name
from shardrun.models.spec import ModelSpec
from shardrun.util.humanize import counted


class _Kind(NamedTuple):
    noun: str
    types: Globs
    option: str
    fix: str


_TABLES = Globs(glob for glob in TABLE_GLOBS if not glob.startswith("*.txt"))
_VIDEO = _Kind("video", Globs(VIDEO_GLOBS), "frames", "--frames 1s to run the model on a frame from each second")
_PDF = _Kind("PDF", Globs(["*.pdf"]), "pages", "--pages to run the model on each page")
_KINDS = (
    _Kind("table", _TABLES, "split", "--split 1000 to run the model on each row"),
    _VIDEO,
    _PDF,
    _Kind("archive", Globs(ARCHIVE_GLOBS), "pack", "--pack 1000 to run the model on the files inside"),
)
_TAKEN_WHOLE = Globs((*IMAGE_GLOBS, *AUDIO_GLOBS, *ARRAY_GLOBS, "*.txt", "*.md"))
"""By one built-in model or another."""


class MissingFlags:
    """Looks at IN's files as the scan finds them, up to the first that a model could take."""

    def __init__(self, settings: Settings, model: ModelSpec) -> None:
        self.may_have_work = False
        """Whether a file was seen that is worth loading the model for."""
        self._model, self._takes_whole_files = model, not settings.pieces
        is_chosen = bool(settings.include or settings.files or settings.folders)
        self._takes_known_types = model.is_built_in and not (is_chosen or settings.pieces)
        self._may_take_sound = model.is_built_in and not (model.reads_only_files or model.outline or settings.pieces)
        self._kinds = [kind for kind in _KINDS if not (getattr(settings, kind.option) or model.command)]
        self._lacks_pdfium = settings.pages and not importlib.util.find_spec("pypdfium2")
        self._counts: Counter[_Kind] = Counter()
        self._files = 0
        self._video = ""

    def check_one_file(self, name: str) -> None:
        """A file that is named as IN is taken whatever its type, so a text model would read a table as one text."""
        if not self._takes_known_types:
            return
        self._takes_known_types = False
        if (other := refusal_by_name(name)) and not _TAKEN_WHOLE.match(name):
            raise UsageError(f"{other} Then add {_KINDS[0].fix}.")
        kind = next((kind for kind in _KINDS if kind.types.match(name)), None)
        if kind and not (kind is _VIDEO and self._may_take_sound):
            article = "an" if kind.noun[0] == "a" else "a"
            is_text = Globs(TEXT_GLOBS).match(name) and not self._model.reads_only_files
            whole = ", or --include '*' to take it as one text" if is_text else ""
            raise UsageError(f"{name} is {article} {kind.noun}. Add {kind.fix}{whole}.")
        if self._model.reads_only_files and name.lower().endswith((".txt", ".list")):
            raise UsageError(f"{name} is no image. If it lists images, give it to --files, and their folder as IN.")

    def see(self, names: list[str]) -> None:
        if self._lacks_pdfium and any(map(_PDF.types.match, names)):
            raise missing_extra("Reading a PDF", "pdf")
        if names and not self.may_have_work:
            has_work = not self._takes_known_types or any(map(_TAKEN_WHOLE.match, names))
            some = names[:: 1 + len(names) // 1000] if has_work else names
            self._files += len(some)
            self._counts.update({kind: len(kind.types.select("", some)) for kind in self._kinds})
            self._video = self._video or next(filter(_VIDEO.types.match, some), "")
            self.may_have_work = has_work

    def require_work(self, where: str) -> None:
        """Call this once the scan has ended."""
        if not self.may_have_work and (kind := self._likely_kind()):
            raise UsageError(f"{where} has {counted(self._counts[kind], kind.noun)}. Add {self._fix(kind)}.")

    @property
    def hint(self) -> str:
        """A sentence that names the flag which the files in IN seem to need, or else empty."""
        return f"For {kind.noun}s, add {self._fix(kind)}." if (kind := self._likely_kind()) else ""

    @property
    def hint_after_failures(self) -> str:
        """For a run in which nothing has worked."""
        return f"The model was given whole files. {self.hint}" if self.hint and self._takes_whole_files else ""

    def _likely_kind(self) -> _Kind | None:
        """Videos may each have files beside them, but one table among a thousand scans is not what was meant."""
        return next((kind for kind, count in self._counts.most_common(1) if count and 4 * count >= self._files), None)

    def _fix(self, kind: _Kind) -> str:
        sound = f", or --include '*.{self._video.rpartition('.')[2]}' to run it on their sound"
        return kind.fix + sound if kind is _VIDEO and self._may_take_sound else kind.fix
