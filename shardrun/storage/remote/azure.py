"""Azure Blob Storage through Microsoft's SDK. adlfs only finds the account and the credentials."""

import importlib.metadata
import os
from pathlib import Path
from typing import IO, Any

import fsspec  # type: ignore[import-untyped]
from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, ContentSettings
from azure.storage.blob.aio import BlobPrefix

from shardrun.errors import UsageError
from shardrun.storage.base import Info
from shardrun.storage.remote.bucket import CONNECT_TIMEOUT, READ_TIMEOUT, BucketStorage, Page, content_type, send_parts
from shardrun.storage.remote.connection import Send
from shardrun.storage.remote.ranged import Stored, whole_size
from shardrun.storage.remote.storage import NO_CACHE, described, stamp_of

_LOWEST_SDK = (12, 26)
"""The first release of the SDK that can leave a gzip-encoded blob packed. adlfs allows older ones."""


class AzureStorage(BucketStorage):
    def __init__(self, url: str, root: str) -> None:
        version = importlib.metadata.version("azure-storage-blob")
        if tuple(map(int, version.split(".")[:2])) < _LOWEST_SDK:
            raise UsageError(
                f"azure-storage-blob {version} is too old to read every blob rightly.\n"
                "Upgrade it with: pip install 'shardrun[azure]'"
            )
        # The host names the container, the account or both. adlfs would cut the rest at a "#".
        host, _, rest = root.partition("/")
        filesystem, container = fsspec.url_to_fs(f"abfs://{host}", **NO_CACHE)
        if not (container or rest):
            raise UsageError(f"{url} names no container. Is a shell variable not set?")
        super().__init__(url, "/".join(filter(None, (container, rest))), filesystem)
        ours = {"connection_timeout": CONNECT_TIMEOUT, "read_timeout": READ_TIMEOUT}
        timeouts = {name: int(filesystem.storage_options.get(name) or value) for name, value in ours.items()}
        # The SDK's own retries are 15 s and more apart, and one of a put would lose the race against itself.
        self._options = {"retry_total": 0, **timeouts}

    def _info(self, path: str) -> Info:
        found = self._run(self._blob(path).get_blob_properties, **self._options)
        return described(found.size, found.last_modified.timestamp(), found.etag, _marks_a_folder(found))

    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        async def get() -> Stored:
            reply = await self._blob(path).download_blob(start, end - start, decompress=False, **self._options)
            sink.write(await reply.readall())
            found = reply.properties
            size = whole_size(found.content_range, sink.tell())
            return Stored(size, found.etag, found.content_settings.content_encoding or "")

        return self._run(get)

    def _page(self, bucket: str, prefix: str, token: str | None, most: int | None) -> Page:
        async def page() -> Page:
            container = self._filesystem.service_client.get_container_client(bucket)
            walk = container.walk_blobs(prefix or None, ["metadata"], results_per_page=most, **self._options)
            pages, files, folders = walk.by_page(token), {}, []
            async for each in await anext(pages):
                if isinstance(each, BlobPrefix):
                    folders.append(each.name)
                elif _marks_a_folder(each) and not each.name.endswith("/"):
                    folders.append(f"{each.name}/")
                else:
                    files[each.name] = stamp_of(each.size, each.etag)
            return files, folders, pages.continuation_token

        return self._run(page)

    def _put_whole(self, path: str, data: bytes, exclusive: bool) -> None:
        self._run(self._blob(path).upload_blob, data, overwrite=not exclusive, **self._headers(path))

    def _put_in_parts(self, path: str, content: Path, exclusive: bool, send: Send) -> None:
        """Staged blocks belong to the name and not to an upload, so each writer's ids must be its own."""
        blob, upload = self._blob(path), os.urandom(12).hex()

        def send_part(number: int, body: bytes) -> BlobBlock:
            block = BlobBlock(f"{upload}-{number:05}")
            send(lambda: self._run(blob.stage_block, block.id, body, **self._options))
            return block

        blocks = send_parts(content, send_part)
        condition = {"match_condition": MatchConditions.IfMissing} if exclusive else {}
        send(lambda: self._run(blob.commit_block_list, blocks, **condition, **self._headers(path)))

    def _delete(self, path: str) -> None:
        self._run(self._blob(path).delete_blob, **self._options)

    def _headers(self, path: str) -> dict[str, object]:
        return {"content_settings": ContentSettings(content_type(path)), **self._options}

    def _blob(self, path: str) -> Any:
        return self._filesystem.service_client.get_blob_client(*self._split(path))


def _marks_a_folder(blob: Any) -> bool:
    """Data Lake, Hadoop and adlfs keep an empty blob for each folder, and say so in its metadata."""
    marks = {name.lower(): str(value).lower() for name, value in (blob.metadata or {}).items()}
    return not blob.size and "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
