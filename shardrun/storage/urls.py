"""Tell URLs from paths, and keep the secrets in them out of everything that is shown or stored."""

import re

STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
"""The schemes of stores with conditional writes, and the extra that each needs."""

_URL = re.compile(r"(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]*)://")
# Cloud keys hold slashes, and people paste them unescaped. Digits and then a slash are a port.
_PASSWORD = re.compile(r"(?<=://)[^/:\[]*:(?!\d*/)[^@]*@(?:[^/]*@)?")
_PASSWORD_WITH_MARK = re.compile(r"(?<=://)[^/:\[?@]*:(?!\d*[/?])[^/?@]*\?[^@]*@")  # its "?" begins no query
_USER = re.compile(r"(?<=://)[^/]*@")
SIGNED = r"\?(?:[^/?\s]*&)?(?=[\w.-]*(?:sig|token|key|secret|passw|credential|auth))[\w.-]*+="
"""The start of a query that looks like credentials. In a bucket, any other question mark is part of a name."""
_TOKEN = re.compile(f"{SIGNED}.*", re.I | re.S)
_QUERY = re.compile(r"\?.+", re.S)
_LINK = re.compile(r"::(?=\w+(?:://|::))")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def scheme(url: str) -> str:
    """Return "s3" for s3://bucket, and the outermost one of a chain such as zip://a::s3://bucket/b.zip."""
    return re.split("://|::", url, maxsplit=1)[0]


def links(url: str) -> list[str]:
    """Split a chain of URLs. A single URL is a chain of one."""
    return _LINK.split(url)


def store_of(url: str) -> str | None:
    """Return "s3", "gcs" or "azure" for a bucket's URL, and None for any other, or for a chain."""
    return STORES.get(scheme(url)) if len(links(url)) == 1 else None


def has_secret(url: str) -> bool:
    """Whether a location holds a password or a token."""
    return scrub(url) != url


def scrub(location: str) -> str:
    """Return a location without its passwords and tokens, safe to show and to store."""
    return "::".join(_split_secrets(link)[0] for link in links(location)) if is_url(location) else location


def secrets_in(location: str) -> list[str]:
    """Return what `scrub` leaves out."""
    return [secret for link in links(location) for secret in _split_secrets(link)[1]] if is_url(location) else []


def _split_secrets(url: str) -> tuple[str, list[str]]:
    secrets = []
    is_web = scheme(url).lower().endswith(("http", "https"))
    for pattern in (_PASSWORD_WITH_MARK, _QUERY, _PASSWORD, _USER) if is_web else (_TOKEN, _PASSWORD):
        # Past the last "@", each "://" would begin another vain search to the end.
        if match := pattern.search(url, 0, url.rfind("@") + 1 if "@" in pattern.pattern else len(url)):
            secrets.append(match[0])
            url = url[: match.start()] + url[match.end() :]
    return url, secrets
