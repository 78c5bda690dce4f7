from datetime import UTC, datetime, timedelta

import pytest

from seawall.durable import GiveUp
from seawall.durable._db.schema import outbox
from seawall.durable.events import DeadLettered, DeliveryPostponed
from tests.durable.support import (
    MemoryBroker,
    effect,
    effects_in,
    eventually,
    of_type,
    on_sqlite,
    publish,
    publish_many,
    record,
)


@pytest.fixture
def broken(store):
    """The data on which the handler fails."""
    broken, address = {"a1"}, "https://user:secret@books.test/?token=secret"

    @store.handler("order.*", name="books", attempts=3, backoff=0.005)
    def books(tx, message):
        if message.data in broken:
            raise LookupError(f"no {message.data} at {address}")
        record(tx, message)

    for data in ("a0", "a1", "a2", "b0"):
        publish(store, data, key=data[0], id=data)
    store.drain()
    return broken


def test_a_dead_letter_keeps_its_story_and_parks_only_its_key(emitted, store, broken):
    publish(store, "a3", key="a")
    publish(store, "b1", key="b")
    store.drain()
    assert sorted(effects_in(store)) == ["a0", "b0", "b1"]
    [letter] = store.dead_letters.list()
    assert (letter.subscription, letter.message.id, letter.message.data, letter.attempts) == ("books", "a1", "a1", 3)
    times = [error.time for error in letter.errors]
    assert len(times) == 3 and times == sorted(times) and times[-1] == letter.died_at
    assert "LookupError: no a1" in letter.errors[0].error and "in books" in letter.errors[0].traceback
    assert "secret" not in repr((letter, emitted)) and len(of_type(emitted, DeadLettered)) == 1
    assert (store.status().backlog, store.status().dead_letters) == (2, 1) and store.status().oldest_age > 0


def test_a_replay_goes_first_in_its_key_with_fresh_attempts(store, broken):
    assert store.dead_letters.replay() == 1
    store.drain()
    [letter] = store.dead_letters.list()
    assert (len(letter.errors), letter.replays) == (6, 1)
    broken.clear()
    assert store.dead_letters.replay(dry_run=True) == store.dead_letters.replay() == 1
    store.drain()
    assert effects_in(store)[2:] == ["a1", "a2"]


def test_a_discard_frees_the_key(store, broken):
    assert store.dead_letters.discard(key="a", dry_run=True) == store.dead_letters.discard(everything=True) == 1
    store.drain()
    assert effects_in(store)[2:] == ["a2"] and store.status().dead_letters == 0


def test_filters(store, broken):
    [letter], hour = store.dead_letters.list(), timedelta(hours=1)
    now = datetime.now(UTC)
    right = {"numbers": [letter.number], "subscription": "books", "topic": "order.*", "key": "a", "id": "a1"}
    wrong = {"numbers": [], "subscription": "BOOKS", "topic": "ORDER.*", "key": "%", "id": "A1"}
    assert store.dead_letters.count(**right, since=now - hour, until=now + hour) == 1
    for name, value in {**wrong, "since": now + hour, "until": now - hour}.items():
        assert store.dead_letters.discard(**{name: value}) == 0


@on_sqlite
@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ({}, "everything=True"),
        ({"key": None}, "key=None"),
        ({"subscription": "books", "id": None}, "id=None"),
        ({"handler": "books"}, "by handler"),
        ({"since": datetime(2020, 1, 1)}, "time zone"),
    ],
)
def test_a_slip_in_a_filter_discards_nothing(store, broken, slip, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        store.dead_letters.discard(**slip)
    assert store.dead_letters.count() == 1


def test_messages_that_nobody_takes_stay_until_somebody_does(new_store):
    old = new_store()
    publish_many(old, [(number, "k") for number in range(600)])
    old.drain()
    assert old.dead_letters.count(subscription="(unclaimed)") == 600 and old.dead_letters.replay() == 0
    new, broker = new_store(), MemoryBroker()
    new.route("order.*", broker)
    new.migrate()
    assert old.dead_letters.replay() == 600
    new.drain()
    assert broker.data == list(range(600)) and new.status().dead_letters == 0


def test_a_worker_that_does_not_know_a_handler_keeps_its_messages(new_store):
    old, new = new_store(), new_store()
    old.handler("order.paid", name="books")(record)
    new.handler("order.paid", name="mail")(record)
    new.migrate()
    publish(old, 1)
    old.drain()
    assert {each.name: each.backlog for each in old.status().subscriptions} == {"books": 0, "mail": 1}
    new.drain()
    assert effects_in(new) == ["1", "1"]


@on_sqlite
async def test_an_old_worker_leaves_a_new_topic_for_a_new_one(new_store, emitted):
    old, new = new_store(), new_store()
    old.handler("order.paid", name="books", attempts=1)(lambda tx, message: 1 / 0)
    new.handler(["order.paid", "order.refunded"], name="books")(record)
    new.migrate()
    publish(old, "refund", topic="order.refunded")
    async with old.worker():
        await eventually(lambda: of_type(emitted, DeliveryPostponed))
    await new.worker().run(drain=True)
    assert effects_in(new) == ["refund"]


def test_unsubscribing_loses_messages_only_when_told_to(new_store):
    old, new = new_store(), new_store()
    old.handler(["order.paid", "order.refunded"], name="books")(record)
    old.handler("order.paid", name="mail")(record)
    old.migrate()
    publish(old, "refund", topic="order.refunded", key="k")
    publish(old, "payment", key="k")
    new.drain()
    for name, topic in (("mail", None), ("books", "order.refunded")):
        with pytest.raises(ValueError, match="1 messages that would be lost"):
            new.unsubscribe(name, topic)
        new.unsubscribe(name, topic, discard=True)
    new.handler("order.paid", name="books")(record)
    new.drain()
    assert effects_in(new) == ["payment"]
    assert [(each.name, each.topics, each.backlog) for each in new.status().subscriptions] == [
        ("books", ("order.paid",), 0)
    ]


@on_sqlite
def test_a_row_that_was_damaged_in_the_table_harms_only_itself(store):
    store.handler("order.paid", name="books", attempts=1)(record)
    publish(store, "damaged")
    with store.engine.begin() as tx:
        tx.execute(outbox.update().values(payload="{"))
    publish(store, "whole")
    store.drain()
    assert effects_in(store) == ["whole"] and store.dead_letters.list()[0].message.data == "{"


@on_sqlite
def test_a_consumer_can_take_the_place_of_its_dead_letter(store):
    def gives_up(tx, message):
        raise GiveUp("no stock")

    def instead(connection, message, error):
        connection.execute(effect(f"{message.data}: {error}"))
        return False

    store.handler("order.paid", name="steps")(gives_up)
    store._consumers["steps"].keeps_dead_letter = instead
    publish(store, 1, 2, key="k")
    store.drain()
    assert effects_in(store) == ["1: GiveUp: no stock", "2: GiveUp: no stock"] and not store.status().dead_letters


@on_sqlite
def test_a_delay_still_holds_after_an_unclaimed_message_is_replayed(store):
    publish(store, "tomorrow", delay=86400)
    store.drain()
    store.handler("order.paid", name="books")(record)
    store.migrate()
    assert store.dead_letters.replay() == 1
    store.drain()
    assert effects_in(store) == [] and store.status().subscriptions[0].delayed == 1


@on_sqlite
def test_unsubscribing_counts_what_is_still_in_the_outbox(store):
    store.handler("order.paid", name="books")(record)
    store.migrate()
    publish(store, 1)
    with pytest.raises(ValueError, match="would be lost"):
        store.unsubscribe("books")
