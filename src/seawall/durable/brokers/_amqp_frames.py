"""Repairs the frames that aio-pika cannot parse, on their way in.

Other producers may send a binary correlation id, or a timestamp in nanoseconds. The client would drop the connection,
the broker would deliver that message again, and the queue would stand still for ever.
"""

import asyncio
import hashlib
import struct
from typing import Any

from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp import commands, decode
from yarl import URL

_FRAME_START = struct.Struct(">BHI")
_METHOD, _CONTENT_HEADER = 1, 2
_DELIVER = struct.pack(">HH", 60, 60)
_FLAGS_AT = 12
_PROPERTIES = [
    (commands.Basic.Properties.flags[name], commands.Basic.Properties.amqp_type(name))
    for name in commands.Basic.Properties.attributes()
]


class RepairingTransport(TransportFactory):
    async def create(self, url: URL, **options: Any) -> tuple[Any, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **options)
        return _RepairingReader(reader), writer


class _RepairingReader:
    """As much of a `StreamReader` as the client uses."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader, self._ready = reader, b""

    def at_eof(self) -> bool:
        return not self._ready and self._reader.at_eof()

    async def readexactly(self, count: int) -> bytes:
        while len(self._ready) < count:
            kind, channel, size = _FRAME_START.unpack(await self._reader.readexactly(_FRAME_START.size))
            rest = await self._reader.readexactly(size + 1)
            if kind == _CONTENT_HEADER:
                rest = _repair_properties(rest[:-1]) + rest[-1:]
            elif kind == _METHOD and rest.startswith(_DELIVER):
                rest = _repair_routing_key(rest[:-1]) + rest[-1:]
            self._ready += _FRAME_START.pack(kind, channel, len(rest) - 1) + rest
        wanted, self._ready = self._ready[:count], self._ready[count:]
        return wanted


def _repair_properties(payload: bytes) -> bytes:
    """A name that is not UTF-8 becomes its digest, so an id stays stable. Any other unreadable property is left out."""
    flags, at, kept = int.from_bytes(payload[_FLAGS_AT : _FLAGS_AT + 2]), _FLAGS_AT + 2, b""
    for flag, kind in _PROPERTIES:
        if not flags & flag:
            continue
        prefix = {"shortstr": 1, "table": 4}.get(kind, 0)
        size = prefix + int.from_bytes(payload[at : at + prefix]) if prefix else {"octet": 1, "timestamp": 8}[kind]
        field, at = payload[at : at + size], at + size
        try:
            decode.by_type(field, kind)
        except (ValueError, ArithmeticError, OSError, RecursionError):
            if kind == "shortstr":
                field = _short_string(hashlib.sha256(field).hexdigest().encode())
            else:
                flags, field = flags & ~flag, b""
        kept += field
    return payload[:_FLAGS_AT] + flags.to_bytes(2) + kept


def _repair_routing_key(payload: bytes) -> bytes:
    exchange_at = 5 + payload[4] + 9  # past the method, the consumer tag, the delivery tag and the redelivered flag
    key_at = exchange_at + 1 + payload[exchange_at]
    key = payload[key_at + 1 :].decode(errors="surrogateescape").encode(errors="replace")
    return payload[:key_at] + _short_string(key)


def _short_string(value: bytes) -> bytes:
    return bytes([len(value)]) + value
