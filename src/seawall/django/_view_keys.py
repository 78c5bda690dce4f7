"""Under a project's tests, idempotency keys are written on Django's own connection.

No other connection can see a `TestCase`'s transaction, or a SQLite database in memory.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import sqlalchemy as sa

from seawall._calls.deadlines import detached
from seawall.django import _conf, _enclosing, _engines
from seawall.durable._db.database import Database
from seawall.durable._db.sql import Write
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.keys import Keys
from seawall.durable._idempotency.lease import Lease
from seawall.durable._idempotency.renewer import LeaseRenewer

T = TypeVar("T")


class ViewKeys(Keys):
    @property
    def writes_in_place(self) -> bool:
        """If so, a key can be written only from the view's own thread."""
        return _enclosing.is_a_test_case_alone() or _engines.in_memory(_conf.store_alias())

    @property
    def renewer(self) -> LeaseRenewer:
        if self.writes_in_place:
            return _InPlace(self._database)
        return _renewer_of(self._database, os.getpid())


@functools.lru_cache(maxsize=1)
def _renewer_of(database: Database, pid: int) -> LeaseRenewer:
    """One for all views. With threads for each, they could take the whole pool, and leave none to renew a lease."""
    return LeaseRenewer(database)


class _InPlace(LeaseRenewer):
    def send(self, work: Callable[[sa.Connection], T]) -> DatabaseTask[T]:
        return DatabaseTask(_InlineExecutor(), cast(Database, _DjangosConnection()), work)

    def hold(self, lease: Lease) -> None:
        """No other process can take the key over, so its lease needs no renewal."""


class _InlineExecutor(Executor):
    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(work(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class _DjangosConnection:
    """As much of a `Database`, and of its connection, as a database task uses."""

    @contextmanager
    def open(self, *how: object) -> Iterator["_DjangosConnection"]:
        with detached():
            yield self

    def execute(self, statement: Any, parameters: Mapping[str, Any]) -> SimpleNamespace:
        with _enclosing.connection().cursor() as cursor:
            cursor.execute(*Write(statement, parameters).for_cursor(cursor.db.vendor))
            row = cursor.fetchone() if cursor.description else None
            return SimpleNamespace(rowcount=cursor.rowcount, first=lambda: row)
