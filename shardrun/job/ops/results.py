"""Read a job's results for `collect`, in order, one for each input file or row."""

import contextlib
import glob
import itertools
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardrun.errors import ItemError, ShardrunError, UsageError
from shardrun.formats.column_types import decode_types
from shardrun.formats.export import InputTypes, can_decode, decode_output
from shardrun.inputs.root import open_root
from shardrun.inputs.tables.dataset import is_ignored
from shardrun.inputs.tables.transaction_logs import TransactionLogs
from shardrun.job.output_index import LostNames, OwnFolders
from shardrun.job.output_kinds import piece_outputs_of, surveyor_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Survey, subfolders
from shardrun.job.protocol.selection import Selection
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.plans import Plans
from shardrun.storage import RetryingStorage, join, scrub, split
from shardrun.util.external_sort import external_sort
from shardrun.util.humanize import counted
from shardrun.util.logs import log

Result = dict[str, Any]
_Entry = tuple[str, str | Failure, bool]
"""An item with its output or its failure, and whether its result was cut off; or a folder, which ends in a slash."""


def read_results(storage: RetryingStorage, manifest: Manifest) -> Iterator[Result]:
    if manifest.has_plans:
        return _from_pieces(storage, manifest)
    if manifest.has_pieces:
        return _PartResults(storage, manifest).read("")
    if not can_decode(suffix := manifest.naming.suffix):
        raise UsageError(
            f"This job's outputs are {suffix or 'arbitrary'} files, which cannot go into a table.\n"
            "collect reads .json, .txt, .md, .srt, .vtt, .npy and .npz."
        )
    return _FileResults(storage, manifest).read("")


def kept_types(storage: RetryingStorage) -> InputTypes:
    """The types that the `--keep` columns have in the job's Parquet inputs."""
    plans = {entry.table.kept_types for entry in Plans(storage).read_new() if entry.table and entry.pieces}
    tables = [decode_types(text) for text in sorted(plans)]
    return {name: [table.get(name) for table in tables] for one in tables for name in one}


class _FileResults:
    def __init__(self, storage: RetryingStorage, manifest: Manifest) -> None:
        self._storage = storage
        self._surveyor = surveyor_of(storage, manifest)
        self._own = OwnFolders(Selection.read(storage))
        self._naming = manifest.naming
        self._inputs = LostNames(manifest)

    def read(self, folder: str) -> Iterator[Result]:
        """In the order of the items' paths, as `sorted` would put them."""
        entries = external_sort(self._all_entries(folder), key=lambda entry: entry[0])
        for is_folder, run in itertools.groupby(entries, key=lambda entry: entry[0].endswith("/")):
            while some := list(itertools.islice(run, 4 * self._storage.raw.parallel)):
                if is_folder:
                    yield from itertools.chain.from_iterable(self.read(path[:-1]) for path, *_ in some)
                else:
                    yield from self._results(some)

    def _results(self, entries: list[_Entry]) -> Iterable[Result]:
        return self._storage.map(lambda entry: self._result(*entry), entries)

    def _all_entries(self, folder: str) -> Iterator[_Entry]:
        inputs_of = self._inputs.by_survey(folder)
        for survey in self._surveyor.surveys_if(folder, self._own.has):
            yield from ((path + "/", "", False) for path in subfolders(folder, survey))
            yield from self._entries(folder, survey, inputs_of(survey))

    def _entries(self, folder: str, survey: Survey, inputs: dict[str, list[str]]) -> Iterator[_Entry]:
        suffix = self._naming.suffix
        for name in survey.names.difference(survey.folders):
            # Other hidden names may be outputs, of inputs that were named. These are macOS metadata files.
            if name.endswith(suffix) and not name.startswith("._"):
                output = join(folder, name)
                items = inputs.get(name, ())
                item = join(folder, items[0]) if len(items) == 1 else output.removesuffix(suffix)
                yield item, output, layout.stem(name) in survey.cut_marks
        for stem in survey.failures.difference(survey.finished()):
            failure = Failure.decode(self._storage.peek(layout.failure_record(output := join(folder, stem))), output)
            yield failure.item, failure, False

    def _result(self, item: str, output: str | Failure, is_cut_off: bool = False) -> Result:
        if isinstance(output, Failure):
            return {"item": item, "error": output.error}
        start: Result = {"item": item, "cut_off": True} if is_cut_off else {"item": item}
        try:
            return start | {"result": decode_output(self._storage.read(output) or b"", self._naming.suffix)}
        except ItemError as error:
            raise _damaged(self._storage.location, output, str(error)) from None


class _PartResults(_FileResults):
    """A record for each part of each file."""

    def __init__(self, storage: RetryingStorage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._pieces = piece_outputs_of(storage, manifest)
        self._sizes = self._pieces.notes.sizes()
        self._checkpoints: dict[str, int] = {}

    def _entries(self, folder: str, survey: Survey, inputs: dict[str, list[str]]) -> Iterator[_Entry]:
        begun = survey.checkpoints.keys() - survey.names - survey.failures
        self._checkpoints |= {join(folder, name): max(survey.checkpoints[name]) for name in begun}
        return super()._entries(folder, replace(survey, names=survey.names | begun), inputs)

    def _results(self, entries: list[_Entry]) -> Iterator[Result]:
        for item, output, _ in entries:
            if isinstance(output, Failure):
                yield self._result(item, output)
            else:
                latest = self._checkpoints.get(output)
                plan = self._pieces.checkpoints.plan_of(output, latest) if latest else ""
                sizes, out = self._sizes.get(layout.digest(output)), self._storage.location
                yield from ({"item": item} | line for line in _lines_of(self._pieces, output, plan, sizes, out))


def _lines_of(outputs: PieceOutputs, output: str, plan: str, sizes: list[int] | None, out: str) -> Iterator[Result]:
    """Yield the lines of the published piece, whose number must be one of `sizes`, or else those of its checkpoints."""
    if (file := outputs.file_of(output)) is None:
        yield from outputs.checkpoints.read(output, plan).lines.values()
        return
    count = 0
    try:
        for line in outputs.lines(file):
            count += 1
            yield line
    except ItemError as error:
        raise _damaged(out, file, str(error)) from None
    if sizes and count not in sizes:
        raise _damaged(out, file, f"The piece has {counted(count, 'line')}, but was written with {max(sizes):,}.")


def _damaged(out: str, file: str, cause: str) -> UsageError:
    command = shlex.join(["shardrun", "redo", scrub(out), "--match", f"/{glob.escape(file)}"])
    return UsageError(f"{file}: {cause}\nRemove it with this command, and run the job again:\n{command}")


def _from_pieces(storage: RetryingStorage, manifest: Manifest) -> Iterator[Result]:
    outputs, surveys = PieceOutputs(storage, ""), dict[str, Survey]()
    noted, unchecked = outputs.notes.sizes(), list[str]()
    for entry in sorted(Plans(storage).read_new(), key=lambda entry: entry.inputs[0] if entry.table else ""):
        survey = surveys[entry.folder] = surveys.get(entry.folder) or outputs.survey(entry.folder)
        start = {"item": entry.inputs[0]} if entry.table else {}
        unchecked += entry.inputs if entry.is_lone_parquet and survey.names else ()
        for output, size in entry.sizes.items():
            if (name := split(output)[1]) in survey.failures and name not in survey.names:
                error_text = Failure.decode(storage.peek(layout.failure_record(output)), output).error
                yield from (start | line | {"error": error_text} for line in entry.splitter(output).outline())
            elif name in survey.names or name in survey.checkpoints:
                sizes = noted.get(layout.digest(output)) if size is None or manifest.cut_into else [size]
                yield from (start | line for line in _lines_of(outputs, output, entry.id, sizes, storage.location))
    if unchecked:
        _warn_of_stray_rows(unchecked, manifest.input)


def _warn_of_stray_rows(names: list[str], location: str) -> None:
    """shardrun 0.1.0 took every Parquet file in IN, and its outputs stay until they are removed."""
    if name := next(filter(is_ignored, names), None):
        message = (
            "The rows of %s are included, although a name that begins with _ is no part of a Parquet dataset. "
            "To drop them, remove their outputs with `shardrun redo --match`."
        )
        log.warning(message, name)
    with contextlib.suppress(ShardrunError):  # IN need not be within reach
        logs = TransactionLogs(open_root(location).storage)
        if table := next(filter(None, (logs.table_of(split(name)[0]) for name in names)), None):
            log.warning("%s Such rows may be among these results.", table.problem)
