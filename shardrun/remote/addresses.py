"""Tell the public web from this machine and the networks that it is on."""

import functools
import re
import socket
from ipaddress import ip_address, ip_network
from urllib.parse import unquote

from shardrun.util.http import proxy_for

# What `ipaddress` itself calls private differs between releases of Python.
_PRIVATE = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16
    198.18.0.0/15 224.0.0.0/3 ::/96 64:ff9b:1::/48 fc00::/6"""
_NETWORKS = [ip_network(each) for each in _PRIVATE.split()]
_ENDING_IN_IPV4 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_LOCAL_NAME = re.compile(r"[^.]*|.*\.(localhost|localdomain|local|internal|lan|home\.arpa|invalid)")


def is_private_address(host: str) -> bool:
    """Whether a host is a loopback, private or link-local address, in any spelling. A name is not looked up."""
    try:
        address = ip_address(host.partition("%")[0] if ":" in host else socket.inet_aton(unquote(host).rstrip(".")))
    except (OSError, ValueError):
        return False
    if any(address in network for network in _ENDING_IN_IPV4):
        address = ip_address(address.packed[-4:])
    return any(address in network for network in _NETWORKS)


@functools.lru_cache(10_000)
def is_public(host: str) -> bool:
    """Whether a host has only public addresses. In doubt it is public, unless its name is of a local kind."""
    try:
        found = socket.getaddrinfo(host, 80, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        # Behind a proxy, this machine may know no name of the public web.
        is_proxied = proxy_for("https", host) or proxy_for("http", host)
        may_exist = is_proxied or (isinstance(error, OSError) and error.errno not in _NO_SUCH_NAME)
        return bool(may_exist) and not _LOCAL_NAME.fullmatch(host.rstrip("."))
    return not any(is_private_address(str(address[0])) for *_, address in found)


def beside_public(host: str) -> str:
    """Return the end of the error for a row that its column may not reach."""
    return f"and its column also names the public web ({host}). If you trust such rows, give them a table of their own."
