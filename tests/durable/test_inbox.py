import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall.durable import GiveUp
from seawall.durable._db.schema import inbox as marks
from seawall.durable._db.schema import queue
from seawall.durable._queue import inbox
from seawall.durable._queue.rows import digest
from tests.durable.support import effect, effects_in, on_sqlite, publish, record

DAY = 86_400_000


def age(store, days):
    with store.engine.begin() as tx:
        tx.execute(marks.update().values(marked_at=marks.c.marked_at - days * DAY))
        tx.execute(queue.update().values(queued_at=queue.c.queued_at - days * DAY))


def test_a_mark_goes_with_the_transaction_that_rolls_back(store):
    with Session(store.engine) as tx:
        assert store.first_time(tx, "loop", "m1")
        tx.rollback()
        assert store.first_time(tx, "loop", "m1")
        tx.commit()
        assert not store.first_time(tx, "loop", "m1")
        assert store.first_time(tx, "loop", "M1") and store.first_time(tx, "other", "m1")
        assert store.first_time(tx, "loop", "m1", source="billing")


def test_no_mark_is_written_where_it_would_commit_ahead_of_its_effect(store):
    autocommit = store.engine.execution_options(isolation_level="AUTOCOMMIT")
    for open_tx in (autocommit.begin, lambda: Session(autocommit)):
        with open_tx() as tx, pytest.raises(ValueError, match="AUTOCOMMIT"):
            store.first_time(tx, "loop", "m1")
    with store.engine.begin() as tx:
        assert store.first_time(tx, "loop", "m1")


@on_sqlite
def test_an_engine_that_begins_its_transactions_in_sql_can_write_marks(store, url):
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    for _ in range(2):
        with engine.connect() as tx:
            assert store.first_time(tx, "loop", "m1")


def test_consumers_that_race_for_one_message_have_one_effect(store):
    def consume(number):
        with store.engine.begin() as tx:
            if store.first_time(tx, "loop", str(number // 8)):
                tx.execute(effect(number // 8))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(consume, range(40)))
    assert sorted(effects_in(store)) == list("01234")


def test_only_old_marks_are_purged_and_in_bounded_batches(store):
    writes = [inbox.dedup_record(store._database.dialect, "loop", "", str(number)) for number in range(1100)]
    with store.engine.begin() as tx:
        tx.execute(writes[0].statement, [write.parameters for write in writes])
    age(store, 2)
    with store.engine.begin() as tx:
        store.first_time(tx, "loop", "younger")
    age(store, 29)
    commits = []
    sa.event.listen(store._database.bookkeeping, "before_cursor_execute", lambda *call: commits.append(call[2]))
    assert store.purge() == 1100 and commits.count("COMMIT") == 3
    with store.engine.begin() as tx:
        assert not store.first_time(tx, "loop", "younger")


def test_a_dead_letter_keeps_from_the_purge_only_the_record_of_a_copy_behind_it(store):
    @store.handler("order.paid", name="books")
    def books(tx, message):
        if message.data == "bad":
            raise GiveUp
        record(tx, message)

    for data in ("other", "paid", "bad", "paid"):
        publish(store, data, id=data, key="k")
    store.drain()
    age(store, 100)
    assert store.purge() == 1
    store.dead_letters.discard(everything=True)
    store.drain()
    assert effects_in(store) == ["other", "paid"] and store.purge() == 1


@on_sqlite
def test_a_delayed_message_neither_stops_the_purge_nor_brings_it_forward(store):
    store.handler("order.paid", name="parked")(lambda tx, message: None)
    publish(store, 1, delay=86400)
    store.drain()
    with store.engine.begin() as tx:
        assert store.first_time(tx, "parked", "old") and store.first_time(tx, "idle", "old")
    age(store, 100)
    store.handler("order.due", name="delayed")(record)
    publish(store, 1, topic="order.due", delay=100 * 86400)
    store.drain()
    with store.engine.begin() as tx:
        store.first_time(tx, "delayed", "new")
    assert store.purge() == 2
    with store.engine.connect() as connection:
        assert set(connection.scalars(sa.select(marks.c.handler))) == {"delayed"}


@on_sqlite
def test_the_stored_digests_never_change(new_store):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    store = new_store(source="shop")
    store.handler("order.paid", name="books")(record)
    publish(store, 1, id="m1")
    store.drain()
    with store.engine.begin() as tx:
        store.first_time(tx, "loop", "m1")
        stored = set(tx.scalars(sa.select(marks.c.digest)))
    assert stored == {sha256("books\nshop\nm1\norder.paid"), sha256("loop\n\nm1\n")}
    ordering_keys = [
        store.publication("order.paid", 1, id="m1", key=key).parameters["ordering_key"] for key in ("k", None)
    ]
    assert ordering_keys == [int(sha256(text)[:16], 16) - 2**63 for text in ("k", "shop\nm1")]
    assert digest("books", "seawall", "m1") == "9510a83ceb047ccf97322a0567768d0791443664ae65837aa9d2e3de6d6ebf57"
