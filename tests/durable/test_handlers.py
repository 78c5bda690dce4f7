import asyncio
import contextlib
import contextvars
import sys
import threading
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import registry

import seawall
from seawall._calls.errors import CircuitOpen
from seawall.durable import GiveUp, hooks
from seawall.durable._db.sql import autocommits
from seawall.durable._worker.transactions import SessionTransaction
from seawall.durable.events import DuplicateDropped
from tests.durable.support import (
    effect,
    effects,
    effects_in,
    eventually,
    of_type,
    on_mariadb,
    on_postgresql,
    on_servers,
    on_sqlite,
    publish,
    publish_many,
    record,
)


def test_a_failed_attempt_leaves_nothing_even_if_the_handler_commits(store):
    @store.handler("order.paid", name="sync", backoff=0.01)
    def plain(tx, message):
        tx.execute(effect(f"sync {message.attempt}"))
        store.publish(tx, "order.shipped", f"shipped {message.attempt}")
        tx.commit()
        assert message.attempt == 3

    @store.handler("order.paid", name="async", backoff=0.01)
    async def coroutine(tx, message):
        async with tx.begin():
            await tx.execute(effect(f"async {message.attempt}"))
        assert message.attempt == 2

    store.handler("order.shipped", name="next")(record)
    publish(store, 1)
    store.drain()
    assert sorted(effects_in(store)) == ["async 2", "shipped 3", "sync 3"]


def test_a_handler_may_roll_back_and_use_savepoints(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        tx.execute(effect("undone"))
        tx.rollback()
        with contextlib.suppress(ZeroDivisionError), tx.begin_nested():
            tx.execute(effect("undone too"))
            raise ZeroDivisionError
        tx.execute(effect("kept"))

    publish(store, 1, 1, id="same")
    store.drain()
    assert effects_in(store) == ["kept"]


def test_a_rollback_goes_back_to_the_handlers_last_commit_and_no_further(store):
    @store.handler("order.paid", name="sync", attempts=2, backoff=0.01)
    def plain(tx, message):
        tx.execute(effect("sync: committed"))
        tx.commit()
        tx.execute(effect("sync: undone"))
        tx.rollback()
        tx.execute(effect("sync: last"))
        assert message.attempt == 2

    @store.handler("order.paid", name="async", attempts=1)
    async def coroutine(tx, message):
        await tx.commit()  # before it has begun
        async with tx.begin():
            await tx.execute(effect("async: committed"))
        with contextlib.suppress(ZeroDivisionError):
            async with tx.begin():
                await tx.execute(effect("async: undone"))
                raise ZeroDivisionError

    publish(store, 1)
    store.drain()
    assert sorted(effects_in(store)) == ["async: committed", "sync: committed", "sync: last"]


@on_mariadb
def test_a_deadlock_that_takes_what_the_handler_committed_fails_the_attempt(store):
    """InnoDB rolls back the whole transaction, and a loop that repeats only its own block cannot know."""
    publish(store, 1)
    with store.engine.begin() as tx:
        tx.execute(effects.insert(), [{"seq": seq, "what": "row"} for seq in (1, 2)])
    has_second = threading.Event()

    def lock(seq):
        return effects.select().where(effects.c.seq == seq).with_for_update()

    def cross():
        with store.engine.connect() as tx:
            tx.execute(effects.insert(), [{"what": "the lighter one is the victim"}] * 50)
            tx.execute(lock(2))
            has_second.set()
            tx.execute(lock(1))

    rival = threading.Thread(target=cross)

    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        with tx.begin():
            tx.execute(effect("charged"))
        for _ in range(2):
            with contextlib.suppress(sa.exc.OperationalError), tx.begin():
                tx.execute(lock(1))
                if not has_second.is_set():
                    rival.start()
                    has_second.wait(30)
                tx.execute(lock(2))
                tx.execute(effect(f"booked {message.attempt}"))
                return

    store.drain()
    rival.join()
    assert effects_in(store)[2:] == ["charged", "booked 2"]


@on_sqlite
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_conflict_that_takes_what_the_handler_committed_fails_the_attempt(store, goes_on):
    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    async def books(tx, message):
        async with tx.begin():
            await tx.execute(effects.insert().values(seq=1, what="charged"))
        if message.attempt == 1:
            with contextlib.suppress(sa.exc.DBAPIError):
                async with tx.begin():
                    await tx.execute(effects.insert().prefix_with("OR ROLLBACK").values(seq=1))
        if goes_on:
            async with tx.begin():
                await tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["charged"] + ["booked"] * goes_on


def test_a_savepoint_of_the_handler_is_no_commit(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        with tx.begin_nested():
            tx.execute(effect("undone"))
        tx.execute(effect("undone too"))
        tx.rollback()
        tx.execute(effect("kept"))
        tx.close()

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["kept"]


def test_a_handler_that_swallows_a_failed_flush_has_not_handled_its_message(store):
    """The failure rolls back all that it wrote before, so a mark would stand for nothing."""

    class Effect:
        def __init__(self, seq):
            self.seq = seq

    registry().map_imperatively(Effect, effects)

    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        tx.execute(effects.insert().values(seq=7, what="booked"))
        with contextlib.suppress(sa.exc.IntegrityError):
            tx.add(Effect(seq=7))
            tx.flush()

    publish(store, 1)
    store.drain()
    [letter] = store.dead_letters.list()
    assert "begin_nested" in letter.errors[0].error and effects_in(store) == []


async def test_two_handlers_two_copies_and_two_workers_have_each_effect_once(new_store, emitted):
    stores = [new_store(), new_store()]
    for store in stores:
        for name in ("books", "mail"):
            store.handler("order.*", name=name)(lambda tx, message, name=name: tx.execute(effect(name + message.id)))
    for number in range(10):
        publish(stores[0], 0, 0, id=str(number))
    await asyncio.gather(*(store.worker().run(drain=True) for store in stores))
    assert sorted(effects_in(stores[0])) == [f"{name}{number}" for name in ("books", "mail") for number in range(10)]
    assert len(of_type(emitted, DuplicateDropped)) == 20


def test_of_two_copies_that_run_at_the_same_moment_one_commits(store):
    both = threading.Barrier(2, timeout=30)

    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        both.wait()
        record(tx, message)

    for key in "ab":
        publish(store, "once", id="same", key=key)
    store.drain()
    assert (effects_in(store), store.status().dead_letters) == (["once"], 0)


def test_ids_and_names_that_differ_in_case_or_a_space_are_different(store):
    store.handler("order.paid", name="books")(record)
    store.handler("order.paid", name="BOOKS")(record)
    store.handler("ORDER.PAID", name="shouting")(record)
    for id in ("abc", "ABC", "abc "):
        publish(store, id, id=id, key="k")
    store.drain()
    assert sorted(effects_in(store)) == ["ABC", "ABC", "abc", "abc", "abc ", "abc "]


@on_sqlite
def test_an_id_that_is_used_again_on_another_topic_is_no_copy(store):
    store.handler("order.*", name="books")(record)
    for topic in ("order.paid", "order.shipped", "order.paid", "order.shipped"):
        publish(store, topic, topic=topic, id="order-7")
    store.drain()
    assert effects_in(store) == ["order.paid", "order.shipped"]


async def test_two_workers_keep_each_keys_order_through_retries(new_store):
    stores, workers, both_began = [new_store(), new_store()], set(), threading.Event()
    for store in stores:

        @store.handler("order.paid", name="books", backoff=0.005, concurrency=2)
        def books(tx, message, store=store):
            workers.add(store)
            if len(workers) == 2:
                both_began.set()
            # Otherwise the worker that starts first may be quick enough to take every key.
            both_began.wait(20)
            time.sleep(0.003)
            record(tx, message)
            assert message.data % 7 or message.attempt > 1

    publish_many(stores[0], [(number, f"key {number % 5}") for number in range(100)])
    await asyncio.gather(*(store.worker().run(drain=True) for store in stores))
    done = [int(what) for what in effects_in(stores[0])]
    assert [[number for number in done if number % 5 == key] for key in range(5)] == [
        list(range(key, 100, 5)) for key in range(5)
    ]
    assert len(workers) == 2


async def test_a_key_with_a_long_queue_does_not_hold_up_another(store):
    release = asyncio.Event()

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        await (release.wait() if message.key == "hot" else tx.execute(effect(message.data)))

    publish_many(store, [*((number, "hot") for number in range(1200)), ("cold", "cold")])
    async with store.worker(grace=0):
        await eventually(lambda: effects_in(store) == ["cold"])


@on_mariadb
def test_a_step_along_a_long_key_reads_only_a_few_rows(store):
    """Counted on the database that counts them, and whose planner is the likeliest to scan."""
    last = 0
    store._maintenance_tasks.clear()  # the purge reads the whole queue once, at a moment of its own

    @store.handler("order.paid", name="books")
    def books(tx, message):
        if message.data > last:
            raise GiveUp

    def rows_read():
        with store.engine.connect() as connection:
            return sum(
                int(count) for _, count in connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Handler_read%%'")
            )

    publish_many(store, [(number, "hot") for number in range(3000)])
    store.drain()
    store.dead_letters.replay()
    last, before = 20, rows_read()
    store.drain()
    assert store.dead_letters.list()[0].message.data == 21 and rows_read() - before < 3000


async def test_a_handler_that_overruns_is_rolled_back_and_frees_its_locks(store, overrun):
    release, late = threading.Event(), []
    with store.engine.begin() as tx:
        tx.execute(effect("start"))

    @store.handler("order.paid", name="books", timeout=0.5, backoff=0.01, attempts=50)
    def books(tx, message):
        tx.execute(effects.update().values(what=effects.c.what + " +1"))
        if message.attempt == 1:
            overrun()
            release.wait(60)
            with pytest.raises(TimeoutError) as refusal:
                tx.execute(effect("late"))
            late.append(refusal.value)

    publish(store, 1)
    await store.worker().run(drain=True)
    release.set()
    await eventually(lambda: late)
    assert effects_in(store) == ["start +1"]


def test_an_async_handler_is_cancelled_at_its_timeout_and_knows_its_deadline(store):
    left = []

    @store.handler("order.paid", name="books", timeout=0.3, attempts=1)
    async def books(tx, message):
        left.append(seawall.time_left())
        await tx.execute(effect("never"))
        await asyncio.sleep(60)

    publish(store, 1)
    with seawall.deadline(0):
        store.drain()
    [letter] = store.dead_letters.list()
    assert "timeout of 0.3 s" in letter.errors[0].error and 0 < max(left) <= 0.3
    assert effects_in(store) == []


@on_sqlite
def test_a_rejection_uses_no_attempt_and_its_wait_is_kept(store):
    calls = []

    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        calls.append((message.attempt, time.monotonic()))
        if len(calls) == 1:
            raise CircuitOpen("billing is failing", retry_after=0.6)

    publish(store, 1)
    store.drain()
    assert [attempt for attempt, _ in calls] == [1, 1] and calls[1][1] - calls[0][1] >= 0.59
    assert store.status().dead_letters == 0


@on_sqlite
def test_a_retry_waits_for_its_backoff(store, whole_backoffs):
    calls = []

    @store.handler("order.paid", name="books", attempts=3, backoff=0.1)
    def books(tx, message):
        calls.append(time.monotonic())
        raise LookupError

    publish(store, 1)
    store.drain()
    assert calls[1] - calls[0] >= 0.09 and calls[2] - calls[1] >= 0.19


@on_sqlite
def test_objects_that_a_handler_only_adds_are_committed(store):
    class Effect:
        def __init__(self):
            self.what = "added"

    registry().map_imperatively(Effect, effects)
    store.handler("order.paid", name="books")(lambda tx, message: tx.add(Effect()))
    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["added"]


@on_sqlite
def test_odd_ends_of_a_handler_are_its_own_failures(store):
    async def cancelled(tx, message):
        raise asyncio.CancelledError

    async def exits(tx, message):
        sys.exit(3)

    def gives_up(tx, message):
        raise GiveUp("no such order")

    odd = {
        "CancelledError": cancelled,
        "SystemExit": exits,
        "StopIteration": lambda tx, message: next(iter(())),
        "coroutine": lambda tx, message: exits(tx, message),
    }
    for name, function in odd.items():
        store.handler("order.paid", name=name, attempts=1)(function)
    store.handler("order.paid", name="GiveUp", attempts=100)(gives_up)
    publish(store, 1)
    store.drain()
    letters = store.dead_letters.list()
    assert len(letters) == 5 and all(
        each.subscription in each.errors[0].error and each.attempts == 1 for each in letters
    )


@on_sqlite
@pytest.mark.parametrize("begins_deferred", [False, True])
def test_on_sqlite_handlers_that_read_then_write_never_find_it_locked(new_store, url, begins_deferred):
    engine = sa.create_engine(url, connect_args={"timeout": 30})
    if begins_deferred:  # as SQLAlchemy's manual advises for savepoints
        sa.event.listen(engine, "connect", lambda connection, _: setattr(connection, "isolation_level", None))
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    store = new_store(engine)

    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        count = tx.scalar(sa.select(sa.func.count()).select_from(effects))
        time.sleep(0.002)
        tx.execute(effect(count))

    publish(store, *range(20))
    store.drain()
    assert effects_in(store) == [str(number) for number in range(20)]


@on_servers
@pytest.mark.parametrize("level", ["AUTOCOMMIT", "SERIALIZABLE"])
def test_the_applications_engine_works_at_any_isolation_level_and_is_left_as_it_was(new_store, url, kind, level):
    engine = sa.create_engine(url, isolation_level=level, pool_size=1, max_overflow=0)
    store = new_store(engine, lease=0.9)
    setting = "SHOW statement_timeout" if kind == "postgresql" else "SELECT @@wait_timeout"
    with engine.connect() as connection:
        before = connection.exec_driver_sql(setting).scalar()

    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effect(message.attempt))
        assert message.attempt == 2
        time.sleep(0.5)  # the lease is renewed meanwhile

    publish(new_store(), 1)
    store.drain()
    assert effects_in(store) == ["2"]
    with engine.connect() as connection:
        assert connection.exec_driver_sql(setting).scalar() == before
        assert autocommits(connection) == (level == "AUTOCOMMIT")
    engine.dispose()


@on_postgresql
async def test_an_async_engine_on_asyncpg_is_enough(new_store, url):
    engine = create_async_engine(url.replace("psycopg", "asyncpg"))
    store = new_store(engine)

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        await tx.execute(effect(message.data))

    async with engine.begin() as tx:
        await store.apublish(tx, "order.paid", 1, key="k", delay=0.001)
        assert [await store.afirst_time(tx, "loop", "m1") for _ in range(2)] == [True, False]
    async with store.worker():
        await eventually(lambda: effects_in(store) == ["1"])
    await engine.dispose()


@on_sqlite
def test_a_handler_can_run_in_a_transaction_of_another_kind(store):
    class Core(SessionTransaction):
        def open(self):
            super().open()
            return self.connection()

    @store.handler("order.paid", name="books", transaction=lambda timeout: Core(store.engine, timeout))
    def books(tx, message):
        tx.execute(effect(type(tx).__name__))

    publish(store, 1, 1, id="same")
    store.drain()
    assert effects_in(store) == ["Connection"]


@on_sqlite
def test_context_follows_a_message_through_the_hooks(store, monkeypatch):
    trace = contextvars.ContextVar("trace", default=None)

    @contextlib.contextmanager
    def restore(subscription, message):
        trace.set(f"{message.headers['traceparent']} in {subscription}")
        yield

    monkeypatch.setattr(hooks, "on_publish", [lambda headers: headers.update(traceparent="00-abc")])
    monkeypatch.setattr(hooks, "around_delivery", [restore])
    store.handler("order.paid", name="books")(lambda tx, message: tx.execute(effect(trace.get())))
    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["00-abc in books"]


@on_sqlite
def test_a_caught_conflict_that_takes_uncommitted_writes_fails_the_attempt(store):
    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effects.insert().values(seq=1, what="charged"))
        if message.attempt == 1:
            with contextlib.suppress(sa.exc.DBAPIError):
                tx.execute(effects.insert().prefix_with("OR ROLLBACK").values(seq=1))
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["charged", "booked"]


def test_a_handler_cannot_commit_its_connection_ahead_of_the_mark(store):
    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effect(f"booked {message.attempt}"))
        if message.attempt == 1:
            tx.connection().commit()
            raise OSError

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["booked 2"]


def test_a_handler_may_roll_back_and_then_commit_nothing(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        tx.execute(effect("undone"))
        tx.rollback()
        tx.commit()
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["booked"]


def test_a_handler_may_roll_its_connection_back_and_go_on_with_it(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        connection = tx.connection()
        connection.execute(effect("undone"))
        connection.rollback()
        connection.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["booked"]


@on_mariadb
@pytest.mark.parametrize(
    "statement",
    ["DROP TABLE IF EXISTS absent", "/* nightly */ analyze table effects", "DROP  TEMPORARY TABLE IF EXISTS absent"],
)
def test_a_statement_that_commits_by_itself_is_not_taken_for_a_rollback(store, statement):
    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effect("charged"))
        with tx.begin_nested() if "TEMPORARY" in statement else contextlib.nullcontext():
            tx.execute(sa.text(statement))
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["charged", "booked"]


@on_mariadb
@pytest.mark.parametrize(
    "steps", [("ROLLBACK", "DROP TABLE IF EXISTS absent"), ("DROP TABLE IF EXISTS absent", "ROLLBACK")]
)
def test_a_statement_that_commits_by_itself_hides_no_rollback(store, steps):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        for statement in steps:
            tx.execute(sa.text(statement))
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == []


@on_sqlite
def test_first_time_answers_before_the_sessions_pending_objects_are_flushed(store):
    class Effect:
        def __init__(self):
            self.seq, self.what = 1, "booked"

    sa.orm.registry().map_imperatively(Effect, effects)
    for _ in range(2):
        with sa.orm.Session(store.engine) as tx:
            tx.add(Effect())
            if store.first_time(tx, "books", "7"):
                tx.commit()
    assert effects_in(store) == ["booked"]


@on_mariadb
@pytest.mark.parametrize(
    ("before", "body", "left"),
    [
        ("DO 0", "COMMIT; SELECT 1", ["charged", "booked"]),
        ("DO 0", "ROLLBACK; SIGNAL SQLSTATE '40001'", []),
        ("ROLLBACK", "COMMIT", []),
    ],
)
def test_a_procedure_may_commit_but_hides_no_rollback(store, before, body, left):
    with store.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE OR REPLACE PROCEDURE settle() BEGIN {body}; END")

    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effect("charged"))
        tx.execute(sa.text(before))
        with contextlib.suppress(sa.exc.DBAPIError):
            tx.execute(sa.text("CALL settle()"))
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == left


def test_a_commit_written_in_sql_does_not_repeat_the_handler(store):
    @store.handler("order.paid", name="books", attempts=2, backoff=0.01)
    def books(tx, message):
        tx.execute(effect("charged"))
        tx.execute(sa.text("COMMIT"))
        tx.execute(effect("booked"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["charged", "booked"]


@on_sqlite
@pytest.mark.parametrize("error", [None, GiveUp])
def test_a_result_that_is_left_half_read_does_not_keep_its_connection_in_the_past(store, error):
    kept = []

    @store.handler("order.paid", name="books")
    def books(tx, message):
        tx.execute(effects.insert(), [{"what": "row"}] * 10)
        kept.append(tx.execute(sa.select(effects)))  # as the traceback of an error keeps it
        if error:
            raise error

    publish(store, 1)
    store.drain()
    with store.engine.begin() as tx:
        tx.execute(effects.delete())
    assert effects_in(store) == []


def test_a_handler_that_closes_its_connection_uses_an_attempt_and_is_told_why(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        with tx.connection() as connection:
            connection.execute(effect("lost"))

    publish(store, 1)
    store.drain()
    [letter] = store.dead_letters.list()
    assert "closed tx's connection" in letter.errors[-1].error and effects_in(store) == []
