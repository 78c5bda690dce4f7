"""Sends PostgreSQL's cancel request by calling libpq directly, for drivers that cannot send it safely.

psycopg2 keeps the GIL until the server has answered the request, and so does psycopg with a libpq older than 17. A
frozen server would then freeze the whole process. ctypes releases the GIL, and both drivers offer `pgconn_ptr` for it.
"""

import asyncio
import ctypes
import functools
import sys
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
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
        self._libpq.PQcancel(self._handle, reason, len(reason))

    async def send_from_thread(self) -> None:
        # The loop's own executor is small, and look-ups need it. A frozen server would fill it.
        sent: Future[None] = Future()
        sent.set_running_or_notify_cancel()

        def send() -> None:
            self.send()
            sent.set_result(None)

        threading.Thread(target=send, name="seawall-sql-interrupt", daemon=True).start()
        await asyncio.wrap_future(sent)


def psycopg2_has_wait_callback() -> bool:
    """eventlet and psycogreen set one, through which other greenlets run."""
    return sys.modules["psycopg2.extensions"].get_wait_callback() is not None


def for_psycopg2(driver: Any) -> CancelRequest | None:
    """Returns None where no request can be sent safely. Call this while the connection is idle."""
    if psycopg2_has_wait_callback():  # a blocking call would stop every greenlet
        return None
    return _request("psycopg2._psycopg", driver.pgconn_ptr)


def for_psycopg(driver: Any) -> CancelRequest | None:
    """Returns None where the driver's `cancel_safe()` is to be used. Call this while the connection is idle."""
    if sys.modules["psycopg"].capabilities.has_cancel_safe():
        return None
    return _request(type(driver.pgconn).__module__, driver.pgconn.pgconn_ptr)


def _request(extension_module: str, connection_pointer: int | None) -> CancelRequest | None:
    libpq = _linked_libpq(extension_module)
    return CancelRequest(libpq, connection_pointer) if libpq and connection_pointer else None


@functools.cache
def _linked_libpq(extension_module: str) -> ctypes.CDLL | None:
    """The copy of libpq that the module is linked with. On Windows it cannot be found in this way."""
    with suppress(KeyError, OSError, AttributeError):
        libpq = ctypes.CDLL(sys.modules[extension_module].__file__)
        libpq.PQgetCancel.argtypes, libpq.PQgetCancel.restype = [ctypes.c_void_p], ctypes.c_void_p
        libpq.PQfreeCancel.argtypes, libpq.PQfreeCancel.restype = [ctypes.c_void_p], None
        libpq.PQcancel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int]
        return libpq
    return None
