"""Many messages of one topic as one insert into the outbox."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import outbox
from seawall.durable._db.sql import Dialect, Now, Write, json_rows
from seawall.durable._message import InvalidMessage, Message, check_name, dump_data, dump_headers, to_json
from seawall.durable._queue.rows import DUE_AT, ordering_key_for

# Escaped twice, and at four bytes a character, this still fits MariaDB's default packet of 16 MiB.
_CHARACTERS_PER_STATEMENT = 3 * 1024 * 1024
_CHARACTERS_PER_ROW = 40


def new_ids(count: int) -> list[str]:
    """Random UUIDs, as `uuid.uuid4` makes them, at a fifth of its cost."""
    digits = os.urandom(16 * count).hex()
    each = (digits[start : start + 32] for start in range(0, len(digits), 32))
    return [f"{x[:8]}-{x[8:12]}-4{x[13:16]}-{'89ab'[int(x[16], 16) % 4]}{x[17:20]}-{x[20:]}" for x in each]


def publications(
    dialect: Dialect, common: Message, messages: Iterable[tuple[str, str | None, object]], max_bytes: int, delay: float
) -> list[Write]:
    """For each id, key and data, with the rest taken from `common`. Only many megabytes need a second statement."""
    headers = dump_headers(common.headers)
    shared = {"its_source": common.source, "its_topic": check_name("topic", common.topic), "its_headers": headers}
    parts: list[list[tuple[object, ...]]] = []
    room, header_size = 0, len(headers or "")
    for index, (id, key, data) in enumerate(messages):
        try:
            payload, id = dump_data(data, max_bytes), check_name("id", id)
            key = None if key is None else check_name("key", key)
        except InvalidMessage as error:
            raise InvalidMessage(f"row {index}: {error}") from error
        needed = len(payload) + len(id) + len(key or "") + _CHARACTERS_PER_ROW
        if (room := room - needed) < 0:
            parts.append([])
            room = _CHARACTERS_PER_STATEMENT - needed
        parts[-1].append((id, key, payload, len(payload) + header_size, ordering_key_for(common.source, id, key)))
    return [Write(_insert(dialect), {**shared, "delay": round(delay * 1000), "rows": to_json(part)}) for part in parts]


@cache
def _insert(dialect: Dialect) -> sa.Insert:
    text, whole = sa.Text(), sa.BigInteger()
    rows = json_rows(dialect, id=text, message_key=text, payload=text, size=whole, ordering_key=whole)
    values: dict[str, sa.ColumnElement[Any]] = {name: each for name, each in rows.c.items() if name != "n"}
    values |= {name: sa.bindparam(f"its_{name}", type_=text) for name in ("source", "topic", "headers")}
    values |= {"created_at": Now(), "due_at": DUE_AT}
    return sa.insert(outbox).from_select(list(values), sa.select(*values.values()).order_by(rows.c.n))
