"""Quote words for bash, each on one line and with secrets moved into variables."""

import os
import shlex

from shardrun.storage import holds_secret, is_line_with_secret


def quote(word: str) -> str:
    """Line breaks are escaped too: Grid Engine takes a line that starts with #$ for a directive, wherever it is."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escape, word)) + "'"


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

    def __call__(self, word: str) -> str:
        if not (holds_secret(word) or is_line_with_secret(word)):
            return quote(word)
        name = f"_SHARDRUN_SECRET_{len(self.secrets) + 1}"
        self.secrets[name] = word
        return f'"${{{name}:?is set by shardrun submit}}"'
