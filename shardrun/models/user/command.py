"""A command after `--` as a handler. No shell is involved, so a file's name is only ever a word."""

import os
import re
import shlex
import shutil
import signal
import tempfile
from collections.abc import Sequence
from typing import Any, Self

from shardrun.errors import ItemError
from shardrun.handler import Handler
from shardrun.item import Item
from shardrun.models.user.background import Background
from shardrun.storage import redact
from shardrun.util.processes import describe_exit

_SLOT = re.compile(r"\{(in|out)\}")
_MISSING = re.compile(r"(?i)no such|not exist|n't exist|not found|not a (directory|folder)|nonexistent|must exist")
_NO_FOLDER = (
    "{out} does not exist beforehand: if it must be a folder, give {in_dir} and {out_dir}, or mkdir it in a script"
)
_TAIL_BYTES = 4000
_PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)


class CommandError(ItemError):
    """The command failed. `stderr` is the end of what it wrote there."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr

    @classmethod
    def after(cls, ending: str, stderr: str) -> Self:
        """Make the error from how the command ended and the last line of its stderr."""
        return cls(f"{ending}: {stderr.splitlines()[-1][-300:]}" if stderr else ending, stderr)


class CommandHandler(Handler):
    batch_size = 1

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self._names_out = any("{out}" in word for word in words)
        self._names_in = any("{in}" in word for word in words)
        self.suffix = "" if self._names_out else ".txt"
        self._program = shutil.which(words[0])
        self._environment = dict(os.environb)
        self._errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (a pipe would wait for its children too)
        self._background = Background()

    def load(self, item: Item) -> Item:
        os.fspath(item)  # a remote input is fetched here, beside the command before it
        return item

    def predict(self, batch: list[Any]) -> list[None]:
        for item in batch:
            self._run(item)
        return [None] * len(batch)

    def close(self) -> None:
        self._errors.close()
        self._background.close()

    def _run(self, item: Item) -> None:
        # One pass, so that "{out}" in an input's name is left alone.
        paths = {"in": str(item.path), "out": str(item.out)}
        words = [_SLOT.sub(lambda slot: paths[slot[1]], word) if "{" in word else word for word in self._words]
        status = self._call(
            words, os.devnull if self._names_in else paths["in"], None if self._names_out else paths["out"]
        )
        self._background.wait_for_writers(paths["out"], os.path.basename(words[0]))
        tail = self._take_errors()
        if status or (self._names_out and not os.path.lexists(paths["out"])):
            ending = describe_exit(status) if status else "exited with status 0 but wrote nothing at {out}"
            error = CommandError.after(f"{os.path.basename(words[0])} {ending}", tail)
            if self._wanted_a_folder(paths["out"], tail, status):
                raise CommandError(f"{str(error).rstrip('.')}. {_NO_FOLDER}", tail)
            raise error

    def _wanted_a_folder(self, out: str, stderr: str, status: int) -> bool:
        """Whether the command seems to have taken {out} for a folder. Some, like OpenCV's imwrite, fail silently."""
        if not self._names_out or os.path.lexists(out):
            return False
        lines = [line for line in stderr.splitlines() if os.path.basename(out) in line]
        return not (status or stderr) or any(
            f"{os.path.basename(out)}/" in line or _MISSING.search(line) for line in lines
        )

    def _call(self, words: list[str], stdin: str, stdout: str | None) -> int:
        """Run the command and return its status. `subprocess` would take as long to set up as a short command runs."""
        source, errors = os.open(stdin, os.O_RDONLY), self._errors.fileno()
        result = errors
        try:
            if stdout:
                result = os.open(stdout, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            pid = self._spawn(words, (source, result, errors))
        finally:
            for fd in {source, result} - {errors}:
                os.close(fd)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _spawn(self, words: list[str], streams: tuple[int, int, int]) -> int:
        files = [(os.POSIX_SPAWN_DUP2, fd, at) for at, fd in enumerate(streams)]
        try:
            return os.posix_spawn(
                self._program or words[0], words, self._environment, file_actions=files, setsigdef=_PYTHON_IGNORES
            )
        except OSError as error:
            raise CommandError(f"cannot run {shlex.quote(words[0])}: {error.strerror}") from None

    def _take_errors(self) -> str:
        if not (size := self._errors.seek(0, os.SEEK_END)):
            return ""
        most = 8 * _TAIL_BYTES  # cut later: half of a secret would not be recognised
        tail = os.pread(self._errors.fileno(), most, max(0, size - most))
        self._errors.truncate(self._errors.seek(0))
        return redact(tail.decode(errors="replace"), *self._words)[-_TAIL_BYTES:].strip()
