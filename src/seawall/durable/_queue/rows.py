"""A message as a row, and the plain inserts that add one in somebody else's transaction."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import AT_ONCE, MESSAGE_COLUMNS, outbox, queue
from seawall.durable._db.sql import Now, Row, Write, constant, number, to_datetime
from seawall.durable._message import Message, check_name, dump_data, dump_headers

_DELAY = number("delay")
DUE_AT = sa.case((constant(0) < _DELAY, Now() + _DELAY), else_=constant(AT_ONCE))
_PUBLISH = sa.insert(outbox).values(created_at=Now(), due_at=DUE_AT).inline()
_TIMES: dict[str, sa.ColumnElement[int]] = {"created_at": Now(), "queued_at": Now() + _DELAY, "due_at": DUE_AT}
_ENQUEUE = sa.insert(queue).values(_TIMES).inline()

# For rows of `delivery_columns`, where many pass: by name, a column takes over ten times as long to read.
seq_of, size_of, ordering_key_of = itemgetter(0), itemgetter(-2), itemgetter(-1)
payload_of = itemgetter(9)
identity_of = itemgetter(5, 6, 7)  # the id, source and topic


def publication(message: Message, *, max_bytes: int, delay: float = 0) -> Write:
    """Adds the message to the outbox, from where it goes to every subscription that matches."""
    return Write(_PUBLISH, {**columns_of(message, max_bytes), "delay": round(delay * 1000)})


def addressed_to(subscription: str, message: Message, *, max_bytes: int, delay: float = 0) -> Write:
    """Adds the message to the queue for one subscription alone. The outbox, and so change capture, never sees it."""
    values = {"subscription": subscription, "delay": round(delay * 1000)}
    return Write(_ENQUEUE, {**columns_of(message, max_bytes), **values})


def readdressed(parameters: Mapping[str, Any], subscription: str, *, delay: float) -> Write:
    """As `addressed_to`, given the parameters of a `Write` that would add the message somewhere else."""
    return Write(_ENQUEUE, {**parameters, "subscription": subscription, "delay": round(delay * 1000)})


def enqueue_for_each(source: sa.FromClause, parameters: Iterable[str]) -> sa.Insert:
    """The statement of `addressed_to`, given the names of its parameters, run once for each row of `source`."""
    values = {name: sa.bindparam(name, type_=queue.c[name].type) for name in parameters if name in queue.c} | _TIMES
    return sa.insert(queue).from_select(list(values), sa.select(*values.values()).select_from(source))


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
        "ordering_key": ordering_key_for(message.source, message.id, message.key),
    }


def delivery_columns(table: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    return [table.c[name] for name in ("seq", "attempts", "replays", "retries", "failing_since", *MESSAGE_COLUMNS)]


def message_of(row: Row) -> Message:
    """From a row that starts with the `delivery_columns`."""
    _, attempts, _, retries, _, id, source, topic, key, payload, headers, created_at = row[:12]
    time = None if created_at is None else to_datetime(created_at)
    data, attempt = json.loads(payload), attempts + retries + 1
    return Message(id, topic, data, key, json.loads(headers) if headers else {}, source, time, attempt)


def digest(*parts: str) -> str:
    """Stored in deduplication records, so it can never change. No part holds a newline."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def ordering_key_for(source: str, id: str, key: str | None) -> int:
    """It is stored, so it can never change. Without a key, only copies share it, and so never run at the same time."""
    parts = (source, id) if key is None else (key,)
    return int.from_bytes(hashlib.sha256("\n".join(parts).encode()).digest()[:8]) - 2**63
