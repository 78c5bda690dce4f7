"""Given an engine of one kind, sync or async, the store makes the other."""

import asyncio
import ssl

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import seawall.sqlalchemy
from seawall.durable import Store
from seawall.durable._queue import inbox
from tests.durable.support import on_postgresql


async def nothing(tx, message): ...


def test_no_sync_engine_is_made_without_the_tls_settings_of_the_async_one():
    engine = create_async_engine("postgresql+asyncpg:///shop", connect_args={"ssl": ssl.create_default_context()})
    with pytest.raises(ValueError, match=r"ssl in connect_args.*async_engine="):
        Store(engine)
    assert Store("postgresql:///shop?sslmode=verify-full", async_engine=engine).async_engine is engine


def test_no_async_engine_is_made_without_the_tls_settings_of_the_sync_one():
    store = Store(sa.create_engine("postgresql+psycopg:///shop", connect_args={"sslmode": "verify-full"}))
    store.handler("order.paid", name="plain")(lambda tx, message: None)
    with pytest.raises(ValueError, match="sslmode in connect_args"):
        store.handler("order.paid", name="coroutine")(nothing)


def test_the_tls_settings_of_a_protected_engine_are_seen_too():
    engine = create_async_engine("postgresql+asyncpg:///shop", connect_args={"ssl": ssl.create_default_context()})
    seawall.sqlalchemy.protect(engine, seawall.Dependency("db", timeout=1))
    with pytest.raises(ValueError, match="ssl in connect_args"):
        Store(engine)


def test_tls_settings_in_the_url_go_to_the_other_engine():
    store = Store(create_async_engine("postgresql+asyncpg:///shop?ssl=verify-full", connect_args={"timeout": 3}))
    assert store.engine.url.query == {"sslmode": "verify-full"}


@on_postgresql
@pytest.mark.parametrize(("create", "schema"), [(sa.create_engine, "Tenant"), (create_async_engine, "50% Tenant")])
async def test_both_engines_use_the_same_schema(empty_url, create, schema):
    engine = create(empty_url, execution_options={"schema_translate_map": {None: schema}})
    store = Store(engine)
    store.handler("order.paid", name="books", attempts=1)(nothing)
    with store.engine.begin() as tx:
        tx.execute(sa.schema.CreateSchema(schema))
    store.migrate()
    async with store.async_engine.begin() as tx:
        await store.apublish_many(tx, "order.paid", range(30), key="k")
    assert store.status().outbox == 30
    await asyncio.wait_for(store.worker().run(drain=True), 30)
    assert (store.status().backlog, store.status().dead_letters) == (0, 0)
    await store.async_engine.dispose()
    store.engine.dispose()
    store.close()


@on_postgresql
@pytest.mark.parametrize(("query", "is_kept"), [("", True), ("?prepared_statement_cache_size=0", False)])
async def test_asyncpg_keeps_its_prepared_statements_on_a_direct_connection(url, query, is_kept):
    store = Store(url.replace("+psycopg", "+asyncpg") + query)
    newest = sa.text("SELECT max(prepare_time) FROM pg_prepared_statements")
    async with store.async_engine.connect() as connection:
        assert (await connection.scalar(newest) == await connection.scalar(newest)) is is_kept
    store.check()  # on the sync driver, which has no such option
    await store.aclose()


@on_postgresql
async def test_a_handlers_look_at_its_lease_keeps_no_plan_from_a_small_queue(url):
    store = Store(url.replace("+psycopg", "+asyncpg"))
    async with store.async_engine.connect() as connection:
        for _ in range(10):
            await connection.execute(*inbox.completion("postgresql", "books", [("digest", "lease", 1)]))
        plans = "SELECT custom_plans, generic_plans FROM pg_prepared_statements WHERE statement LIKE 'INSERT%'"
        assert (await connection.execute(sa.text(plans))).all() == [(10, 0)]
    await store.aclose()
