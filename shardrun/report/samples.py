"""Choose a few results from all over a job, and find their inputs."""

import contextlib
import io
import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardrun.errors import ItemError, ShardrunError, UsageError
from shardrun.formats import piece_file
from shardrun.inputs.globs import Globs
from shardrun.inputs.items import BytesItem
from shardrun.inputs.source import open_source
from shardrun.inputs.split.splitter import describe_part, place_in
from shardrun.inputs.split.stamp import Stamp
from shardrun.item import Item
from shardrun.job.output_index import OwnFolders
from shardrun.job.output_kinds import outputs_of, piece_outputs_of
from shardrun.job.pieces.contents import Contents
from shardrun.job.pieces.outputs import PieceOutputs
from shardrun.job.pieces.plans import Planned, Plans
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Selection
from shardrun.report.spread import spread
from shardrun.report.views import View, Viewer, of_value
from shardrun.storage import RetryingStorage, Storage, join, split
from shardrun.util.logs import log

COUNT = 12
_PIECES = 4


@dataclass(frozen=True)
class ShownResult:
    name: str
    given: View | None
    result: View


def find_input(manifest: Manifest, moved_to: str | None) -> Storage | None:
    if moved_to is not None:
        return open_source(moved_to).storage
    try:
        return open_source(manifest.input).storage
    except ShardrunError as error:
        cause = str(error).partition("\n")[0]
        log.warning("%s Results are shown alone; if IN has moved, say where with --in.", cause)
        return None


def take_samples(storage: RetryingStorage, manifest: Manifest, source: Storage | None) -> list[ShownResult]:
    if manifest.has_plans:  # parts cannot be cut again without the model
        return _from_pieces(storage, manifest, None if manifest.cut_into else source)
    outputs = _choose_outputs(storage, manifest)
    items = _items_of(outputs, manifest, source)
    if manifest.has_pieces:
        return _from_parts(piece_outputs_of(storage, manifest), spread(outputs, _PIECES), items)
    masks = manifest.model.get("task", {}).get("text") == "segment" or None
    samples = []
    for output in outputs:
        item = items.get(output) or output.removesuffix(manifest.naming.suffix)
        given = Viewer().stored(source, item) if source else None
        samples.append(
            ShownResult(item, given, Viewer(given.picture if given else None, masks).stored(storage.raw, output))
        )
    return samples


def _choose_outputs(storage: RetryingStorage, manifest: Manifest) -> list[str]:
    """List until a dozen folders with outputs are found, and take from them round-robin."""
    outputs, selection = outputs_of(storage, manifest), Selection.read(storage)
    rng = random.Random(0)  # so that the same outputs give the same page
    if selection:
        folders = list(filter(layout.is_inside, selection.folders))
        rng.shuffle(folders)
        surveys = outputs.survey_each(folders)
    else:
        surveys = OwnFolders(None).walk(outputs)
    found, suffix = [], manifest.naming.suffix
    for folder, survey in surveys:
        mirrors = [name for at, name in map(split, selection.mirrors) if at == folder] if selection else survey.folders
        names = [name for name in survey.names.difference(mirrors) if name.endswith(suffix) and name[0] != "."]
        if names:
            found.append([join(folder, name) for name in rng.sample(sorted(names), min(COUNT, len(names)))])
        if len(found) == COUNT:
            break
    in_turn = (output for turn in itertools.zip_longest(*found) for output in turn if output)
    return sorted(itertools.islice(in_turn, COUNT))


def _items_of(outputs: list[str], manifest: Manifest, source: Storage | None) -> dict[str, str]:
    """Map outputs to inputs, for a naming scheme that drops the input's extension or suffix."""
    naming, wanted, types = manifest.naming, set(outputs), Globs(manifest.include)
    items: dict[str, str] = {}
    if source and (naming.drop_extension or naming.strip):
        for folder in {split(output)[0] for output in outputs}:
            with contextlib.suppress(OSError, ShardrunError):
                files, folders = source.list(folder)
                for item in (join(folder, name) for name in (folders if manifest.shape["folders"] else files)):
                    # Of a.jpg and the a.xml beside it, the handler's file types tell which was the input.
                    if (output := naming.output(item)) in wanted and (output not in items or types.match(item)):
                        items[output] = item
    return items


def _from_pieces(storage: RetryingStorage, manifest: Manifest, source: Storage | None) -> list[ShownResult]:
    """The first lines of a few pieces, so that neither a piece nor a table is read in full."""
    outputs, entries = PieceOutputs(storage, ""), list(Plans(storage).read_new())
    surveys = dict(outputs.survey_each(list({entry.folder for entry in entries})))
    done = [
        (entry, name) for entry in entries for name in entry.pieces if split(name)[1] in surveys[entry.folder].names
    ]
    chosen, samples = spread(done, _PIECES), []
    for entry, name in chosen:
        lines = _first_lines(outputs, name, len(chosen))
        inputs = _inputs_of(entry, name, source, Contents(storage, source)) if source else itertools.repeat(None)
        samples += [_of_line(entry.inputs[0], line, given) for line, given in zip(lines, inputs, strict=False)]
    return samples


def _from_parts(outputs: PieceOutputs, chosen: list[str], items: dict[str, str]) -> list[ShownResult]:
    return [
        _of_line(items.get(name, name), line, None)
        for name in chosen
        for line in _first_lines(outputs, name, len(chosen))
    ]


def _first_lines(outputs: PieceOutputs, name: str, pieces: int) -> list[piece_file.Line]:
    file = outputs.file_of(name) or name
    try:
        return list(itertools.islice(outputs.lines(file), math.ceil(COUNT / pieces)))
    except (OSError, ItemError, UsageError) as error:
        return [{"item": file, "error": str(error)}]


def _inputs_of(entry: Planned, name: str, source: Storage, contents: Contents) -> Iterable[View]:
    try:
        now = entry.stamp and Stamp.of(source, entry.stamp.name)
        splitter = entry.splitter(name, now=now if now and contents.is_known_as(entry, now) else None)
        yield from (_view_of(part.subject, source) for part in splitter.parts(source, lambda at: Item(at, at)))
    except (OSError, ShardrunError) as error:
        yield from itertools.repeat(View(caption=str(getattr(error, "strerror", None) or error).partition("\n")[0]))


def _view_of(part: Any, source: Storage) -> View:
    if isinstance(part, BytesItem):
        data = part.read_bytes()
        return Viewer().file(part.name, io.BytesIO(data), len(data))
    if isinstance(part, Item):
        return Viewer().stored(source, part.name)
    return View(caption="cannot be read") if isinstance(part, ItemError) else of_value(part)


def _of_line(whole: str, line: piece_file.Line, given: View | None) -> ShownResult:
    name = describe_part(
        {"item": line.get("item", whole), "part": place_in(line)} | ({"row": line["row"]} if "row" in line else {})
    )
    given = given or (of_value(line["text"]) if {"start", "end", "text"} <= line.keys() else None)
    return ShownResult(
        name, given, View(error=str(line["error"])[:600]) if "error" in line else of_value(line.get("result"))
    )
