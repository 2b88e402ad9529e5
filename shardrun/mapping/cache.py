"""`./.shardrun-cache/MODEL/TABLE`: an ordinary job for each model and table, which reuses the model's other jobs."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock, Timeout

from shardrun.config.settings import Settings
from shardrun.errors import UsageError
from shardrun.inputs import tables
from shardrun.inputs.content import digest_of, result_digest_at
from shardrun.job.content.earlier_lines import EarlierLines, Lot
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.mapping.job_folder import JobFolder
from shardrun.mapping.joining import live_objects
from shardrun.models.live_objects import LiveObjects
from shardrun.models.source_code import Sources
from shardrun.models.spec import ModelSpec
from shardrun.runner.run_manifest import before_loading
from shardrun.storage import open_output
from shardrun.util.logs import log

CACHE = ".shardrun-cache"
RECENT = 4
"""So many of a model's latest jobs are always kept, so that calls which alternate have nothing to do."""


@contextlib.contextmanager
def cached_job(settings: Settings, spec: ModelSpec, table: Path) -> Iterator[tuple[JobFolder, tuple[str, ...]]]:
    """Give the job for this table, and the folders that it may reuse, once no earlier call is at work on its rows."""
    root = Path(CACHE).absolute()
    own = before_loading(settings, spec, str(root), None, str(root))
    unseen = _Unseen(Sources([]))
    unseen.describe(live_objects(settings))
    model, digest = root / _name_of(own, spec, unseen.pickles), result_digest_at(table)
    folder = model / layout.digest(own.digest + digest)[:16]
    job, is_new = JobFolder(str(folder), table, digest, is_found_again=not unseen.pickles), not folder.exists()
    try:
        (model / ".calls").mkdir(parents=True, exist_ok=True)
        if not (ignore := root / ".gitignore").exists():
            ignore.write_text("*\n")
    except OSError as error:
        raise UsageError(f"Cannot write to {root}: {error.strerror}. Name another folder with out=.") from None
    turn, call = FileLock(model / ".lock"), model / ".calls" / f"{folder.name}-{os.urandom(8).hex()}"
    with contextlib.ExitStack() as held:
        with turn:
            earlier = _live_calls(model)
            held.callback(call.unlink, missing_ok=True)
            held.enter_context(FileLock(call))
            job.put_table()
            os.utime(folder)
        for other in earlier:  # only for earlier ones, so no two wait for each other
            theirs = model / other.name.partition("-")[0]
            if theirs != folder and not _rows_of(folder).isdisjoint(_rows_of(theirs)):
                log.warning("Waiting for another call, which is at work on some of these rows.", extra={"plain": True})
                with FileLock(other):
                    pass
        yield job, tuple(str(at) for at in _folders_in(model) if at != folder and _can_give(at, own))
    with turn:
        if is_new and not _live_calls(model):
            _prune(model)


def _name_of(own: Manifest, spec: ModelSpec, unseen: list[str]) -> str:
    """Models that differ only in `max_tokens` share a folder, since they share results."""
    facts = {label: fact for label, fact in own.model.items() if not (spec.is_served and label == "-o max_tokens")}
    digest = layout.digest("".join([Manifest(own.shape, facts).id, *unseen]))
    return f"{'-'.join(re.findall(r'[A-Za-z0-9_]+', own.title)[-3:])[-40:] or 'model'}-{digest[:16]}"


class _Unseen(LiveObjects):
    """Notes what a job's identity leaves out, since it may differ between processes. Here that only costs a folder."""

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.pickles: list[str] = []
        """A digest of each object that a job knows only by its class."""

    def _content(self, value: Any) -> Any:
        content = None
        try:
            return (content := super()._content(value))
        finally:
            is_importable = type(value).__module__ != "__main__" and "<" not in type(value).__qualname__
            if content is None and is_importable:  # any other is the user's own, and holds nothing
                self.pickles.append(digest_of(cloudpickle.dumps(value)))


def _can_give(folder: Path, own: Manifest) -> bool:
    """Only a loaded model knows all of its shape, which is the same for the whole folder."""
    job = Manifest.read(open_output(str(folder)))
    return job is not None and not job.cannot_give_to(replace(own, shape=job.shape))


def _live_calls(model: Path) -> list[Path]:
    """Return the lock of each call that is at work, and remove the others."""
    live = []
    for path in (model / ".calls").iterdir():
        try:
            with FileLock(path, timeout=0):
                path.unlink(missing_ok=True)
        except Timeout:
            live.append(path)
    return live


def _rows_of(folder: Path) -> set[int]:
    [path] = (folder / layout.TABLE).iterdir()
    with path.open("rb") as file:
        table = tables.plan_table(file, path.name, 10_000, tables.TableOptions())
        return {hash(ascii(row)) for row in tables.good_rows(file, path.name, table)}


def _folders_in(model: Path) -> list[Path]:
    """Return the jobs' folders, the one that was used last first."""
    return sorted(model.glob("[!.]*/"), key=lambda folder: -folder.stat().st_mtime_ns)


def _prune(model: Path) -> None:
    """Remove the older jobs' tables, and those jobs too if others hold all their results."""
    folders = _folders_in(model)
    if len(folders) <= RECENT:
        return
    lots, held = {folder: list(_lots_in(folder)) for folder in folders}, set[str]()
    by_size = sorted(folders[RECENT:], key=lambda at: sum(len(lot.keys) for lot in lots[at]))
    for at, folder in enumerate([*folders[:RECENT], *reversed(by_size)]):
        is_spare = all(held.issuperset(filter(None, lot.keys)) for lot in lots[folder])
        if at >= RECENT:  # results that are files stay, since the caller has their paths
            is_spare &= not (folder / layout.PART_FILES).exists()
            shutil.rmtree(folder if is_spare else folder / layout.TABLE, ignore_errors=True)
        if at < RECENT or not is_spare:
            held.update(key for lot in lots[folder] if lot.is_whole for key in lot.keys)


def _lots_in(folder: Path) -> Iterator[Lot]:
    if job := Manifest.read(storage := open_output(str(folder))):
        yield from EarlierLines(storage, job, job.usable(job), is_own=False).lots()
