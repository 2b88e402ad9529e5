"""A command with `{in_dir}` and `{out_dir}`: it starts once for a batch, and each item's result is judged by itself."""

import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardrun.item import Item
from shardrun.models.spec import FOLDER_SLOT
from shardrun.models.user.command import CommandError, CommandHandler
from shardrun.models.user.result_names import ResultNames
from shardrun.util.humanize import first_few
from shardrun.util.logs import log
from shardrun.util.processes import describe_exit

BESIDE = "-beside"
_SHOWN = 5


class BatchError(CommandError):
    """The command failed for a whole batch: none of its results can be trusted, and any item may be the cause."""


SidePaths = dict[str, list[str]]
"""Each file or folder that is named after an item, with its files. They wait in the folder `item.out` + BESIDE."""


class FolderCommand(CommandHandler):
    batch_size = 32

    def __init__(self, words: Sequence[str], produces: str | None, strip: str, spare: Path) -> None:
        """{in_dir} is made in `spare`, since it holds symbolic links, which OUT's filesystem may not support."""
        super().__init__(words)
        self.suffix, self._spare = "", spare
        self._name, self._produces, self._strip = os.path.basename(words[0]), produces, strip
        self._writes_the_suffix = False

    def separate(self, items: list[Item]) -> list[list[int]]:
        """Group the items' places in the list, so that no result could be taken for another's."""
        names, groups = [self._names_for(item) for item in items], list[list[int]]()
        for at, own in enumerate(names):
            clashes = {other for other in range(at) if own.collides_with(names[other])}
            if (group := next(filter(clashes.isdisjoint, groups), None)) is None:
                groups.append(group := [])
            group.append(at)
            if clashes:
                template = "%s and %s cannot be told apart in one folder, so %s starts once for each such item."
                log.warning(template, items[min(clashes)].name, items[at].name, self._name, extra={"once": True})
        return groups

    def predict(self, batch: list[Any], company: Sequence[Item] = ()) -> list[Any]:
        """Return `SidePaths` for each result that is now at its `item.out`, and a `CommandError` for each other."""
        self._spare.mkdir(mode=0o700, exist_ok=True)
        inputs, outputs = Path(tempfile.mkdtemp(dir=self._spare)), Path(f"{batch[0].out}-batch")
        try:
            outputs.mkdir()
            for item in (*batch, *company):
                (inputs / os.path.basename(item.name)).symlink_to(item.path)
            paths = {"in_dir": str(inputs), "out_dir": str(outputs)}
            status = self._call(
                [FOLDER_SLOT.sub(lambda slot: paths[slot[1]], w) for w in self._words], os.devnull, None
            )
            self._background.wait_for_writers(str(outputs), self._name)
            tail = self._take_errors()
            if status:
                raise BatchError.after(f"{self._name} {describe_exit(status)}", tail)
            return self._collect(batch, outputs, tail)
        finally:
            for folder in (inputs, outputs):
                shutil.rmtree(folder, ignore_errors=True)

    def _names_for(self, item: Item) -> ResultNames:
        return ResultNames(os.path.basename(item.name), self._produces, self._strip)

    def _collect(self, batch: list[Item], outputs: Path, tail: str) -> list[CommandError | SidePaths]:
        depth = (self._produces or "").count("/") + 1
        written = sorted(path.relative_to(outputs).as_posix() for path in outputs.glob("/".join("*" * depth)))
        found = [self._names_for(item).select(written) for item in batch]
        self._writes_the_suffix |= any(name.endswith(self.suffix) for some in found for name in some)
        if self._writes_the_suffix:  # so a.log, without an a.srt beside it, is no result for --suffix .srt
            found = [[name for name in some if name.endswith(self.suffix)] for some in found]
        if shared := [name for name, count in Counter(name for some in found for name in some).items() if count > 1]:
            raise BatchError(f"{shared[0]} is named after more than one item.", tail)
        errors = [self._take(item, names, outputs, written, tail) for item, names in zip(batch, found, strict=True)]
        sides, rest = self._take_sides(batch, found, outputs)
        if rest and not all(errors):
            notice_dropped(rest)
        return [error or own for error, own in zip(errors, sides, strict=True)]

    def _take_sides(self, batch: list[Item], found: list[list[str]], top: Path) -> tuple[list[SidePaths], list[str]]:
        """Give each file to the item that comes first in its path: 2_figures/1.png is item 2's. Return the rest too."""
        sides, rest, names = [SidePaths() for _ in batch], [], list(map(self._names_for, batch))
        homes = [some[0][: some[0].rfind("/") + 1] if some else "" for some in found]
        files = [file for file in sorted(top.rglob("*")) if file.is_symlink() or not file.is_dir()]
        for file in sorted(files, key=Path.is_symlink, reverse=True):  # links are copied before their targets move
            paths = [(whole := file.relative_to(top).as_posix()).removeprefix(home) for home in homes]
            owners = [(side, at) for at, path in enumerate(paths) if (side := names[at].side_of(path))]
            if not (owners and file.is_file()):
                rest.append(whole)
                continue
            side, at = min(owners, key=lambda owner: owner[0].count("/"))
            sides[at].setdefault(side, []).append(paths[at])
            (target := Path(f"{batch[at].out}{BESIDE}", paths[at])).parent.mkdir(parents=True, exist_ok=True)
            _move(file, target)
        return sides, rest

    def _take(self, item: Item, names: list[str], outputs: Path, written: list[str], tail: str) -> CommandError | None:
        if len(names) > 1:
            fix = "Choose one with --suffix or --produces."
            return CommandError(f"{self._name} wrote several results for it: {', '.join(names[:_SHOWN])}. {fix}", tail)
        if not names or not (result := outputs / names[0]).exists():
            others = written or sorted(os.listdir(outputs))
            hint = f" It wrote {', '.join(others[:_SHOWN])}; --produces says what to take." if others else ""
            return CommandError(f"{self._name} exited with status 0 but wrote no result for it.{hint}", tail)
        if result.is_file() and result.suffix.lower() != item.out.suffix.lower():
            template = (
                "%s is saved under another extension, for %s. To name it otherwise, give --suffix %s and a new OUT."
            )
            ending = "".join(re.findall(r"(?:\.\w+(?=\.gz$))?\.\w+$", result.name)) or ".EXT"
            log.warning(template, names[0], item.name, ending, extra={"once": True})
        _move(result, item.out)
        return None


def _move(path: Path, target: Path) -> None:
    if path.is_symlink():  # perhaps into {in_dir}, which is about to go
        shutil.copytree(path, target) if path.is_dir() else shutil.copyfile(path, target)
        path.unlink()
    else:
        path.rename(target)


def notice_dropped(paths: list[str]) -> None:
    template = "Not kept from {out_dir}: %s. A file is published if it is named after an item, and its name is free."
    log.warning(template, first_few(paths, _SHOWN, ", "), extra={"once": True})
