"""Ties a handler's transaction to its messages: it commits with their deduplication records, and under their leases."""

import re
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.sql import Dialect, Write, number
from seawall.durable._queue import inbox
from seawall.durable._queue.consumer import Job, LostLease
from seawall.durable._queue.rows import seq_of
from seawall.durable._worker.delivery import Attempt

_REFUSAL = "seawall: the lease is lost, or the message has been handled"
_COMES_FIRST = re.compile(r"\s*(set\s+transaction|lock\s+table)\s", re.IGNORECASE)


class Fence:
    """`jobs` has the digest of each message that the handler is given, with the job that it belongs to."""

    __slots__ = ("_dialect", "attempt", "has_begun", "is_recorded", "jobs")

    def __init__(self, dialect: Dialect, attempt: Attempt) -> None:
        self._dialect, self.attempt = dialect, attempt
        self.jobs: dict[str, Job] = {}
        self.has_begun = self.is_recorded = False

    @property
    def can_be_left_to_settling(self) -> bool:
        """Whether the records may be written later, with others, if the handler has not used its transaction.

        Not if the key's next message is about to start. After a crash, this one would then run again after that one.
        """
        return not self.attempt.continues

    def beginning(self, limit: float) -> Write:
        """The transaction's first statement. Its row count is 0 if an earlier run of it still stands."""
        return inbox.beginning(self._dialect, [(digest, job.token) for digest, job in self.jobs.items()], limit)

    def completion(self) -> Write:
        """The transaction's last statement. Give its row count to `check`."""
        messages = [(digest, job.token, seq_of(job.rows[0])) for digest, job in sorted(self.jobs.items())]
        return inbox.completion(self._dialect, self.attempt.items[0][0].stored.first_name, messages)

    def check(self, row_count: int) -> None:
        if row_count != len(self.jobs):
            raise LostLease

    def note_success(self) -> None:
        for digest, job in self.jobs.items():
            if self.is_recorded:
                job.recorded = {*job.recorded, digest}
            else:
                job.unrecorded = (*job.unrecorded, digest)


def must_come_first(sql: str) -> bool:
    """PostgreSQL wants such a statement before a transaction's first query, so the fence begins after it."""
    return bool(_COMES_FIRST.match(sql))


def can_pipeline(dialect: sa.Dialect) -> bool:
    dbapi: Any = dialect.loaded_dbapi
    return dialect.driver == "psycopg" and bool(getattr(dbapi, "psycopg", dbapi).Pipeline.is_supported())


def complete_and_commit(connection: sa.Connection, fence: Fence) -> None:
    """Send the fence's last statement and COMMIT in one round trip. The statement fails if it falls short."""
    statement, values = fence.completion()
    schemas = connection.get_execution_options().get("schema_translate_map") or {}
    sql = _all_or_error(statement, connection.dialect, tuple(schemas.items()))
    values, pooled = {**values, "expected": len(fence.jobs)}, connection.connection
    driver: Any = pooled.driver_connection

    async def send(driver: Any) -> None:
        async with driver.pipeline():
            await driver.execute(sql, values)
            await driver.execute("COMMIT")

    try:
        if connection.dialect.is_async:
            pooled.dbapi_connection.run_async(send)  # type: ignore[union-attr]
        else:
            with driver.pipeline():
                driver.execute(sql, values)
                driver.execute("COMMIT")
    except driver.Error as error:
        if _REFUSAL in str(error):
            raise LostLease from None
        raise sa.exc.DBAPIError.instance(None, None, error, driver.Error) from error


@lru_cache(maxsize=32)
def _all_or_error(insert: sa.Insert, dialect: sa.Dialect, schemas: tuple[tuple[str | None, str | None], ...]) -> str:
    written = insert.returning(sa.literal_column("1")).cte("written")
    is_complete = sa.func.count() == number("expected")
    number_or_not = sa.case((is_complete, sa.literal_column("'1'")), else_=sa.literal_column(f"'{_REFUSAL}'"))
    check = sa.select(sa.cast(number_or_not, sa.Integer)).select_from(written)
    options = {"schema_translate_map": dict(schemas), "render_schema_translate": True} if schemas else {}
    return str(check.compile(dialect=dialect, **options))  # type: ignore[arg-type]
