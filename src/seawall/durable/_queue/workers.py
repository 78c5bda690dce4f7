"""Reads the table in which each worker says what it runs and that it is alive."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import workers
from seawall.durable._db.sql import Now, to_datetime


@dataclass(frozen=True)
class WorkerStatus:
    """A worker as of its last heartbeat. One that is not `alive` has been silent for longer than its lease."""

    id: str
    host: str
    pid: int
    subscriptions: Mapping[str, Mapping[str, Any]]
    in_flight: int
    started_at: datetime
    heartbeat_at: datetime
    alive: bool


def read(connection: sa.Connection) -> list[WorkerStatus]:
    """The living first. A worker that stopped cleanly has removed its row."""
    rows = connection.execute(sa.select(workers, Now().label("now")).order_by(workers.c.host, workers.c.pid))
    found = [
        WorkerStatus(
            row.id,
            row.host,
            row.pid,
            json.loads(row.subscriptions),
            row.in_flight,
            to_datetime(row.started_at),
            to_datetime(row.heartbeat_at),
            alive=row.expires_at > row.now,
        )
        for row in rows
    ]
    return sorted(found, key=lambda worker: not worker.alive)
