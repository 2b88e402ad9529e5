"""Results that are out of date wait under `.shardrun/aside` until `clean`, each named by its output and its digest."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardrun.inputs.content import digest_of, result_digest, result_digest_at
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage, join

CHECKPOINTS, WITH_SIDES = "checkpoints", "sides"
"""These stand in for a digest: the saved lines of a piece, and a result that is not whole without its side files."""
_READ_WHOLE = 16 << 20


class Shelved(NamedTuple):
    """The name of something that is set aside, or of a piece's keys."""

    output: str
    """The digest of the output's name."""
    result: str
    tag: str
    """It makes the name unique, and sorts later ones last."""
    plan: str = ""

    @classmethod
    def new(cls, output: str, result: str, plan: str = "") -> "Shelved":
        return cls(layout.digest(output), result, f"{time.time_ns():016x}{os.urandom(4).hex()}", plan)

    def key(self, folder: str = layout.ASIDE) -> str:
        return join(folder, "-".join(self).rstrip("-"))


def list_shelved(storage: RetryingStorage, folder: str = layout.ASIDE) -> dict[str, list[Shelved]]:
    """Return what is in the folder, by the digest of its output's name, the oldest first."""
    files, folders = storage.list(folder, fresh=True)
    names = (Shelved(*words) for name in (*files, *folders) if len(words := name.split("-")) in (3, 4))
    found: dict[str, list[Shelved]] = {}
    for each in sorted(names, key=lambda each: each.tag):
        found.setdefault(each.output, []).append(each)
    return found


def stored_digest(storage: RetryingStorage, key: str) -> str:
    """Return the digest of a result that is in an OUT, or "" if it is missing."""
    return storage.retry(result_digest, storage.raw, key)


def digest_of_result(data: object, path: Callable[[], Path]) -> str:
    """Return the digest of a draft, without reading it if `data` is its bytes."""
    return digest_of(data) if isinstance(data, bytes) else result_digest_at(path())


def copy_to_draft(source: RetryingStorage, key: str, result: str, storage: RetryingStorage, draft: str) -> bool:
    """Make a flushed draft of a file or folder, if it is there and has this digest."""
    if (found := source.info(key)) and not found.is_folder and found.size <= _READ_WHOLE:
        if is_right := (data := source.read(key)) is not None and digest_of(data) == result:
            storage.retry(storage.raw.write_draft, draft, data)
        return is_right

    def copy() -> bool:
        storage.raw.discard_draft(draft)
        with tempfile.TemporaryDirectory() as spare, contextlib.suppress(FileNotFoundError):
            path, target = source.raw.local(key, Path(spare)), storage.raw.draft_path(draft)
            shutil.copytree(path, target, symlinks=True) if path.is_dir() else shutil.copy(path, target)
            storage.raw.flush_draft(draft)
            return result_digest_at(target) == result
        return False

    return bool(found) and storage.retry(copy)


def set_aside(storage: RetryingStorage, output: str, file: str, kind: str = "") -> None:
    """The new name is unique, so nothing is lost even if `file` has just been replaced. Readers check the digest."""
    if result := kind or stored_digest(storage, file):
        storage.move(file, Shelved.new(output, result).key())


def remove_shelved(storage: RetryingStorage, outputs: list[str]) -> None:
    shelved = list_shelved(storage)
    keys = [each.key() for output in outputs for each in shelved.get(layout.digest(output), ())]
    storage.map(storage.remove_tree, keys)
