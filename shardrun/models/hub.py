"""Files from the Hugging Face Hub: one download per machine, and no network once they are cached."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from shardrun.errors import UsageError
from shardrun.models.faults import first_sentence
from shardrun.util.logs import log

Found = TypeVar("Found")


def fetch(name: str, get: Callable[[bool], Found]) -> Found:
    """Return `get(True)`, which may only read the cache, or else `get(False)`, which may download.

    `get(True)` must raise OSError unless everything that it needs is there: another worker may be halfway through.
    """
    with contextlib.suppress(OSError):
        return get(True)
    with FileLock(lock_path("download", name)):
        with contextlib.suppress(OSError):  # The worker that held the lock has probably fetched it.
            return get(True)
        log.info("Downloading %s", name)
        try:
            return get(False)
        except Exception as error:  # The hub's HTTP client, and so its exception types, vary by version.
            raise _explain(name, error) from error


def file(repo: str, *names: str) -> Path:
    """The local path of the first of `names` that `repo` holds. `repo` is "owner/name" or "owner/name@revision"."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, LocalEntryNotFoundError

    repo_id, _, revision = repo.partition("@")

    def get(cached: bool) -> Path:
        for name in names:
            try:
                return Path(hf_hub_download(repo_id, name, revision=revision or None, local_files_only=cached))
            except EntryNotFoundError as error:
                if not cached and isinstance(error, LocalEntryNotFoundError):
                    raise  # The hub is unreachable, and would be for the next name too.
            except HFValidationError as error:
                raise UsageError(
                    f"{repo!r} is not a name on the Hugging Face Hub. They look like owner/name."
                ) from error
        raise FileNotFoundError(f"it has no {' or '.join(names)}")

    return fetch(repo, get)


def digest(path: Path) -> str:
    """The SHA-256 of a file. The hub's cache names large files by theirs, which saves reading them."""
    if path.is_symlink() and re.fullmatch(r"[0-9a-f]{64}", path.readlink().name):
        return path.readlink().name
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def lock_path(purpose: str, name: str) -> Path:
    # Not beside the cache: that is often in a network home, where locks may be off or outlive their holder.
    key = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"shardrun-{os.getuid()}-{purpose}-{key}.lock")


def _explain(name: str, error: BaseException) -> UsageError:
    if isinstance(error, UsageError):
        return error
    if _http_status(error) in (401, 403, 404):
        return UsageError(
            f"{name} was not found on the Hugging Face Hub, or is not open to you (HTTP {_http_status(error)}).\n"
            "Check the name. A private or gated model needs HF_TOKEN."
        )
    return UsageError(
        f"{name} is not in the cache and could not be downloaded: {first_sentence(error)}.\n"
        "On a machine without a network, point HF_HOME at a cache that was filled on one with it."
    )


def _http_status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else _http_status(error.__cause__)
