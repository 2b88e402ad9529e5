"""`shardrun.map`: a list or a table in, a result for each row out. The rest is imported only when it is called."""

from typing import Any, Literal

from shardrun.api import Location

Errors = Literal["raise", "null"]


def map(data: Any, *, out: Location | None = None, flat: bool = False, errors: Errors = "raise", **options: Any) -> Any:
    """Run a model over a list, or a table of pandas, Polars, Arrow or `datasets`, and return each row's result.

    The keywords are those of `run`. With `flat`, it returns a pandas DataFrame with a row for each, its best prediction
    as columns, and a pandas input's index. Failed rows raise `ItemError`, or with `errors="null"` give None, and the
    next call tries them again. Rows that `sample` or `limit` leaves out give None. Any other stop raises, as does a
    model that fails on every row. Results are kept in `out`, or else in ./.shardrun-cache, so none is computed twice.
    """
    from shardrun.mapping.call import map_rows

    return map_rows(data, out, flat, errors, options)
