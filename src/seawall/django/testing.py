"""For a project's tests. Like `store.drain()`, these also work inside a `TestCase` and on SQLite in memory."""

import json

import seawall.django._requires_durable  # noqa: F401
from seawall.django import _enclosing
from seawall.django._stores import get_store
from seawall.durable import Message
from seawall.durable._db import schema

__all__ = ["clear", "published"]


def published() -> list[Message]:
    """What has been published and no worker has taken yet, oldest first."""
    with _enclosing.connection().cursor() as cursor:
        cursor.execute(f"SELECT id, topic, payload, message_key, headers, source FROM {schema.outbox} ORDER BY seq")
        return [
            Message(id, topic, json.loads(payload), key, json.loads(headers or "{}"), source)
            for id, topic, payload, key, headers, source in cursor.fetchall()
        ]


def clear() -> None:
    """Delete all that the store holds. A `TransactionTestCase` empties only the tables of models."""
    get_store().close()
    with _enclosing.connection().cursor() as cursor:
        for table in reversed(schema.metadata.sorted_tables):
            if table is not schema.versions:
                cursor.execute(f"DELETE FROM {table}")
