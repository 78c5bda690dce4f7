"""A message as a row, and the plain inserts that add one in somebody else's transaction."""

import hashlib
import json
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import AT_ONCE, MESSAGE_COLUMNS, outbox, queue
from seawall.durable._db.sql import Now, Row, Write, constant, number, to_datetime
from seawall.durable._message import Message, check_name, dump_data, dump_headers

_DELAY = number("delay")
_DUE = sa.case((constant(0) < _DELAY, Now() + _DELAY), else_=constant(AT_ONCE))
_PUBLISH = sa.insert(outbox).values(created_at=Now(), due_at=_DUE).inline()
_ENQUEUE = sa.insert(queue).values(created_at=Now(), queued_at=Now() + _DELAY, due_at=_DUE).inline()

# For rows of `delivery_columns`, where many pass: by name, a column takes over ten times as long to read.
seq_of, size_of, lane_of = itemgetter(0), itemgetter(-2), itemgetter(-1)


def publication(message: Message, *, max_bytes: int, delay: float = 0) -> Write:
    """Adds the message to the outbox, from where it goes to every subscription that matches."""
    return Write(_PUBLISH, {**columns_of(message, max_bytes), "delay": round(delay * 1000)})


def addressed_to(subscription: str, message: Message, *, max_bytes: int, delay: float = 0) -> Write:
    """Adds the message to the queue for one subscription alone. The outbox, and so change capture, never sees it."""
    values = {"subscription": subscription, "delay": round(delay * 1000)}
    return Write(_ENQUEUE, {**columns_of(message, max_bytes), **values})


def columns_of(message: Message, max_bytes: int) -> dict[str, Any]:
    """Raises `InvalidMessage` for whatever a database would refuse or change."""
    payload, headers = dump_data(message.data, max_bytes), dump_headers(message.headers)
    return {
        "id": check_name("id", message.id),
        "source": message.source,
        "topic": check_name("topic", message.topic),
        "message_key": None if message.key is None else check_name("key", message.key),
        "payload": payload,
        "headers": headers,
        "size": len(payload) + len(headers or ""),
        "lane": lane_for(message.source, message.id, message.key),
    }


def delivery_columns(table: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    return [table.c[name] for name in ("seq", "attempts", "replays", *MESSAGE_COLUMNS)]


def message_of(row: Row) -> Message:
    """From a row that starts with the `delivery_columns`."""
    _, attempts, _, id, source, topic, key, payload, headers, created_at = row[:10]
    time = None if created_at is None else to_datetime(created_at)
    return Message(
        id, topic, json.loads(payload), key, json.loads(headers) if headers else {}, source, time, attempts + 1
    )


def digest(*parts: str) -> str:
    """Stored in marks and lanes, so it can never change. No part holds a newline."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def lane_for(source: str, id: str, key: str | None) -> int:
    # Without a key, only copies of one message share a lane, so that they never run at the same time.
    parts = (source, id) if key is None else (key,)
    return int(digest(*parts)[:16], 16) - 2**63
