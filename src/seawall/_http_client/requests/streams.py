"""A streamed response of requests: it holds the dependency's slot, and may be silent only for so long."""

import io
from collections.abc import Iterator
from typing import Any

import requests
import urllib3

from seawall._http_client.exchange import MOST_FAILED_BODY
from seawall._http_client.requests.pool import Urllib3Exchange, reader_of


def keep_open(response: requests.Response, exchange: Urllib3Exchange) -> None:
    """The caller will read the body, after the attempt."""
    if (reader := reader_of(response.raw)) is None:
        return
    exchange.streaming = True
    reader.on_close = exchange.attempt.keep_slot()
    if type(response) is requests.Response:
        response.__class__ = _StreamedResponse
        vars(response)["_exchange"] = exchange


def drain(response: requests.Response, exchange: Urllib3Exchange) -> None:
    """Move a failed response's body into memory, and free its connection."""
    raw = response.raw
    if not isinstance(raw, urllib3.HTTPResponse) or raw.connection is None:
        return
    content = bytearray()
    try:
        for chunk in raw.stream(decode_content=False):
            content += chunk
            if len(content) > MOST_FAILED_BODY:
                break
    except urllib3.exceptions.HTTPError as error:
        raise requests.ConnectionError(error, request=response.request) from error
    finally:
        response.close()
    response.raw = urllib3.HTTPResponse(
        _TruncatedBody(content, exchange.truncated_body_message())
        if len(content) > MOST_FAILED_BODY
        else io.BytesIO(content),
        headers=raw.headers,
        status=raw.status,
        version=raw.version,
        reason=raw.reason,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,
    )


class _TruncatedBody(io.BufferedIOBase):
    """The first part of a body. Reading past it raises an error, so that it is not taken for the whole body."""

    def __init__(self, content: bytearray, message: str) -> None:
        self._content = io.BytesIO(content)
        self._message = message

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0 or not (chunk := self._content.read(size)):
            raise OSError(self._message)
        return chunk


class _StreamedResponse(requests.Response):
    _exchange: Urllib3Exchange | None = None

    def iter_content(self, chunk_size: int | None = 1, decode_unicode: bool = False) -> Iterator[Any]:
        return self._naming_silence(super().iter_content(chunk_size, decode_unicode))

    def _naming_silence(self, chunks: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from chunks
        except requests.ConnectionError as error:
            if self._exchange is not None and self._exchange.progress.is_late:
                raise self._exchange.idle_error() from error
            raise
