import asyncio
import math
import sys
import time
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, registry, scoped_session, sessionmaker

from seawall.durable import InvalidMessage, Message, Saga, Store
from seawall.durable._queue import poll_cycle, rows
from seawall.durable._queue.dispatch import TopicRotation
from seawall.durable._worker.handlers import Handler
from tests.durable.support import (
    effects,
    effects_in,
    eventually,
    on_postgresql,
    on_servers,
    on_sqlite,
    publish,
    record,
)


async def test_a_message_exists_only_if_the_callers_transaction_commits(store):
    store.handler("order.paid", name="books")(record)
    scoped = scoped_session(sessionmaker(store.engine))
    for end in ("commit", "rollback"):
        for name, tx in {"session": Session(store.engine), "scoped": scoped, "core": store.engine.connect()}.items():
            store.publish(tx, "order.paid", f"{end} {name}")
            getattr(tx, end)()
            tx.close()
        for name, tx in {"asession": AsyncSession(store.async_engine), "acore": store.async_engine.connect()}.items():
            async with tx:
                await store.apublish(tx, "order.paid", f"{end} {name}")
                await getattr(tx, end)()
    await store.worker().run(drain=True)
    assert sorted(effects_in(store)) == [
        f"commit {name}" for name in ("acore", "asession", "core", "scoped", "session")
    ]


def test_stores_that_gave_no_source_are_told_apart_and_keep_theirs(new_store, tmp_path):
    other, sources = new_store(f"sqlite:///{tmp_path}/other.db"), []
    other.migrate()
    for store in (new_store(), other, new_store()):
        store.handler("order.paid", name="books")(lambda tx, message: sources.append(message.source))
        publish(store, 7, topic="order.paid")
        store.drain()
    assert sources[0] == sources[2] != sources[1]
    assert all(source.startswith("seawall/") for source in sources)


def test_a_message_arrives_as_it_was_published(new_store):
    store, got = new_store(source="shop"), []
    store.handler("ordre.*", name="books")(lambda tx, message: got.append(message))
    data = {"text": "🌊 \x00 '%s' \\ \u2028", "numbers": [2**70, 0.1, None, True], "large": "é" * 400_000}
    publish(store, data, topic="ordre.payé", key="k 🌊 ", id="Id-1", headers={"X-Tenant": "é\n"})
    store.drain()
    [message] = got
    assert message == Message("Id-1", "ordre.payé", data, "k 🌊 ", {"X-Tenant": "é\n"}, "shop", message.time, 1)
    assert abs((datetime.now(UTC) - message.time).total_seconds()) < 120


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def endless():
    data = []
    data += [data, data]
    return data


@on_sqlite
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"data": {"file": b"bytes"}}, "a bytes is no JSON value"),
        ({"data": math.nan}, "JSON"),
        ({"data": {1: "a"}}, "keys must be str"),
        ({"data": "\ud800"}, "JSON"),
        ({"data": "é" * 450_000}, "900,002 bytes"),
        ({"data": nested(100)}, "nested"),
        ({"data": endless()}, "limit"),
        ({"key": 7}, "key must be a str"),
        ({"key": "k" * 256}, "255"),
        ({"id": ""}, "id must have"),
        ({"topic": "a\x00b"}, "control character"),
        ({"headers": {"a": 1}}, "header 'a'"),
        ({"headers": {"a": "x" * 20_000}}, "headers take"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_the_transaction_goes_on(store, change, reason):
    with store.engine.begin() as tx:
        with pytest.raises(InvalidMessage, match=reason):
            store.publish(tx, **{"topic": "order.paid", "data": 1, **change})
        store.publish(tx, "order.paid", 1)
    assert store.status().outbox == 1


@on_sqlite
async def test_wrong_settings_and_transactions_are_named(store):
    with pytest.raises(TypeError, match="await the method"):
        store.publish(AsyncSession(), "order.paid", 1)
    with pytest.raises(TypeError, match="not a Engine"):
        store.publish(store.engine, "order.paid", 1)
    with pytest.raises(TypeError, match="AsyncSession"):
        await store.apublish(Session(), "order.paid", 1)
    with pytest.raises(ValueError, match="delay"):
        publish(store, 1, delay=-1)
    for setting in ("attempts", "timeout", "concurrency", "backoff"):
        with pytest.raises(ValueError, match=setting):
            store.handler("a", name="a", **{setting: 0})(record)
    with pytest.raises(TypeError, match="two arguments"):
        store.handler("a", name="a")(lambda message: None)
    with pytest.raises(TypeError, match="generator"):
        store.handler("a", name="a")(lambda tx, message: (yield))
    store.handler("a", name="a")(record)
    with pytest.raises(ValueError, match="taken"):
        store.handler("b", name="a")(record)
    with pytest.raises(ValueError, match="in memory"):
        Store("sqlite://")
    assert "secret" not in repr(Store("postgres://user:secret@127.0.0.1/name?password=secret"))


@on_servers
async def test_a_row_that_commits_after_a_later_one_is_delivered(store):
    store.handler("order.paid", name="books")(record)
    async with store.worker():
        with store.engine.begin() as slow:
            store.publish(slow, "order.paid", 4)
            publish(store, 5)
            await eventually(lambda: effects_in(store) == ["5"] and not store.status().backlog)
        await eventually(lambda: effects_in(store) == ["5", "4"])


@on_servers
def test_a_round_in_progress_never_blocks_a_publisher(store):
    publish(store, 1, 2, 3)
    with store._database.open("claim") as connection:
        poll_cycle.run(connection, store._database.dialect, poll_cycle.CycleRequest(30, rotation=TopicRotation()))
        publish(store, 4)  # it would wait for the round, whose idle transaction the server would then end
    assert (store.status().outbox, store.status().dead_letters) == (1, 3)


@on_sqlite
def test_large_messages_are_dispatched_a_few_to_a_transaction(store):
    publish(store, *["x" * 850_000] * 12)
    rounds_played = []
    for _ in range(2):
        with store._database.open("claim") as connection:
            result = poll_cycle.run(connection, "sqlite", poll_cycle.CycleRequest(30, rotation=TopicRotation()))
        rounds_played.append((store.status().outbox, result.more))
    assert rounds_played == [(2, True), (0, False)]


async def test_a_delayed_message_waits_and_holds_nothing_back(store):
    times = {}
    store.handler("order.paid", name="books")(lambda tx, message: times.update({message.data: time.time()}))
    publish(store, "tomorrow", key="k", delay=86400)
    publish(store, "now", key="k")
    await store.worker().run(drain=True)
    assert list(times) == ["now"]
    assert (store.status().backlog, store.status().subscriptions[0].delayed) == (0, 1)
    began = time.time()
    publish(store, "soon", key="k", delay=0.3)
    async with store.worker():
        await eventually(lambda: "soon" in times)
    assert times["soon"] - began >= 0.29


@on_postgresql
async def test_a_commit_wakes_the_worker_without_notify(store):
    statements = []
    sa.event.listen(store.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    got = asyncio.Queue()

    @store.handler("order.paid", name="books")
    async def books(tx, message):
        got.put_nowait(message.data)

    async with store.worker():
        woken = []
        store._wakers.add(lambda: woken.append(True))
        with Session(store.engine) as tx, tx.begin():
            store.publish(tx, "order.paid", 1)
            assert not woken and len(statements) == 1 and "notify" not in statements[0].lower()
        assert woken and await asyncio.wait_for(got.get(), 30) == 1


@on_sqlite
def test_pending_changes_take_their_locks_before_a_keyed_message_takes_its_number(store):
    class Effect:
        pass

    registry().map_imperatively(Effect, effects)
    statements = []
    sa.event.listen(store.engine, "before_cursor_execute", lambda *call: statements.append(call[2].split()[2]))
    with Session(store.engine, autoflush=False) as tx, tx.begin():
        tx.add(Effect())
        store.publish(tx, "order.paid", 1, key="k")
    assert statements == ["effects", "seawall_outbox"]


def test_the_statement_runs_on_a_plain_cursor(store):
    store.handler("order.paid", name="books")(record)
    sql, values = store.publication("order.paid", "100%", key="k").for_cursor(store.engine.name)
    connection = store.engine.raw_connection()
    connection.cursor().execute(sql.replace("%s", "?") if store.engine.name == "sqlite" else sql, values)
    connection.commit()
    connection.close()
    store.drain()
    assert effects_in(store) == ["100%"]


def test_a_row_addressed_to_one_consumer_passes_by_the_outbox(store):
    settings = {"attempts": 1, "backoff": 1, "timeout": 30, "concurrency": 5}
    store._consumers["steps"] = Handler(store._database, record, "steps", [], **settings)
    store.handler("*", name="everything")(record)
    with store.engine.begin() as tx:
        for step in range(3):
            store._write(tx, rows.addressed_to("steps", Message(str(step), "step", step, "saga"), max_bytes=100))
    assert store.status().outbox == 0
    store.drain()
    assert effects_in(store) == ["0", "1", "2"]


def test_nothing_is_published_or_started_where_it_could_not_roll_back(store):
    saga = Saga("checkout", version=1)
    saga.step("reserve", lambda context: None, undo=None)
    store.register(saga)
    autocommit = store.engine.execution_options(isolation_level="AUTOCOMMIT")
    for open_tx in (autocommit.begin, lambda: Session(autocommit)):
        for write in (lambda tx: store.publish(tx, "order.paid", 1), lambda tx: store.start(tx, saga, id="s")):
            with open_tx() as tx, pytest.raises(ValueError, match="AUTOCOMMIT"):
                write(tx)
    assert store.status().backlog == 0 and not list(store.sagas.list())


async def test_drain_in_async_code_names_what_to_await(store):
    with pytest.raises(RuntimeError, match=r"await store\.worker"):
        store.drain()


@on_sqlite
@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has no autocommit setting yet")
def test_sqlites_own_autocommit_is_refused_too(store, url):
    engine = sa.create_engine(url, connect_args={"autocommit": True}, poolclass=sa.NullPool)
    with engine.begin() as tx, pytest.raises(ValueError, match="AUTOCOMMIT"):
        store.publish(tx, "order.paid", 1)
