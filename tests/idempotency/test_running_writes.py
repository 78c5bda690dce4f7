"""A handler says "try again" while another of its tasks or threads is writing. A repeat would then write twice."""

import asyncio
import contextvars
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import fastapi
import pytest
import sqlalchemy as sa

import seawall
import seawall.httpx
import seawall.sqlalchemy
from seawall import idempotency
from seawall._calls.call_events import Retrying
from seawall._util import clock, events
from tests.durable.support import on_sqlite
from tests.idempotency.sites import Gate, by_user, on_wsgi
from tests.idempotency.test_protocols import call
from tests.support.processes import free_port

pytestmark = on_sqlite


@pytest.fixture(autouse=True)
def each_ending_is_stored_before_its_answer(monkeypatch):
    for adapter in ("_asgi", "_wsgi"):
        monkeypatch.setattr(f"seawall.idempotency.{adapter}.STORE_WAIT", 60)


async def runs_of(store, handler):
    """How often two requests with one key run a handler that ends with a 429."""
    app, runs = fastapi.FastAPI(), []
    app.add_middleware(idempotency.ASGIMiddleware, store=store, scope=by_user)

    @app.post("/charges")
    async def charge():
        runs.append(await handler())
        raise fastapi.HTTPException(429)

    assert [(await call(app))[0]["status"] for _ in range(2)] == [429, 429]
    return len(runs)


@pytest.mark.parametrize(("charges", "is_cancelled", "runs"), [(True, False, 1), (True, True, 2), (False, False, 2)])
async def test_a_write_that_waits_for_a_slot_keeps_the_key(store, charges, is_cancelled, runs):
    payments = seawall.Dependency("payments", timeout=60, bulkhead=seawall.Bulkhead(limit=1, queue=2, max_wait=60))
    answered = asyncio.Event()
    calls = [asyncio.create_task(payments.acall(answered.wait, idempotent=True))]

    async def handler():
        calls.append(asyncio.create_task(payments.acall(answered.wait, idempotent=not charges)))
        await asyncio.sleep(0)
        if is_cancelled:
            calls[-1].cancel()
            await asyncio.wait([calls.pop()])
        elif not charges:  # A read holds the key only while its task runs.
            asyncio.get_running_loop().call_later(0.01, answered.set)

    found = await runs_of(store, handler)
    answered.set()
    await asyncio.gather(*calls)
    assert found == runs


async def test_a_write_that_waits_to_connect_again_keeps_the_key(store, monkeypatch):
    monkeypatch.setattr(clock, "draw", lambda: 0.99)
    payments = seawall.Dependency("payments", timeout=600, retry=seawall.Retry(base=300, cap=300))
    calls = []

    async def handler():
        backing_off = asyncio.Event()
        unsubscribe = events.subscribe(lambda event: isinstance(event, Retrying) and backing_off.set())
        calls.append(asyncio.create_task(client.post("/charges")))
        await backing_off.wait()
        unsubscribe()

    async with seawall.httpx.AsyncClient(payments, base_url=f"http://127.0.0.1:{free_port()}") as client:
        found = await runs_of(store, handler)
        for each in calls:
            each.cancel()
        await asyncio.wait(calls)
    assert found == 1


@on_wsgi
@pytest.mark.parametrize(
    ("sql", "autocommits", "held_at", "runs"),
    [
        ("INSERT INTO t VALUES (held())", True, "statement", 1),
        ("INSERT INTO t VALUES (1)", False, "commit", 1),
        ("SELECT 1", False, "commit", 2),
    ],
)
def test_a_commit_in_flight_keeps_the_key_if_it_writes(new_site, tmp_path, sql, autocommits, held_at, runs):
    gate, threads, writes = Gate(), ThreadPoolExecutor(1), []

    class Held(sqlite3.Connection):
        def commit(self):
            if held_at == "commit":
                gate.stop()
            super().commit()

    def connect():
        connection = sqlite3.connect(tmp_path / "shop.db", factory=Held, check_same_thread=False)
        connection.create_function("held", 0, gate.stop)
        connection.execute("CREATE TABLE IF NOT EXISTS t (a)")
        return connection

    options = {"isolation_level": "AUTOCOMMIT"} if autocommits else {}
    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool, **options)
    seawall.sqlalchemy.protect(engine, seawall.Dependency("shop", timeout=60))

    def write():
        with engine.begin() as connection:
            connection.exec_driver_sql(sql)

    def handle(*_):
        writes.append(threads.submit(contextvars.copy_context().run, write))
        gate.wait()
        return b"later", 429, []

    site = new_site(handle)
    with threads:
        statuses = [site.post().status_code for _ in range(2)]
        gate.open()
    assert (statuses, [each.result() for each in writes]) == ([429, 429], [None] * runs)
