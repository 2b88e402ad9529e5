"""Refuse a binary table that shardrun does not read, by its own name and with the way to convert it."""

import re
from typing import BinaryIO, NamedTuple

from shardrun.errors import UsageError
from shardrun.inputs.tables import streams

_EXPORT = "Export its table as Parquet or CSV."


class _Other(NamedTuple):
    name: str
    suffixes: str
    signature: bytes = rb"(?!)"
    fix: str = _EXPORT


def _with(reading: str) -> str:
    return f"Convert it to Parquet, as with pandas.{reading}.to_parquet(…)."


_OTHERS = (
    _Other("an SQLite database", "sqlite sqlite3", rb"SQLite format 3\0", _with("read_sql(…)")),
    _Other("a DuckDB database", "duckdb", rb".{8}DUCK.\0", "Export a table with: COPY name TO 'name.parquet'"),
    _Other("an Access database", "mdb accdb"),
    _Other("a dBase file", "dbf"),
    _Other("a Stata file", "dta", rb"<stata_dta>", _with("read_stata(…)")),
    _Other("an SPSS file", "sav zsav", rb"\$FL[23]@", _with("read_spss(…)")),
    _Other("a SAS file", "sas7bdat xpt", rb"HEADER RECORD\*{7}LIB", _with("read_sas(…)")),
    _Other("an R data file", "rds rda rdata fst", rb"X\n\0\0\0|RD[XA][23]\n", "Save it with arrow::write_parquet."),
    _Other("a Python pickle", "pkl pickle", rb"\x80[\x02-\x05]", _with("read_pickle(…)")),
    _Other("a MATLAB file", "mat", rb"MATLAB \d\.\d MAT-file"),
    _Other("an HDF5 file", "h5 hdf5 hdf h5ad", rb"\x89HDF", _with("read_hdf(…)")),
    _Other("a NumPy file", "npy npz", rb"\x93NUMPY"),
    _Other("an ORC file", "orc", rb"ORC[\0-\x08]", _with("read_orc(…)")),
    _Other("an Avro file", "avro", rb"Obj\x01"),
    _Other("a Feather file of version 1", "", rb"FEA1\0", _with("read_feather(…)")),
    _Other("an Apple Numbers document", "numbers", fix="Export it as an Excel workbook."),
)
_PACKED = _Other("a compressed Parquet file, Arrow file or workbook", "", rb"PAR1\x15|ARROW1|PK\x03\x04", "Unpack it.")


def refusal_by_name(name: str) -> str:
    suffix = name.lower().rpartition(".")[2] if "." in name else ""
    return next((_refusal(name, other) for other in _OTHERS if suffix in other.suffixes.split()), "")


def refuse_other_format(file: BinaryIO, name: str) -> None:
    """A name alone does not decide, since a `.dta` or a `.mat` may be text."""
    with streams.reporting_damage(name):
        head, is_packed = b"".join(streams.blocks(file, 0, 24)), streams.compression(file) is not None
    for other in (*_OTHERS, *[_PACKED] * is_packed):
        if re.match(other.signature, head, re.DOTALL):
            raise UsageError(_refusal(name, other))
    if b"\0" in head and (refusal := refusal_by_name(name)):
        raise UsageError(refusal)


def _refusal(name: str, other: _Other) -> str:
    return f"{name} is {other.name}, which shardrun does not read. {other.fix}"
