"""The limit on how deeply a result is nested. Without one, the code that reads results would run out of stack."""

import json
from array import array
from itertools import accumulate
from typing import Any

from shardrun.errors import ItemError

MOST_LEVELS = 200
TOO_DEEP = f"The result is nested more than {MOST_LEVELS} levels deep, or contains itself."
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def check_depth(data: bytes, around: int = 0) -> bytes:
    """Return this JSON, or raise `ItemError` if it is too deep. `around` is how many of its levels hold the result."""
    if len(data) > MOST_LEVELS and data.count(b"[") + data.count(b"{") > MOST_LEVELS:
        marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
        outside_strings = b"".join(marks.split(b'"')[::2])
        if max(accumulate(array("b", outside_strings), initial=0)) > MOST_LEVELS + around:
            raise ItemError(TOO_DEEP)
    return data


def from_json(data: bytes, around: int = 0) -> Any:
    return json.loads(check_depth(data, around))
