"""Read a job's results back in the order of the caller's rows."""

import importlib
import reprlib
from functools import cache
from typing import Any

from shardrun.errors import ItemError, indented
from shardrun.formats.flat import best_rows
from shardrun.formats.piece_file import DIGEST_FIELD
from shardrun.job.ops.collect import Collector
from shardrun.job.sinks.part_files import file_in
from shardrun.job.sources.piece import piece_name
from shardrun.job.sources.sample import RandomSample, of_rows
from shardrun.mapping.job_folder import JobFolder
from shardrun.storage import join
from shardrun.util.humanize import counted

_NAMED = 5


class RowResults:
    """A row that is cut has a list of its parts, each a dict of its fields and its "result"."""

    def __init__(self, index: Any, size: int) -> None:
        self.done: dict[int, Any] = {}
        self.failed: dict[int, str] = {}
        self._index, self._size = index, size
        self._has_parts = False

    def read(self, folder: JobFolder, sample: int | None) -> None:
        """`sample` is the size of the one that the run has finished, if any."""
        collector = Collector(folder.out)
        job, done = collector.job, self.done
        self._has_parts = bool(job.cutters.splitting)
        not_of_parts = {"item", "row", DIGEST_FIELD, *job.manifest.shape["keep"]}
        for line in collector.records(partial=True, flat=False, top=None):
            if line["item"] != folder.name:
                continue
            if DIGEST_FIELD in line and (file := file_in(line)):
                line["result"] = join(job.storage.location, file)
            if "error" in line:
                self.failed.setdefault(line["row"], line["error"])
            elif not self._has_parts:
                done[line["row"]] = line["result"]
            else:
                parts = done.setdefault(line["row"], [])
                if any(each is not None for each in job.cutters.key_of(line)):  # or it says that there is no part
                    parts.append({name: value for name, value in line.items() if name not in not_of_parts})
        # A checkpoint may end in the middle of a row's parts.
        is_published = cache(lambda number: job.sink.outputs.exists(join(folder.name, piece_name(number))))
        begun = [row for row in done if not is_published(row // job.source.piece_size)] if self._has_parts else []
        if begun and sample:
            drawn = RandomSample.draw(sample, of_rows(folder.name, 0, self._size, ""), self._size, "row")
            begun = [row for row in begun if row not in (drawn.items[""] or ())]
        for row in (*self.failed, *begun):
            done.pop(row, None)

    @property
    def missing(self) -> int:
        return self._size - len(self.done) - len(self.failed)

    def raise_failures(self) -> None:
        """Name the first rows of each cause, by their places and any labels."""
        by_cause: dict[str, list[int]] = {}
        for row, cause in sorted(self.failed.items()):
            by_cause.setdefault(cause, []).append(row)
        lines = [f"{self._name(rows)}: {indented(cause)}" for cause, rows in list(by_cause.items())[:_NAMED]]
        if lines:
            advice = 'The others are kept, and the same call tries these again. With errors="null" they give None.'
            count = f"{len(self.failed):,} of {counted(self._size, 'row')} failed."
            raise ItemError("\n".join([count, *lines, advice]))

    def _name(self, rows: list[int]) -> str:
        first = rows[:_NAMED]
        labels = first if self._index is None else self._index[first].tolist()
        more = f" and {len(rows) - _NAMED:,} more" * (len(rows) > _NAMED)
        index = f" (index {', '.join(map(reprlib.repr, labels))})" * (repr(labels) != repr(first))
        return f"Row{'s' * (len(rows) > 1)} {', '.join(map(str, first))}{index}{more}"

    def as_list(self) -> list[Any]:
        return list(map(self.done.get, range(self._size)))

    def as_frame(self) -> Any:
        pandas = importlib.import_module("pandas")
        if self._has_parts:
            return pandas.DataFrame({"parts": self.as_list()}, self._index)
        found = dict(zip(self.done, best_rows(self.done.values()), strict=True))
        frame = pandas.DataFrame(rows := [found.get(row, {}) for row in range(self._size)], self._index)
        for name in frame.select_dtypes(float):  # beside a null, pandas makes a float of a long integer
            if frame[name].abs().max() >= 2**53 and any(type(row.get(name)) is int for row in rows):
                frame[name] = pandas.Series([row.get(name) for row in rows], frame.index, object)
        return frame
