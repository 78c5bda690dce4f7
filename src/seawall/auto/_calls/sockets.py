"""Holds the blocking clients to their time, by shortening each wait on a socket.

A client's own timeout is for one read, so an answer that drips never trips it. Here each wait gets only what is left.
A socket is touched only during a call, or while it delivers the rest of that call's answer.
"""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from seawall._http_client import connecting
from seawall._startup.import_hooks import when_imported
from seawall.auto import _hook, _patching
from seawall.auto._calls.call import HostCall, latest
from seawall.auto._patching import Function

# A connection's empty buffer takes this much without waiting, so a small request needs no timeout to be sent.
_BYTES_THAT_NEVER_WAIT = 4096
_PIECE_BYTES = 65_536

_is_address = lru_cache(maxsize=256)(connecting.is_address)


def patch() -> None:
    _patch_plain(socket)
    _patch_tls(ssl)
    _patching.wrap(socket, "getaddrinfo", _look_up)
    when_imported("gevent.socket", _patch_plain)
    when_imported("gevent.ssl", _patch_tls)


def _patch_plain(module: Any) -> None:
    write_all = partial(_write, sends_all=True)
    _patch_class(module.socket, connect=_connect, recv=_read, recv_into=_read, send=_write, sendall=write_all)


def _patch_tls(module: Any) -> None:
    # Its other methods call these.
    _patch_class(module.SSLSocket, do_handshake=_connect, read=_read, send=_write)


def _patch_class(kind: type, **wrappers: Callable[[Function], Function]) -> None:
    # After gevent has patched the standard library, its classes are the standard library's too.
    if _hook.is_watching() and "_seawall_is_patched" not in vars(kind):
        _patching.replace(kind, "_seawall_is_patched", True)
        for name, wrapper in wrappers.items():
            _patching.wrap(kind, name, wrapper)


def _look_up(original: Function) -> Function:
    def getaddrinfo(host: Any, port: Any, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        left = call.seconds_left() if call is not None and call.attempt is not None and call.is_blocking else None
        if call is None or left is None or not isinstance(host, str) or _is_address(host):
            return original(host, port, *arguments, **keywords)
        # The look-up runs on another thread, in a copy of this context, and must not come back here.
        token = latest.set(None)
        try:
            addresses = connecting.look_up(host, port, max(left, 0.0))
        except TimeoutError:
            raise call.ran_out_of_time() from None
        finally:
            latest.reset(token)
        found = []
        for address in addresses:
            with suppress(socket.gaierror):  # the caller asked for the other family of addresses
                found += original(address, port, *arguments, **keywords)
        return found or original(host, port, *arguments, **keywords)

    return getaddrinfo


def _connect(original: Function) -> Function:
    def connect(sock: Any, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        if call is None or call.attempt is None or not call.is_blocking:
            return original(sock, *arguments, **keywords)
        left = call.seconds_left()
        if left is None and sock.gettimeout() is None:
            left = call.seconds_to_connect()
        return _within(left, call, original, sock, arguments, keywords)

    return connect


def _write(original: Function, *, sends_all: bool = False) -> Function:
    def write(sock: Any, data: Any, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        if call is None or not call.is_blocking or not call.uses(sock):
            return original(sock, data, *arguments, **keywords)
        call.bytes_sent += len(data) if type(data) is bytes else memoryview(data).nbytes
        if call.bytes_sent <= _BYTES_THAT_NEVER_WAIT and not call.is_late:
            return original(sock, data, *arguments, **keywords)
        if not (sends_all and call.sends_in_pieces(sock)):
            return _within(call.seconds_left(), call, original, sock, (data, *arguments), keywords)
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            _within(call.seconds_left(), call, original, sock, (piece, *arguments), keywords)
        return None

    return write


def _read(original: Function) -> Function:
    def read(sock: Any, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        if call is None or not call.is_blocking or not call.uses(sock):
            return original(sock, *arguments, **keywords)
        # A timeout of 0 does not count: redis-py sets it for a moment, to check a connection before each command.
        if call.idle_timeout is not None and sock.gettimeout():
            call.leave_waiting_to_client()
        return _within(call.seconds_left(), call, original, sock, arguments, keywords, can_resume=True)

    return read


def _within(
    seconds: float | None,
    call: HostCall,
    operation: Function,
    sock: Any,
    arguments: Any,
    keywords: Any,
    can_resume: bool = False,
) -> Any:
    """A read that timed out has taken nothing. So it `can_resume`, if the call's limit was lifted while it waited."""
    own = sock.gettimeout()
    while seconds is not None and own != 0 and (own is None or seconds < own):
        if seconds <= 0:
            raise call.ran_out_of_time()
        sock.settimeout(seconds)
        try:
            return operation(sock, *arguments, **keywords)
        except TimeoutError as error:
            if error.errno is not None:
                raise  # the system gave up on the connection before the time was up
            if not (can_resume and call.has_more_time()):
                raise call.ran_out_of_time() from None
        finally:
            if sock.fileno() != -1:
                sock.settimeout(own)
        seconds = call.seconds_left()
    return operation(sock, *arguments, **keywords)
