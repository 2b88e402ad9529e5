"""What the model was given for a result: a file, a row, a frame or a page, and for `llm:` the prompt."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

from shardrun.cutters.cutter import PartCutter
from shardrun.cutters.referenced import Referenced, StorageItem
from shardrun.errors import ItemError, ShardrunError
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import MAX_PIXELS, BytesItem, DecodedItem, HeldItem, TextItem
from shardrun.inputs.split.rows import Rows
from shardrun.inputs.split.stamp import Stamp
from shardrun.item import Item
from shardrun.job.output_index import LostNames
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sources.contents import Contents
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.requests import RequestMaker
from shardrun.report import pictures
from shardrun.report.labels import Prediction
from shardrun.report.reading import Found
from shardrun.report.views import View, Viewer, of_value, truncate
from shardrun.storage import RetryingStorage, Storage, join, redact, scrub, split


class Inputs:
    def __init__(self, storage: RetryingStorage, manifest: Manifest, source: Storage | None) -> None:
        self._storage = storage
        self._manifest = manifest
        self._source = source
        self._lost_names: Callable[[str], dict[str, list[str]]] = cache(LostNames(manifest, source).of)

    def name_of(self, found: Found) -> str:
        if found.line and "item" in found.line:
            return str(found.line["item"])
        if found.entry:
            return found.entry.inputs[0]
        folder, name = split(found.output)
        known = self._lost_names(folder).get(name, ())
        return join(folder, known[0]) if known else found.output.removesuffix(self._manifest.naming.suffix)

    def view(self, found: Found, predictions: Sequence[Prediction]) -> View | None:
        """Return None if IN is not at hand. A chunk's text is in its line."""
        line = found.line or {}
        chunk = truncate(str(line["text"])) if self._manifest.cut_into == "chunk" and "text" in line else ""
        if self._source is None or (chunk and "page" not in line):
            return View(text=chunk) if chunk else None
        try:
            subject = self._part(self._whole(found, self._source), line)
            view = self._of_subject(subject, predictions, self._source)
            return self._with_prompt(view, subject) if self._manifest.is_llm else replace(view, text=chunk or view.text)
        except (OSError, ImportError, ShardrunError) as error:
            return View(text=chunk, caption=str(getattr(error, "strerror", None) or error).partition("\n")[0])

    def _whole(self, found: Found, source: Storage) -> Any:
        """The row or the file. A file that a table names by a URL is not fetched."""
        stored, entry, line = partial(_stored, source), found.entry, found.line or {}
        if entry is None or entry.stamp is None:
            return stored(self.name_of(found))
        now = Stamp.of(source, entry.stamp.name)
        splitter = entry.splitter(
            found.output, now=now if Contents(self._storage, source).is_known_as(entry, now) else None
        )
        start = 0 if self._manifest.cut_into else found.at
        if isinstance(splitter, Rows):
            start = line["row"] - splitter.table.pieces[0].first_row
            if (column := self._manifest.shape.get("from_")) and not entry.holds_urls:
                splitter = Referenced(splitter, column, _no_downloads)
        for part in splitter.parts(source, stored, start):
            if all(line.get(key) == value for key, value in part.line.items()):
                if isinstance(part.subject, ItemError):
                    raise part.subject
                return _without_secrets(part.subject) if entry.holds_urls else part.subject
        raise ItemError("It is no longer there.")

    def _part(self, whole: Any, line: Line) -> Any:
        shape = self._manifest.shape
        cutter: PartCutter
        if isinstance(whole, Item) and shape.get("frames") and "frame" in line:
            from shardrun.cutters.frames import Frames

            cutter, start = Frames("all", MAX_PIXELS, 2), line["frame"]
        elif isinstance(whole, Item) and shape.get("pages") and "page" in line:
            from shardrun.cutters.pages import Pages

            cutter, start = Pages(shape["dpi"]), line["page"] - 1
        else:
            return whole
        for fields, part in cutter.cut(whole, whole.name, start):
            if isinstance(part, ItemError):
                raise part
            part.row, part.part, part.whole = whole.row, fields, whole
            return part
        raise ItemError("It is no longer there.")

    def _of_subject(self, subject: Any, predictions: Sequence[Prediction], source: Storage) -> View:
        if isinstance(subject, DecodedItem):
            return View(pictures.thumbnail(subject, predictions))
        viewer = Viewer(predictions=predictions)
        if not isinstance(subject, HeldItem):
            return of_value(subject)
        if isinstance(subject, StorageItem) and subject.row is None:
            return viewer.stored(source, subject.name)
        subject.wait()
        with subject.open() as file:
            size = subject.nbytes if isinstance(subject, BytesItem) else file.seek(0, io.SEEK_END)
            file.seek(0)
            return viewer.file(subject.name, file, size, may_be_image=subject.row is not None)

    def _with_prompt(self, view: View, subject: Any) -> View:
        """The request is made again, as the run made it. A file that was not fetched stands as an empty text."""
        facts = {label.removeprefix("-o "): fact["text"] for label, fact in self._manifest.model.items()}
        values = {key: facts[key] for key in ("prompt", "encoding") if key in facts}
        if self._manifest.shape.get("from_") and not isinstance(subject, Item):
            row, subject = subject, TextItem("unfetched.txt", "…")
            subject.row = row
        body = json.loads(RequestMaker(LlmOptions("", values | {"size": 32})).for_item(subject).body)
        match body:
            case {"messages": [*_, {"content": list(parts)}]}:
                prompt = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
            case {"messages": [*_, {"content": content}]} | {"prompt": content} | {"input": content}:
                prompt = str(content)
            case _:
                return view
        return View(view.picture, text=truncate(prompt), caption="the prompt")


def _stored(source: Storage, name: str) -> Item:
    return StorageItem(name, source, name)


def _without_secrets(row: Any) -> Any:
    if isinstance(row, dict):
        return {column: _without_secrets(cell) for column, cell in row.items()}
    return redact(scrub(row)) if isinstance(row, str) else row


def _no_downloads() -> NoReturn:
    raise ItemError("It is not fetched for a report.")
