"""Check a prompt against a table's columns, before any engine starts."""

from collections.abc import Collection
from typing import BinaryIO

from shardrun.errors import ItemError, UsageError
from shardrun.inputs import tables
from shardrun.inputs.tables.columns import require_fields
from shardrun.models.llm.options import LlmOptions
from shardrun.models.llm.requests import OWN_REQUESTS


def check_columns(options: LlmOptions, file: BinaryIO, name: str, table: tables.Table, has_files: bool = False) -> None:
    if not table.rows:
        return
    for column in (each for each in options.names if not (has_files and each == "text")):
        try:
            if "." in column:
                require_fields(tables.good_rows(file, name, table), column, table.columns is not None)
            elif table.format == "jsonl":
                tables.require_keys(file, name, table, [column], of_plain_values="text")
            else:
                tables.find_column(table.columns or ["text"], column)
        except ItemError as error:
            fix = f"The prompt has {{{column}}}. For the braces themselves, write {{{{{column}}}}}."
            raise UsageError(f"{name}: {error}\n{fix}") from None
    first = next(tables.good_rows(file, name, table), None) if table.format == "jsonl" else None
    columns = list(first) if isinstance(first, dict) else table.columns or []
    options.refuse_typos(columns or ["text"])
    if options.prompt:
        is_named: Collection[str] = options.names or options.prompt.also_named(columns)
    else:
        is_named = {"custom_id", "body"}.intersection(columns) if table.format == "jsonl" else ()
        if "custom_id" in is_named and (options.choices or options.n > 1):
            raise UsageError(f"{name}: {OWN_REQUESTS}")
    if len(columns) > 1 and not (is_named or has_files):
        listed = ", ".join(f"{{{column}}}" for column in columns[:40])
        raise UsageError(f"Say in -o prompt which columns of {name} the model is to see.\nIt has {listed}.")
