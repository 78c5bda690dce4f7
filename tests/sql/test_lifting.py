"""A statement that is already waiting when its request makes the first write elsewhere."""

import asyncio

import pytest
import sqlalchemy as sa

import seawall
from tests.support.lifting import beside_the_first_write

UPDATE = sa.text("UPDATE accounts SET balance = 7 WHERE id = 1")


@pytest.mark.parametrize("driver", ["psycopg", "pymysql", "asyncpg"])
async def test_it_is_not_cut_at_the_old_deadline(rig):
    engine = rig.public_engine(seawall.Dependency("db", timeout=60))

    def update(connection, gate):
        gate.reached.set()
        return connection.execute(UPDATE).rowcount

    def on_a_thread(gate):
        with engine.connect() as connection:
            return update(connection, gate)

    async def in_a_task(gate):
        async with engine.connect() as connection:
            return await connection.run_sync(update, gate)

    async def work(gate):
        with rig.locked():
            waiting = asyncio.ensure_future(in_a_task(gate) if rig.is_async else asyncio.to_thread(on_a_thread, gate))
            while not (gate.opened.is_set() or waiting.done()):
                await asyncio.sleep(0.005)
        return await waiting

    try:
        assert await beside_the_first_write(work) == 1
    finally:
        await engine.dispose() if rig.is_async else engine.dispose()
