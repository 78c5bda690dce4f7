"""An async handler's `tx` is set up on first use. Whatever that use is, it must act as any `AsyncSession` does."""

import asyncio
import inspect

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, async_object_session
from sqlalchemy.orm import DeclarativeBase

from seawall.durable._worker.session import AsyncHandlerSession, HandlerSession
from tests.durable.support import effect, effects, effects_in, on_postgresql, on_sqlite, publish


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
