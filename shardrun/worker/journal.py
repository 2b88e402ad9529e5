"""A pipe on which a worker tells its runner each finished line of a piece, before its next call can crash it.

It is not the link: what is written here wakes no one, so it costs one system call however quick the rows are.
"""

import contextlib
import fcntl
import os
import pickle
import struct
import sys
import threading

from shardrun.worker.messages import Journalled, PartsDone

_LENGTH = struct.Struct("Q")
_CAPACITY = 1 << 20


class JournalWriter:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._writing = threading.Lock()
        self._is_enlarged = sys.platform != "linux"

    def send(self, message: Journalled) -> None:
        data = pickle.dumps(tuple(message) if isinstance(message, PartsDone) else message)  # a plain one is quicker
        rest = memoryview(_LENGTH.pack(len(data)) + data)
        with self._writing:
            if not self._is_enlarged:  # only now, since each user has a limit
                self._is_enlarged = True
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _CAPACITY)
            try:
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            except BrokenPipeError:  # the runner is gone, and the reaper is on its way
                pass


class JournalReader:
    """Give `write_end` to the worker, and close it here."""

    def __init__(self) -> None:
        self._fd, self.write_end = os.pipe()
        self.has_ended = False
        self.is_busy = False
        """Whether the worker may be waiting for room."""
        self._data = bytearray()
        os.set_blocking(self._fd, False)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        os.close(self._fd)

    def read(self) -> list[Journalled]:
        """Return all that was written before this call, with neighbours about one ticket joined. It does not wait."""
        if self.has_ended:
            return []
        data = self._data
        with contextlib.suppress(BlockingIOError):
            data += (block := os.read(self._fd, _CAPACITY))
            self.has_ended = not block
        self.is_busy, at, runs = len(data) > 16 << 10, 0, list[Journalled | list[PartsDone]]()
        while (start := at + _LENGTH.size) <= len(data):
            if (end := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
                break
            message, at = pickle.loads(data[start:end]), end
            if hasattr(message, "_fields"):  # it is not the plain tuple of a `PartsDone`
                runs.append(message)
            elif runs and isinstance(runs[-1], list) and runs[-1][0][0] == message[0]:
                runs[-1].append(message)
            else:
                runs.append([message])
        del data[:at]
        return [_joined(run) if isinstance(run, list) else run for run in runs]


def _joined(run: list[PartsDone]) -> PartsDone:
    tickets, records, done = zip(*run, strict=True)
    return PartsDone(tickets[0], b"".join(records), sum(done))
