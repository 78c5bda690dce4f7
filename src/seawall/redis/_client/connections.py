"""Connections whose waits end with the attempt, and which record in its `CommandState` when a command is sent.

redis-py's timeouts hold for each read, so a dripping reply or a hung name look-up outlasts them. These subclasses leave
the protocol to redis-py, which closes a connection on any timeout: a late reply can reach no other command.
"""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import redis

from seawall._calls.opening import open_in_time
from seawall._util import clock
from seawall.redis._client import failover, private_names
from seawall.redis._client.command_state import BeforeSending, CommandState, current_state

T = TypeVar("T")

_A_YEAR = 365 * 24 * 3600


class _BoundedSocket:
    """Sets a socket's timeout to the attempt's time left, before each read and write."""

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
        return self._in_time(self._socket.recv, *args)

    def recv_into(self, *args: Any) -> int:
        return self._in_time(self._socket.recv_into, *args)

    def sendall(self, data: bytes) -> None:
        # The socket's own `sendall` is not used, because over TLS it restarts the timeout for each piece.
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[self._in_time(self._socket.send, rest) :]

    def _in_time(self, operation: Callable[..., T], *args: Any) -> T:
        """An operation that timed out has moved no bytes, so it is repeated if the attempt has gained time."""
        state = current_state.get()
        while True:
            self._arm(state)
            try:
                return operation(*args)
            except TimeoutError:
                if state is None or not state.extend():
                    raise

    def _arm(self, state: CommandState | None) -> None:
        # redis-py sets a timeout of 0 to poll the socket, and that must not become a wait.
        seconds = self._timeout if state is None or self._timeout == 0 else state.seconds_left()
        if seconds:
            # Once rounded, the timeout is usually the same as the last one, which saves a system call.
            seconds = math.ceil(seconds * 100) / 100
        if seconds != self._armed_for:
            self._socket.settimeout(seconds)
            self._armed_for = seconds


@contextmanager
def locked_in_time(lock: Any, state: CommandState) -> Iterator[None]:
    """Hold the lock of a client's single connection. The wait is bounded, since a blocking command may have it."""
    seconds = state.ends_at - clock.now()
    with BeforeSending(state):
        if not lock.acquire(timeout=-1 if seconds == math.inf else max(0.0, seconds)):
            raise redis.TimeoutError("Timeout waiting for the client's single connection")
    try:
        yield
    finally:
        lock.release()


@asynccontextmanager
async def alocked_in_time(lock: asyncio.Lock, state: CommandState) -> AsyncIterator[None]:
    """As `locked_in_time`. The wait ends when the attempt is cancelled."""
    with BeforeSending(state):
        await lock.acquire()
    try:
        yield
    finally:
        lock.release()


class BoundedConnection(private_names.SocketHook):
    """A mixin for any of redis-py's blocking connection classes."""

    def open_socket(self, connect: Any) -> _BoundedSocket:
        if (state := current_state.get()) is None:
            return _BoundedSocket(connect())
        threads = state.dependency._state.threads
        return _BoundedSocket(open_in_time(threads, connect, state.seconds_left(), TimeoutError))

    def send_packed_command(self: Any, command: Any, check_health: bool = True) -> None:
        if (state := current_state.get()) is not None and not state.preparing:
            if not private_names.is_connected(self) or self.health_check_interval:
                with BeforeSending(state):
                    self.connect()
                    if check_health:
                        self.check_health()
            state.sent, check_health = True, False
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
    """A late attempt is cancelled. redis-py's timer is off during attempts, since it can swallow a cancellation."""

    @property
    def socket_timeout(self) -> float | None:
        return self._socket_timeout if current_state.get() is None else None

    @socket_timeout.setter
    def socket_timeout(self, seconds: float | None) -> None:
        self._socket_timeout = seconds

    async def send_packed_command(self: Any, command: Any, check_health: bool = True) -> None:
        if (state := current_state.get()) is not None and not state.preparing:
            if not self.is_connected or self.health_check_interval:
                with BeforeSending(state):
                    await self.connect()
                    if check_health:
                        await self.check_health()
            state.sent, check_health = True, False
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
