import threading

import sqlalchemy as sa

from seawall.durable._worker import maintenance
from seawall.durable.events import WorkerTrouble
from tests.durable.support import MemoryBroker, eventually, of_type, on_postgresql, on_sqlite, publish


@on_sqlite
async def test_chores_go_on_after_one_fails_or_hangs(store, emitted, monkeypatch):
    def troubles():
        return {event.error.split(":")[0] for event in of_type(emitted, WorkerTrouble)}

    monkeypatch.setattr(maintenance, "MAINTENANCE_EVERY", 0.05)
    release, done = threading.Event(), []
    assert store.purge in store._maintenance_tasks
    store._maintenance_tasks[:] = [lambda: 1 / 0, lambda: release.wait(60), lambda: done.append(True)]
    async with store.worker():
        await eventually(lambda: len(done) > 1 and {"ZeroDivisionError", "TimeoutError"} <= troubles())
    release.set()


@on_postgresql
async def test_a_busy_worker_vacuums_its_tables(store, monkeypatch):
    def vacuumed():
        with store.engine.connect() as connection:
            return set(connection.scalars(sa.text("SELECT relname FROM pg_stat_user_tables WHERE vacuum_count > 0")))

    tables = {"seawall_outbox", "seawall_queue", "seawall_handler_transactions"}
    with store.engine.begin() as tx:
        for table in tables:  # The worker passes over a table that the server is vacuuming.
            tx.exec_driver_sql(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    monkeypatch.setattr(maintenance, "VACUUM_EVERY", 5)
    store.route("*", MemoryBroker())
    async with store.worker():
        publish(store, *range(4))
        await eventually(lambda: not store.status().backlog)
        assert not vacuumed()
        publish(store, 4)
        await eventually(lambda: vacuumed() == tables)
