"""`--placeholder empty`: share OUT with scripts that claim an item by creating its output empty."""

import itertools
import time

from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs, Survey
from shardrun.job.protocol.own_folders import OwnFolders
from shardrun.storage import Info, Listing, RetryingStorage, join
from shardrun.util.logs import log

_LOOKED_AT = 20_000
ABANDONED_AFTER = 3600.0
"""A script has no heartbeat, so only here is a file's age used."""


class InPlaceOutputs(Outputs):
    """A zero-byte output is a placeholder, unless a note says that the result is truly empty."""

    def __init__(self, storage: RetryingStorage, runner: str, abandoned_after: float | None = None) -> None:
        super().__init__(storage, runner)
        self._abandoned_after = abandoned_after or ABANDONED_AFTER
        self._filled: dict[str, set[str]] = {}  # a listing has no sizes, so remember what needs no second stat

    def survey(self, folder: str, fresh: bool = False) -> Survey:
        self._filled.setdefault(folder, set())  # only a whole folder is remembered, not its batches
        return super().survey(folder, fresh)

    def survey_of(self, folder: str, listing: Listing) -> Survey:
        survey = super().survey_of(folder, listing)
        filled = self._filled.get(folder, set())
        unknown = list(survey.names.difference(filled, survey.folders))
        infos = self._storage.map(self._storage.info, [join(folder, name) for name in unknown])
        for name, info in zip(unknown, infos, strict=True):
            if self._is_result(join(folder, name), info):
                filled.add(name)
                continue
            survey.names.remove(name)
            if info and layout.stem(name) not in survey.claims and not self._is_abandoned(info):
                survey.foreign.add(name)
        return survey

    def exists(self, output: str) -> bool:
        return self._is_result(output, self._storage.info(output))

    def occupy(self, output: str, taking_over: bool) -> bool:
        try:
            if self._storage.create(output, b"") or taking_over:
                return True
        except OSError:  # the name is too long, which publishing will report as the item's failure
            return True
        info = self._storage.info(output)
        return info is not None and info.size == 0 and self._is_abandoned(info)

    def vacate(self, output: str) -> None:
        if not self._storage.exists(_note(output)):
            self._storage.retry(self._storage.raw.remove_if_empty, output, layout.draft(self._runner, output))

    def _install(self, draft: str, output: str) -> bool:
        result = self._storage.info(draft)
        if self.exists(output):
            self._storage.remove_tree(draft)
            return False
        if result and result.is_folder:
            self.vacate(output)  # a folder cannot be renamed over a file
        elif result and result.size == 0:
            self._storage.overwrite(_note(output), b"")
        return self._storage.publish(draft, output, replace=True)

    def _is_result(self, output: str, info: Info | None) -> bool:
        return info is not None and (info.is_folder or info.size > 0 or self._storage.exists(_note(output)))

    def _is_abandoned(self, info: Info) -> bool:
        return time.time() - info.modified > self._abandoned_after


def notice_foreign_placeholders(storage: RetryingStorage, suffix: str) -> None:
    """In a folder that another program has filled, warn if it seems to claim with empty outputs."""
    own = OwnFolders(None).walk(Outputs(storage, ""))
    names = (join(folder, name) for folder, survey in own for name in survey.names)
    outputs = list(itertools.islice((name for name in names if name.endswith(suffix)), _LOOKED_AT))
    for output, info in zip(outputs, storage.map(storage.info, outputs), strict=True):
        if info and info.size == 0 and not info.is_folder:
            log.warning(
                "OUT has empty outputs, such as %s, and they count as done. "
                "If they are another script's claims, use --placeholder empty.",
                output,
            )
            return


def forget_empty_result(storage: RetryingStorage, output: str) -> None:
    storage.remove(_note(output))


def _note(output: str) -> str:
    return f"{layout.EMPTY_RESULTS}/{layout.digest(output)}"
