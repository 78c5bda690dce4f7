import asyncio
import time

import pytest

from seawall.durable._queue import subscriptions
from tests.durable.support import effect, effects_in, eventually, on_postgresql, on_sqlite, publish, record
from tests.durable.test_inbox import age


def named(new_store, name, **settings):
    store = new_store()
    store.handler("order.paid", name=name, **settings)(lambda tx, message: tx.execute(effect(f"{name} {message.id}")))
    return store


def subscriptions_of(store):
    return [each.name for each in store.status().subscriptions]


def test_a_renamed_handler_keeps_its_messages_and_remembers_those_it_has_handled(new_store):
    old, new = named(new_store, "books"), named(new_store, "ledger", renamed_from="books")
    publish(old, 0, id="a", key="k")
    old.drain()
    publish(old, 0, id="b", key="k")
    new_store().drain()  # with no handler, it only dispatches
    new.migrate()
    for id in "abc":
        publish(new, 0, id=id, key="k")
    named(new_store, "ledger").drain()
    assert effects_in(new) == ["books a", "ledger b", "ledger c"] and subscriptions_of(new) == ["ledger"]


@on_sqlite
@pytest.mark.parametrize("names", [("books", "ledger"), ("ledger", "books")])
def test_a_former_name_is_refused_for_a_second_handler(new_store, names):
    named(new_store, "books").migrate()
    named(new_store, "ledger", renamed_from="books").migrate()
    store = new_store()
    for name in names:
        store.handler("order.paid" if name == "ledger" else "click", name=name)(record)
    for begin in (store.migrate, store.drain):
        with pytest.raises(ValueError, match="'books' is a former name of 'ledger'"):
            begin()
    assert [each.topics for each in store.status().subscriptions] == [("order.paid",)]


@on_postgresql
async def test_migrate_finishes_a_rename_that_takes_longer_than_a_workers_statement_may(new_store):
    old, new = named(new_store, "books"), named(new_store, "ledger", renamed_from="books")
    old.migrate()
    new._database.timeout = 0.2
    with old.engine.begin() as tx:
        tx.exec_driver_sql("LOCK TABLE seawall_queue")  # as slow as moving a large backlog
        migrating = asyncio.create_task(asyncio.to_thread(new.migrate))
        await asyncio.sleep(0.5)
    await migrating
    assert subscriptions_of(new) == ["ledger"]


@on_sqlite
async def test_a_starting_worker_has_more_time_for_a_rename_the_more_messages_it_moves(new_store, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.5)
        rename(*arguments)

    old, new = named(new_store, "books"), named(new_store, "ledger", renamed_from="books")
    old.migrate()
    with old.engine.begin() as tx:
        old.publish_many(tx, "order.paid", range(2000))
    await new_store().worker().run(drain=True)
    rename, new._database.timeout = subscriptions._rename, 0.4
    monkeypatch.setattr(subscriptions, "_rename", slowly)
    async with new.worker(grace=0):
        await eventually(lambda: subscriptions_of(old) == ["ledger"])


@on_sqlite
async def test_the_old_and_the_new_name_share_the_work_during_a_deploy_and_after_a_rollback(new_store):
    old, new, release = new_store(), named(new_store, "ledger", renamed_from="books"), asyncio.Event()

    @old.handler("order.paid", name="books")
    async def books(tx, message):
        await release.wait()
        await tx.execute(effect(f"books {message.id}"))

    publish(old, 0, id="a", key="k")
    async with old.worker():
        await eventually(lambda: sum(each.in_flight for each in old.status().subscriptions))
        new.migrate()
        publish(new, 0, id="b", key="k")
        release.set()
        await eventually(lambda: len(effects_in(old)) == 2)
    publish(new, 0, id="a")
    publish(new, 0, id="c")
    await old.worker().run(drain=True)
    await new.worker().run(drain=True)
    assert effects_in(new) == ["books a", "books b", "books c"] and subscriptions_of(new) == ["ledger"]


@on_sqlite
def test_a_handler_can_be_renamed_again_and_back(new_store):
    for name, former in (("a", None), ("b", "a"), ("c", "b"), ("b", "a"), ("a", "c")):
        store = named(new_store, name, renamed_from=former)
        publish(store, 0, id="same")
        store.drain()
    assert effects_in(store) == ["a same"] and subscriptions_of(store) == ["a"]


@on_sqlite
def test_a_waiting_copy_keeps_its_record_from_the_purge_under_the_new_name(new_store):
    publish(old := named(new_store, "books"), 0, id="a")
    old.drain()
    publish(new := named(new_store, "ledger", renamed_from="books"), 0, id="a", delay=3600)
    new.drain()
    age(new, 100)
    assert new.purge() == 0


@on_sqlite
def test_a_rename_that_would_mix_two_handlers_is_refused(new_store):
    for name in ("books", "ledger"):
        named(new_store, name).migrate()
    with pytest.raises(ValueError, match="'ledger' is stored already"):
        (store := named(new_store, "ledger", renamed_from="books")).migrate()
    with pytest.raises(ValueError, match="'books' is taken"):
        store.handler("order.paid", name="books")(record)
