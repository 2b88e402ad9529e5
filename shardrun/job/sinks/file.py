"""The sink in which each result is a file or a folder of its own."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from shardrun.errors import ItemError, UsageError
from shardrun.formats.encode import extension_of
from shardrun.formats.piece_file import Line
from shardrun.job.content.aside import WITH_SIDES, copy_to_draft, remove_shelved, set_aside
from shardrun.job.protocol import layout
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.job.protocol.in_place import InPlaceOutputs, forget_empty_result
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Outputs, Survey, Surveyor
from shardrun.job.protocol.side_files import SideFiles
from shardrun.job.sinks.sink import Found, Sink
from shardrun.job.sorted_listing import BatchedSurveyor
from shardrun.job.sources.piece import Listed
from shardrun.storage import RetryingStorage, join, open_input
from shardrun.util.spread import spread

MOST_SAMPLED = 10_000
_MOST_BYTES = 2 << 20

T = TypeVar("T")
R = TypeVar("R")


class FileSink(Sink):
    def __init__(
        self,
        storage: RetryingStorage,
        runner: str,
        manifest: Manifest,
        suffix: str,
        depth: int | None,
        in_place: bool,
        stale_after: float | None,
    ) -> None:
        """`depth` is set if the inputs are the folders at that depth, and `in_place` for `--placeholder empty`."""
        if in_place and not storage.raw.holds_empty_placeholders:
            raise UsageError(f"--placeholder empty needs a filesystem, and {storage.location} is an object store.")
        super().__init__(storage, runner)
        self.outputs = InPlaceOutputs(storage, runner, stale_after) if in_place else Outputs(storage, runner)
        self.surveyor = BatchedSurveyor(storage, self.outputs)
        self.endings = (suffix,)
        self._manifest, self._suffix, self._depth, self._in_place = manifest, suffix, depth, in_place

    def walk(self, surveyor: Surveyor | None = None) -> Iterator[tuple[str, Survey]]:
        mirrors = set(self._selection.mirrors if self._selection else ())
        for folder, survey in super().walk(surveyor):
            paths = {name: join(folder, name) for name in survey.folders}
            survey.folders[:] = [name for name, path in paths.items() if path in mirrors or not self._is_output(path)]
            yield folder, survey

    def names(self, survey: Survey) -> set[str]:
        return {name for name in survey.names if name[0] != "." and name.endswith(self._suffix)} - set(survey.folders)

    def has_results(self) -> bool:
        if self._suffix:
            surveys = self.own_folders.walk(Outputs(self._storage, ""))
            return any(name[0] != "." and name.endswith(self._suffix) for _, each in surveys for name in each.names)
        # Any file in any folder may belong to an output, even in another job's: this job's command may be shardrun.
        return any(self.names(survey) for _, survey in Outputs(self._storage, "").walk())

    def could_write(self, name: str) -> bool:
        return "{out_dir}" in self._manifest.title or name.endswith(self._suffix.lower())  # a program names its own

    def is_whole(self, file: str) -> bool:
        return not self._in_place or self.outputs.exists(file)

    def is_result_folder(self, folder: str) -> bool:
        with contextlib.suppress(UsageError, OSError):
            is_known = self._depth or open_input(self._manifest.input).info("")
            return folder.endswith(self._suffix) and bool(is_known) and not self._mirrors_an_input(folder)
        return False

    def _is_output(self, folder: str) -> bool:
        # Without a suffix, only IN can tell. Taking an output for a mirror would let half of it be removed.
        if not folder.endswith(self._suffix) or (not self._suffix and self._mirrors_an_input(folder)):
            return False
        # It may be another job's OUT, unless this job's command made it from an input of that name.
        is_a_job = self._storage.exists(join(folder, layout.JOB))
        return not is_a_job or open_input(self._manifest.input).info(folder.removesuffix(self._suffix)) is not None

    def _mirrors_an_input(self, folder: str) -> bool:
        if self._depth:
            return folder.count("/") + 1 < self._depth
        return bool((info := open_input(self._manifest.input).info(folder)) and info.is_folder)

    def records(self, listed: Iterator[Listed]) -> Iterator[Line]:
        from shardrun.formats.export import can_decode, decode_output

        if not can_decode(self._suffix):
            raise UsageError(
                f"This job's outputs are {self._suffix or 'arbitrary'} files, which cannot go into a table.\n"
                "collect reads .json, .txt, .md, .srt, .vtt, .npy and .npz."
            )

        def record(each: Listed) -> Line:
            if each.failure:
                return {"item": each.item, "error": each.failure.error}
            start: Line = {"item": each.item, "cut_off": True} if each.is_cut_off else {"item": each.item}
            try:
                return start | {"result": decode_output(self._storage.read(each.output) or b"", self._suffix)}
            except ItemError as error:
                raise self._damaged(each.output, str(error)) from None

        return self._read_each(record, listed)

    def sample(self, outputs: list[str]) -> Iterator[Found]:
        """Read a sample of the outputs, if they are JSON or text."""
        from shardrun.formats.export import decode_output

        def read(output: str) -> Found | None:
            with contextlib.suppress(OSError, ItemError), self._storage.raw.open(output) as file:
                return Found(output, {"result": decode_output(file.read(_MOST_BYTES), self._suffix)})
            return None

        is_read = extension_of(self._suffix) in ("json", "txt")
        return filter(None, self._read_each(read, spread(outputs, MOST_SAMPLED) if is_read else ()))

    def _read_each(self, read: Callable[[T], R], values: Iterable[T]) -> Iterator[R]:
        values = iter(values)
        while some := list(itertools.islice(values, 4 * self._storage.raw.parallel)):
            yield from self._storage.map(read, some)

    def remove(self, outputs: list[str]) -> None:
        remove_shelved(self._storage, outputs)
        self._storage.map(self._remove, outputs)

    def set_aside(self, outputs: list[str]) -> None:
        def move(output: str) -> None:
            sides = SideFiles(self._storage, self._runner, output)
            keys = sides.keys()
            for key in (output, *keys):
                set_aside(self._storage, output, key, WITH_SIDES if keys else "")
            self._forget(output)

        self._storage.map(move, outputs)

    def restore(self, output: str, source: RetryingStorage, key: str, result: str, is_cut_off: bool) -> str:
        if not copy_to_draft(source, key, result, self._storage, draft := layout.draft(self._runner, output)):
            return ""
        publish = partial(self.outputs.publish, draft, output, 0)
        with contextlib.suppress(OSError):  # its name is too long, which a worker will record as its failure
            if publish_marked(self._storage, self._runner, output, [output] if is_cut_off else None, publish):
                return result
        return ""

    def _remove(self, output: str) -> None:
        storage, key = self._storage, output
        if (info := storage.info(output)) and info.is_folder:
            # Rename it away first: a half-removed folder must never have an output's name.
            storage.publish(output, key := layout.draft(self._runner, output), replace=True)
        storage.remove_tree(key)
        self._forget(output)

    def _forget(self, output: str) -> None:
        self._storage.remove(layout.cut_mark(output))
        SideFiles(self._storage, self._runner, output).remove()
        if self._in_place:
            forget_empty_result(self._storage, output)
