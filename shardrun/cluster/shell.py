"""Words and code for bash: each word is quoted on one line, with secrets moved into variables."""

import os
import shlex
import subprocess

from shardrun.errors import UsageError
from shardrun.storage import without_secrets


def quote(word: str) -> str:
    """Line breaks are escaped too: Grid Engine takes a line that starts with #$ for a directive, wherever it is."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escape, word)) + "'"


def check_syntax(flag: str, code: str) -> None:
    """In a task, bash would quote the faulty line, with any secret in it, in a log that others may read."""
    parsed = subprocess.run(["/bin/bash", "-n", "-O", "extglob"], input=os.fsencode(code), capture_output=True)
    if parsed.returncode:
        complaint = parsed.stderr.decode(errors="replace").partition("\n")[0].partition(": ")[2]
        raise UsageError(f"{flag} is not valid shell code: {complaint}")


def _escape(char: str) -> str:
    if char in "\\'":
        return "\\" + char
    if char == "\n":
        return "\\n"
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


class Words:
    """Quotes a script's words. One that holds a secret becomes a variable, which travels with the environment."""

    def __init__(self) -> None:
        self.secrets: dict[str, str] = {}

    def __call__(self, *words: str) -> str:
        pairs = zip(words, without_secrets(words), strict=True)
        return " ".join(quote(word) if word == shown else self._variable(word) for word, shown in pairs)

    def _variable(self, word: str) -> str:
        name = f"_SHARDRUN_SECRET_{len(self.secrets) + 1}"
        self.secrets[name] = word
        return f'"${{{name}:?is set by shardrun submit}}"'
