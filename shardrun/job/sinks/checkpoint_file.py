"""A checkpoint: finished lines of an unfinished piece, as JSON Lines. Values come back exactly as they went in.

{"plan": "…", "done": 2, "failed": 1, "errors": […]}              the header
{"part": 0, "line": {"row": 0, "result": "cat"}}                  a line of the piece, and its place there
{"part": 1, "line": {"row": 1, "result": null}, "arrays": […]}    NumPy's values stand beside the line, in base64
{"part": 4, "line": {…}, "key": "…", "file": […]}                 what the line was made from
{"part": 3, "line": {…}, "from": 5}                               this line was saved under another number before
{"part": 2}                                                       this part's error is to be tried again
"""

import base64
import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardrun.errors import ItemError
from shardrun.formats.depth import TOO_DEEP, check_depth, from_json
from shardrun.formats.encode import to_exact_json
from shardrun.formats.piece_file import Line, storable
from shardrun.inputs.version import ANY_SIZE, Version
from shardrun.job.content.keys import Basis


class SavedLine(NamedTuple):
    part: int
    line: Line | None
    version: Version | None = None
    """That of the file which the result was made from."""
    moved_from: int | None = None
    basis: Basis | None = None


def encode_line(
    part: int, line: Line, version: Version | None = None, basis: Basis | None = None, moved_from: int | None = None
) -> tuple[bytes, bytes | Line]:
    """Return the record, and a copy of the line: its text in JSON Lines if that is exact, or else `storable` values."""
    more = b"" if moved_from is None else b', "from": %d' % moved_from
    if basis:
        more += b', "key": "%b"' % basis.key.encode()
        more += b', "file": %b' % json.dumps(basis.file).encode() if basis.file else b""
    if version:
        size = None if version.size == ANY_SIZE else version.size
        more += b', "seen": %b' % json.dumps([size, version.modified]).encode()
    if not hasattr(line.get("result"), "dtype") and (text := to_exact_json(line)) is not None:
        return b'{"part": %d, "line": %b%b}\n' % (part, exact := check_depth(text.encode(), 1), more), exact
    try:
        line, arrays = storable(line), list[bytes]()
        rest = check_depth(json.dumps(_without_arrays(line, (), arrays)).encode(), 1)
    except RecursionError:
        raise ItemError(TOO_DEEP) from None
    return b'{"part": %d, "line": %b, "arrays": [%b]%b}\n' % (part, rest, b", ".join(arrays), more), line


def encode_retry(part: int) -> bytes:
    return b'{"part": %d}\n' % part


def decode_lines(records: bytes) -> Iterator[SavedLine]:
    """Yield the saved lines. A damaged one, as a power cut can leave, is left out, so its part is computed again."""
    for text in records.splitlines():
        try:
            record = from_json(text, 2)
            for array in record.get("arrays", ()):
                _put_back(record["line"], **array)
            version = _version(*record["seen"]) if "seen" in record else None
            basis = Basis(record["key"], tuple(record.get("file", ())) or None) if "key" in record else None
            yield SavedLine(record["part"], record.get("line"), version, record.get("from"), basis)
        except (ValueError, LookupError, TypeError, AttributeError, ItemError):
            continue


def _version(size: int | None, time: float) -> Version:
    return Version.before(time) if size is None else Version(size, time)


def _without_arrays(value: Any, at: tuple[str | int, ...], arrays: list[bytes]) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(member, (*at, key), arrays) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_arrays(member, (*at, index), arrays) for index, member in enumerate(value)]
    if not hasattr(value, "dtype"):
        return value
    # Not through `json`, which would spend most of its time looking for characters to escape in the data.
    arrays.append(b'{%b, "data": "%b"}' % (_head(at, value.dtype.str, value.shape), base64.b64encode(value.tobytes())))
    return None


@functools.lru_cache(256)
def _head(at: tuple[str | int, ...], dtype: str, shape: tuple[int, ...]) -> bytes:
    return json.dumps({"at": at, "dtype": dtype, "shape": shape}).encode()[1:-1]


def _put_back(holder: Any, at: list[str | int], dtype: str, shape: list[int], data: str) -> None:
    import numpy as np

    for key in at[:-1]:
        holder = holder[key]
    holder[at[-1]] = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)[()]
