"""An open-loop sender: each request leaves at its appointed time, whatever became of the earlier ones.

A sender that waits for answers slows down with the server, and so hides the very queue that is under test. This one
also counts every latency from the appointed time, and records how late it was itself. It speaks just enough HTTP to
leave the processor to the servers, and only to loopback.

    samples = await send([port], evenly((2, 80), (10, 500)), timeout=1.0)

`send` asks for one path with GET. `send_to` takes targets that write their own requests and judge their own answers.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from seawall._util.extras import needs_extra

with needs_extra("service-drill"):
    import httptools

LOOPBACK = "127.0.0.1"
LONGEST_BODY = 2**20  # The rest of a longer body is read, and not kept.


class RequestSample(NamedTuple):
    """One request. `due` is its appointed time, and `lag` and `latency` count from that."""

    due: float
    lag: float
    latency: float
    status: int | None  # None: no answer within the timeout, or the connection failed
    accepted: bool | None = None  # None: the target has no judge, so a 200 is a success

    @property
    def ok(self) -> bool:
        return self.status == 200 if self.accepted is None else self.accepted

    @property
    def refused(self) -> bool:
        return self.status == 503


class LoadTarget(NamedTuple):
    """Where requests go, the bytes of the next one, and whether a status and a body are a good answer."""

    host: str
    port: int
    request: Callable[[], bytes]
    accepts: Callable[[int, bytes], bool] | None = None
    keep_alive: bool = True


class _ReceivedResponse(NamedTuple):
    status: int
    body: bytes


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
    on_sample: Callable[[RequestSample], object] | None = None,
) -> list[RequestSample]:
    """GET `path` from each port in turn, as `send_to` describes."""

    def request(port: int) -> bytes:
        return f"GET {path if isinstance(path, str) else path()} HTTP/1.1\r\nHost: {LOOPBACK}:{port}\r\n\r\n".encode()

    targets = [LoadTarget(LOOPBACK, port, functools.partial(request, port)) for port in ports]
    return await send_to(targets, schedule, timeout=timeout, origin=origin, on_sample=on_sample)


async def send_to(
    targets: Sequence[LoadTarget],
    schedule: Iterable[float],
    *,
    timeout: float,
    until: float = math.inf,
    origin: float | None = None,
    on_sample: Callable[[RequestSample], object] | None = None,
) -> list[RequestSample]:
    """Send to each target in turn, at the rising times of `schedule`, and return the samples in that order.

    Times are seconds after `origin`, a reading of `time.monotonic()` that defaults to now. A request that has no
    answer `timeout` seconds after its time, or by the time `until`, is given up, and its connection closed.
    """
    zero = time.monotonic() if origin is None else origin
    pools = [_TargetPool(target) for target in targets]
    samples: list[RequestSample] = []

    async def request(pool: _TargetPool, due: float) -> None:
        lag, answer = time.monotonic() - zero - due, None
        with contextlib.suppress(OSError):  # which TimeoutError is too
            async with asyncio.timeout(min(timeout, until - due) - lag):
                answer = await pool.ask()
        sample = RequestSample(due, max(0.0, lag), time.monotonic() - zero - due, None)
        if answer is not None and sample.latency <= timeout:
            accepts = pool.target.accepts
            sample = sample._replace(status=answer.status, accepted=accepts(*answer) if accepts else None)
        samples.append(sample)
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


class _TargetConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[_ReceivedResponse | None] | None = None
        self._body = bytearray()
        self._states_its_length = self._ends_at_close = False

    def ask(self, request: bytes) -> asyncio.Future[_ReceivedResponse | None]:
        self._answer = asyncio.get_running_loop().create_future()
        self._body.clear()
        self._states_its_length = self._ends_at_close = False
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._states_its_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._ends_at_close = not self._states_its_length and self._parser.get_status_code() >= 200

    def on_body(self, body: bytes) -> None:
        self._body += body[: LONGEST_BODY - len(self._body)]

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() < 200:
            return  # An interim answer, such as 103 Early Hints, comes before the real one.
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._settle(is_whole=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._settle(is_whole=self._ends_at_close and exc is None)

    def _settle(self, *, is_whole: bool) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(
                _ReceivedResponse(self._parser.get_status_code(), bytes(self._body)) if is_whole else None
            )


class _TargetPool:
    """Connections to one target. It opens another rather than wait for one, or the loop would not be open."""

    def __init__(self, target: LoadTarget) -> None:
        self.target = target
        self._idle: list[_TargetConnection] = []

    async def ask(self) -> _ReceivedResponse | None:
        connection = await self._take()
        try:
            return await connection.ask(self.target.request())
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        finally:
            if not self.target.keep_alive:
                connection.transport.close()
            elif not connection.transport.is_closing():
                self._idle.append(connection)

    async def _take(self) -> _TargetConnection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(_TargetConnection, self.target.host, self.target.port)
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
