"""Requests to a remote store: transient errors are retried with backoff, and others become one line without secrets."""

import errno
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shardrun.errors import ShardrunError, StorageError, UsageError
from shardrun.storage import secrets, urls
from shardrun.storage.remote.error_kinds import ErrorKind, absent, diagnose

T = TypeVar("T")
Send = Callable[[Callable[[], Any]], Any]
"""Makes a request, and retries it after a transient error."""

_PAUSES = (0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 12.0, 12.0)
_RETRIES_IF_NEVER_REACHED = 2
"""The number of retries for a store that has never answered, whose address is probably wrong."""

_LONGEST_CAUSE = 400
_ERRNO = {ErrorKind.TAKEN: errno.EEXIST, ErrorKind.DENIED: errno.EACCES, ErrorKind.OTHER: errno.EIO}
_CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gcs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login.",
    "azure": "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key, a token or a login.",
}


class Connection:
    """An error for one file is an `OSError`. One for the whole store is a `ShardrunError`, so no item is blamed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._answered = False

    def call(self, request: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
        tries = 0
        while True:
            try:
                result = request()
            except ShardrunError:
                raise
            except Exception as error:
                kind, cause = diagnose(error)
                self._answered |= kind is not ErrorKind.UNREACHABLE
                pauses = _PAUSES if self._answered else _PAUSES[:_RETRIES_IF_NEVER_REACHED]
                if kind not in (ErrorKind.BUSY, ErrorKind.UNREACHABLE) or tries >= len(pauses):
                    # The library's own error may quote the URL, so it stays out of tracebacks.
                    raise self._explain(error, kind, secrets.redact(cause, self._url)[:_LONGEST_CAUSE]) from None
            else:
                self._answered = True
                return result
            on_retry()
            time.sleep(pauses[tries] * random.uniform(0.5, 1))  # jitter, so throttled runners do not retry together
            tries += 1

    def _explain(self, error: Exception, kind: ErrorKind, cause: str) -> Exception:
        where = urls.scrub(self._url)
        store = urls.STORES.get(urls.scheme(where), "")
        match kind:
            case ErrorKind.ABSENT:
                return absent()
            case ErrorKind.CREDENTIALS:
                fix = _CREDENTIALS.get(store, "Check them, or sign in again.")
                return UsageError(f"No valid credentials for {where}: {cause}. {fix}")
            case ErrorKind.NO_BUCKET:
                what = "container" if store == "azure" else "bucket"
                return UsageError(f"The {what} of {where} does not exist. Check its name and the endpoint, or make it.")
            case ErrorKind.DISABLED:
                return StorageError(f"{where} is disabled: {cause}. Once it is enabled, run the same command again.")
            case ErrorKind.ARCHIVED:
                return OSError(errno.ENODATA, f"It is archived, and must be restored first: {cause}")
            case ErrorKind.UNSUPPORTED:
                return UsageError(f"{where} cannot be used: {cause}. OUT needs a store with conditional writes.")
            case ErrorKind.UNREACHABLE:
                fix = "Check the endpoint and the network, then run again."
                return StorageError(f"Cannot reach {where}: {cause}. {fix}")
            case ErrorKind.BUSY:
                return StorageError(f"{where} keeps rejecting requests: {cause}. Run the same command again later.")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # the local copy's disk
            fix = "Point TMPDIR at a larger disk, then run again."
            return StorageError(f"No room for a local copy from {where}. {fix}")
        return OSError(_ERRNO[kind], cause)
