"""`--from`: the cutter that turns a row into the file that one of its cells gives."""

import os
import posixpath
import stat
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from shardrun.cutters.cells import reference_in
from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError
from shardrun.inputs.content import Reading
from shardrun.inputs.items import BytesItem, HeldItem
from shardrun.inputs.split.splitter import Part, References
from shardrun.remote.addresses import beside_public, is_public
from shardrun.storage import Storage, has_secret, is_url, open_input, scrub
from shardrun.storage.urls import STORES

if TYPE_CHECKING:
    from shardrun.remote.downloads import Downloads

_KINDS_OF_URL = "A table's URLs can be http or https, or s3, gs or az with no credentials in them."


@dataclass(frozen=True)
class Referenced(Cutter):
    name = "file"
    column: str
    references: References
    storage: Storage
    downloads: Callable[[], "Downloads"] | None

    @property
    def ahead(self) -> int:
        """URLs are asked for early, since a download starts when its item is made."""
        return self.downloads().ahead if self.downloads and self.references.are_urls else 0

    @cached_property
    def _public_host(self) -> str:
        """A host that shows the column to be a list from the public web, or "" if there is none."""
        return next(filter(is_public, self.references.hosts), "")

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        yield Part({}, self._item(whole, name))

    def _item(self, row: Any, name: str) -> HeldItem:
        place, content = found = reference_in(row, self.column)
        storage, folder = self.storage, self.references.folder
        if content is not None:
            return BytesItem(scrub(place) or name, content)
        if found.is_url != self.references.are_urls:
            kinds = "URLs, and this is not one" if self.references.are_urls else "paths, and this is a URL"
            shown = scrub(place) if found.is_url else scrub(f"http://{place}").removeprefix("http://")
            raise ItemError(f"The column {self.column} holds {kinds}: {shown[:200]}")
        if found.is_url:
            return self._from_url(place)
        if not is_url(storage.location):
            return _LocalItem(place, Path(storage.location, folder, os.path.expanduser(place)))
        key = posixpath.normpath(posixpath.join(folder, place))
        if key.startswith(("/", "../")):
            raise ItemError(f"{place} lies outside {storage.location}. Give IN as a folder that holds it too.")
        return StorageItem(place, storage, key)

    def _from_url(self, url: str) -> HeldItem:
        scheme, _, rest = url.partition("://")
        if scheme.lower() in ("http", "https") and self.downloads:
            return self.downloads().item(url, self._public_host)
        bucket, _, key = rest.partition("/")
        # With an account's host in the URL, the user's credentials would go wherever the table says.
        if scheme not in STORES or not key or not bucket or set(bucket) & set("@:?") or has_secret(url):
            raise ItemError(f"{scrub(url)[:200]} is not fetched. {_KINDS_OF_URL}")
        if self._public_host:
            raise ItemError(f"{url[:200]} is in a bucket, {beside_public(self._public_host)}")
        return StorageItem(url, _bucket(f"{scheme}://{bucket}"), key)


_bucket = lru_cache(64)(open_input)


def _other_spelling(path: str, exists: Callable[[str], bool]) -> str:
    """Return a hint if a file has a name that looks the same. That may be another file, so it is not taken."""
    for form in ("NFC", "NFD"):
        if (other := unicodedata.normalize(form, path)) != path and exists(other):
            return f" A name that looks the same does, with accents in Unicode's {form}. Convert the column to that."
    return ""


class _LocalItem(HeldItem):
    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path

    @property
    def path(self) -> Path:
        return self._path

    def open(self) -> BinaryIO:
        return self._path.open("rb")

    def wait(self) -> None:
        try:
            mode = self._path.stat().st_mode
        except (FileNotFoundError, NotADirectoryError, ValueError):
            where = "" if os.path.isabs(self.name) else " A path counts from the table's own folder."
            hint = _other_spelling(str(self._path), os.path.exists) or where
            raise ItemError(f"{self._path} does not exist.{hint}") from None
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ItemError(f"{self._path} is a device or a pipe, not a file.")


class StorageItem(HeldItem):
    """A file that is read through a `Storage`, outside a worker's IN."""

    reading: Reading | None = None

    def __init__(self, name: str, storage: Storage, key: str) -> None:
        self.name, self._storage, self._key = name, storage, key

    def open(self) -> BinaryIO:
        try:
            return self.reading.open() if self.reading else self._storage.open(self._key)
        except FileNotFoundError:
            hint = _other_spelling(self._key, self._storage.exists)
            raise ItemError(f"{self.name} does not exist in {self._storage.location}.{hint}") from None
