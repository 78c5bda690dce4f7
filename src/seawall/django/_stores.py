"""The project's `Store`. It writes on Django's own connection, and its workers connect as Django does."""

import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.transaction import atomic, on_commit

import seawall.django._requires_durable  # noqa: F401
from seawall.django import _conf, _enclosing, _engines, _other_databases, _test_database
from seawall.django._transactions import AtomicTransaction, with_fresh_connections
from seawall.durable import Message, Saga, SchemaError, Store, Worker
from seawall.durable._db.sql import Write
from seawall.durable._message import check_name
from seawall.durable._queue import inbox, rows, subscriptions
from seawall.durable._store import _delay, _with_hooks
from seawall.durable._worker.handlers import TransactionFactory
from seawall.durable._worker.transactions import SessionTransaction

if TYPE_CHECKING:
    from seawall.celery import Outbox

# As `tx`, it stands for the transaction that is open on any of the databases.
CALLERS_TRANSACTION: Any = object()


class DjangoStore(Store):
    """A `Store` on one of Django's databases. As `tx` it also takes that database's Django connection."""

    # `explore_saga` looks for these two, so that it calls steps in the way that the ORM needs.
    local_step_transaction = AtomicTransaction
    to_async = staticmethod(sync_to_async)
    _database_class = _test_database.DjangoDatabase

    def __init__(self, alias: str, **settings: Any) -> None:
        self._alias = alias
        self._tasks: Outbox | None = None
        self._adding_consumers = threading.Lock()
        super().__init__(_engines.url_of(alias), **settings)
        _engines.connect_as_django_does(self.engine, alias)
        _engines.queue_for_the_write_lock(alias)

    @property
    def async_engine(self) -> NoReturn:
        """It would know the URL alone, and so go without TLS options, and to the real database in a test run."""
        raise ImproperlyConfigured("the store of a Django project has no async engine: use the async ORM")

    def handler(self, *args: Any, transaction: TransactionFactory | None = None, **settings: Any) -> Any:
        """A plain `def` that gets a SQLAlchemy `Session`. For the ORM, or `async def`, use `seawall.django.handler`."""
        return super().handler(*args, transaction=transaction or self._session_transaction, **settings)

    def _session_transaction(self, timeout: float) -> SessionTransaction:
        if _test_database.must_borrow():
            raise ImproperlyConfigured(
                "a handler that takes a SQLAlchemy session cannot see this test's data: use seawall.django.handler, "
                "or a TransactionTestCase on a database that is not in memory"
            )
        return SessionTransaction(self.engine, timeout, limit=self._database.connection_limit(self.engine))

    def _addressed(
        self, subscription: str, topic: str, data: object, *, id: str = "", delay: float = 0, max_bytes: int = 0
    ) -> Write:
        """A task or a mail. It bypasses the outbox, so that no handler or route that takes `*` gets it too."""
        message = Message(id or str(uuid.uuid4()), topic, data, None, _with_hooks(None), self.source)
        return rows.addressed_to(subscription, message, max_bytes=max_bytes or self.max_bytes, delay=_delay(delay))

    def _commit_with_caller(self, *writes: Write, savepoint: bool = False) -> None:
        """Write in the caller's transaction, or at once if there is none.

        A transaction on another database cannot include the writes, so they wait for its commit.
        """
        own = _enclosing.connection()
        if not _enclosing.is_in_callers_block(own):
            for other in filter(_enclosing.is_in_callers_block, connections.all(initialized_only=True)):
                if _other_databases.writes_the_stores_file(other):
                    _other_databases.store_in(other, writes)
                    return on_commit(self._wakers.wake, other.alias)
                self._handle_unconfirmed()
                return _other_databases.store_on_commit(other, writes, self._commit_with_caller)
        with atomic(self._alias, savepoint=savepoint):
            for write in writes:
                self._write(own, write)

    def _handle_unconfirmed(self) -> None:
        with self._adding_consumers:
            if _other_databases.SUBSCRIPTION not in self._consumers:
                self._add_consumer(_other_databases.Unconfirmed(self._database))

    def _write(self, tx: Any, write: Write, *, keyed: bool = False) -> None:
        if tx is CALLERS_TRANSACTION:
            return self._commit_with_caller(write)
        if not self._is_djangos(tx):
            return super()._write(tx, write, keyed=keyed)
        _enclosing.execute(write)
        if tx.in_atomic_block:
            tx.on_commit(self._wakers.wake)

    def register(self, saga: Saga, *, concurrency: int = 20, transaction: TransactionFactory | None = None) -> Saga:
        """Local steps run in `transaction.atomic()`. The others may use the ORM too, in autocommit."""
        super().register(saga, concurrency=concurrency, transaction=transaction or self.local_step_transaction)
        for name, step in saga._steps.items():
            if not step.planned.local:
                forward, undo = with_fresh_connections(step.forward), step.undo and with_fresh_connections(step.undo)
                saga._steps[name] = dataclasses.replace(step, forward=forward, undo=undo)
        return saga

    def start(self, tx: Any, saga: Saga, input: object = None, **options: Any) -> str:
        if not self._is_djangos(tx):
            return super().start(tx, saga, input, **options)
        start = self.sagas.starting(saga, input, **options)
        if _enclosing.execute(start.writes[0]):
            self._write(tx, start.writes[1])
            return start.id
        with _enclosing.cursor() as cursor:
            cursor.execute("SELECT id, name, input FROM seawall_sagas WHERE id = %s", [start.id])
            if first := cursor.fetchone():
                start.check_is_repeat(*first)
        return start.id

    def signal(self, tx: Any, saga_id: str, name: str, data: object = None) -> bool:
        if not self._is_djangos(tx):
            return super().signal(tx, saga_id, name, data)
        record, wake = self.sagas.signalling(saga_id, name, data)
        if is_first := bool(_enclosing.execute(record)):
            self._write(tx, wake)
        return is_first

    def first_time(self, tx: Any, name: str, id: str, *, source: str = "") -> bool:
        if not self._is_djangos(tx):
            return super().first_time(tx, name, id, source=source)
        name, source = subscriptions.check_subscription_name(name), source and check_name("source", source)
        return bool(_enclosing.execute(inbox.dedup_record(self._database.dialect, name, source, check_name("id", id))))

    def _is_djangos(self, tx: Any) -> bool:
        if (is_djangos := hasattr(tx, "in_atomic_block")) and tx.alias != self._alias:
            raise ValueError(f"the store is in the database {self._alias!r}, and this connection is to {tx.alias!r}")
        return is_djangos

    def worker(self, **settings: Any) -> Worker:
        _engines.refuse_memory(self._alias)
        return super().worker(**settings)

    def drain(self) -> None:
        """Inside a `TestCase` too: there the handlers run in the test's own thread and transaction."""
        with self._briefly():
            if _test_database.must_borrow():
                _test_database.drain(self)
            else:
                super().drain()

    @contextlib.contextmanager
    def _briefly(self) -> Iterator[None]:
        """A pooled connection would outlive a switch to the test database, and keep that from being dropped."""
        self.close()
        with contextlib.closing(self):
            yield


@cache
def get_store() -> DjangoStore:
    app = _conf.get("CELERY")
    with _conf.translating_errors():
        store = DjangoStore(_conf.store_alias(), **_conf.arguments(_conf.STORE))
        if app is not None:
            from seawall.celery import Outbox

            store._tasks = Outbox(app, store)
    # A worker must have their handlers before anything in its own process has used them.
    for alias in _conf.task_backends():
        import_module("seawall.django._tasks.framework").task_backends[alias]._add_consumers(store)
    if _conf.sends_mail():
        import_module("seawall.django.mail").EmailBackend._add_consumers(store)
    if len(connections.settings) > 1:
        store._handle_unconfirmed()
    return store


def get_outbox() -> "Outbox":
    if (tasks := get_store()._tasks) is None:
        raise ImproperlyConfigured("sending tasks needs SEAWALL['CELERY'], the path of your app: 'shop.celery.app'")
    return tasks


def save_subscriptions(connection: Any) -> None:
    """Store the subscriptions, so that from now on their messages are kept even by workers of the last release."""
    if _engines.in_memory(connection.alias) or not (_conf.get("CELERY") or get_store.cache_info().currsize):
        return
    store = get_store()
    # Without the tables, this was `migrate` for another app or backwards.
    with store._briefly(), contextlib.suppress(SchemaError):
        store.check()
        with store._database.open("write") as own:
            subscriptions.save(own, [consumer.subscription for consumer in store._consumers.values()])
