"""Find a table's encoding. chardet is shown chosen rows, since the first accent may follow a gigabyte of ASCII."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode.mixed_text import is_utf8
from shardrun.inputs.decode.text import WITH_BOM, detect_encoding, lookup_encoding, warn_of_guess

OVERRIDE = "pass --encoding NAME"
SAMPLE_BYTES = 16 << 10  # as much as chardet scores
_PUNCTUATION = '\r\n\t ",;|'


def from_head(head: bytes, name: str, stated: str | None) -> tuple[str | None, int]:
    """Return the encoding, or None if only the rows can tell, and the size of the byte-order mark."""
    stated = stated and lookup_encoding(stated, "--encoding").removesuffix("-sig")
    found = ""
    with suppress(ItemError):  # rows may be padded with NULs, so `from_rows` decides what is binary
        found = detect_encoding(head[:4096], name)
    is_wide = found.startswith(("utf-16", "utf-32"))
    if found in WITH_BOM:  # pieces after the first have no mark, so the plan must name the byte order
        encoding = found + ("-le" if head[0] == 0xFF else "-be") if is_wide else "utf-8"
        return encoding, len("\ufeff".encode(encoding))
    if is_wide and found.startswith(stated or ""):
        if not stated:
            warn_of_guess(found, name, OVERRIDE)
        return found, 0
    if stated in WITH_BOM or (stated and stated.startswith(("utf-16", "utf-32")) and head and b"\0" not in head):
        raise UsageError(f"{name} is not in {stated}.\nLeave --encoding out, or name the byte order, as in utf-16-le.")
    codec = stated or found or "utf-8"
    # Rows are found without decoding, which rules out encodings with shift states, and EBCDIC.
    is_ebcdic = not codec.startswith("utf-") and _PUNCTUATION.encode(codec) != _PUNCTUATION.encode()
    if is_ebcdic or codec.startswith(("iso2022", "utf-7", "hz")):
        raise UsageError(f"{name} cannot be split in {codec}.\nConvert it to UTF-8 first, with iconv.")
    return stated, 0


def from_rows(rows: Iterable[bytes], name: str) -> str:
    """Guess the encoding from the first rows that are not ASCII. The very first row serves to tell a binary file."""
    rows = iter(rows)
    sample, size = [next(rows, b"")], 0
    for row in filterfalse(bytes.isascii, rows):
        sample.append(b"," + row.translate(None, b"\0\r\n"))  # before a line end, the é of café passes for Cyrillic
        if (size := size + len(sample[-1])) > SAMPLE_BYTES:
            break
    guess = detect_encoding(b"".join(sample), name, fix=f"export it as UTF-8 text or {OVERRIDE}", whole=True)
    others = [row for row in sample if guess == "utf-8" or not is_utf8(row, guess)]
    return guess if others == sample else from_rows(others, name)  # rows in UTF-8 mislead the guess for the others
