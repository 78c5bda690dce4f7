"""An open-loop sender: each request leaves at its appointed time, whatever became of the earlier ones.

A sender that waits for answers slows down with the server, and so hides the very queue that is under test. This one
also counts every latency from the appointed time, and records how late it was itself. It speaks just enough HTTP to
leave the processor to the servers, and only to loopback.

    samples = await send([port], evenly((2, 80), (10, 500)), timeout=1.0)
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from seawall._util.extras import needs_extra

with needs_extra("drill"):
    import httptools

LOOPBACK = "127.0.0.1"


class Sample(NamedTuple):
    """One request. `due` is its appointed time, and `lag` and `latency` count from that."""

    due: float
    lag: float
    latency: float
    status: int | None  # None: no answer within the timeout, or the connection failed

    @property
    def ok(self) -> bool:
        return self.status == 200

    @property
    def refused(self) -> bool:
        return self.status == 503


def evenly(*phases: tuple[float, float], start: float = 0.0) -> Iterator[float]:
    """Evenly spaced times, for phases of (seconds, requests a second) that follow one another."""
    for seconds, rate in phases:
        for number in range(round(seconds * rate)):
            yield start + number / rate
        start += seconds


async def send(
    ports: Sequence[int],
    schedule: Iterable[float],
    *,
    timeout: float,
    path: str | Callable[[], str] = "/",
    origin: float | None = None,
    on_sample: Callable[[Sample], object] | None = None,
) -> list[Sample]:
    """GET `path` from each port in turn, at the rising times of `schedule`, and return the samples in that order.

    Times are seconds after `origin`, a reading of `time.monotonic()` that defaults to now. A request that has no
    answer `timeout` seconds after its time is given up, and its connection closed.
    """
    zero = time.monotonic() if origin is None else origin
    pools = [_Pool(port) for port in ports]
    samples: list[Sample] = []

    async def request(pool: _Pool, due: float) -> None:
        lag, status = time.monotonic() - zero - due, None
        with contextlib.suppress(OSError):  # which TimeoutError is too
            async with asyncio.timeout(timeout - lag):
                status = await pool.get(path if isinstance(path, str) else path())
        latency = time.monotonic() - zero - due
        samples.append(sample := Sample(due, max(0.0, lag), latency, status if latency <= timeout else None))
        if on_sample is not None:
            on_sample(sample)

    try:
        async with asyncio.TaskGroup() as requests:
            for pool, due in zip(itertools.cycle(pools), schedule):
                await asyncio.sleep(zero + due - time.monotonic())
                requests.create_task(request(pool, due))
    finally:
        for pool in pools:
            pool.close()
    return sorted(samples, key=lambda sample: sample.due)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[int | None] | None = None

    def ask(self, request: bytes) -> asyncio.Future[int | None]:
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._settle(self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        self._settle(None)

    def _settle(self, status: int | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(status)


class _Pool:
    """Connections to one port. It opens another rather than wait for one, or the loop would not be open."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    async def get(self, path: str) -> int | None:
        connection = await self._take()
        try:
            return await connection.ask(f"GET {path} HTTP/1.1\r\nHost: {LOOPBACK}:{self._port}\r\n\r\n".encode())
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        finally:
            if not connection.transport.is_closing():
                self._idle.append(connection)

    async def _take(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        _, connection = await asyncio.get_running_loop().create_connection(_Connection, LOOPBACK, self._port)
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
