"""Read the text that a reader sees on a PDF's page. The caller holds PDFium's lock, and closes the page afterwards."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, compress, groupby, repeat
from typing import Any

import numpy as np
from pypdfium2 import PdfMatrix, raw

from shardrun.errors import ItemError

_Box = tuple[float, float, float, float]
_FAR, _UNSEEN, _UNKNOWN = 1e5, "\0", "\ufffd"
_MOST_ICONS = 30
_RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]{2,}")
_EAST_ASIAN = re.compile("[\u3040-\u9fff]")


def _quick(function: Any, result: Any = ctypes.c_int) -> Any:
    """Return a PDFium function that keeps the GIL. Otherwise each character could wait 5 ms for a busy thread."""
    return ctypes.PYFUNCTYPE(result, *function.argtypes)(ctypes.cast(function, ctypes.c_void_p).value or 0)


_code, _is_unmapped = _quick(raw.FPDFText_GetUnicode), _quick(raw.FPDFText_HasUnicodeMapError)
_matrix, _size = _quick(raw.FPDFText_GetMatrix), _quick(raw.FPDFText_GetFontSize, ctypes.c_double)
_loose_box, _tight_box = _quick(raw.FPDFText_GetLooseCharBox), _quick(raw.FPDFText_GetCharBox)
_owner = _quick(raw.FPDFText_GetTextObject, ctypes.c_void_p)
_object, _transform = _quick(raw.FPDFPage_GetObject, raw.FPDF_PAGEOBJECT), _quick(raw.FPDFPageObj_Transform)


def page_text(page: Any, name: str) -> str:
    """Return a page's text. Its rotation and crop box are changed meanwhile."""
    fields, seen, rotation = list(_fields(page)), page.get_bbox(), page.get_rotation()
    if not raw.FPDFPage_CountObjects(page):  # fields count as the whole text only on a blank page, never on a scan
        return _tidied("\n".join(text for _, text in fields), name)
    try:
        page.set_rotation(0)
        # PDFium takes a sparse table for vertical writing, and joins its rows. On a tiny page it never does.
        page.set_cropbox(*seen[:2], seen[0] + 2, seen[1] + 2)
        if _EAST_ASIAN.search((sheet := page.get_textpage()).get_text_range()):  # this may really be vertical
            sheet.close()
            page.set_cropbox(*seen)
            sheet = page.get_textpage()
        return _tidied(_read(page, sheet, seen, fields), name)
    finally:
        page.set_rotation(rotation)
        page.set_cropbox(*seen)


def _read(page: Any, sheet: Any, seen: _Box, fields: list[tuple[_Box, str]]) -> str:
    """Return a page's text with its fields. PDFium jumbles text that is not upright, so such content is turned."""
    runs, turned = [], 0
    with closing(sheet):
        owners = _each(_owner, sheet)
        places = {owner: at for at, owner in enumerate(owners) if owner}
        directions = {owner: _direction(sheet, at) for owner, at in places.items()}
        if set(directions.values()) == {0}:
            return "".join(_with_fields(_characters(sheet, seen), sheet, fields))
    for direction, _ in Counter(directions[owner] for owner in owners if owner).most_common():
        turn, step = PdfMatrix().rotate(direction), PdfMatrix().rotate(direction - turned).get()
        for at in range(raw.FPDFPage_CountObjects(page)):
            _transform(_object(page, at), *step)
        with closing(page.get_textpage()) as sheet:
            owners = list(accumulate(_each(_owner, sheet), lambda last, owner: owner if owner in places else last))
            is_upright = [directions.get(owner, direction) == direction for owner in owners]
            own = [each if is_upright[at] else "" for at, each in enumerate(_characters(sheet, turn.on_rect(*seen)))]
            own = _with_fields(own, sheet, [(turn.on_rect(*box), text) for box, text in fields])
        for _, (first, *rest) in groupby(range(len(own)), is_upright.__getitem__):
            runs.append((places.get(owners[first], 0), "".join(own[at] for at in (first, *rest)).strip()))
        fields, turned = [], direction
    return "\n".join(text for _, text in sorted(runs) if text)


def _each(function: Any, sheet: Any) -> list[Any]:
    return list(map(function, repeat(sheet.raw), range(sheet.count_chars())))


def _direction(sheet: Any, at: int) -> int:
    """Return how far a character is turned anticlockwise, to the nearest 90 degrees."""
    _matrix(sheet, at, matrix := raw.FS_MATRIX())
    size = _size(sheet, at)  # a negative size turns it too
    return round(math.atan2(matrix.b * size, matrix.a * size) / math.pi * 2) % 4 * 90


def _characters(sheet: Any, seen: _Box) -> list[str]:
    """Return a string for each character, with marks for those that are unknown or lie outside `seen`."""
    characters = [chr(code % 0x110000) if code else "" for code in _each(_code, sheet)]
    # Where a font has no map to Unicode, PDFium gives its codes. In old files they are ASCII, and read like text.
    unmapped = list(compress(range(len(characters)), _each(_is_unmapped, sheet)))
    codes = "".join(characters[at] for at in unmapped)
    are_text = codes.count(" ") > len(codes) / 12 or len(re.findall("[a-z0-9.,]", codes)) > len(codes) * 0.6
    for at in unmapped:
        characters[at] = characters[at] if are_text and characters[at].isprintable() else _UNKNOWN
    if "\xad" in characters or sheet.get_text_bounded(*seen) != sheet.get_text_bounded(-_FAR, -_FAR, _FAR, _FAR):
        for at, box in enumerate(_each(_place, sheet)):
            if characters[at].strip() and not _touch(box, seen):
                characters[at] = _UNSEEN
            elif characters[at] == "\xad":  # many fonts call their plain hyphen a soft one
                characters[at] = "-" if box[2] > box[0] else ""
    # PDFium leaves a word backwards where each of its glyphs has /ActualText, as in Arabic from a browser.
    for word in _RIGHT_TO_LEFT.finditer("".join(each or _UNSEEN for each in characters)):
        places = range(*word.span())
        if _place(sheet, places[0])[0] < _place(sheet, places[-1])[0]:
            in_order = sorted(places, key=lambda at: -_place(sheet, at)[0])
            characters[word.start() : word.end()] = [characters[at] for at in in_order]
    return characters


def _place(sheet: Any, at: int) -> _Box:
    _loose_box(sheet, at, box := raw.FS_RECTF())
    _tight_box(sheet, at, *(edges := [ctypes.c_double() for _ in range(4)]))
    if [edge.value for edge in edges] == [box.left, box.right, box.bottom, box.top]:
        _matrix(sheet, at, matrix := raw.FS_MATRIX())  # PDFium misplaces such boxes, as those of /ActualText
        return matrix.e, matrix.f, matrix.e, matrix.f
    return box.left, box.bottom, box.right, box.top


def _touch(one: _Box, other: _Box) -> bool:
    return one[0] <= other[2] and other[0] <= one[2] and one[1] <= other[3] and other[1] <= one[3]


def _with_fields(characters: list[str], sheet: Any, fields: list[tuple[_Box, str]]) -> list[str]:
    """Put each field's text beside the nearest character of its row, or else on a line beside the nearest line."""
    if not fields:
        return characters
    boxes = np.array(_each(_place, sheet))
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2 + [_FAR * (each.strip() in ("", _UNSEEN)) for each in characters]
    x += np.arange(len(x)) / _FAR  # characters that share a place keep their order
    before, after = [""] * len(characters), [""] * len(characters)
    for (left, bottom, _, top), text in sorted(fields, key=lambda field: (-round(field[0][3] / 6), field[0][0])):
        is_in_row = (bottom <= y) & (y <= top)
        at = int(np.argmin(abs(x - left) + abs(y - top) + _FAR / 2 * ~is_in_row))
        is_after, gap, passed = (x[at] < left, " ", r"[^\W_]") if is_in_row[at] else (y[at] > top, "\n", r"[^\r\n]")
        step = 1 if is_after else -1
        while 0 <= at + step < len(characters) and re.match(passed, characters[at + step]):
            at += step
        (after if is_after else before)[at] += gap + text if is_after else text + gap
    return list(map("".join, zip(before, characters, after, strict=True)))


def _fields(page: Any) -> Iterator[tuple[_Box, str]]:
    """Yield the place and the text of each form field and text box that is on show."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, at)
        text, flags = _shown(page.formenv, note).strip(), raw.FPDFAnnot_GetFlags(note)
        raw.FPDFAnnot_GetRect(note, rect := raw.FS_RECTF())
        raw.FPDFPage_CloseAnnot(note)
        box = PdfMatrix().on_rect(rect.left, rect.bottom, rect.right, rect.top)
        is_hidden = flags & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW) or rect.left == rect.right
        if text and not is_hidden and _touch(box, page.get_bbox()):
            yield box, text


def _shown(form: Any, note: Any) -> str:
    if (subtype := raw.FPDFAnnot_GetSubtype(note)) != raw.FPDF_ANNOT_WIDGET:
        return _string(raw.FPDFAnnot_GetStringValue, note, b"Contents") if subtype == raw.FPDF_ANNOT_FREETEXT else ""
    kind, labels = raw.FPDFAnnot_GetFormFieldType(form, note), []
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "[x]" if raw.FPDFAnnot_IsChecked(form, note) else "[ ]"
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, note))
        chosen = (at for at in options if raw.FPDFAnnot_IsOptionSelected(form, note, at))
        labels = [_string(raw.FPDFAnnot_GetOptionLabel, form, note, at) for at in chosen]
    elif raw.FPDFAnnot_GetFormFieldFlags(form, note) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    return ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, note)


def _string(function: Any, *arguments: Any) -> str:
    size = function(*arguments, None, 0)
    function(*arguments, buffer := (raw.FPDF_WCHAR * (size // 2))(), size)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")


def _tidied(text: str, name: str) -> str:
    text = re.sub(r"\s*\0[\s\0]*", "\n", text) if _UNSEEN in text else text
    text = re.sub("\r\n?", "\n", text).strip("\n").encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
    # Bullets and signs stand alone, so only unknown glyphs in a row count as lost words.
    lost = sum(map(len, re.findall("[\ufffd\ue000-\uf8ff]{3,}", text)))
    if lost > min(len(text) / 2, max(len(text) / 10, _MOST_ICONS)):
        raise ItemError(f"{name} has glyph numbers for text: its font names no letters. A model of images can read it.")

    def mend(split: re.Match[str]) -> str:
        before, tail = re.split(r"[\s\x02]", text[max(0, split.start() - 80) : split.start()])[-1], split[1]
        head, is_compound = re.split(r"\W", before)[-1], re.search(r"[@-]|://|www\.", before + split[2])
        is_one_word = len(head) > 1 and tail[:1].islower() and not is_compound and f"{head}-{tail}" not in text
        return "" if is_one_word else "-\n"

    return re.sub(r"\x02(?=(\w*)(\S{0,80}))", mend, text)  # that is PDFium's mark for a hyphen that ends a line
