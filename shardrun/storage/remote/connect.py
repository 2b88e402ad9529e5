"""Opens the storage behind a URL. A job on a filesystem never imports this module, and so never loads fsspec."""

import fsspec  # type: ignore[import-untyped]

from shardrun.errors import UsageError, missing_extra
from shardrun.storage import urls
from shardrun.storage.remote.connection import Connection
from shardrun.storage.remote.storage import NO_CACHE, RemoteStorage
from shardrun.storage.remote.web import WebStorage


def connect(url: str) -> RemoteStorage:
    location = urls.scrub(url)
    if urls.store_of(url) and urls.has_secret(url):
        raise UsageError(f"The URL of {location} has credentials in it. Give them in the environment instead.")
    if urls.store_of(url) and not url.partition("://")[2].partition("/")[0]:
        raise UsageError(f"{url} names no bucket. Is a shell variable not set?")
    for link in filter(urls.is_url, urls.links(url)):
        _require_library(urls.scheme(link), location)
    try:
        # The storage gets a Connection of its own, since making it does not show that the store answers.
        return Connection(url).call(lambda: _storage(url))
    except OSError as error:
        raise UsageError(f"Cannot open {location}: {error.strerror}.") from None


def _storage(url: str) -> RemoteStorage:
    root = url.partition("://")[2].rstrip("/")
    if urls.store_of(url) == "s3":
        from shardrun.storage.remote.s3 import S3Storage

        return S3Storage(url, root)
    if urls.store_of(url) == "gcs":
        from shardrun.storage.remote.gcs import GcsStorage

        return GcsStorage(url, root)
    if urls.store_of(url) == "azure":
        from shardrun.storage.remote.azure import AzureStorage

        return AzureStorage(url, root)
    if urls.scheme(url) in ("http", "https"):
        return WebStorage(url)
    filesystem, root = fsspec.url_to_fs(url, **NO_CACHE)
    return RemoteStorage(url, root.rstrip("/") or root, filesystem)


def _require_library(scheme: str, location: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        if scheme in urls.STORES:
            raise missing_extra(location, urls.STORES[scheme]) from None
        raise UsageError(f"{location} needs a package that is not installed: {error}") from None
    except ValueError:
        raise UsageError(
            f"{location} is not a kind of URL that fsspec knows. Buckets are s3://, gs:// or az://."
        ) from None
