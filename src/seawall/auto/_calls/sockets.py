"""Holds the blocking clients to their time, by shortening each wait on a socket.

A client's own timeout is for one read, so an answer that drips never trips it. Here each wait gets only what is left.
A socket is touched only during a call, or while it delivers the rest of that call's answer.
"""

import socket
import ssl
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from seawall._startup.import_hooks import when_imported
from seawall.auto import _hook, _patching
from seawall.auto._calls.call import latest
from seawall.auto._patching import Function

_READS = ("recv", "recv_into", "read")
_CONNECTS = ("connect", "do_handshake")


def patch() -> None:
    _patch_class(socket.socket, "connect", "recv", "recv_into", "send", "sendall")
    # Its other methods call these.
    _patch_class(ssl.SSLSocket, "do_handshake", "read", "send")
    when_imported(
        "gevent.socket", lambda module: _patch_class(module.socket, "connect", *_READS[:2], "send", "sendall")
    )
    when_imported("gevent.ssl", lambda module: _patch_class(module.SSLSocket, "do_handshake", "read", "send"))


def _patch_class(kind: type, *names: str) -> None:
    # After gevent has patched the standard library, its classes are the standard library's too.
    if _hook.is_watching() and "_seawall_is_patched" not in vars(kind):
        _patching.replace(kind, "_seawall_is_patched", True)
        for name in names:
            _patching.wrap(kind, name, partial(_bounded, is_read=name in _READS, is_connect=name in _CONNECTS))


def _bounded(original: Function, *, is_read: bool, is_connect: bool) -> Function:
    def bounded(sock: Any, *arguments: Any, **keywords: Any) -> Any:
        call = latest.get()
        if call is None or not call.is_blocking:
            return original(sock, *arguments, **keywords)
        if call.attempt is not None:
            call.has_read |= is_read
            if call.has_tail:
                call.socket = weakref.ref(sock)
        elif call.socket is None or call.socket() is not sock:
            return original(sock, *arguments, **keywords)
        own = sock.gettimeout()
        while True:
            left = call.seconds_left(connecting=is_connect and own is None)
            if left is None or own == 0 or (own is not None and own <= left):
                return original(sock, *arguments, **keywords)
            if left <= 0:
                raise call.ran_out_of_time()
            sock.settimeout(left)
            try:
                return original(sock, *arguments, **keywords)
            except TimeoutError as error:
                if error.errno is not None:
                    raise  # the system gave up on the connection before the time was up
                # The limit can be lifted during a wait. A read that timed out has taken nothing, so it can go on.
                if not (is_read and call.has_more_time()):
                    raise call.ran_out_of_time() from None
            finally:
                with suppress(OSError):  # it has been closed
                    sock.settimeout(own)

    return bounded
