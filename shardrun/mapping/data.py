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
        """Those of a table, or of a list of dicts. Each is converted only when it is asked for."""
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
            self.take_list(as_list(data))

    def take_list(self, values: list[Any]) -> None:
        self.values, self.size = values, len(values)
        if all(type(each) is dict or each is None for each in values):
            keys = dict.fromkeys(key for each in values for key in each or ())
            self.columns = {str(key): partial(_cells_under, key, values) for key in keys}

    def _take_table(self, table: Any, labels: Iterable[object], column: Callable[[int], Column]) -> None:
        names, self.size = unique_names(list(map(str, labels)), "The table", "column_{}"), len(table)
        self.columns = {name: partial(column, at) for at, name in enumerate(names)}
        if self.size and not names:
            raise UsageError("The table has no columns.")

    def holds_files(self) -> bool:
        """Whether it is a list of paths, bytes or images. A text may be a path too, but only the caller knows."""
        kinds = {type(each): each for each in self.values}.values()
        return any(isinstance(each, bytes | os.PathLike) or is_a(each, "PIL.Image", "Image") for each in kinds)


def as_list(cells: Any) -> list[Any]:
    return list(map(_plain, _unpacked(cells)))


def _unpacked(value: Any) -> Any:
    """Return another library's array or scalar as Python's."""
    if is_a(getattr(value, "dtype", None), "numpy", "dtype") and value.dtype.kind in "mM":
        value = value.astype(f"{value.dtype.kind}8[us]")  # nanoseconds would come as bare numbers
    return next((getattr(value, name)() for name in ("to_pylist", "tolist", "to_list") if hasattr(value, name)), value)


def _plain(cell: Any) -> Any:
    """Return a cell with lists for its arrays and tuples, and None for all that is missing."""
    if cell is None or type(cell) in (str, int):
        return cell
    if isinstance(cell, Mapping):
        return {key: _plain(member) for key, member in cell.items()}
    if isinstance(cell := cell if type(cell) is float else _unpacked(cell), list | tuple):
        return list(map(_plain, cell))
    is_missing = cell != cell if isinstance(cell, float) else type(cell).__name__ in ("NAType", "NaTType")
    return None if is_missing else cell


def _cells_under(key: Any, rows: list[Any]) -> Column:
    return [(row or {}).get(key) for row in rows]


def _from_pandas(column: Any) -> Column:
    """Arrow would give a column of objects one type, and turn 1 into 1.0 or add keys to a dict."""
    pa, pandas = arrow(), sys.modules["pandas"]
    if isinstance(getattr(column.dtype, "categories", column).dtype, pandas.PeriodDtype | pandas.IntervalDtype):
        column = column.map(str, na_action="ignore")  # Parquet would hold their inner numbers
    if column.dtype != object or {type(each).__name__ for each in column.dropna()} in ({"str"}, {"ndarray"}):
        with contextlib.suppress(pa.ArrowException, ValueError, TypeError):
            return pa.array(column, from_pandas=True)
    return as_list(column)


def _from_polars(column: Any) -> Column:
    return as_list(column) if str(column.dtype) == "Object" else column.to_arrow()
