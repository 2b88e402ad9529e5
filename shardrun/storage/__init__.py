"""List, read, create exclusively, publish and remove. Only this package knows what kind of storage it is."""

import os
import re

from shardrun.errors import UsageError
from shardrun.storage import mounts
from shardrun.storage.base import FOLDER, Info, Listing, Storage, join, split
from shardrun.storage.posix import PosixStorage
from shardrun.storage.retrying import FAULTS, RetryingStorage
from shardrun.storage.secrets import HIDDEN, holds_secret, redact, without_secrets
from shardrun.storage.urls import has_secret, is_url, scrub, store_of

__all__ = [
    "FAULTS",
    "FOLDER",
    "HIDDEN",
    "Info",
    "Listing",
    "RetryingStorage",
    "Storage",
    "has_secret",
    "holds_secret",
    "is_url",
    "join",
    "open_input",
    "open_output",
    "redact",
    "scrub",
    "split",
    "without_secrets",
]

_FILE_URL = re.compile(r"\A(?:file|local)://(?:localhost(?=/))?")


def open_input(location: str) -> Storage:
    if _is_remote(location):
        from shardrun.storage.remote.connect import connect

        return connect(location)
    return PosixStorage(_local_path(location))


def open_output(location: str, fsync: bool = True) -> RetryingStorage:
    """Open OUT, which need not exist yet. Nothing is written."""
    if _is_remote(location):
        if store_of(location):
            return RetryingStorage(open_input(location))
        raise UsageError(
            f"{scrub(location)} cannot be OUT: it has no conditional write, so two runners could make the same file.\n"
            "OUT is a folder, or an s3://, gs:// or az:// URL."
        )
    storage = PosixStorage(_local_path(location), fsync)
    if scheme := mounts.bucket_scheme(storage.filesystem):
        raise UsageError(
            f"{location} is a mounted bucket ({storage.filesystem}), where two machines can create the same file.\n"
            f"Give the bucket's {scheme} URL as OUT instead."
        )
    if os.path.lexists(storage.location) and not os.path.isdir(storage.location):
        raise UsageError(f"OUT must be a folder, and {location} is not one.")
    return RetryingStorage(storage)


def _is_remote(location: str) -> bool:
    return is_url(location) and not _FILE_URL.match(location)


def _local_path(location: str) -> str:
    location = _FILE_URL.sub("", location)
    if not location:
        raise UsageError("IN and OUT cannot be empty strings. Is a shell variable not set?")
    return os.path.abspath(os.path.expanduser(location))
