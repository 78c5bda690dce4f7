"""Connecting within a time limit, for blocking clients.

`getaddrinfo` takes no timeout, so a name is looked up on a thread that can be left behind. That happens only for a new
connection, and callers who want the same name share one look-up, so a resolver that hangs cannot pile threads up.
"""

import ipaddress
import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from seawall._calls.opening import result_in_time
from seawall._util.clock import real_now
from seawall._util.forks import after_fork
from seawall._util.threads import ThreadPool

Connection = TypeVar("Connection")

# Clients restart a write's timeout whenever the peer takes some bytes. So we hand them one TLS record at a time, and
# check the time in between.
WRITE_BYTES = 16 * 1024

_MOST_LOOKUPS = 256
# A host's addresses share the time equally, but each gets at least this much, if that much is left.
_LEAST_SECONDS_FOR_AN_ADDRESS = 0.25


def connect_in_time(
    host: str,
    port: int,
    timeout: float | None,
    connect: Callable[[str, float | None], Connection],
    failures: tuple[type[Exception], ...],
) -> Connection:
    """Call `connect(address, seconds)` for each of the host's addresses, until one raises none of the `failures`."""
    if timeout is None or is_address(host):
        return connect(host, timeout)
    ends_at = real_now() + timeout
    addresses = look_up(host, port, timeout)
    while (left := ends_at - real_now()) > 0:
        seconds = min(left, max(left / len(addresses), _LEAST_SECONDS_FOR_AN_ADDRESS))
        try:
            return connect(addresses.pop(0), seconds)
        except failures:
            if not addresses:
                raise
    raise TimeoutError(f"connecting to {host} timed out")


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


def look_up(host: str, port: int, timeout: float) -> list[str]:
    """The host's addresses. Raises TimeoutError if the resolver has not answered in time."""
    new: Future[list[str]] = Future()
    lookup = _under_way.setdefault((host, port), new)
    if lookup is new:
        new.add_done_callback(lambda _: _under_way.pop((host, port), None))
        if not _threads.run_into(new, partial(_addresses, host, port)):
            new.set_exception(socket.gaierror(socket.EAI_AGAIN, f"no thread is free for looking up {host}"))
    try:
        return list(result_in_time(lookup, timeout, lambda: TimeoutError(f"looking up {host} timed out")))
    except socket.gaierror as error:
        raise socket.gaierror(*error.args) from None  # each caller needs an error object of its own


def _addresses(host: str, port: int) -> list[str]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise socket.gaierror(*error.args) from None
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, str(error)) from None
    if not found:
        raise socket.gaierror(socket.EAI_NONAME, "the name has no address")
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _forget_lookups() -> None:
    global _threads
    _threads = ThreadPool("lookup", _MOST_LOOKUPS)
    _under_way.clear()


_threads = ThreadPool("lookup", _MOST_LOOKUPS)
_under_way: dict[tuple[str, int], Future[list[str]]] = {}
after_fork(_forget_lookups)
