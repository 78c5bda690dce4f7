"""What a worker does on the side: the store's maintenance tasks, backlog samples, and vacuuming on PostgreSQL."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import sqlalchemy as sa

from seawall._util import events
from seawall.durable._db.database import Database
from seawall.durable._db.schema import handler_transactions, outbox, queue
from seawall.durable._queue import failure_history, samples
from seawall.durable._worker.threads import Threads
from seawall.durable.events import WorkerTrouble

MAINTENANCE_EVERY = 600
# One worker takes a sample each minute. Each looks more often than that, so that no minute is missed.
SAMPLE_EVERY = 30
# Every claim reads past the index entries of deleted rows. Autovacuum comes once a minute, or a million rows later.
VACUUM_EVERY = 25_000


class Maintenance:
    def __init__(self, database: Database, maintenance_tasks: Sequence[Callable[[], object]]) -> None:
        self._database, self._maintenance_tasks = database, maintenance_tasks
        self._threads = Threads("housekeeping")
        self._deleted = 0
        self._littered = asyncio.Event()

    def count_deleted(self, rows: int) -> None:
        self._deleted += rows
        if self._deleted >= VACUUM_EVERY and self._database.dialect == "postgresql":
            self._deleted = 0
            self._littered.set()

    async def run(self) -> None:
        """Until cancelled."""
        try:
            await asyncio.gather(self._run_maintenance_tasks(), self._sample_backlogs(), self._vacuum_when_littered())
        finally:
            self._threads.close()

    async def _run_maintenance_tasks(self) -> None:
        await asyncio.sleep(MAINTENANCE_EVERY * random.uniform(0.01, 0.1))
        while True:
            for maintenance_task in self._maintenance_tasks:
                await _reporting(self._threads.run(maintenance_task))
            await asyncio.sleep(MAINTENANCE_EVERY * random.uniform(0.5, 1.5))

    async def _sample_backlogs(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_EVERY * random.uniform(0.75, 1.25))
            await _reporting(self._threads.run(partial(samples.record, self._database)))

    async def _vacuum_when_littered(self) -> None:
        while await self._littered.wait():
            self._littered.clear()
            await _reporting(self._database.call(self._threads, "read", _vacuum))


async def _reporting(work: Awaitable[object]) -> None:
    try:
        async with asyncio.timeout(
            MAINTENANCE_EVERY
        ):  # one wait on a silent connection must not end the maintenance tasks for good
            await work
    except Exception as error:
        events.emit(WorkerTrouble("housekeeping", failure_history.summarize(error)))


def _vacuum(connection: sa.Connection) -> None:
    """It blocks no reader or writer. The server passes over a table that this role does not own."""
    for table in (queue, outbox, handler_transactions):
        name = sa.table(table.name, schema=connection.schema_for_object(table))
        quoted = connection.dialect.identifier_preparer.format_table(name)
        connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP TRUE, TRUNCATE FALSE) {quoted}")
