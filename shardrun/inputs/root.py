"""IN: a folder, or one file in its folder."""

import contextlib
import os
from dataclasses import dataclass

from shardrun.errors import StorageError, UsageError
from shardrun.storage import Storage, join, open_input, scrub
from shardrun.util.logs import log


@dataclass(frozen=True)
class InputRoot:
    storage: Storage
    only: str | None = None
    """The file's name, when IN is one file."""
    identity: object = None
    """The folder's, which tells it from the empty mount point that an unmounted share leaves."""

    def require_present(self, unless_found: str | None = None) -> None:
        """Raise `StorageError` if IN itself has gone away, which is no item's fault."""
        with contextlib.suppress(OSError):
            if unless_found is not None and self.storage.info(unless_found):
                return
        try:
            found = self.storage.info(self.only or "")
            if found and self.identity in (None, found.identity):
                return
            cause = "it was unmounted, moved or removed"
        except OSError as error:
            cause = error.strerror or str(error)
        where = join(self.storage.location, self.only) if self.only else self.storage.location
        raise StorageError(f"IN has gone away, {where}: {cause}.\nOnce it is back, run the same command again.")


def open_root(location: str, may_come_later: bool = False) -> InputRoot:
    storage = open_input(location)
    try:
        found = storage.info("")
        if found and found.is_folder:
            return InputRoot(storage, identity=found.identity)
        folder, name = storage.parent()
        if found or (name and folder.info(name)):
            return InputRoot(folder, name)
    except OSError as error:
        raise UsageError(f"Cannot read IN, {scrub(location)}: {error.strerror or error}.") from None
    if may_come_later:
        log.warning("IN does not exist yet: %s. Waiting for it.", storage.location, extra={"once": True})
        return InputRoot(storage)
    link = " It is a link to something that is not there." if os.path.islink(storage.location) else ""
    raise UsageError(f"IN does not exist: {scrub(location)}.{link}")
