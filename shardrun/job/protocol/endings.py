"""Which input each output was made from, where its name no longer says: `--drop-extension` and `--strip`.

One run refuses a.jpg and a.png, which would both become a.json. This lets a run that selects only one of them know that
another run has taken the other.
"""

import contextlib
import os
from collections.abc import Callable
from functools import cached_property

from shardrun.errors import ShardrunError, UsageError
from shardrun.job.protocol import layout
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.selection import update
from shardrun.storage import RetryingStorage, Storage, join

_USUAL = join(layout.SOURCES, "usual")


class Endings:
    """The job records the ending that its inputs usually lose, and for each folder the inputs that lose another."""

    def __init__(
        self, storage: RetryingStorage, runner: str, naming: Naming, root: Storage, has_rivals: Callable[[], bool]
    ) -> None:
        """`has_rivals` says whether a run with another filter is at work."""
        self._storage = storage
        self._runner = runner
        self._naming = naming
        self._root = root
        self._has_rivals = has_rivals
        self._usual: str | None = None
        self._is_first = False

    def take(self, folder: str, names: list[str]) -> None:
        """Record these inputs as their outputs' sources, or raise if another input of IN has such an output."""
        if not names:
            return
        stems = {self._naming.output(name).removesuffix(self._naming.suffix): name for name in names}
        usual = self._usual_ending(next(name.removeprefix(stem) for stem, name in stems.items()))
        key = join(layout.SOURCES, layout.digest(folder))
        unusual = (layout.parse(self._storage.read(key)) or {}) if key in self._records else {}
        changed = {stem: other for stem, name in stems.items() if (other := unusual.get(stem, stem + usual)) != name}
        if not changed:
            return
        if not self._is_first:
            self._refuse_taken(folder, {stems[stem]: other for stem, other in changed.items()})
        self._records.add(key)
        with contextlib.suppress(ShardrunError):  # rerunning a finished job needs no write access
            update(self._storage, self._runner, key, layout.dump(unusual | {stem: stems[stem] for stem in changed}))

    def _refuse_taken(self, folder: str, others: dict[str, str]) -> None:
        files, folders = self._root.list(folder)
        present = {*files, *folders}
        if not (others := {name: other for name, other in others.items() if other in present}):
            return
        made, has_rivals = Outputs(self._storage, self._runner).survey(folder, fresh=True).names, self._has_rivals()
        for name, other in others.items():
            output = self._naming.output(name)
            if self._naming.output(other) == output and (output in made or has_rivals):
                raise UsageError(
                    f"{join(folder, other)} and {join(folder, name)} would both become {join(folder, output)}, "
                    "and another run has taken the first.\n"
                    "Give this run another OUT, rename one, or remove that output with `shardrun redo --match`."
                )

    @cached_property
    def _records(self) -> set[str]:
        return {join(layout.SOURCES, name) for name in self._storage.list(layout.SOURCES, fresh=True).files}

    def _usual_ending(self, own: str) -> str:
        if self._usual is None:
            self._usual, self._is_first = own, _USUAL not in self._records
            with contextlib.suppress(ShardrunError):
                if self._is_first:
                    self._is_first = self._storage.put(layout.record_draft(self._runner), _USUAL, os.fsencode(own))
            if not self._is_first:
                self._usual = os.fsdecode(self._storage.read(_USUAL) or b"")
        return self._usual
