"""Decode text files. chardet picks the encoding, decoding is strict, and a guess that is not Unicode gets a notice."""

import codecs
import os
import re
from pathlib import Path

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode.mixed_text import decode_unmixed, is_utf8
from shardrun.inputs.items import DecodedItem, HeldItem
from shardrun.item import Item
from shardrun.util.logs import log

WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
"""The names that chardet returns for a file with a byte-order mark."""

_UNICODE = (*WITH_BOM, "ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_COMMON_PAGES = ("cp1252", "cp1251", "cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949")
_OTHER_PAGES = ("cp874", "cp1250", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258")
CODE_PAGES = (*_COMMON_PAGES, *_OTHER_PAGES)
_NON_ASCII = re.compile(rb"[\x80-\xff]")
_SAVE = "save it as UTF-8 text"


def read_text(source: Item | str | os.PathLike[str], *, encoding: str | None = None) -> str:
    """Return the text of an item or a path: of a file in any common encoding, a PDF's page, or a chunk.

    Line ends become LF. Raises `ItemError` if it is not text, and for a page that has none.
    """
    item = source if isinstance(source, Item) else Item(source)
    if isinstance(item, DecodedItem):
        return item.text()
    data = item.read_bytes()
    served = item.charset if isinstance(item, HeldItem) else None
    # Servers put their default charset on UTF-8 and on binary files too.
    if served and not served.startswith(("utf-16", "utf-32")) and (b"\0" in data or is_utf8(data, served)):
        served = None
    return decode_text(data, item.name, encoding or served, "pass -o encoding=NAME")


def decode_text(data: bytes, name: str, encoding: str | None = None, fix: str = _SAVE) -> str:
    """Return a whole file's text, with LF line ends and no byte-order mark. `name` and `fix` are for messages."""
    codec = detect_encoding(data, name, encoding, fix, whole=True)
    if not encoding and codec in CODE_PAGES and any(is_utf8(line, codec) for line in data.splitlines()):
        codec = "utf-8"  # strict decoding then names the first line that is not
    try:
        text = decode_unmixed(data, codec)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise ItemError(f"{name} is not valid {codec} on line {line}: {error.reason}. Fix it, or {fix}.") from None
    if not encoding:
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise ItemError(f"{name} is not text, or mixes encodings: line {line} has a NUL byte. Fix it, or {fix}.")
        warn_of_guess(codec, name, fix)
    # Files joined with `cat` have a byte-order mark at the start of each part.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")


def detect_encoding(data: bytes, name: str, stated: str | None = None, fix: str = _SAVE, *, whole: bool = False) -> str:
    """Return the codec of a byte-order mark, else the `stated` one, else chardet's guess. Raise if it is not text.

    Unless `data` is the `whole` file, it may end inside a character.
    """
    import chardet

    # chardet scores only 16 kB, so skip a long ASCII start, in whole UTF-32 units.
    first = None if data.isascii() else _NON_ASCII.search(data)
    sample = data[max(0, first.start() - 256) // 4 * 4 if first else 0 :]
    found = chardet.detect(
        sample.replace(b"\x1b[", b"  ").replace(b"\x1a", b" "),  # it takes ANSI colours and Ctrl-Z for binary data
        max_bytes=max(4, len(sample) - (not whole)),  # stopping short tells it that the end is cut off
        include_encodings=(*_UNICODE, "iso2022_jp_2", *_COMMON_PAGES),
        compat_names=False,
    )
    guess = found["encoding"]
    if stated and guess not in WITH_BOM:
        return stated
    if guess is None:
        raise ItemError(f"{name} is not plain text: it looks like {found['mime_type']}. If it holds text, {fix}.")
    if guess.startswith(("utf-", "iso2022")):
        return guess
    if not first or is_utf8(sample, guess, damaged=True):  # every 8-bit guess reads ASCII alike
        return "utf-8"
    best = best_code_page(sample, guess, lead=0.01)
    return best if best in _OTHER_PAGES else guess


def best_code_page(data: bytes, likely: str, lead: float) -> str:
    """Return the `likely` code page, unless chardet's confidence in another one is higher by well over `lead`."""
    import chardet

    # ASCII words blur the difference: Polish names among English text would be Windows-1252.
    words = b" ".join(word for word in dict.fromkeys(re.split(rb"[\s,;]", data[:200_000])) if not word.isascii())
    if not words:
        return likely
    lead += 0.1 / len(set(_NON_ASCII.findall(words)))  # on a letter or two, "José García" is Windows-1250
    ranking = chardet.detect_all(words, ignore_threshold=True, include_encodings=CODE_PAGES, compat_names=False)
    scores = {found["encoding"]: found["confidence"] for found in ranking if found["encoding"]}
    return max([likely, *scores], key=lambda page: scores.get(page, 0) + lead * (page == likely))


def warn_of_guess(encoding: str, name: str, fix: str) -> None:
    """Log a notice unless the file is UTF-8 or has a byte-order mark. NUL-padded text can pass for UTF-16."""
    if encoding not in ("utf-8", *WITH_BOM):
        # The encoding is part of the template, since a worker logs each template once.
        message = f"%s is read as {encoding}, which is a guess. If that is wrong, {fix}."
        log.warning(message, name, extra={"once": message + name})


def lookup_encoding(stated: str, option: str) -> str:
    """Return Python's name for the encoding that the user gave with `option`."""
    try:
        "a".encode(stated).decode(stated, "replace")
    except (LookupError, UnicodeError):
        raise UsageError(f"{option} {stated!r} is not a text encoding. Try utf-8, cp1252, cp1251 or cp932.") from None
    return codecs.lookup(stated).name


def read_user_bytes(path: Path, what: str) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None


def decode_user_file(data: bytes, name: str) -> str:
    """Decode a file that a setting names. An error in it is a `UsageError`, which stops the run."""
    try:
        return decode_text(data, name)
    except ItemError as error:
        raise UsageError(str(error)) from None
