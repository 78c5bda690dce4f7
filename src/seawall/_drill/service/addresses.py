"""Decides which addresses a drill may send to. It only reads names and numbers, and opens no connection."""

import ipaddress
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from seawall._drill.errors import DrillError

# A host in lower case, and its port, or None for every port.
Permission = tuple[str, int | None]


def address_name(host: str, port: int | None) -> str:
    """`host:port`, or the path of a Unix socket, which has no port."""
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def plain_host(host: str) -> str:
    """One spelling for each host: in lower case, with no final dot, and an IPv4 address not in its IPv6 form."""
    host = host.lower().rstrip(".")
    return host.removeprefix("::ffff:") if "." in host else host


def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost`, or a numeric address that stays on this machine."""
    try:
        address = ipaddress.ip_address(plain_host(host))
    except ValueError:
        return plain_host(host) == "localhost"
    # A connection to 0.0.0.0 or :: goes to loopback.
    return address.is_loopback or address.is_unspecified


def read_permission(text: str) -> Permission:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and not (parts.path or parts.username or "*" in text):
            return plain_host(parts.hostname), parts.port
    except ValueError:
        pass
    raise DrillError(f"a dependency is named as HOST or HOST:PORT, such as db.example.com:5432 or [::1]:6379: {text!r}")


def is_named(host: str, port: int | None, permissions: Iterable[Permission]) -> bool:
    return any(named == plain_host(host) and named_port in (None, port) for named, named_port in permissions)


def may_reach(host: str, port: int, resolved: Sequence[str], permissions: Iterable[Permission]) -> bool:
    """A dependency gets traffic if the user named it, or if every address that its name resolves to is loopback."""
    return is_named(host, port, permissions) or (bool(resolved) and all(map(is_loopback, resolved)))
