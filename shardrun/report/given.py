"""What the model was given for a result: a file, a row, a frame or a page, and for `llm:` the prompt."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardrun.config.settings import DEFAULT_DPI
from shardrun.cutters.referenced import StorageItem
from shardrun.cutters.registry import KINDS, CutterSetup
from shardrun.errors import ItemError, ShardrunError
from shardrun.inputs.globs import Globs
from shardrun.inputs.items import BytesItem, DecodedItem, HeldItem, TextItem
from shardrun.inputs.split.splitter import Part, References, describe_part
from shardrun.item import Item
from shardrun.job.kind import Job
from shardrun.job.sinks.sink import Found
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.requests import RequestMaker
from shardrun.report import pictures
from shardrun.report.labels import Prediction, box_in
from shardrun.report.views import View, Viewer, of_value, truncate
from shardrun.storage import Storage, redact, scrub

_GONE = "It is no longer there."


class Inputs:
    def __init__(self, job: Job, root: Storage | None) -> None:
        self._job = job
        self._root = root

    def name_of(self, found: Found) -> str:
        line, piece = found.line or {}, self._job.source.piece(found.output)
        item = piece.inputs[0] if piece and piece.inputs else found.output.removesuffix(self._job.source.naming.suffix)
        row = {"row": line["row"]} if "row" in line else {}
        return describe_part({"item": line.get("item", item), "part": piece.place_of(line) if piece else {}} | row)

    def view(self, found: Found, predictions: Sequence[Prediction]) -> View | None:
        """Preview a result's input. Without IN, only a text that is in the result's own line can be shown."""
        line, cutters = found.line or {}, self._job.cutters
        text = truncate(str(line.get(cutters.text_field or "", "")))
        if self._root is None or (text and len(cutters.splitting) == 1):
            return View(text=text) if text else None
        try:
            subject = self._subject(found, self._root)
            if not (text or cutters.are_joined) and any("part" in kind.key for kind in cutters):
                return self._of_own_part(subject, found, predictions, self._root)
            view = self._of_subject(subject, predictions, self._root)
            if self._job.manifest.is_llm:
                return self._with_prompt(view, subject)
            return replace(view, text=text or view.text)
        except (OSError, ImportError, ShardrunError) as error:
            return View(text=text, caption=str(getattr(error, "strerror", None) or error).partition("\n")[0])

    def _subject(self, found: Found, root: Storage) -> Any:
        """Find the row or the file, and cut it as far as can be done with no model and no download."""
        line, cutters = found.line or {}, self._job.cutters
        if (piece := self._job.source.current_piece(found.output)) is None:
            raise ItemError(_GONE)
        splitter = piece.splitter
        if (start := splitter.number_of(line)) is None:
            start = 0 if cutters.splitting else found.at
        wholes = splitter.parts(root, lambda name: StorageItem(name, root, name), start)
        subject = _readable(next((whole for whole in wholes if whole.line.items() <= line.items()), None))
        for kind in cutters:
            cutter = kind.make(CutterSetup(self._job.manifest.shape, root, splitter.references))
            if cutter is None or not line.keys() >= set(kind.key):
                break
            whole, part = subject, cutter.find(subject, getattr(subject, "name", self.name_of(found)), line)
            subject = _readable(part)
            subject.row, subject.whole = whole.row if isinstance(whole, Item) else whole, whole
            subject.part = (part and part.line) or None
        return _without_secrets(subject) if splitter.references.are_urls else subject

    def _of_own_part(self, whole: Any, found: Found, predictions: Sequence[Prediction], root: Storage) -> View:
        """Preview a part that the user's code has cut, without running that: by what its line says of its place."""
        shape, name = self._job.manifest.shape, getattr(whole, "name", "")
        fields = {key: value for key, value in (found.line or {}).items() if key not in (shape.get("keep") or ())}
        box, setup = box_in(fields), CutterSetup({"frames": "all", "dpi": DEFAULT_DPI}, root, References())
        for kind in (KINDS["frame"], KINDS["page"]):
            is_cut_so = kind not in self._job.cutters.kinds and Globs(kind.takes).match(name)
            if is_cut_so and type(number := fields.get(kind.name)) is int and (cutter := kind.make(setup)):
                if number < (kind.name == "page"):
                    raise ItemError(f"{name} has no {kind.name} {number}.")
                whole = _readable(cutter.find(whole, name, fields))
                box = None if name.lower().endswith(".pdf") else box  # at what resolution, only that code knows
        if box and isinstance(whole, Item):
            return View(*pictures.thumbnail(whole, predictions, box))
        view = self._of_subject(whole, (), root)
        return replace(view, caption=", ".join(filter(None, ("the whole that it is a part of", view.caption))))

    def _of_subject(self, subject: Any, predictions: Sequence[Prediction], source: Storage) -> View:
        if isinstance(subject, DecodedItem) and not isinstance(subject, TextItem):
            return View(*pictures.thumbnail(subject, predictions))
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
        """Rebuild the request to show its prompt. A file that is not fetched for the report is shown as "…"."""
        facts = {label.removeprefix("-o "): fact["text"] for label, fact in self._job.manifest.model.items()}
        values = {key: facts[key] for key in ("prompt", "encoding") if key in facts}
        if self._job.cutters.file_column and not isinstance(subject, Item):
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
        return View(view.picture, view.marks, text=truncate(prompt), caption="the prompt")


def _readable(part: Part | None) -> Any:
    if part is None:
        raise ItemError(_GONE)
    if isinstance(part.subject, ItemError):
        raise part.subject
    return part.subject


def _without_secrets(row: Any) -> Any:
    if isinstance(row, dict):
        return {column: _without_secrets(cell) for column, cell in row.items()}
    return redact(scrub(row)) if isinstance(row, str) else row
