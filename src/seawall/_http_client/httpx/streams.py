"""The body of a streamed httpx response: it holds the dependency's slot, and may be silent only for so long."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any

from seawall._http_client.exchange import MOST_FAILED_BODY, Exchange, active


class _BaseStream:
    def __init__(self, stream: Any, exchange: Exchange, library: ModuleType) -> None:
        self._let_go: Callable[[], None] = lambda: None
        self._stream = stream
        self._exchange = exchange
        self._library = library
        self._chunks: Any = None
        # The chunks that were read within the attempt, and that the caller has yet to get.
        self._ahead: deque[bytes] = deque()
        self._ahead_bytes = 0
        # Whether the body has been read to its end, and whether it was too long to keep whole.
        self._ended = self._is_truncated = False

    @property
    def elapsed(self) -> object:
        """httpx2 asks the stream for the response's `elapsed`."""
        return getattr(self._stream, "elapsed", None)

    def keep_slot(self) -> None:
        self._let_go = self._exchange.attempt.keep_slot()

    def _keep(self, chunk: bytes | None) -> None:
        if chunk is None:
            self._ended = True
        else:
            self._ahead.append(chunk)
            self._ahead_bytes += len(chunk)

    def _read_before(self) -> Iterator[bytes]:
        while self._ahead:
            yield self._ahead.popleft()
        if self._is_truncated:
            raise self._library.ReadError(self._exchange.truncated_body_message())

    def __del__(self) -> None:
        self._let_go()


class SyncStream(_BaseStream):
    def read_ahead(self, least: int) -> None:
        while not self._ended and self._ahead_bytes < least:
            self._keep(self._next())

    def drain(self) -> None:
        self.read_ahead(MOST_FAILED_BODY + 1)
        self._is_truncated = not self._ended
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._read_before()
            while not self._ended and (chunk := self._next_in_time()) is not None:
                yield chunk
        finally:
            self.close()

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._let_go()

    def _next(self) -> bytes | None:
        self._chunks = self._chunks or iter(self._stream)
        return next(self._chunks, None)

    def _next_in_time(self) -> bytes | None:
        exchange = self._exchange
        exchange.restart_idle_timeout()
        token = active.set(exchange)
        try:
            return self._next()
        except self._library.TimeoutException as error:
            if exchange.progress.is_late:
                raise exchange.idle_error() from error
            raise
        finally:
            active.reset(token)


class AsyncStream(_BaseStream):
    async def read_ahead(self, least: int) -> None:
        while not self._ended and self._ahead_bytes < least:
            self._keep(await self._next())

    async def drain(self) -> None:
        await self.read_ahead(MOST_FAILED_BODY + 1)
        self._is_truncated = not self._ended
        await self.aclose()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for early in self._read_before():
            yield early
        try:
            while not self._ended and (chunk := await self._exchange.within_idle_timeout(self._next())) is not None:
                yield chunk
        except (Exception, asyncio.CancelledError):
            await self.aclose()
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._let_go()

    async def _next(self) -> bytes | None:
        self._chunks = self._chunks or aiter(self._stream)
        return await anext(self._chunks, None)
