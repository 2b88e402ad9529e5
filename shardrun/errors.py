"""The errors that shardrun expects. Each says the cause and the fix, and is shown without a traceback."""

from collections.abc import Iterable


class ShardrunError(Exception):
    """The base of every error that shardrun raises on purpose."""

    exit_code = 2


class UsageError(ShardrunError):
    """Nothing could be done: bad arguments, no matching input, a model that does not load, another job's OUT."""


class DeviceError(UsageError):
    """A built-in model cannot run on this worker's GPU. The machine's other GPUs may be fine."""


class EverythingFailedError(UsageError):
    """Items from all over the list have failed, and none has ever passed."""


class NoJobError(UsageError):
    """OUT holds no job, or none yet."""


class UnfinishedError(ShardrunError):
    """The run stopped with work left, through no item's fault. The same command continues it."""

    exit_code = 75


class StorageError(UnfinishedError):
    """OUT is full or failing, or IN has gone away."""


class TempFolderError(StorageError):
    """This machine's folder for temporary files is full or failing."""


class UnavailableError(UnfinishedError):
    """A server is busy or out of reach, which is no item's fault. `retry_after` is the seconds that it asks to wait."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = None if retry_after is None else min(float(retry_after), 1e9)


class ItemError(ShardrunError):
    """One item cannot be processed, for a reason that the message gives in full."""

    exit_code = 1


class UnprovenError(ItemError):
    """A download has failed while nothing shows that the network works. The row is blamed only once something does."""


class BlankPageError(ItemError):
    """A page has no text since it has nothing on it, so a joined document lacks nothing without it."""

    page: object = None


class HalfPrecisionError(ItemError):
    """An output is NaN or infinite in half precision, so its batch is to be run again in float32."""


class ServerError(ItemError):
    """A server failed on a request. The cause may be the item, the others in flight, or the server."""


class DroppedError(UnavailableError, ServerError):
    """A request got no reply, or only a gateway's. The server is probably away, but the item may be the cause."""


class BadAnswerError(ItemError):
    """A language model's answer is not what was asked for. It was paid for, so the failure keeps it whole."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer


def message_of(error: BaseException) -> str:
    """Return the error's message, or nothing if a user's `__str__` raises."""
    try:
        return str(error).strip()
    except Exception:
        return ""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known word, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(
        f"{what} needs a package that is not installed.\nInstall it with: pip install 'shardrun[{extra}]'"
    )


def printable(text: str, keep: str = "") -> str:
    """Escape control characters and undecodable bytes, so that a file's name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else _escape(char) for char in text)


def indented(text: str) -> str:
    """Make a message printable, with its further lines indented, so that no name in it can pass for a message."""
    return printable(text, keep="\n").replace("\n", "\n  ")


def _escape(char: str) -> str:
    if 0xDC80 <= ord(char) <= 0xDCFF:  # how Python carries a byte that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()
