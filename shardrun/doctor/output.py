"""Check that OUT's storage has the guarantees that the protocol needs, in a temporary folder."""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from shardrun.doctor.finding import Finding
from shardrun.errors import ShardrunError
from shardrun.job.protocol.manifest import Manifest
from shardrun.storage import RetryingStorage, mounts, open_output
from shardrun.storage.posix import PosixStorage
from shardrun.util import humanize

_RACERS, _RACES, _TIMINGS = 4, 20, 20
_CHECK_SECONDS = 2.0
"""No check is repeated after this long: some stores allow one write a second to a key."""
_SLOW = 0.05
_SKEW = 30.0
_MIN_BYTES, _MIN_INODES = 100_000_000, 1000
_ELSEWHERE = "Put OUT on another filesystem or store."


def examine(out: str, under_scheduler: bool) -> Iterator[Finding]:
    try:
        storage = open_output(out)
        yield _content(storage)
        if isinstance(storage.raw, PosixStorage):
            yield _filesystem(storage.raw.filesystem, under_scheduler)
            storage = open_output(_nearest_folder(storage.location))
            yield from (_space(storage.location), _inodes(storage.location))
        else:
            yield _space(tempfile.gettempdir(), f" in {tempfile.gettempdir()}, where results wait for upload")
        yield from _storage_checks(storage)
    except ShardrunError as error:
        yield Finding.from_error("OUT", error)
    except OSError as error:
        yield Finding("problem", "OUT", f"cannot be used: {error.strerror or error}", _ELSEWHERE)


def _content(storage: RetryingStorage) -> Finding:
    if manifest := Manifest.read(storage):
        return Finding("ok", "OUT", f"{storage.location} holds a job of {manifest.title}")
    state = "holds no job yet" if storage.exists("") else "does not exist yet"
    return Finding("ok", "OUT", f"{storage.location} {state}")


def _nearest_folder(path: str) -> str:
    """Return OUT, or the folder in which a run would make it, so that the checks leave no empty OUT behind."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _filesystem(kind: str, under_scheduler: bool) -> Finding:
    if not mounts.is_local(kind):
        return Finding("ok", "filesystem", kind)
    if kind in ("tmpfs", "ramfs"):
        return Finding("note", "filesystem", f"{kind}, which a restart empties", "To keep the results, use a disk.")
    text = f"{kind}, local to this machine"
    if under_scheduler:
        return Finding("note", "filesystem", text, "Tasks on other nodes need an OUT that they all mount, or a bucket.")
    return Finding("ok", "filesystem", text)


def _space(path: str, where: str = "") -> Finding:
    found = os.statvfs(path)
    free = found.f_bavail * found.f_frsize
    if not found.f_blocks:
        return Finding("ok", "space", f"not reported{where}")
    if free < _MIN_BYTES:
        return Finding("problem", "space", f"only {humanize.size(free)} free{where}", "Make room, or use another disk.")
    return Finding("ok", "space", f"{humanize.size(free)} free{where}")


def _inodes(path: str) -> Finding:
    found = os.statvfs(path)
    if not found.f_files:
        return Finding("ok", "inodes", "no limit is reported")
    if found.f_favail < _MIN_INODES:
        fix = "Remove files, or put many results in one with --pack 1000."
        return Finding("problem", "inodes", f"room for only {humanize.counted(found.f_favail, 'file')}", fix)
    return Finding("ok", "inodes", f"room for {found.f_favail:,} files")


def _storage_checks(storage: RetryingStorage) -> Iterator[Finding]:
    # Every name is hidden, so a job that is running here takes none for an output.
    scratch = f".shardrun-doctor-{os.urandom(6).hex()}"
    try:
        yield _exclusive_create(storage, scratch)
        if isinstance(storage.raw, PosixStorage):
            yield _links(storage, scratch)
        yield _latency(storage, scratch)
        yield from _clock(storage, scratch)
    finally:
        with contextlib.suppress(OSError, ShardrunError):  # do not mask the original error
            storage.raw.discard_draft(scratch)
            storage.raw.remove_tree(scratch)


def _exclusive_create(storage: RetryingStorage, scratch: str) -> Finding:
    storage.create(f"{scratch}/.first", b"first")
    storage.verify(f"{scratch}/.verify")
    start = threading.Barrier(_RACERS)

    def wins(key: str) -> bool:
        start.wait()
        return storage.create(key, os.urandom(8))

    winners: list[int] = []
    deadline = time.monotonic() + _CHECK_SECONDS
    with ThreadPoolExecutor(_RACERS) as threads:
        while not winners or (len(winners) < _RACES and time.monotonic() < deadline):
            winners.append(sum(threads.map(wins, [f"{scratch}/.race{len(winners)}"] * _RACERS)))
    races = humanize.counted(len(winners), "race")
    if wrong := sum(count != 1 for count in winners):
        text = f"{wrong} of {races} did not have one winner, so runners would compute items twice"
        return Finding("problem", "exclusive create", text, _ELSEWHERE)
    return Finding("ok", "exclusive create", f"always one winner, in {races} among {_RACERS} threads")


def _links(storage: RetryingStorage, scratch: str) -> Finding:
    folder = os.path.join(storage.location, scratch)
    try:
        os.link(os.path.join(folder, ".first"), os.path.join(folder, ".link"))
    except OSError as error:
        text = f"none ({error.strerror}): results are still atomic, but a late runner's may replace the first"
        return Finding("note", "hard links", text, "If that matters, put OUT on a filesystem that has links.")
    return Finding("ok", "hard links", "work, so a finished result is never replaced")


def _latency(storage: RetryingStorage, scratch: str) -> Finding:
    """Time what one item costs the storage, from one thread."""
    times: list[float] = []
    while len(times) < _TIMINGS and sum(times) < _CHECK_SECONDS:
        key, started = f"{scratch}/.item{len(times)}", time.perf_counter()
        storage.create(f"{key}-claim", b"doctor")
        storage.put(f"{key}-draft", key, bytes(1000))
        storage.remove(f"{key}-claim")
        times.append(time.perf_counter() - started)
    usual = statistics.median(times)
    text = f"{1000 * usual:,.1f} ms to claim, write and publish a small result"
    if usual > _SLOW:
        return Finding("note", "latency", text, "If items take less than that, put many in one with --pack 1000.")
    return Finding("ok", "latency", text)


def _clock(storage: RetryingStorage, scratch: str) -> Iterator[Finding]:
    before = time.time()
    storage.overwrite(key := f"{scratch}/.clock", b"now")
    if (info := storage.info(key)) and not before - _SKEW < info.modified < time.time() + _SKEW:
        text = f"the storage's differs from this machine's by {humanize.duration(abs(info.modified - before))}"
        yield Finding("note", "clock", text, "Runs are safe, but status may misjudge who is alive. Set the clocks.")
