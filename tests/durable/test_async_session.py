"""An async handler's `tx` is set up on first use. Whatever that use is, it must act as any `AsyncSession` does."""

import asyncio
import inspect

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, async_object_session
from sqlalchemy.orm import DeclarativeBase

from seawall.durable._worker.session import AsyncHandlerSession, HandlerSession
from seawall.durable.events import DeadLettered, DeliveryFailed, DeliveryPostponed
from tests.durable.support import effect, effects, effects_in, of_type, on_postgresql, on_sqlite, publish


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __table__ = effects


def test_each_attribute_is_there_on_first_use():
    plain = AsyncSession(sync_session_class=HandlerSession, owner=None)
    for name in (name for name in dir(plain) if not name.startswith("__")):
        expected, found = getattr(plain, name), getattr(AsyncHandlerSession(None), name)
        assert type(found) is type(expected), name
        assert found is expected or not (inspect.isclass(expected) or isinstance(expected, bool)), name
    assert not hasattr(AsyncHandlerSession(None), "absent")


def test_a_setting_that_comes_first_is_kept():
    tx = AsyncHandlerSession(None)
    tx.autoflush, tx.tenant = False, "acme"
    assert (tx.sync_session.autoflush, tx.tenant) == (False, "acme")


async def add(tx):
    tx.add(added := Effect(what="done"))
    assert async_object_session(added) is tx


async def begin(tx):
    async with tx.begin():
        await tx.execute(effect("done"))


async def savepoint(tx):
    async with tx.begin_nested():
        await tx.execute(effect("done"))


async def connection(tx):
    await (await tx.connection()).execute(effect("done"))


async def in_a_task(tx):
    await asyncio.create_task(tx.execute(effect("done")))


async def roll_back(tx):
    await tx.rollback()
    await tx.execute(effect("done"))


async def hook(tx):
    sa.event.listen(tx.sync_session, "before_commit", lambda session: session.execute(effect("done")), once=True)


@on_postgresql
@pytest.mark.parametrize("first_use", [add, begin, savepoint, connection, in_a_task, roll_back, hook])
def test_any_first_use_commits_with_the_handler_and_not_before(store, first_use):
    attempts = []

    @store.handler("order.paid", name="books", backoff=0.001)
    async def books(tx, message):
        await first_use(tx)
        attempts.append(message.attempt)
        if message.attempt == 1:
            raise KeyError

    publish(store, 1)
    store.drain()
    assert attempts == [1, 2] and effects_in(store) == ["done"]


@on_sqlite
async def test_a_first_use_after_the_handler_has_ended_is_refused(store):
    kept = []

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        kept.append(tx)

    publish(store, 1)
    await store.worker().run(drain=True)
    with pytest.raises(RuntimeError, match="after its handler had ended"):
        await kept[0].execute(effect("late"))


async def fail():
    raise KeyError


async def gather(tx):
    await asyncio.gather(tx.execute(effect("stray")), fail())


async def task_group(tx):
    async with asyncio.TaskGroup() as group:
        group.create_task(tx.execute(effect("stray")))
        group.create_task(fail())


async def two_at_once(tx):
    await asyncio.gather(tx.execute(effect("one")), tx.execute(effect("two")))


async def forget_to_wait(tx):
    tx.info["task"] = asyncio.create_task(tx.execute(effect("stray")))
    await asyncio.sleep(0)


@pytest.mark.parametrize("first_attempt", [gather, task_group, two_at_once, forget_to_wait])
def test_a_handler_that_ends_while_its_task_connects_fails_and_leaves_nothing_open(store, emitted, first_attempt):
    attempts, in_use, engine = [], set(), store.async_engine.sync_engine
    sa.event.listen(engine, "checkout", lambda connection, record, proxy: in_use.add(record))
    sa.event.listen(engine, "checkin", lambda connection, record: in_use.discard(record))

    @store.handler("order.paid", name="books", backoff=0.001)
    async def books(tx, message):
        attempts.append((message.attempt, len(in_use)))
        if len(attempts) == 1:
            await first_attempt(tx)

    publish(store, 1)
    store.drain()
    assert attempts == [(1, 0), (2, 0)] and effects_in(store) == []
    assert of_type(emitted, DeliveryFailed) and not of_type(emitted, DeliveryPostponed)


async def keep_writing(tx):
    while True:
        await tx.execute(effect("stray"))


async def on_the_connection(tx):
    return [keep_writing(await tx.connection())]


async def rolling_back(tx):
    return [tx.rollback()]


@pytest.mark.parametrize("strays", [on_the_connection, rolling_back])
def test_a_task_is_cancelled_however_it_is_using_tx(store, strays):
    tasks, seen = [], []

    @store.handler("order.paid", name="books", backoff=0.001)
    async def books(tx, message):
        seen.extend(task.cancelled() for task in tasks)
        await tx.execute(effect(message.attempt))
        if message.attempt == 1:
            tasks.extend(map(asyncio.create_task, await strays(tx)))
            await asyncio.sleep(0)
            raise KeyError

    publish(store, 1)
    store.drain()
    assert (seen, effects_in(store)) == ([True], ["2"])


@on_sqlite
def test_a_handler_that_fails_while_several_tasks_use_tx_fails_with_its_own_error(store, emitted):
    @store.handler("order.paid", name="books", attempts=1)
    async def books(tx, message):
        await tx.execute(effect("first"))
        await asyncio.gather(*(keep_writing(tx) for _ in range(3)), fail())

    publish(store, 1)
    store.drain()
    assert [event.error for event in of_type(emitted, DeadLettered)] == ["KeyError"] and effects_in(store) == []


@on_sqlite
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_stream_that_is_left_half_read_holds_no_lock(store, is_cancelled):
    streams = []

    @store.handler("order.paid", name="books", attempts=1)
    async def books(tx, message):
        await tx.execute(effects.insert(), [{"what": "row"}] * 10)
        streams.append(await tx.stream(sa.select(effects).execution_options(yield_per=2)))
        if is_cancelled:
            await gather(tx)

    publish(store, 1)
    store.drain()
    with store.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one() == (0, 0, 0)


@on_postgresql
def test_a_task_cannot_use_tx_while_the_worker_commits(store):
    tasks = []

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        await tx.execute(effect("done"))
        tasks.append(asyncio.create_task(tx.execute(effect("late"))))

    publish(store, 1)
    store.drain()
    assert "after its handler had ended" in str(tasks[0].exception()) and effects_in(store) == ["done"]


@on_sqlite
@pytest.mark.parametrize("step", ["BEGIN", "SAVEPOINT"])
def test_tx_can_be_used_again_after_its_beginning_was_cancelled(store, emitted, step):
    @store.handler("order.paid", name="books", attempts=1)
    async def books(tx, message):
        task = asyncio.create_task(tx.execute(effect("cancelled")))

        @sa.event.listens_for(store.async_engine.sync_engine, "before_cursor_execute")
        def cancel(connection, cursor, statement, *_):
            if statement.startswith(step):
                task.cancel()

        await asyncio.wait([task])
        await tx.rollback()
        await tx.execute(effect("done"))

    publish(store, 1)
    store.drain()
    assert effects_in(store) == ["done"] and not of_type(emitted, DeliveryPostponed)


@on_sqlite
def test_a_cancelled_wait_for_a_connection_does_not_lift_the_limit(store):
    limit, granted = store._database.connection_limit(store.async_engine.sync_engine), []

    @store.handler("order.paid", name="books", attempts=1)
    async def books(tx, message):
        limit.request("the only place")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tx.execute(effect("cancelled")), 0.001)
        limit.release("the only place")
        await tx.execute(effect("done"))
        granted.append(limit.request("another") is None)

    publish(store, 1)
    store.drain()
    assert granted == [False] and effects_in(store) == ["done"]


async def cancel_all(tx):
    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(keep_writing(tx))
        await asyncio.sleep(0.02)
        group.create_task(fail())


async def cancel_one(tx):
    tasks = [asyncio.create_task(keep_writing(tx)) for _ in range(3)]
    await asyncio.sleep(0.02)
    tasks[0].cancel()
    await asyncio.wait(tasks, timeout=10)
    assert all(task.done() and (task.cancelled() or task.exception()) for task in tasks)
    await fail()


@pytest.mark.parametrize("cancel", [cancel_all, cancel_one])
def test_a_handler_that_cancels_calls_which_share_tx_fails_without_waiting_for_its_timeout(store, emitted, cancel):
    @store.handler("order.paid", name="books", attempts=1, timeout=15, concurrency=1)
    async def books(tx, message):
        await tx.execute(effect(message.data))
        if message.data == "bad":
            await cancel(tx)

    publish(store, *["bad"] * 5, "good")
    store.drain()
    errors = [event.error for event in of_type(emitted, DeadLettered)]
    assert len(errors) == 5 and all(each.startswith(("KeyError", "ExceptionGroup")) for each in errors), errors
    assert effects_in(store) == ["good"]
