"""`publish_many`, and handlers that take a batch."""

import uuid

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall.durable import GiveUp, InvalidMessage
from seawall.durable._db.schema import MESSAGE_COLUMNS, outbox
from seawall.durable._queue import bulk
from seawall.durable._queue.consumer import Job
from seawall.durable._worker.delivery import BatchDelivery
from seawall.durable.events import DuplicateDropped
from tests.durable.support import effect, effects_in, of_type, on_sqlite, publish, publish_many, record

ODD = [None, "null", 1.5, "Zoë 🌊 \x00 \\u0000 '\"%s", {"a": [1, {"b": 2**70}]}, "x" * 70_000]


def test_many_are_stored_exactly_as_one_at_a_time(store):
    options = {"headers": {"traceparent": "00-é"}}
    with store.engine.begin() as tx:
        ids = store.publish_many(tx, "order.paid", iter(ODD), key=lambda row: "ключ 🔑" if row else None, **options)
        for id, row in zip(ids, ODD, strict=True):
            store.publish(tx, "order.paid", row, id=id, key="ключ 🔑" if row else None, **options)
        columns = [outbox.c[name] for name in (*MESSAGE_COLUMNS, "due_at") if name != "created_at"]
        stored = tx.execute(sa.select(*columns).order_by(outbox.c.seq)).all()
    assert stored[: len(ODD)] == stored[len(ODD) :]
    assert len(set(ids)) == len(ODD) and all(str(uuid.UUID(id, version=4)) == id for id in ids)


@on_sqlite
def test_many_take_one_statement_unless_they_are_large(store, monkeypatch):
    store.handler("order.paid", name="books")(record)
    statements = []
    with store.engine.begin() as tx:
        sa.event.listen(tx, "before_cursor_execute", lambda *call: statements.append(call[2]))
        assert store.publish_many(tx, "order.paid", []) == []
        store.publish_many(tx, "order.paid", range(5000), delay=3600)
        assert len(statements) == 1
        monkeypatch.setattr(bulk, "_CHARACTERS_PER_STATEMENT", 200)
        store.publish_many(tx, "order.paid", [*range(9), 0], key="k", id=str)
        assert len(statements) > 3
    store.drain()
    assert effects_in(store) == list("012345678")


@on_sqlite
def test_one_bad_row_is_named_and_nothing_is_written(store):
    with store.engine.begin() as tx:
        with pytest.raises(InvalidMessage, match="row 1: "):
            store.publish_many(tx, "order.paid", [1, float("nan")])
        with pytest.raises(TypeError, match="not a dict"):
            store.publish_many(tx, "order.paid", {"id": 7})
        with pytest.raises(TypeError, match="id must be a function"):
            store.publish_many(tx, "order.paid", [1, 2], id="same")
    assert store.status().backlog == 0


@on_sqlite
async def test_many_are_published_on_an_async_connection(store):
    async with store.async_engine.begin() as tx:
        await store.apublish_many(tx, "order.paid", [1, 2])
    assert store.status().outbox == 2
    await store.aclose()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_is_split_until_the_bad_message_stands_alone_and_its_key_waits(store, is_async):
    sizes = []

    def books(tx, messages):
        sizes.append(len(messages))
        for message in messages:
            record(tx, message)
            if message.data == 13:
                raise GiveUp("unlucky")

    async def books_async(tx, messages):
        await tx.run_sync(books, messages)

    store.handler("order.paid", name="books", batch=20, concurrency=2)(books_async if is_async else books)
    publish_many(store, [(number, f"key {number % 4}") for number in range(60)])
    store.drain()
    done, [letter] = [int(what) for what in effects_in(store)], store.dead_letters.list()
    by_key = [[number for number in done if number % 4 == key] for key in range(4)]
    assert by_key == [list(range(key, 13 if key == 1 else 60, 4)) for key in range(4)]
    assert (letter.message.data, letter.attempts) == (13, 1) and 5 < max(sizes) <= 20 and len(sizes) < 25


@on_sqlite
def test_a_batch_holds_no_copies(store):
    batches = []
    store.handler("order.paid", name="books", batch=10)(lambda tx, messages: batches.append(messages))
    for _ in range(2):
        for id, key in ("ax", "ay", "bx", "bx", "cz"):
            publish(store, id, id=id, key=key)
        store.drain()
    assert sorted(message.data for batch in batches for message in batch) == ["a", "b", "c"]


@on_sqlite
@pytest.mark.parametrize("uses_tx", [True, False])
@pytest.mark.parametrize("ids", ["old bad a b", "a a bad b", "a bad b a", "bad a b old", "a b bad old b a"])
def test_a_batch_that_is_split_drops_each_copy_once(store, emitted, ids, uses_tx):
    handled = []

    @store.handler("order.paid", name="books", batch=100)
    def books(tx, messages):
        if uses_tx:
            record(tx, messages[0])
        if any(message.id == "bad" for message in messages):
            raise GiveUp("no")
        handled.extend(message.id for message in messages)

    for batch in "old", ids:
        with store.engine.begin() as tx:
            store.publish_many(tx, "order.paid", batch.split(), id=str)
        store.drain()
    dropped = [event.id for event in of_type(emitted, DuplicateDropped)]
    assert sorted(handled) == ["a", "b", "old"]
    assert sorted([*handled, *dropped, "bad"]) == sorted(["old", *ids.split()])


@on_sqlite
def test_a_batch_that_overruns_is_split_too(store, overrun):
    @store.handler("order.paid", name="books", batch=4, attempts=1, timeout=0.1)
    async def books(tx, messages):
        await tx.execute(effect("".join(message.data for message in messages)))
        if any(message.data == "!" for message in messages):
            overrun()
            while True:
                await tx.execute(sa.select(1))

    publish(store, *"ab!c")
    store.drain()
    assert effects_in(store) == ["ab", "c"] and store.dead_letters.list()[0].message.data == "!"


@on_sqlite
def test_a_batch_that_has_committed_by_itself_is_not_run_again_in_halves(store):
    @store.handler("order.paid", name="books", batch=4)
    def books(tx, messages):
        tx.execute(effect("once"))
        tx.execute(sa.text("COMMIT"))
        raise OSError

    publish(store, *range(4))
    store.drain()
    assert (effects_in(store), store.status().dead_letters) == (["once"], 4)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), min_size=1, max_size=5))
def test_splitting_finishes_each_key_up_to_its_first_bad_message(keys):
    jobs = [Job(None, None, "", rows, 0, 0, digests=[""] * len(rows)) for rows in keys]
    delivery = BatchDelivery(jobs)
    while not delivery.is_over:
        attempt = delivery.next_attempt()
        if all(job.rows[index] for job, index in attempt.items):
            assert all(index >= job.done for job, index in attempt.items)
            delivery.succeeded(attempt)
            continue
        if len(attempt.items) == 1:
            attempt.items[0][0].failure = "bad"
        delivery.failed(attempt)
    assert [job.done for job in jobs] == [[*rows, False].index(False) for rows in keys]
