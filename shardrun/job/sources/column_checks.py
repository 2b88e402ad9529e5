"""Whether a table has the columns that the options and the model need, checked before any piece is claimed."""

import itertools
import shlex
from collections.abc import Callable
from typing import BinaryIO

from shardrun.cutters.cells import likely_column
from shardrun.cutters.registry import Cutters
from shardrun.errors import UsageError
from shardrun.inputs import tables
from shardrun.inputs.tables.columns import find_columns, may_be_several, require_fields
from shardrun.models.llm.columns import check_columns
from shardrun.models.llm.options import LlmOptions
from shardrun.models.spec import ModelSpec

_OWN_KEYS = ("item", "row", "result", "error")


class ColumnChecks:
    """Checks the columns of a run's tables. An `ItemError` that it raises lacks the name of the table."""

    def __init__(self, keep: tuple[str, ...], cutters: Cutters, model: ModelSpec) -> None:
        self._keep, self._file_column, self._model = keep, cutters.file_column, model
        self._text_columns = model.options.get("column") if model.is_built_in else None
        self._may_name_fields = "." in str(self._text_columns)
        self._llm = LlmOptions(model.target, model.options) if model.is_served else None
        own = [*_OWN_KEYS, *cutters.own_fields, *(["cut_off"] if model.is_built_in else [])]
        if clash := [name for name in keep if name in own]:
            raise UsageError(
                f"--keep {clash[0]} would clash with the output's own {clash[0]!r}. Spell it {clash[0].upper()}."
            )

    def check_new(self, file: BinaryIO, name: str, table: tables.Table) -> None:
        """Check a table that is being planned."""
        if table.format == "jsonl":
            tables.require_keys(file, name, table, self._keep)
            tables.require_keys(file, name, table, filter(None, [self._file_column]), of_plain_values="text")
        self._check_names(name, table)

    def check(self, open_table: Callable[[], BinaryIO], name: str, table: tables.Table, file_types: list[str]) -> None:
        """Check a planned table against this run's model."""
        self._check_names(name, table)
        if self._may_name_fields:
            with open_table() as file:
                require_fields(tables.good_rows(file, name, table), self._text_columns, table.columns is not None)
        if self._llm:
            with open_table() as file:
                check_columns(self._llm, file, name, table, has_files=bool(self._file_column))
        elif self._model.is_built_in and "*.txt" not in file_types and not self._file_column and table.rows:
            with open_table() as file:
                rows = itertools.islice(tables.good_rows(file, name, table), 20)
                column = next(filter(None, (likely_column(row, file_types) for row in rows)), None)
            fix = f"Add --from {shlex.quote(column)}" if column else "Name the column that gives them with --from"
            may_be_clip = self._model.kind == "hf" and "*.png" in file_types and not column
            texts = "\nIf it is of CLIP's kind, -o column=NAME embeds the rows' texts." * may_be_clip
            raise UsageError(
                f"This model reads files, and --split gives it the rows of {name}.\n"
                f"{fix}, for the path, URL or bytes of each row's file.{texts}"
            )

    def _check_names(self, name: str, table: tables.Table) -> None:
        needs_columns = "--keep" if self._keep else "a pair" if may_be_several(self._text_columns) else ""
        if table.format == "lines" and table.rows and needs_columns:
            raise UsageError(
                f"{name} is read as plain lines, so it has no column for {needs_columns}.\n"
                "If it has columns, pass --delimiter; if it is not a table, leave it out with --exclude."
            )
        if table.columns is not None and table.rows:
            for column in (*self._keep, *filter(None, [self._file_column])):
                tables.find_column(table.columns, column)
            if self._text_columns is not None and not self._may_name_fields:
                find_columns(table.columns, self._text_columns)
