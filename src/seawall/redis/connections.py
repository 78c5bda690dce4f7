"""Connections that end by the clock, and know whether a command has left.

redis-py's timeouts hold for each read, so a dripping reply or a hung name look-up outlasts them. These subclasses
leave the protocol to redis-py, which closes a connection on any timeout: a late reply can reach no other command.
"""

import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import redis

from seawall.calls import clock
from seawall.calls.dependency import Dependency
from seawall.calls.opening import open_in_time


class Exchange:
    """`with Exchange(...)` bounds all that the block does on our connections."""

    __slots__ = ("_token", "connecting", "dependency", "ends_at", "sent")

    def __init__(self, dependency: Dependency, ends_at: float) -> None:
        self.dependency, self.ends_at = dependency, ends_at
        self.sent = self.connecting = False

    def __enter__(self) -> None:
        self._token = _exchange.set(self)

    def __exit__(self, *exception: object) -> None:
        _exchange.reset(self._token)

    def seconds_left(self) -> float | None:
        if (seconds := self.ends_at - clock.now()) <= 0:
            raise TimeoutError("timed out")
        return None if seconds == math.inf else seconds


_exchange: ContextVar[Exchange | None] = ContextVar("seawall.redis.exchange", default=None)


class _BoundedSocket:
    def __init__(self, wrapped: socket.socket) -> None:
        self._socket = wrapped
        self._timeout = self._armed_for = wrapped.gettimeout()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def gettimeout(self) -> float | None:
        return self._timeout

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def recv(self, *args: Any) -> bytes:
        return self._armed().recv(*args)

    def recv_into(self, *args: Any) -> int:
        return self._armed().recv_into(*args)

    def sendall(self, data: bytes) -> None:
        # Not the socket's own `sendall`: over TLS it starts the timeout afresh for each piece.
        rest = memoryview(data).cast("B")
        while rest:
            sock = self._armed()
            _note_sending()
            rest = rest[sock.send(rest) :]

    def _armed(self) -> socket.socket:
        exchange = _exchange.get()
        # A timeout of 0 is redis-py looking whether anything has come.
        seconds = self._timeout if exchange is None or self._timeout == 0 else exchange.seconds_left()
        if seconds:
            seconds = math.ceil(seconds * 100) / 100  # so that most calls find it set already, and save a system call
        if seconds != self._armed_for:
            self._socket.settimeout(seconds)
            self._armed_for = seconds
        return self._socket


def _note_sending() -> None:
    if (exchange := _exchange.get()) is not None and not exchange.connecting:
        exchange.sent = True


def _note_connecting(connecting: bool) -> None:
    if (exchange := _exchange.get()) is not None:
        exchange.connecting = connecting


@contextmanager
def in_time(lock: Any) -> Iterator[None]:
    """Hold a lock that another thread may keep for the whole of a blocking command."""
    seconds = math.inf if (exchange := _exchange.get()) is None else exchange.ends_at - clock.now()
    if not lock.acquire(timeout=-1 if seconds == math.inf else max(0.0, seconds)):
        raise redis.TimeoutError("Timeout waiting for the client's single connection")
    try:
        yield
    finally:
        lock.release()


class BoundedConnection:
    """Goes before any of redis-py's connection classes."""

    _sock: object

    def _connect(self) -> _BoundedSocket:
        connect, exchange = super()._connect, _exchange.get()  # type: ignore[misc]
        if exchange is None:
            return _BoundedSocket(connect())
        threads = exchange.dependency.guard.threads
        return _BoundedSocket(open_in_time(threads, connect, exchange.seconds_left(), TimeoutError))

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        if self._sock:
            return
        _note_connecting(True)
        try:
            super().connect_check_health(*args, **kwargs)  # type: ignore[misc]
        finally:
            _note_connecting(False)


class AsyncBoundedConnection:
    """An exchange is ended by cancelling it. redis-py's own timer is off meanwhile: it can swallow a cancellation."""

    @property
    def socket_timeout(self) -> float | None:
        return self._socket_timeout if _exchange.get() is None else None

    @socket_timeout.setter
    def socket_timeout(self, seconds: float | None) -> None:
        self._socket_timeout = seconds

    async def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        _note_connecting(True)
        try:
            await super().connect_check_health(*args, **kwargs)  # type: ignore[misc]
        finally:
            _note_connecting(False)

    async def _send_packed_command(self, command: Any) -> None:
        _note_sending()
        await super()._send_packed_command(command)  # type: ignore[misc]
