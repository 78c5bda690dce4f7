import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext

from seawall.durable import SchemaError, Store, metadata
from seawall.durable._db.migrations import script
from seawall.durable._db.schema import VERSION, versions
from tests.durable.support import effects_in, eventually, on_postgresql, on_sqlite, publish, record, tables


def works(store):
    tables.create_all(store.engine)
    store.handler("order.paid", name="books")(record)
    publish(store, 1)
    store.drain()
    with store.engine.connect() as connection:
        assert connection.scalars(sa.select(versions)).all() == [VERSION]
    assert effects_in(store) == ["1"]
    store.close()


def test_many_migrate_at_once(empty_url):
    stores = [Store(empty_url) for _ in range(8)]
    for store in stores:
        store.handler("order.*", name="shared")(lambda tx, message: None)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Store.migrate, stores))
    for store in stores:
        store.close()
    works(stores[0])


def test_a_newer_schema_is_refused(store):
    with store.engine.begin() as tx:
        tx.execute(versions.update().values(version=VERSION + 1))
    for step in (store.migrate, store.drain):
        with pytest.raises(SchemaError, match=f"version {VERSION + 1}.*upgrade Seawall"):
            step()


@on_sqlite
async def test_a_running_worker_stops_when_a_later_release_migrates(store):
    store.handler("order.paid", name="books")(record)
    publish(store, "before")
    running = asyncio.create_task(store.worker().run())
    await eventually(lambda: effects_in(store))
    with store.engine.begin() as tx:
        tx.execute(versions.update().values(version=VERSION + 1))
        store.publish(tx, "order.paid", "after")
    with pytest.raises(SchemaError, match="upgrade Seawall"):
        await asyncio.wait_for(running, 30)
    assert effects_in(store) == ["before"]


async def test_a_worker_without_tables_says_what_to_do(empty_url):
    store = Store(empty_url)
    with pytest.raises(SchemaError, match="seawall db migrate"):
        async with store.worker():
            pass
    store.close()


def test_the_printed_sql_makes_the_same_schema(empty_url, kind):
    store = Store(empty_url)
    with store.engine.begin() as tx:
        for statement in script(kind).split(";")[:-1]:
            tx.exec_driver_sql(statement)
        assert compare_metadata(MigrationContext.configure(tx), metadata) == []
    works(store)


def test_tables_made_from_the_metadata_as_alembic_does_are_taken_up(empty_url):
    store = Store(empty_url)
    with store.engine.begin() as tx:
        code = render_python_code(produce_migrations(MigrationContext.configure(tx), metadata).upgrade_ops)
        metadata.create_all(tx)
    assert "seawall_queue_lane" in code and "seawall.durable" not in code
    works(store)


@on_sqlite
def test_tables_that_were_made_by_hand_are_refused_if_a_column_is_missing(store):
    with store.engine.begin() as tx:
        tx.execute(versions.delete())
        tx.exec_driver_sql("ALTER TABLE seawall_queue DROP COLUMN losses")
    with pytest.raises(SchemaError, match="seawall_queue lacks losses"):
        store.check()


@on_postgresql
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_connections_of_its_own(store):
    def backend():
        with store._database.open("read") as ours, store.engine.connect() as theirs:
            return {each.scalar(sa.text("SELECT pg_backend_pid()")) for each in (ours, theirs)}

    parents = backend()
    if not (child := os.fork()):
        try:
            os._exit(int(bool(backend() & parents)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and backend() == parents
