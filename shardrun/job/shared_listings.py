"""In a crowd, one runner lists IN or OUT for all who ask. Were each to list, the cost would be runners times items."""

import base64
import contextlib
import json
import threading
import zlib
from collections.abc import Iterator
from typing import Any

from shardrun.errors import UsageError
from shardrun.inputs.root import InputRoot
from shardrun.inputs.scan import Group, Scan
from shardrun.job.content.checks import Checks
from shardrun.job.protocol import layout
from shardrun.job.protocol.session import Session
from shardrun.storage import join

_EMPTY = b"{}"


def pack(listing: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(listing).encode())).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def turns(session: Session, stopped: threading.Event, folder: str, about: object) -> Checks:
    """Runners that ask the same question take turns to answer it, as they do with checks."""
    return Checks(session, stopped, join(folder, layout.digest(repr((session.beat.filter, about)))))


def shared_scan(
    scan: Scan, root: InputRoot, session: Session, stopped: threading.Event, about: object
) -> Iterator[Group]:
    """Yield what a scan found that began after this call."""

    def make() -> str:
        groups = list(scan)
        root.require_present()
        return pack([groups, scan.excluded, bool(scan.unreadable)])

    # A folder's time tells a machine's own copy of IN, or an empty mount point, from the one that others see.
    top = root.storage.info("")
    found = turns(session, stopped, layout.SCANS, (about, top and top.changed)).share("", make)
    groups, scan.excluded, was_hindered = unpack(found)
    is_sound = not was_hindered and all(layout.is_inside(folder) and are_names(names) for folder, names, _ in groups)
    yield from (Group(*each) for each in groups) if is_sound else scan


def are_names(names: list[str]) -> bool:
    """Whether these, read from OUT, can lead nowhere but to the entries of one folder."""
    return "/" not in "".join(names) and ".." not in names


def empty_scans(session: Session) -> None:
    """Free their space. Each folder's last number stays taken, or a scan that began earlier could pass for a later."""
    storage = session.storage
    for folder in (join(layout.SCANS, name) for name in storage.list(layout.SCANS).folders):
        keys = [join(folder, name) for name in sorted(filter(str.isdecimal, storage.list(folder).files), key=int)]
        storage.map(storage.remove_if_allowed, keys[:-1])
        if keys and (info := storage.info(keys[-1])) and info.size > len(_EMPTY):
            with contextlib.suppress(UsageError):  # it may be another user's
                storage.put(layout.record_draft(session.id), keys[-1], _EMPTY, replace=True)
