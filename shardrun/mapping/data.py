"""The caller's list or table, whichever library it is from."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any

from shardrun.errors import UsageError
from shardrun.formats.column_types import arrow
from shardrun.formats.encode import is_a
from shardrun.inputs.tables.columns import unique_names

Column = Any
"""An Arrow array, or a list for cells that are Python's objects."""


class Data:
    def __init__(self, data: Any) -> None:
        self.index = data.index if is_a(data, "pandas", "DataFrame") or is_a(data, "pandas", "Series") else None
        self.columns: dict[str, Callable[[], Column]] = {}
        """A table's. Each is converted only when it is asked for."""
        self.values: list[Any] = []
        """A list's."""
        if is_a(data, "datasets", "Dataset"):
            data = data.with_format("arrow")[:]
        if is_a(data, "pandas", "DataFrame"):
            self._take_table(data, data.columns, lambda at: _from_pandas(data.iloc[:, at]))
        elif is_a(data, "polars", "DataFrame"):
            self._take_table(data, data.columns, lambda at: _from_polars(data.to_series(at)))
        elif is_a(data, "pyarrow", "Table") or is_a(data, "pyarrow", "RecordBatch"):
            self._take_table(data, data.column_names, data.column)
        elif isinstance(data, str | bytes | os.PathLike):
            raise UsageError("shardrun.map takes a list or a table. For a folder or a file, use shardrun.run.")
        elif isinstance(data, Mapping | Set) or not isinstance(data, Iterable):
            tables = "pandas, Polars, Arrow or datasets"
            raise UsageError(f"shardrun.map takes a list, or a table of {tables}, and not a {type(data).__name__}.")
        else:
            self.values = as_list(data)
            self.size = len(self.values)

    def _take_table(self, table: Any, labels: Iterable[object], column: Callable[[int], Column]) -> None:
        names, self.size = unique_names(list(map(str, labels)), "The table", "column_{}"), len(table)
        self.columns = {name: partial(column, at) for at, name in enumerate(names)}
        if self.size and not names:
            raise UsageError("The table has no columns.")

    def names(self) -> list[str]:
        """Return the names of a table's columns, or the keys of a list of dicts. Any other list has none."""
        if self.columns or not all(isinstance(each, Mapping) or each is None for each in self.values):
            return list(self.columns)
        return list(map(str, dict.fromkeys(key for each in self.values for key in each or ())))

    def holds_files(self) -> bool:
        """Whether it is a list of paths, bytes or images. A text may be a path too, but only the caller knows."""
        kinds = {type(each): each for each in self.values}.values()
        return any(isinstance(each, bytes | os.PathLike) or is_a(each, "PIL.Image", "Image") for each in kinds)


def as_list(cells: Any) -> list[Any]:
    """Return a column's cells, with None for each that is missing."""
    if is_a(cells, "pandas", "Series") or is_a(cells, "pandas", "Index"):
        return [None if is_missing else cell for cell, is_missing in zip(cells, cells.isna().tolist(), strict=True)]
    values = cells.to_pylist() if hasattr(cells, "to_pylist") else cells.tolist() if hasattr(cells, "tolist") else cells
    return [None if isinstance(each, float) and each != each else each for each in values]


def _from_pandas(column: Any) -> Column:
    """Arrow would give a column of objects one type, and turn 1 into 1.0 or add keys to a dict."""
    pa, pandas = arrow(), sys.modules["pandas"]
    if isinstance(column.dtype, pandas.PeriodDtype | pandas.IntervalDtype):  # Parquet would hold their inner numbers
        column = column.astype("string")
    if column.dtype != object or pandas.api.types.infer_dtype(column) == "string":
        with contextlib.suppress(pa.ArrowException, ValueError, TypeError):
            return pa.array(column, from_pandas=True)
    return as_list(column)


def _from_polars(column: Any) -> Column:
    return as_list(column) if str(column.dtype) == "Object" else column.to_arrow()
