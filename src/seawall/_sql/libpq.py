"""Sends PostgreSQL's cancel request for a psycopg2 connection, by calling libpq directly.

psycopg2's own `cancel()` keeps the GIL until the server answers, so a frozen server would freeze the whole process.
ctypes releases the GIL. psycopg2 documents `pgconn_ptr` for calls like this one.
"""

import ctypes
import functools
import importlib
import weakref
from typing import Any


class CancelRequest:
    """It holds a copy of the connection's address and key, so it is safe to send after the connection has closed."""

    def __init__(self, libpq: ctypes.CDLL, connection_pointer: int) -> None:
        self._libpq = libpq
        self._handle = libpq.PQgetCancel(connection_pointer)
        weakref.finalize(self, libpq.PQfreeCancel, self._handle).atexit = False

    def send(self) -> None:
        """Blocks until the server has taken the request, or cannot be reached."""
        reason = ctypes.create_string_buffer(256)
        if not self._libpq.PQcancel(self._handle, reason, len(reason)):
            raise ConnectionError(reason.value.decode(errors="replace"))


def cancel_request(driver: Any) -> CancelRequest | None:
    """Call this on the thread that uses the connection. Returns None where no request can be sent safely."""
    libpq, pointer = _libpq(), driver.pgconn_ptr
    # gevent and eventlet set a wait callback. Under them, a blocking call would stop every greenlet.
    if libpq is None or not pointer or importlib.import_module("psycopg2.extensions").get_wait_callback():
        return None
    return CancelRequest(libpq, pointer)


@functools.cache
def _libpq() -> ctypes.CDLL | None:
    """The copy of libpq that psycopg2 is linked with. A static build, as on Windows, does not export it."""
    try:
        libpq = ctypes.CDLL(importlib.import_module("psycopg2._psycopg").__file__)
        libpq.PQgetCancel.argtypes, libpq.PQgetCancel.restype = [ctypes.c_void_p], ctypes.c_void_p
        libpq.PQfreeCancel.argtypes, libpq.PQfreeCancel.restype = [ctypes.c_void_p], None
        libpq.PQcancel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int]
    except (ImportError, OSError, AttributeError):
        return None
    return libpq
