"""Finds a request's client address, for `client_ip` and for the health probes.

Anyone can write `X-Forwarded-For`, so only the entries that a trusted proxy added are used.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from seawall._calls.rate_limiter.limiter import Key, fingerprint, key_text
from seawall._server.request import Request
from seawall._util import validation

Address = IPv4Address | IPv6Address

# The key of every caller that has no address, as on a Unix socket.
UNKNOWN = "unknown"

_LONGEST_ADDRESS = 64
_MOST_HOPS = 32
# Not `is_private`, which also holds for the ranges that are reserved for documentation and benchmarks.
_PRIVATE_NETWORKS = (
    "127.0.0.0/8 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 169.254.0.0/16 100.64.0.0/10 ::1 fc00::/7 fe80::/10"
)
# Starlette's test client gives this in place of an address.
_TEST_CLIENT = "testclient"
_CLIENT_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip", "cf-connecting-ip", "true-client-ip")
_PROXY_HEADERS = (*_CLIENT_HEADERS, "x-forwarded-host", "x-forwarded-proto", "x-envoy-external-address", "via")


class ClientAddress(str):
    """A key that `client_ip` found, as against the same text in a header."""

    __slots__ = ()


class TrustedProxies:
    """Addresses and networks, and "unix" for a proxy on a Unix socket. Ask it `peer in proxies`."""

    def __init__(self, proxies: Iterable[str] | str) -> None:
        if not isinstance(proxies, Iterable):
            raise TypeError(f'trusted_proxies must be addresses or networks, as in ["10.0.0.0/8"], not {proxies!r}')
        names = [str(name).strip() for name in (proxies.split(",") if isinstance(proxies, str) else proxies)]
        self._unix = "unix" in names
        self._networks = [_network(name) for name in names if name not in ("unix", "")]

    def __contains__(self, peer: Address | str | None) -> bool:
        if not peer:
            return self._unix
        address = _address(peer) if isinstance(peer, str) else peer
        return address is not None and any(address in network for network in self._networks)


def client_ip(*, trusted_proxies: Iterable[str] | str | int = (), ipv6_prefix: int = 64) -> Callable[[Request], str]:
    """A `key=` function that gives the client's address.

    `trusted_proxies` is the addresses or networks of your own proxies, or how many of them every request passes.
    An IPv6 client owns a whole network and can change address at will, so its key is its first `ipv6_prefix` bits.
    """
    hops, proxies = 0, TrustedProxies(())
    if isinstance(trusted_proxies, int):
        hops = validation.count("trusted_proxies", trusted_proxies, least=0)
    else:
        proxies = TrustedProxies(trusted_proxies)
    if validation.count("ipv6_prefix", ipv6_prefix) > 128:
        raise ValueError(f"ipv6_prefix must be at most 128, not {ipv6_prefix}")

    def key(request: Request) -> str:
        client = _address(request.peer or "")
        if hops or request.peer in proxies:
            # Each proxy appends the address that it saw. So read from the right, up to the first untrusted address.
            forwarded = request.headers.get("x-forwarded-for", "").rsplit(",", _MOST_HOPS)
            for hop, entry in enumerate(reversed(forwarded), 1):
                if (address := _address(entry)) is None:
                    break
                client = address
                if hop >= hops and client not in proxies:
                    break
        if isinstance(client, IPv6Address) and ipv6_prefix < 128:
            return ClientAddress(IPv6Network((int(client), ipv6_prefix), strict=False))
        return ClientAddress(UNKNOWN if client is None else client)

    return key


peer_address = client_ip()


def is_insider(request: Request) -> bool:
    """Whether the request comes straight from a private address. Behind a proxy, everyone's address is private."""
    is_private = request.peer == _TEST_CLIENT or request.peer in _private_networks()
    return is_private and not any(name in request.headers for name in _PROXY_HEADERS)


def is_untrusted_proxy(request: Request, key: str) -> bool:
    """Whether `key`, which `client_ip` found, is the address of a proxy that speaks for another client."""
    named = [request.headers[name] for name in _CLIENT_HEADERS if name in request.headers]
    # A server such as uvicorn may already have put the forwarded address in the peer's place.
    if not named or (request.peer and any(request.peer in value for value in named)):
        return False
    return (not request.peer or request.peer in _private_networks()) and key == peer_address(request)


@lru_cache(maxsize=1)
def _private_networks() -> TrustedProxies:
    return TrustedProxies(_PRIVATE_NETWORKS.split())


def log_identifier(key: Key) -> str:
    """What a log may say of a client: an address as it is. Any other key may be a secret, and is hashed."""
    text = key_text(key)
    if text == UNKNOWN:
        return text
    try:
        # After a "%" an IPv6 address may hold any text.
        if len(text) <= _LONGEST_ADDRESS and "%" not in text and ip_network(text):
            return text
    except ValueError:
        pass
    return f"sha256:{fingerprint(text)[:12]}"


def _network(name: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(name, strict=False)
    except ValueError:
        raise ValueError(f'trusted_proxies takes addresses and networks such as "10.0.0.0/8", not {name!r}') from None
    if network.prefixlen == 0:
        raise ValueError(f"trusted_proxies={name!r} would let every client choose its own address: name your proxies")
    return network


def _address(text: str) -> Address | None:
    text = text.strip()
    return _parse_address(text) if len(text) <= _LONGEST_ADDRESS else None


@lru_cache(maxsize=1024)
def _parse_address(text: str) -> Address | None:
    # Some load balancers add the port.
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
