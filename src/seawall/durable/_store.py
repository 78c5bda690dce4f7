"""`Store`, through which the application publishes messages and declares its handlers, routes and listeners."""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from seawall._util import validation
from seawall._util.validation import Duration
from seawall.durable import hooks
from seawall.durable._db import migrations
from seawall.durable._db.database import Database
from seawall.durable._db.sql import BATCH, Write, refuse_autocommit
from seawall.durable._idempotency.table import purge as purge_keys
from seawall.durable._message import DEFAULT_MAX_BYTES, UNNAMED_SOURCE, Message, check_name
from seawall.durable._queue import inbox, leases, pausing, purge, rows, status, subscriptions, workers
from seawall.durable._queue.bulk import new_ids, publications
from seawall.durable._queue.consumer import Consumer
from seawall.durable._queue.dead_letters import DeadLetters
from seawall.durable._queue.messages import Messages
from seawall.durable._queue.retries import DEFAULT_RETRY_FOR
from seawall.durable._worker.handlers import Handler, HandlerFunction, TransactionFactory
from seawall.durable._worker.registry import ConsumerRegistry, Listener
from seawall.durable._worker.relay import BrokerRoute
from seawall.durable._worker.worker import Worker
from seawall.durable.brokers._contract import Sender, Source, broker_topics
from seawall.durable.sagas import _maintenance
from seawall.durable.sagas._definition import Saga
from seawall.durable.sagas._records import SagaRecord
from seawall.durable.sagas._registry import Sagas

Tx = Session | scoped_session[Any] | sa.Connection
AsyncTx = AsyncSession | async_scoped_session[Any] | AsyncConnection
F = TypeVar("F", bound=HandlerFunction)
T = TypeVar("T")

_LONGEST_DELAY = timedelta(days=36500).total_seconds()


class Store:
    """Messages that are neither lost nor doubled, on the application's own database. Making one connects to nothing.

    `database` is a URL or the application's engine. The engine of the other kind, sync or async, is made from its URL;
    if the URL does not say all, give a sync engine and `async_engine`. A worker that is silent for `lease` seconds
    loses its messages to another. `source` names this service in CloudEvents.
    """

    _database_class = Database

    def __init__(
        self,
        database: str | sa.URL | sa.Engine | AsyncEngine = "sqlite:///seawall.db",
        *,
        async_engine: AsyncEngine | None = None,
        lease: Duration = 30,
        source: str = UNNAMED_SOURCE,
        max_bytes: int = DEFAULT_MAX_BYTES,
        keep_marks: Duration = timedelta(days=30),
        keep_sagas: Duration = timedelta(days=30),
    ) -> None:
        self._database = self._database_class(database, async_engine, validation.seconds("lease", lease))
        self.source = check_name("source", source)
        self.max_bytes = validation.count("max_bytes", max_bytes)
        self._keep_marks = validation.seconds("keep_marks", keep_marks)
        self._keep_sagas = validation.seconds("keep_sagas", keep_sagas)
        self._registry = registry = ConsumerRegistry(self._database)
        self._consumers, self._listeners, self._wakers = registry.consumers, registry.listeners, registry.wakers
        self._maintenance_tasks = registry.maintenance_tasks
        self._maintenance_tasks += [self.purge, self._purge_sagas, self._watch_sagas]
        self._maintenance_tasks += [partial(purge_keys, self._database), partial(leases.purge, self._database)]
        self.dead_letters = DeadLetters(self._database, self._wakers.wake)
        self.messages = Messages(self._database, self._wakers.wake)
        self.sagas = Sagas(self._database, self._add_consumer, self._wakers.wake, self.max_bytes)

    def __repr__(self) -> str:
        return f"<Store on {self._database.url.set(query={})!r}>"

    @property
    def engine(self) -> sa.Engine:
        return self._database.engine

    @property
    def async_engine(self) -> AsyncEngine:
        return self._database.async_engine

    def migrate(self) -> None:
        """Make the tables, and store the subscriptions declared so far. Many processes may call it at once."""
        migrations.migrate(self._database)
        with self._database.open("write") as connection:
            subscriptions.save(connection, [consumer.subscription for consumer in self._consumers.values()])

    def publish(
        self,
        tx: Tx,
        topic: str,
        data: object,
        *,
        key: str | None = None,
        id: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration = 0,
    ) -> str:
        """Add a message in `tx`, which stays the caller's to commit. Returns the message's id."""
        write = self.publication(topic, data, key=key, id=id, headers=headers, delay=delay)
        self._write(tx, write, keyed=key is not None)
        return str(write.parameters["id"])

    def publish_many(
        self,
        tx: Tx,
        topic: str,
        rows: Iterable[T],
        *,
        key: str | Callable[[T], str | None] | None = None,
        id: Callable[[T], str] | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration = 0,
    ) -> list[str]:
        """Add one message for each of `rows`, in order, with one statement. Returns the messages' ids.

        `key` and `id` may be functions of a row. If one row is invalid, nothing is written.
        """
        if isinstance(rows, str | bytes | Mapping):
            raise TypeError(f"rows must be a list with each message's data, not a {type(rows).__name__}")
        if id is not None and not callable(id):
            raise TypeError("id must be a function of a row: messages with one id are copies, and only one is handled")
        data = list(rows)
        keys = [key(row) for row in data] if callable(key) else [key] * len(data)
        ids = [id(row) for row in data] if id else new_ids(len(data))
        common = Message("-", topic, None, None, _with_hooks(headers), self.source)
        each = zip(ids, keys, data, strict=True)
        for write in publications(self._database.dialect, common, each, self.max_bytes, _delay(delay)):
            self._write(tx, write, keyed=key is not None)
        return ids

    async def apublish_many(
        self,
        tx: AsyncTx,
        topic: str,
        rows: Iterable[T],
        *,
        key: str | Callable[[T], str | None] | None = None,
        id: Callable[[T], str] | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration = 0,
    ) -> list[str]:
        return await run_sync(tx, self.publish_many, topic, rows, key=key, id=id, headers=headers, delay=delay)

    async def apublish(
        self,
        tx: AsyncTx,
        topic: str,
        data: object,
        *,
        key: str | None = None,
        id: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration = 0,
    ) -> str:
        return await run_sync(tx, self.publish, topic, data, key=key, id=id, headers=headers, delay=delay)

    def publication(
        self,
        topic: str,
        data: object,
        *,
        key: str | None = None,
        id: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Duration = 0,
    ) -> Write:
        """The one statement that `publish` runs, for a connection that is not SQLAlchemy's."""
        message = Message(str(uuid.uuid4()) if id is None else id, topic, data, key, _with_hooks(headers), self.source)
        return rows.publication(message, max_bytes=self.max_bytes, delay=_delay(delay))

    def _write(self, tx: Tx, write: Write, *, keyed: bool = False) -> None:
        """Run a statement that adds a message, and have this process's workers look when `tx` commits."""
        tx = _unwrapped(tx)
        refuse_autocommit(tx, write.statement, "the message")
        if isinstance(tx, Session) and keyed:
            tx.flush()  # a key's writers take turns by their row locks, which must come before the message's number
        tx.execute(*write)
        self._wakers.wake_on_commit(tx)

    def handler(
        self,
        topics: str | Sequence[str],
        *,
        name: str,
        attempts: int | None = None,
        retry_for: Duration = DEFAULT_RETRY_FOR,
        backoff: Duration = 1,
        timeout: Duration = 30,
        concurrency: int = 10,
        batch: int | None = None,
        data: Any = None,
        renamed_from: str | None = None,
        transaction: TransactionFactory | None = None,
    ) -> Callable[[F], F]:
        """Have `function(tx, message)` handle these topics. What it has handled is stored under `name`.

        A transient failure is retried for `retry_for`, and any other 10 times. If `attempts` is given, it counts both.
        With `batch`, the function gets a list of up to that many messages in one transaction.
        With `data`, a dataclass or pydantic model, `message.data` has that type. What does not fit is a dead letter.
        """
        patterns = _listed(topics)
        settings: dict[str, Any] = {"attempts": attempts, "retry_for": retry_for, "backoff": backoff, "data": data}
        settings |= {"timeout": timeout, "concurrency": concurrency, "batch": batch, "renamed_from": renamed_from}

        def register(function: F) -> F:
            self._add_consumer(Handler(self._database, function, name, patterns, transaction=transaction, **settings))
            return function

        return register

    def route(
        self,
        topics: str | Sequence[str],
        broker: Sender,
        *,
        name: str | None = None,
        attempts: int | None = None,
        backoff: Duration = 1,
        timeout: Duration = 10,
        concurrency: int = BATCH,
    ) -> None:
        """Send these topics to a broker too. `name` defaults to the broker's class, such as `rabbitmq`."""
        if not isinstance(broker, Sender):
            raise TypeError(f"a route needs a broker with `send` and `close`, not a {type(broker).__name__}")
        name = type(broker).__name__.lower().strip("_") if name is None else name
        settings = {"attempts": attempts, "backoff": backoff, "timeout": timeout, "concurrency": concurrency}
        self._add_consumer(BrokerRoute(broker, name, _listed(topics), **settings))

    def listen(self, broker: Source, topics: str | Sequence[str], *, group: str) -> None:
        """Take these topics in for the store's handlers. `group` names this service's queue at the broker."""
        if not isinstance(broker, Source):
            raise TypeError(f"listening needs a broker with `subscribe` and `close`, not a {type(broker).__name__}")
        group = subscriptions.check_subscription_name(group, "group")
        listener = Listener(broker, broker_topics(_listed(topics)), group)
        if any(other.turn == listener.turn for other in self._listeners):
            raise ValueError(f"the group {group!r} listens already: give one call a list of topics")
        self._listeners.append(listener)

    def register(self, saga: Saga, *, concurrency: int = 100, transaction: TransactionFactory | None = None) -> Saga:
        """Have this store's workers run the saga, `concurrency` at once in each. Keep old versions while they run."""
        self.sagas.register(saga, concurrency, transaction)
        return saga

    def start(
        self,
        tx: Tx,
        saga: Saga,
        input: object = None,
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Start a saga if and when `tx` commits, and return its id. A second start with the same id does nothing."""
        start = self.sagas.starting(saga, input, id=id, deadline=deadline, headers=headers)
        if self.sagas._insert(tx := _unwrapped(tx), start):
            self._wakers.wake_on_commit(tx)
        return start.id

    async def astart(
        self,
        tx: AsyncTx,
        saga: Saga,
        input: object = None,
        *,
        id: str | None = None,
        deadline: Duration | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        return await run_sync(tx, self.start, saga, input, id=id, deadline=deadline, headers=headers)

    def signal(self, tx: Tx, saga_id: str, name: str, data: object = None) -> bool:
        """End the saga's `wait_for(name)` if and when `tx` commits. The saga need not have reached that wait yet.

        Only the first signal of a name counts. Returns whether this was the first.
        """
        record, wake = self.sagas.signalling(saga_id, name, data)
        if is_first := bool(
            refuse_autocommit(_unwrapped(tx), record.statement, "the signal").execute(*record).rowcount
        ):
            self._write(tx, wake)
        return is_first

    async def asignal(self, tx: AsyncTx, saga_id: str, name: str, data: object = None) -> bool:
        return await run_sync(tx, self.signal, saga_id, name, data)

    def saga(self, id: str, *, wait: Duration = 0) -> SagaRecord:
        """The saga as it is once it has ended or is stuck, or else after `wait` seconds or just before the deadline."""
        return self.sagas.get(id, wait)

    async def asaga(self, id: str, *, wait: Duration = 0) -> SagaRecord:
        return await self.sagas._aget(id, wait)

    def _purge_sagas(self) -> int:
        """Delete the sagas that ended more than `keep_sagas` ago, and return how many. Workers call it."""
        return _maintenance.purge(self._database, self._keep_sagas)

    def _watch_sagas(self) -> None:
        """Log the stuck sagas again, those that no worker knows any more among them. Workers call it."""
        _maintenance.watch(self._database, self.sagas._runners)

    def unsubscribe(self, name: str, topic: str | None = None, *, discard: bool = False) -> None:
        """Remove a stored subscription, or one of its topics. It refuses to lose messages unless told to `discard`."""
        with self._database.open("write") as connection:
            subscriptions.remove(connection, name, topic, discard=discard)

    def first_time(self, tx: Tx, name: str, id: str, *, source: str = "") -> bool:
        """For a consumer loop of your own: record the message in `tx`, and tell whether `name` is yet to
        handle it.
        """
        name = subscriptions.check_subscription_name(name)
        dedup_record = inbox.dedup_record(
            self._database.dialect, name, source and check_name("source", source), check_name("id", id)
        )
        return inbox.first_time(_unwrapped(tx), dedup_record)

    async def afirst_time(self, tx: AsyncTx, name: str, id: str, *, source: str = "") -> bool:
        return await run_sync(tx, self.first_time, name, id, source=source)

    def purge(self) -> int:
        """Delete the deduplication records older than `keep_marks`, and return how many. Workers call it."""
        return purge.purge(self._database, self._keep_marks)

    def status(self) -> status.Status:
        with self._database.open("read") as connection:
            return status.read(connection)

    def workers(self) -> list[workers.WorkerStatus]:
        """The workers of every process, and those that have died in the last hour."""
        with self._database.open("read") as connection:
            return workers.read(connection)

    def pause(self, subscription: str, *, by: str | None = None) -> bool:
        """Have no worker, in any process, take this subscription's messages. False if it was paused already."""
        return pausing.pause(self._database, subscription, by)

    def resume(self, subscription: str) -> bool:
        """False if it was not paused."""
        resumed = pausing.resume(self._database, subscription)
        self._wakers.wake()
        return resumed

    def check(self) -> None:
        """Raise `SchemaError` unless the database has this release's tables."""
        with self._database.open("read") as connection:
            migrations.check(connection)

    def worker(self, **settings: Any) -> Worker:
        """The settings are those of `Worker`: `health`, `poll` and `grace`."""
        return Worker(self, **settings)

    def drain(self) -> None:
        """Work until nothing is pending. For scripts and tests; in async code, `await worker.run(drain=True)`."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise RuntimeError("drain() would block this event loop: await store.worker().run(drain=True)")
        asyncio.run(self.worker().run(drain=True))

    def close(self) -> None:
        """Close the connections that the store made. It can be used again afterwards."""
        self._database.close()

    async def aclose(self) -> None:
        await self._database.close_async()
        self.close()

    def _add_consumer(self, consumer: Consumer) -> None:
        self._registry.add(consumer)


async def run_sync(tx: AsyncTx, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call `function` with the sync face of an async session or connection."""
    tx = tx() if isinstance(tx, async_scoped_session) else tx
    if not isinstance(tx, AsyncSession | AsyncConnection):
        raise TypeError(f"tx must be an AsyncSession or AsyncConnection, not a {type(tx).__name__}")
    return await tx.run_sync(function, *arguments, **options)


def _delay(delay: Duration) -> float:
    if (seconds := validation.seconds("delay", delay, allow_zero=True)) > _LONGEST_DELAY:
        raise ValueError(f"delay must be under 100 years, not {delay!r}")
    return seconds


def _with_hooks(headers: Mapping[str, str] | None) -> dict[str, str]:
    headers = dict(headers or {})
    for hook in hooks.on_publish:
        hook(headers)
    return headers


def _unwrapped(tx: Tx) -> Session | sa.Connection:
    tx = tx() if isinstance(tx, scoped_session) else tx
    if not isinstance(tx, Session | sa.Connection):
        advice = (
            ": await the method whose name starts with `a`" if isinstance(tx, AsyncSession | AsyncConnection) else ""
        )
        raise TypeError(f"tx must be a Session or Connection, not a {type(tx).__name__}{advice}")
    return tx


def _listed(topics: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(topics, Sequence) or not topics:
        raise TypeError(f"topics must be a topic or a list of them, not {topics!r}")
    return tuple(check_name("topic", topic) for topic in ([topics] if isinstance(topics, str) else topics))
