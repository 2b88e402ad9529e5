"""A seekable remote file, whose reads get the same retries and error messages as any other request."""

import io
import os
from typing import TYPE_CHECKING, BinaryIO

from shardrun.storage.remote.connection import Send

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RemoteFile(io.RawIOBase):
    def __init__(self, file: BinaryIO, send: Send) -> None:
        self._file = file
        self._send = send
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._send(lambda: self._file.seek(offset, whence))
        self._position = self._file.tell()
        return self._position

    def readall(self) -> bytes:
        return self._read(-1)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _read(self, count: int) -> bytes:
        def attempt() -> bytes:
            if self._file.tell() != self._position:  # a read that failed part-way
                self._file.seek(self._position)
            return self._file.read(count)

        data: bytes = self._send(attempt)
        self._position += len(data)
        return data
