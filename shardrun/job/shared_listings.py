"""In a crowd, one runner lists IN or OUT for all who ask. Were each to list, the cost would be runners times items."""

import base64
import json
import threading
import zlib
from collections.abc import Iterator
from typing import Any

from shardrun.inputs.root import InputRoot
from shardrun.inputs.scan import Group, Scan
from shardrun.job.content.checks import Checks
from shardrun.job.protocol import layout
from shardrun.job.protocol.session import Session
from shardrun.storage import join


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
    yield from scan if was_hindered else (Group(*each) for each in groups)
