"""The plan of a table: its format and dialect, and where its pieces are."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

Format = Literal["csv", "jsonl", "lines", "parquet", "arrow", "workbook"]


@dataclass(frozen=True)
class TableOptions:
    """Options that override detection."""

    delimiter: str | None = None
    encoding: str | None = None
    header: int | None = None
    """The header's line number, from 1, or 0 for no header."""
    sheet: str | None = None


@dataclass(frozen=True)
class Dialect:
    """How a text file is written."""

    encoding: str = "utf-8"
    delimiter: str = ""
    """Empty if a row is a whole line."""
    quotes: bool = False
    """Whether a double quote can enclose a field."""
    spaced: bool = False
    """Whether a space follows each delimiter."""
    padding: int = 0
    """How many empty fields may follow the last column."""


class RowRange(NamedTuple):
    number: int
    first_row: int
    rows: int
    offset: int = 0
    """Where a piece of text starts. Like `size`, it counts bytes after decompression.

    In an Arrow file, it is the place of a batch at or before the piece.
    """
    size: int = 0
    line: int = 0
    """The number of that line, or of that row in a sheet. In an Arrow file, it is that batch's first row."""
    checksum: int | None = None
    """The CRC-32 of its rows, if the plan has it."""

    @property
    def end(self) -> int:
        return self.offset + self.size


class Batch(NamedTuple):
    first_row: int
    data: Any

    @property
    def end(self) -> int:
        return self.first_row + len(self.data)


class AddedColumn(NamedTuple):
    """A column that a Parquet or Arrow file gets from its dataset. It has one value for all the file's rows."""

    type: Any
    value: int | str | None


@dataclass(frozen=True)
class Table:
    format: Format
    columns: list[str] | None
    rows: int
    pieces: list[RowRange]
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    token: str = dataclasses.field(default="", compare=False)
    """The key of the reader's cache: a unique id of this plan, or the digest of a workbook."""
    added: dict[str, int | str | None] | None = None
    """The value of each `AddedColumn`. None for text, and for Parquet that is read without its dataset."""
    kept_types: str = ""
    """The types of the `--keep` columns, as `encode_types` gives them."""
    sheet: str = ""

    @property
    def is_text(self) -> bool:
        return self.format in ("csv", "jsonl", "lines")

    @property
    def can_grow(self) -> bool:
        """Whether rows can be appended to the file, and leave the bytes before them as they are."""
        return self.is_text and bool(self.pieces)

    def only(self, index: int) -> Self:
        """Return the plan with just that piece in it, for the worker that reads it."""
        return dataclasses.replace(self, pieces=[self.pieces[index]])

    def to_record(self) -> dict[str, Any]:
        record = {**vars(self), "pieces": list(map(list, self.pieces)), "dialect": dataclasses.asdict(self.dialect)}
        if self.added is None:
            del record["added"], record["kept_types"]
        if not self.sheet:
            del record["sheet"]
        return record

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        pieces = [RowRange(*piece) for piece in record["pieces"]]
        known = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record}
        return dataclasses.replace(cls(**known), pieces=pieces, dialect=Dialect(**record["dialect"]))
