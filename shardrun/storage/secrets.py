"""The one rule for which of a command's words are secret, and their removal from messages.

A message may quote an item, so each pattern takes linear time: it can begin only once in any run that it scans.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from urllib.parse import quote, unquote

from shardrun.storage import urls

HIDDEN = "***"
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|cookie|(?<![a-z])(?:auth|bearer)"
    r"|(?:(?<=_)|(?<=--))(?:pass|pwd|pat)|(?:api|access|secret|account)key"
    r"|(?<![^_=-])(?<!sort.)(?<!text.)(?<!put.)(?<!label.)(?<!primary.)key|(?-i:(?<![A-Z])KEY))"
)
"""How the name of a secret ends. So --max-tokens, --tokenizer and --key-column name none."""
_ENDS_IN_NAME = re.compile(rf"[\w-]*{_NAME}", re.I)
_USER_FLAGS = ("-u", "--user", "--proxy-user")
_IN_WORD = re.compile(
    rf"""(?: {_NAME} [\\"']{{0,2}} [ ]? =  # NAME=
           | (?<![\w-]) - [\w-]* {_NAME} \s  # --NAME, in a whole line
           | (?: (?<![^"'=]) [\w-]* | [_-] | -H[ ] ) {_NAME} [\\"']{{0,2}} : (?! [ ]? [{{\[] )  # a header, or JSON
           | authorization: | (?-i:\bBearer[ ])
           | (?<!\S) (?:{"|".join(_USER_FLAGS)}) [\s="']*+ (?= (?!\d+:) [\w.@+-]*+ : (?!//) )
           | (?<![\w-]) (?= (?-i: sk-[\w-]{{20}} | (?:hf|gh[pos])_[A-Za-z0-9]{{30}} ) )  # a key that says what it is
         ) [\s\\"']*+ (?: (?:bearer|basic|token) [ ] )? ( (?<=")[^"]+ | (?<=')[^']+ | [^\s"']+ )""",
    re.I | re.X,
)
_URL_IN_TEXT = re.compile(r"(?<![A-Za-z])[A-Za-z]++[0-9]?://[^\s'\"]+")
_SIGNED_PATH = re.compile(rf"{urls.SIGNED}[^\s'\"]*", re.I)  # urllib3's errors quote a URL without its host
_SHORTEST, _MOST_PARTS = 6, 200


def without_secrets(words: Sequence[str]) -> list[str]:
    """Return a command's words, with *** in place of each that is a secret or holds one."""
    return [HIDDEN if _secrets(before, word) else word for before, word in pairwise(("", *words))]


def holds_secret(word: str) -> bool:
    """Whether a word holds a secret, whatever comes before it."""
    return bool(_secrets("", word))


def redact(text: str, *words: str) -> str:
    """Remove from a message the secrets in a URL or in a command's words, and those in any URL that it quotes."""
    found = [secret for before, word in pairwise(("", *words)) for secret in _secrets(before, word)]
    parts = {part for secret in found for part in (secret, *re.split("[?&:@= ]", secret)) if len(part) >= _SHORTEST}
    forms = {form for part in parts for form in (part, quote(part, errors="replace"), unquote(part))}
    for form in sorted(forms, key=len, reverse=True)[:_MOST_PARTS]:
        text = text.replace(form, HIDDEN)
    return _SIGNED_PATH.sub("", _URL_IN_TEXT.sub(lambda url: urls.scrub(url[0]), text))


def _secrets(before: str, word: str) -> list[str]:
    if word and _ENDS_IN_NAME.fullmatch(before):
        return [word]
    found = _IN_WORD.findall(f"{before} {word}" if before in _USER_FLAGS else word)
    return found + [secret for url in (word, *_URL_IN_TEXT.findall(word)) for secret in urls.secrets_in(url)]
