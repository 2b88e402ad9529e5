"""Tell URLs from paths, and keep the secrets in them out of everything that is shown or stored."""

import re
from urllib.parse import quote, unquote

STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
"""The schemes of stores with conditional writes, and the extra that each needs."""

_URL = re.compile(r"(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]*)://")
_WEB = ("http://", "https://")
# Cloud keys hold slashes, and people paste them unescaped. Digits and then a slash are a port.
_PASSWORD = re.compile(r"(?<=://)[^/:\[]*:(?!\d*/)[^@]*@(?:[^/]*@)?")
_PASSWORD_WITH_MARK = re.compile(r"(?<=://)[^/:\[?@]*:(?!\d*[/?])[^/?@]*\?[^@]*@")  # its "?" begins no query
_USER = re.compile(r"(?<=://)[^/]*@")
# In a bucket, a question mark is part of a name, so only a query that looks like credentials counts.
_TOKEN = re.compile(r"\?(?:[^/]*&)?[\w.-]*(?:sig|token|key|secret|passw|credential|auth)[\w.-]*=.*", re.I | re.S)
_QUERY = re.compile(r"\?.+", re.S)
_CREDENTIAL = re.compile(r"(?i)(token|secret|passw(or)?d|(api|access|secret)[_-]?key)\"? ?=|authorization: ")
_FLAG_AND_VALUE = re.compile(r"(?i)\s--[\w-]*(token|secret|passw(or)?d|(api|access|secret)[_-]?key)\s+\S")
_URL_IN_WORD = re.compile(r"[A-Za-z][\w+.-]*://[^\s'\"]+")
_LINK = re.compile(r"::(?=\w+(?:://|::))")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def scheme(url: str) -> str:
    """Return "s3" for s3://bucket, and the outermost one of a chain such as zip://a::s3://bucket/b.zip."""
    return re.split("://|::", url, maxsplit=1)[0]


def links(url: str) -> list[str]:
    """Split a chain of URLs. A single URL is a chain of one."""
    return _LINK.split(url)


def has_secret(url: str) -> bool:
    """Whether a location holds a password or a token."""
    return scrub(url) != url


def holds_secret(word: str) -> bool:
    """Whether an option or a word of a command looks as if it held one: `token=…`, or such a URL anywhere in it."""
    return bool(has_secret(word) or _CREDENTIAL.search(word) or any(map(has_secret, _URL_IN_WORD.findall(word))))


def is_line_with_secret(word: str) -> bool:
    """Whether a word is a whole command line with something like `--hf-token VALUE` in it."""
    return bool(_FLAG_AND_VALUE.search(word))


def scrub(location: str) -> str:
    """Return a location without its passwords and tokens, safe to show and to store."""
    return "::".join(_split_secrets(link)[0] for link in links(location)) if is_url(location) else location


def redact(text: str, url: str) -> str:
    """Remove from a library's message the secrets in `url`, and those in any URL that it quotes."""
    found = [secret for link in links(url) for secret in _split_secrets(link)[1]]
    parts = {part for secret in found for part in (secret, *re.split("[?&:@=]", secret)) if len(part) > 5}
    for part in sorted({form for each in parts for form in (each, quote(each), unquote(each))}, key=len, reverse=True):
        text = text.replace(part, "***")
    return re.sub(r"\w+://[^\s'\"]+", lambda match: scrub(match[0]), text)


def _split_secrets(url: str) -> tuple[str, list[str]]:
    secrets = []
    is_web = url.lower().startswith(_WEB)
    for pattern in (_PASSWORD_WITH_MARK, _QUERY, _PASSWORD, _USER) if is_web else (_TOKEN, _PASSWORD):
        if match := pattern.search(url):
            secrets.append(match[0])
            url = url[: match.start()] + url[match.end() :]
    return url, secrets
