"""Connections whose waits end with the attempt, and which record in its `CommandState` when a command is sent.

redis-py's timeouts hold for each read, so a dripping reply or a hung name look-up outlasts them. These subclasses leave
the protocol to redis-py, which closes a connection on any timeout: a late reply can reach no other command.
"""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import redis

from seawall._calls.opening import open_in_time
from seawall._util import clock
from seawall.redis._client import failover, private_names
from seawall.redis._client.command_state import BeforeSending, CommandState, current_exchange

_A_YEAR = 365 * 24 * 3600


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
            rest = rest[self._armed().send(rest) :]

    def _armed(self) -> socket.socket:
        exchange = current_exchange.get()
        # A timeout of 0 is redis-py looking whether anything has come.
        seconds = self._timeout if exchange is None or self._timeout == 0 else exchange.seconds_left()
        if seconds:
            seconds = math.ceil(seconds * 100) / 100  # so that most calls find it set already, and save a system call
        if seconds != self._armed_for:
            self._socket.settimeout(seconds)
            self._armed_for = seconds
        return self._socket


@contextmanager
def in_time(lock: Any, exchange: CommandState) -> Iterator[None]:
    """Hold a lock that another thread may keep for the whole of a blocking command."""
    seconds = exchange.ends_at - clock.now()
    with BeforeSending(exchange):
        if not lock.acquire(timeout=-1 if seconds == math.inf else max(0.0, seconds)):
            raise redis.TimeoutError("Timeout waiting for the client's single connection")
    try:
        yield
    finally:
        lock.release()


@asynccontextmanager
async def ain_time(lock: asyncio.Lock, exchange: CommandState) -> AsyncIterator[None]:
    """As `in_time`. The wait ends when the attempt is cancelled."""
    with BeforeSending(exchange):
        await lock.acquire()
    try:
        yield
    finally:
        lock.release()


class BoundedConnection(private_names.SocketHook):
    """Goes before any of redis-py's connection classes."""

    def open_socket(self, connect: Any) -> _BoundedSocket:
        if (exchange := current_exchange.get()) is None:
            return _BoundedSocket(connect())
        threads = exchange.dependency._state.threads
        return _BoundedSocket(open_in_time(threads, connect, exchange.seconds_left(), TimeoutError))

    def send_packed_command(self: Any, command: Any, check_health: bool = True) -> None:
        if (exchange := current_exchange.get()) is not None and not exchange.preparing:
            if not private_names.is_connected(self) or self.health_check_interval:
                with BeforeSending(exchange):
                    self.connect()
                    if check_health:
                        self.check_health()
            exchange.sent, check_health = True, False
        super().send_packed_command(command, check_health)  # type: ignore[misc]

    def read_response(self, *args: Any, **options: Any) -> Any:
        # Before 8.1, a subscriber would be cut off by `socket_timeout`.
        is_quiet = private_names.IS_BEFORE_8_1 and options.get("push_request")
        if sock := private_names.socket_of(self) if is_quiet else None:
            usual = sock.gettimeout()
            sock.settimeout(None)
        try:
            return super().read_response(*args, **options)  # type: ignore[misc]
        except redis.ResponseError as error:
            _note_error_reply(self, error)
            raise
        finally:
            if sock:
                sock.settimeout(usual)


class AsyncBoundedConnection:
    """An exchange is ended by cancelling it. redis-py's own timer is off meanwhile: it can swallow a cancellation."""

    @property
    def socket_timeout(self) -> float | None:
        return self._socket_timeout if current_exchange.get() is None else None

    @socket_timeout.setter
    def socket_timeout(self, seconds: float | None) -> None:
        self._socket_timeout = seconds

    async def send_packed_command(self: Any, command: Any, check_health: bool = True) -> None:
        if (exchange := current_exchange.get()) is not None and not exchange.preparing:
            if not self.is_connected or self.health_check_interval:
                with BeforeSending(exchange):
                    await self.connect()
                    if check_health:
                        await self.check_health()
            exchange.sent, check_health = True, False
        await super().send_packed_command(command, check_health)  # type: ignore[misc]

    async def read_response(self, *args: Any, **options: Any) -> Any:
        if private_names.IS_BEFORE_8_1 and options.get("push_request") and options.get("timeout") is None:
            options["timeout"] = _A_YEAR  # None would mean `socket_timeout`.
        try:
            return await super().read_response(*args, **options)  # type: ignore[misc]
        except redis.ResponseError as error:
            _note_error_reply(self, error)
            raise


def _note_error_reply(connection: Any, error: redis.ResponseError) -> None:
    failover.note_error_reply(connection, error)
    if private_names.IS_BEFORE_8_1:
        private_names.raise_cluster_error(error)
