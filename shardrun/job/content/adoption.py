"""Judge an output that has no record, by times: it is from an earlier format or a script, or its runner was killed."""

import enum
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from shardrun.errors import UsageError
from shardrun.inputs.version import Version
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.runners import read_runners
from shardrun.job.sources.source import RunContext
from shardrun.storage import Info, join, split
from shardrun.util.humanize import counted, first_few

_IN_PLACE = 2.0
"""A file whose status changed this soon after it was written has not been copied or moved since."""


class Age(enum.Enum):
    CURRENT = "it was made from its input as that is now"
    DOUBTFUL = "a runner that has not ended may have made it from an earlier version, so it is made again"
    OLDER = "it is older than its input, and only the user knows whether that matters"


class Adoption:
    def __init__(self, run: RunContext) -> None:
        self._session, self._root = run.session, run.root.storage
        self._manifest, self._settings = run.manifest, run.settings

    def see_runners(self) -> None:
        self._unended  # noqa: B018 (it is cached)

    @cached_property
    def _unended(self) -> list[Beat]:
        """The runners whose records may be missing. A listing from NFS's cache would lack the newest."""
        own, runners = self._session.beat, read_runners(self._session.storage, fresh=True)
        others = [each.beat for each in runners if each.beat.reads and each.state != "ended" and each.beat.id != own.id]
        return [*others, own] if own.done or own.held else others

    def possible_makers(self, written: Info) -> list[Beat]:
        # In a copy of OUT every status is new, and a job that is older than records has many outputs without one.
        at = written.modified if self._manifest.first_format < 3 else written.changed
        return [beat for beat in self._unended if beat.earliest <= _latest(at)]

    def age(self, item: str, written: Info) -> Age:
        if makers := self.possible_makers(written):
            # The output's time shows nothing: a frozen runner may publish long after it has read the input.
            began, model_at = min(beat.earliest for beat in makers), self._manifest.model_at
            is_ours = all(beat.reads == self._root.location for beat in makers)
            # A folder that was swapped, or a link that was pointed elsewhere, shows only in a folder's time.
            is_settled = _latest(max([self.changed_at(item), *(each.changed for each in self._above(item))])) <= began
            return Age.CURRENT if is_ours and is_settled and model_at(began) == self._manifest.id else Age.DOUBTFUL
        is_in_place = written.changed - written.modified < _IN_PLACE  # then a rename of the input shows too
        is_older = Version.of(self._root, item).modified > written.modified or (
            is_in_place and self.changed_at(item) > written.changed
        )
        if not is_older or self._settings.accept_change:
            return Age.CURRENT
        return Age.DOUBTFUL if self._settings.recompute else Age.OLDER

    def changed_at(self, item: str) -> float:
        found = self._root.info(item)
        if found and found.is_folder:
            return max(Version.of(self._root, item).modified, self._renamed_at(found))
        return found.changed if found else 0.0

    def moved_at(self, item: str) -> float:
        """When a folder above the input was renamed, which leaves the input's own times as they were."""
        return max(map(self._renamed_at, self._above(item)), default=0.0)

    def _above(self, item: str) -> list[Info]:
        folders = [] if self._root.whole_files else ["", *accumulate(filter(None, split(item)[0].split("/")), join)]
        return list(filter(None, map(self._root.info, folders)))

    def _renamed_at(self, folder: Info) -> float:
        return folder.changed if folder.changed != folder.modified else 0.0


def refuse_older(items: Sequence[str]) -> None:
    if items:
        raise UsageError(
            f"The results of {counted(len(items), 'input')} ({first_few(items, 3, ', ')}) are older than those "
            "inputs, and nothing records what they were made from.\n"
            "Add --recompute to make them again, or --accept-change if the inputs were only copied or touched."
        )


def _latest(time: float) -> float:
    """Some storage gives times in whole seconds."""
    return time + 1 if time == int(time) else time
