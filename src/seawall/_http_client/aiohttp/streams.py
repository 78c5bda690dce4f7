"""Reads a response's body within the attempt, or else bounds it as a stream.

aiohttp itself returns every response before its body has arrived.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

from aiohttp import ClientPayloadError, ClientResponse, StreamReader
from aiohttp.base_protocol import BaseProtocol

from seawall._http_client.aiohttp.private_names import HookedReader, let_be_collected
from seawall._http_client.exchange import Exchange


async def read_ahead(response: ClientResponse, exchange: Exchange, most: float) -> None:
    """Free the connection, and leave the body for the caller to read in any of the usual ways."""
    if response.content is None or response.content.is_eof():  # A mocked response may have none.
        return
    loop = asyncio.get_running_loop()
    # The limit follows from `read_bufsize`, and sets the longest line.
    kept = StreamReader(_NoConnection(loop), response.content.get_read_buffer_limits()[0], loop=loop)
    while kept.total_bytes <= most and (chunk := await response.content.readany()):
        kept.feed_data(chunk)
    if response.content.at_eof():
        kept.feed_eof()
    else:
        response.close()
        kept.set_exception(ClientPayloadError(exchange.truncated_body_message()))
    response.content = kept


def keep_open(response: ClientResponse, exchange: Exchange) -> None:
    """The caller will read the body, after the attempt."""
    if response.connection is None or response.content.is_eof():
        return
    response.connection.add_callback(exchange.attempt.keep_slot())
    let_be_collected(response)  # A stream that the caller drops must give up its slot.
    response.content = _IdleTimeoutReader(response.content, response, exchange)


class _NoConnection(BaseProtocol):
    def pause_reading(self) -> None:
        pass

    def resume_reading(self, resume_parser: bool = True) -> None:
        pass


class _IdleTimeoutReader(HookedReader):
    """Applies the idle timeout to a response's reader, whose attributes it shares.

    It also keeps the response alive, for a caller who holds only the reader.
    """

    def __init__(self, reader: StreamReader, response: ClientResponse, exchange: Exchange) -> None:
        vars(self).update(_reader=reader, _response=response, _exchange=exchange)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._reader, name, value)

    async def _bounded_wait(self, wait: Awaitable[None]) -> None:
        try:
            await self._exchange.within_idle_timeout(wait)
        except Exception as error:
            self.set_exception(error)
            self._response.close()
            raise
