"""An item of a program that takes a folder. Its side files are published before its result."""

import contextlib
import os
import re
from functools import lru_cache
from typing import cast
from urllib.parse import quote

from shardrun.errors import ItemError
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.side_files import SideFiles
from shardrun.models.user.folder_command import BESIDE, FolderCommand, SidePaths, notice_dropped
from shardrun.storage import Storage, join, split
from shardrun.worker.messages import Returned
from shardrun.worker.work.base import Entry, InputItem
from shardrun.worker.work.file import FileWork


class ProgramWork(FileWork):
    _sides: SidePaths
    _seal = ""

    def hand_back(self, entry: Entry) -> None:
        """Leave it to the runner, which gives it out again by itself if the worker is still trusted."""
        self._clear(entry)
        self._early, entry.skip = Returned(self.ticket.id, alone=True), True

    def passes_with(self, entry: Entry) -> list[str]:
        """Run the item beside the inputs that have most words of its name. Return those if it passes."""
        folder, name = split(entry.name)
        others = [each for each in self.context.root.storage.list(folder).files if each != name]
        shared = max((os.path.commonprefix([name, other]) for other in others), key=len, default="")  # noqa: RUF071
        start = re.sub(r"[^\W_]+\Z", "", shared)
        names = [join(folder, other) for other in sorted(others) if start and other.startswith(start)]
        company = [InputItem(each, self.context) for each in names[: FolderCommand.batch_size]]
        with contextlib.suppress(ItemError, OSError):
            results = company and cast(FolderCommand, self.context.handler).predict([entry.subject], company)
            return names if results and not isinstance(results[0], ItemError) else []
        return []

    def begin_saving(self, entry: Entry) -> float:
        if not (entry.skip or isinstance(entry.value, ItemError)):
            self._sides, entry.value = entry.value, None
            self._seal = os.urandom(8).hex() if self._sides else ""
        return super().begin_saving(entry)

    def _digest(self) -> str:
        return super()._digest() + self._seal

    def _publish(self, entry: Entry) -> bool:
        context, claim, draft = self.context, self.ticket.claim, self._draft.key
        if not context.outputs.exists(claim.output):
            files, sides = SideFiles(context.storage, context.config.runner, claim.output), self._sides
            naming = Naming(context.handler.suffix, context.settings.drop_extension, context.settings.strip)
            needed = _names_in_out(context.root.storage, split(claim.item)[0], naming) if sides else ()
            if taken := files.reserve(list(sides), needed, self._seal):
                self._refuse_wrong_links(taken, files)
                notice_dropped(taken)
            files.publish(draft + BESIDE, (file for side in sides.keys() - taken for file in sides[side]))
        self._discard_sides()
        return super()._publish(entry)

    def _refuse_wrong_links(self, taken: list[str], files: SideFiles) -> None:
        content = self._draft.path().read_bytes() if self._draft.path().is_file() else b""
        for path in taken:
            if (name := os.fsencode(path)) in content or quote(name).encode() in content:
                files.remove()
                raise ItemError(f"Its result refers to {path}, but that name is taken in OUT. Rename the input.")

    def _clear(self, entry: Entry) -> None:
        self._discard_sides()
        super()._clear(entry)

    def _discard_sides(self) -> None:
        with contextlib.suppress(OSError):
            self.context.storage.raw.discard_draft(self._draft.key + BESIDE)


@lru_cache(4)
def _names_in_out(source: Storage, folder: str, naming: Naming) -> set[str]:
    """The names that a folder of IN may need in OUT, whichever items a run selects."""
    files, folders = source.list(folder)
    return {*folders, *naming.outputs(files + folders)}
