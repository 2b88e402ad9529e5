"""HTTP helpers that the clients of engines, downloads and web storage share."""

import contextlib
import functools
import inspect
import math
import re
import string
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

if TYPE_CHECKING:
    from yarl import URL

_ORIGIN = re.compile(r"[^:/?#]+://[^/?#]*|")


def exact_url(address: str) -> "URL":
    """Return the URL with only what cannot be sent escaped. yarl would rewrite other escapes, and break a signature."""
    from yarl import URL

    rest = _ORIGIN.sub("", address, count=1)
    origin = URL(address.removesuffix(rest))
    return URL(f"{origin}{quote(rest, string.punctuation, errors='surrogateescape')}", encoded=True)


def reply_options() -> dict[str, Any]:
    """Return the options of a session that takes as many headers as a browser, and leaves bodies packed."""
    import aiohttp

    options = {"auto_decompress": False, "max_line_size": 1 << 17, "max_field_size": 1 << 17, "max_headers": 1000}
    known = inspect.signature(aiohttp.ClientSession).parameters  # older releases do not count headers
    return {name: value for name, value in options.items() if name in known}


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a reply asks to wait, if it does."""
    from email.utils import parsedate_to_datetime

    for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return seconds
    with contextlib.suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time()
    return None


@functools.lru_cache(1024)
def proxy_for(scheme: str, host: str) -> str | None:
    """Return the proxy that the environment names. aiohttp's `trust_env` would send .netrc too, and proxy loopback."""
    import urllib.request

    if host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get(scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")
