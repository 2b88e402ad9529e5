"""Correct the cells of an .xlsx sheet that calamine gives other than a person sees them, by a search of its XML.

A format such as 00000 or 000-00-0000 gives an id its leading zeros. Of a date before 1900, calamine keeps only the
time. And a library that writes a formula stores nothing, or 0, as its value, and asks for it to be computed.
"""

import contextlib
import datetime
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

Fixes = dict[tuple[int, int], Callable[[Any], Any]]
"""By row and column, the function that corrects a cell."""

_CELL = rb'<(?:\w+:)?c\b(?=[^>]* r="([A-Z]+)(\d+)")'
_FORMULA, _VALUE = rb"\s*<(?:\w+:)?f\b(?:[^>]*/>|[^<]*<[^>]*>)", rb"\s*<(?:\w+:)?v>"
_formulas_in = re.compile(_CELL + rb"([^>]*)>%b(?:%b([^<]*))?" % (_FORMULA, _VALUE)).findall
_BUILT_IN_DATES = dict.fromkeys(("14", "15", "16", "17", "22"), "d")


class NoValue(NamedTuple):
    """An error such as #N/A, or a formula that was never computed. Its row is not empty."""

    text: str


UNCOMPUTED = NoValue("=")


def find_fixes(data: bytes, sheet: str) -> Fixes:
    """Other kinds of workbook get none."""
    with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        book, links = (ElementTree.XML(archive.read(f"xl/{at}")) for at in ("workbook.xml", "_rels/workbook.xml.rels"))
        ids = {each.get("name"): each.attrib.values() for each in book.iterfind("{*}sheets/*")}
        target = {link.get("Id") in ids[sheet]: link.attrib["Target"] for link in links}[True]
        flags = {name for each in book for name, value in each.items() if value in ("1", "true")}
        with archive.open(target[1:] if target[0] == "/" else f"xl/{target}") as file:
            return _search(file, _formats(archive), flags)
    return {}


def _formats(archive: zipfile.ZipFile) -> dict[bytes, str]:
    """Return each style's number format, without its literal text and its colours."""
    styles = ElementTree.XML(archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else "<none/>")
    codes = {each.get("numFmtId", ""): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    shown = ((_BUILT_IN_DATES | codes).get(each.get("numFmtId", ""), "") for each in styles.iterfind("{*}cellXfs/*"))
    return {b"%d" % at: re.sub(r'"[^"]*"|\[.*?\]|\\.', "_", code.replace("\\-", "-")) for at, code in enumerate(shown)}


def _search(file: IO[bytes], formats: dict[bytes, str], flags: set[str]) -> Fixes:
    def styled(code: str, value: bytes) -> Callable[[bytes], list[Any]]:
        styles = b"|".join(style for style, found in formats.items() if re.fullmatch(code, found))
        pattern = _CELL + rb'[^>]* s="(%b)"[^>]*>(?:%b)?%b(%b)<' % (styles, _FORMULA, _VALUE, value)
        return re.compile(pattern).findall if styles else lambda block: []

    def add(letters: bytes, number: bytes, fix: Callable[[Any], Any]) -> None:
        column = sum((letter - 64) * 26**at for at, letter in enumerate(reversed(letters))) - 1
        fixes[int(number) - 1, column] = fix

    fixes, zeros = Fixes(), list[tuple[bytes, bytes]]()
    padded_in, early_in = styled("0(-?0)+", rb"[\d.]+"), styled("(?i).*[dy].*", rb"-[\d.]+")
    epoch = datetime.datetime(1904, 1, 1) if "date1904" in flags else datetime.datetime(1899, 12, 30)
    are_all_zero = is_unfinished = "fullCalcOnLoad" in flags
    for block in _whole_rows(file):
        for letters, number, style, _ in padded_in(block):
            add(letters, number, partial(_padded, formats[style]))
        for letters, number, _, days in early_in(block) if b"v>-" in block else ():
            add(letters, number, partial(_early_date, epoch, float(days)))
        for letters, number, attributes, value in _formulas_in(block) if b"f>" in block else ():
            if not value and (is_unfinished or b't="str"' not in attributes):  # or else its value is an empty text
                add(letters, number, lambda _: UNCOMPUTED)
            elif are_all_zero := are_all_zero and value == b"0":
                zeros.append((letters, number))
    for letters, number in zeros if are_all_zero else ():
        add(letters, number, lambda _: UNCOMPUTED)
    return fixes


def _whole_rows(file: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while block := file.read(4 << 20):
        rows, _, rest = (rest + block).rpartition(b"row>")
        yield rows


def _padded(code: str, cell: Any) -> Any:
    if type(cell) is not int:
        return cell
    digits = str(cell).zfill(count := code.count("0"))
    return code.replace("0", "{}").format(digits[: 1 - count], *digits[1 - count :])


def _early_date(epoch: datetime.datetime, days: float, cell: Any) -> Any:
    if type(cell) is not datetime.time:
        return cell
    if days < -epoch.toordinal() + 1:
        return days
    moment = epoch + datetime.timedelta(milliseconds=round(days * 86_400_000))
    return moment.date() if days.is_integer() else moment
