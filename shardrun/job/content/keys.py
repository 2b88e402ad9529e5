"""The *key* of a row or a file in a piece: a digest of what the model is given, then the model's id, then a sample's.

The sample's id is random, and goes with the result wherever that is reused. It tells one result that is found in two
places from two results for equal rows, which people repeat to get several answers.
"""

import operator
import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardrun.cutters.cells import reference_in
from shardrun.cutters.registry import Cutters
from shardrun.errors import ItemError
from shardrun.inputs.content import digest_of
from shardrun.inputs.items import BytesItem
from shardrun.inputs.split.splitter import Splitter
from shardrun.inputs.split.stretch import FileStretch
from shardrun.inputs.tables.columns import find_column, find_columns, with_fields
from shardrun.item import Item
from shardrun.models.llm.options import LlmOptions
from shardrun.models.spec import ModelSpec
from shardrun.storage import Storage, is_url

GIVEN, MODEL, SAMPLE = slice(0, 24), slice(24, 36), slice(36, 44)


class Basis(NamedTuple):
    """What one line was made from."""

    key: str
    """Empty for a line that must not be reused."""
    file: tuple[str, str, str] | None = None
    """The path, the stamp and the digest of the file that was read for it."""


def given_digest(text: str, content: str = "") -> str:
    return digest_of((text + content).encode())[GIVEN]


def _named_cells(row: Mapping[str, Any], wanted: object) -> object:
    return operator.itemgetter(*find_columns(row, wanted))(row)


class Given:
    """What a model is given of each row or file."""

    def __init__(self, model: ModelSpec, cutters: Cutters, root: Storage) -> None:
        self._is_remote = is_url(root.location)
        self._knows_names, self._column = model.knows_names, cutters.file_column
        self.is_fixed = model.is_built_in
        """Whether equal rows have one answer."""
        self._cells: Callable[[Mapping[str, Any]], object] = lambda row: row
        if model.is_served:
            options = LlmOptions(model.target, model.options)
            self.is_fixed, self._cells = options.is_fixed, lambda row: options.cells_read(row, bool(self._column))
        elif model.is_built_in and self._column:
            self._cells = lambda row: {}
        elif model.is_built_in and (column := model.options.get("column")) not in (None, []):
            self._cells = lambda row: _named_cells(with_fields(row, column), column)

    def of(self, whole: Any, splitter: Splitter) -> tuple[str, str | None] | None:
        """Return a text for all of it but a stored file's content, and that file's path; or None if it must fail."""
        try:
            return None if isinstance(whole, ItemError) else self._of(whole, splitter)
        except (ItemError, RecursionError, ValueError):
            return None

    def _of(self, whole: Any, splitter: Splitter) -> tuple[str, str | None]:
        if isinstance(splitter, FileStretch):
            return ascii((self._knows_names and splitter.name, splitter.content, splitter.first, splitter.count)), None
        if isinstance(whole, Item) and whole.row is None:
            name = ascii(whole.name) if self._knows_names else ""
            return (name + digest_of(whole.read_bytes()), None) if isinstance(whole, BytesItem) else (name, whole.name)
        row = whole.row if isinstance(whole, Item) else whole
        if not self._column:
            return ascii(self._cells(row) if isinstance(row, dict) else row), None
        found, cells = reference_in(row, self._column), self._cells(row if isinstance(row, dict) else {})
        if found.content is not None:
            if isinstance(cells, dict) and (name := find_column(row, self._column)) in cells:
                cells = cells | {name: found.place}
            return ascii(cells) + digest_of(found.content), None
        if found.is_url or splitter.references.are_urls:
            return ascii((cells, found.place)), None
        path = posixpath.join(splitter.references.folder, os.path.expanduser(found.place))
        path = posixpath.normpath(path) if self._is_remote else path
        return ascii((cells, found.place if self._knows_names else "")), path
