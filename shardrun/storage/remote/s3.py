"""S3 through s3fs's client. By itself, s3fs lists a folder's whole parent to learn that it is empty."""

import contextlib
import io
from pathlib import Path
from typing import IO, Any

import fsspec.config  # type: ignore[import-untyped]
from s3fs import S3FileSystem  # type: ignore[import-untyped]

from shardrun.errors import ShardrunError
from shardrun.storage.base import Info
from shardrun.storage.remote.bucket import CONNECT_TIMEOUT, READ_TIMEOUT, BucketStorage, Page, content_type, send_parts
from shardrun.storage.remote.connection import Send
from shardrun.storage.remote.error_kinds import ErrorKind, diagnose
from shardrun.storage.remote.ranged import CHUNK, Stored, range_header, whole_size
from shardrun.storage.remote.storage import NO_CACHE, PARALLEL, described, stamp_of
from shardrun.util.logs import log

_IF_NEW = {True: {"IfNoneMatch": "*"}, False: {}}


class _Filesystem(S3FileSystem):  # type: ignore[misc]
    retries = 1  # a put retried inside s3fs would make a runner lose the race against itself


class S3Storage(BucketStorage):
    def __init__(self, url: str, root: str) -> None:
        # Beside the `parallel` calls there are the heartbeat, loaders, and parts of large files.
        ours = {"max_pool_connections": 4 * PARALLEL, "connect_timeout": CONNECT_TIMEOUT, "read_timeout": READ_TIMEOUT}
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        config = ours | users | {"retries": {"total_max_attempts": 1}}
        super().__init__(url, root, _Filesystem(config_kwargs=config, **NO_CACHE))

    def _info(self, path: str) -> Info:
        try:
            found = self._call("head_object", path)
        except OSError as error:
            # A reply to HEAD has no body, so only a GET tells expired credentials from one forbidden object.
            if diagnose(error)[0] in (ErrorKind.DENIED, ErrorKind.OTHER):
                self._get(path, 0, 1, io.BytesIO())
            raise
        return described(found["ContentLength"], found["LastModified"].timestamp(), found.get("ETag"))

    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        async def get() -> Stored:
            reply = await self._filesystem._call_s3("get_object", Range=range_header(start, end), **self._object(path))
            with contextlib.closing(reply["Body"]) as body:
                while chunk := await body.read(CHUNK):
                    sink.write(chunk)
            size = whole_size(reply.get("ContentRange"), sink.tell())
            return Stored(size, reply.get("ETag"), reply.get("ContentEncoding", ""))

        return self._run(get)

    def _page(self, bucket: str, prefix: str, token: str | None, most: int | None) -> Page:
        asked: dict[str, object] = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        asked |= {name: value for name, value in (("ContinuationToken", token), ("MaxKeys", most)) if value}
        page = self._filesystem.call_s3("list_objects_v2", **asked, **self._filesystem.req_kw)
        keys = {each["Key"]: stamp_of(each.get("Size", 0), each.get("ETag")) for each in page.get("Contents", ())}
        prefixes = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        return keys, prefixes, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _put_whole(self, path: str, data: bytes, exclusive: bool) -> None:
        self._call("put_object", path, Body=data, **self._content_type(path), **_IF_NEW[exclusive])

    def _put_in_parts(self, path: str, content: Path, exclusive: bool, send: Send) -> None:
        """Each part is retried on its own. Only the last request creates the object, so it carries the condition."""
        upload = send(lambda: self._call("create_multipart_upload", path, **self._content_type(path)))["UploadId"]

        def send_part(number: int, body: bytes) -> dict[str, object]:
            reply = send(lambda: self._call("upload_part", path, UploadId=upload, PartNumber=number, Body=body))
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            parts = {"MultipartUpload": {"Parts": send_parts(content, send_part)}}
            send(lambda: self._call("complete_multipart_upload", path, UploadId=upload, **parts, **_IF_NEW[exclusive]))
        except BaseException:
            self._abort(path, upload, send)
            raise

    def _delete(self, path: str) -> None:
        self._call("delete_object", path)

    def _abort(self, path: str, upload: str, send: Send) -> None:
        try:
            send(lambda: self._call("abort_multipart_upload", path, UploadId=upload))
        except FileNotFoundError:
            pass
        except (OSError, ShardrunError):
            advice = "The store keeps its parts, and charges for them, until a lifecycle rule removes them."
            log.warning("Could not abort the upload of s3://%s. %s", path, advice, extra={"once": True})

    def _content_type(self, path: str) -> dict[str, str]:
        return {"ContentType": self._filesystem.s3_additional_kwargs.get("ContentType") or content_type(path)}

    def _call(self, method: str, path: str, **more: object) -> Any:
        return self._filesystem.call_s3(method, **self._object(path), **more)

    def _object(self, path: str) -> dict[str, Any]:
        bucket, key = self._split(path)
        return {"Bucket": bucket, "Key": key, **self._filesystem.req_kw}

    def _split(self, path: str) -> tuple[str, str]:
        """s3fs knows that an access point's ARN has a slash in it, but would cut a key at "?versionId="."""
        bucket, key, _ = self._filesystem.split_path(path.replace("?", "\0"))
        return bucket, key.replace("\0", "?")
