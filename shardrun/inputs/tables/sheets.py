"""Parse a workbook's sheet with calamine, into rows of the values that a person sees in it."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from shardrun.errors import ItemError, missing_extra, suggest
from shardrun.inputs.tables.xlsx_fixes import UNCOMPUTED, NoValue, find_fixes
from shardrun.util.logs import log

_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_ERRORS = "%s has errors, such as %s. They are read as null."
_FORMULAS = "%s has formulas that were never computed, such as %s. They are null. Save it in Excel to compute them."


class Sheet:
    def __init__(self, data: bytes, file_name: str, wanted: str | None) -> None:
        """Take the `wanted` sheet, or else the only visible one that has data."""
        try:
            import python_calamine as calamine
        except ImportError:
            raise missing_extra("Reading a workbook", "tables") from None
        self._file_name, self._error_type = file_name, calamine.CellError
        try:
            self._sheet = self._choose(calamine, calamine.load_workbook(io.BytesIO(data)), wanted)
        except calamine.CalamineError as error:
            if isinstance(error, calamine.PasswordError) or _ENCRYPTED in data:
                raise ItemError(f"{file_name} is protected by a password.\nSave a copy without one.") from None
            raise ItemError(
                f"{file_name} is no workbook, or is damaged or cut off: {error}.\nCopy or download it again. If it is "
                "a zip archive, unpack it. If it is text, name it .csv."
            ) from None
        self.name: str = self._sheet.name
        self._fixes = find_fixes(data, self.name)
        self._examples: dict[str, str] = {}
        self._merged: dict[int, list[tuple[int, int]]] = {}
        """By their top row, the column and the bottom row of merged cells."""
        with contextlib.suppress(calamine.MergedCellsNotSupported):
            for (top, column), (bottom, _) in self._sheet.merged_cell_ranges:
                self._merged.setdefault(top, []).append((column, bottom))

    def _choose(self, calamine: Any, book: Any, wanted: str | None) -> Any:
        def load(name: str) -> Any:
            with contextlib.suppress(calamine.MergedCellsNotSupported):
                return book.get_sheet_by_name(name, load_merged_cells=True)
            return book.get_sheet_by_name(name, load_merged_cells=False)

        sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [each.name for each in sheets]
        listed = ", ".join(map(repr, names))
        if wanted is not None:
            alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
            if wanted not in names and len(alike) != 1:
                problem = f"{self._file_name} has no sheet {wanted!r}.{suggest(wanted, names)}"
                raise ItemError(f"{problem}\nIts sheets are: {listed}.")
            return load(wanted if wanted in names else alike[0])
        visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
        filled = [sheet for sheet in map(load, visible) if sheet.start]
        if len(filled) > 1:
            choices = ", ".join(repr(sheet.name) for sheet in filled)
            raise ItemError(f"{self._file_name} has several sheets with data: {choices}.\nPick one with --sheet NAME.")
        if not filled and (visible != names or not names):
            raise ItemError(f"{self._file_name} has no visible sheet with data.\nPick one with --sheet NAME: {listed}.")
        return filled[0] if filled else load(visible[0])

    def rows(self) -> Iterator[list[Any]]:
        """Yield every row from the first on, without the empty columns on the left. A blank row has no cells.

        A value that is merged over several rows belongs to each of them.
        """
        left, above = (self._sheet.start or (0, 0))[1], dict[int, tuple[int, Any]]()
        try:
            for at, found in enumerate(self._sheet.iter_rows(preserve_errors=True)):
                cells = [self._value(cell, at, column) for column, cell in enumerate(found, left)]
                for column, bottom in self._merged.get(at, ()):
                    if 0 <= column - left < len(cells):
                        above[column - left] = bottom, cells[column - left]
                is_blank = all(cell is None or (type(cell) is str and cell.isspace()) for cell in cells)
                for place, (bottom, value) in above.items():
                    if at <= bottom:
                        cells[place] = value
                yield [] if is_blank else cells
        except OverflowError as error:
            raise ItemError(f"{self._file_name} has a time that is too long: {error}.\nMake it a number.") from None

    def _value(self, cell: Any, row: int, column: int) -> Any:
        if type(cell) is float:
            cell = int(cell) if cell.is_integer() and abs(cell) <= 2**53 else cell
        elif type(cell) is self._error_type:
            cell = NoValue(cell.value)
        if fix := self._fixes.get((row, column)):
            cell = fix(cell)
        if type(cell) is NoValue:
            notice, what = (_FORMULAS, "") if cell is UNCOMPUTED else (_ERRORS, f"{cell.text} ")
            self._examples.setdefault(notice, f"{what}in {_letters(column)}{row + 1}")
        return None if cell == "" else cell

    def warn(self) -> None:
        """Say which cells have no value, once `rows` has ended."""
        for message, example in self._examples.items():
            log.warning(message, self._file_name, example, extra={"once": message + self._file_name})


def _letters(column: int) -> str:
    return (_letters(column // 26 - 1) if column >= 26 else "") + chr(65 + column % 26)
