"""When a handler's transaction commits: its hooks, commits that Seawall does not expect, and a handler with none."""

import contextvars

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from seawall.durable import Saga, StepFailed, Store
from seawall.durable._db.schema import handler_transactions, inbox
from seawall.durable._queue.consumer import Postpone
from seawall.durable.sagas import attempts
from tests.durable.support import effect, effects_in, on_postgresql, on_sqlite, publish, record

COMMITS = {
    "in SQL": lambda tx: tx.execute(sa.text("/* done */ COMMIT")),
    "on the driver": lambda tx: tx.connection().connection.commit(),
}


def count(store, table):
    with store.engine.connect() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def declare(store, function, is_async, **settings):
    async def in_async(tx, message):
        await tx.run_sync(function, message)

    store.handler("order.paid", name="books", backoff=0.001, **settings)(in_async if is_async else function)


@pytest.fixture
def hook():
    added = []

    def add(name, function):
        added.append((Session, name, function))
        sa.event.listen(*added[-1])

    yield add
    for each in added:
        sa.event.remove(*each)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("how", COMMITS)
def test_a_handler_that_commits_by_itself_has_its_effect_once(store, how, is_async):
    mended = []

    def books(tx, message):
        tx.execute(effect(f"{message.data} before"))
        COMMITS[how](tx)
        tx.execute(effect(f"{message.data} after"))
        if message.data == "fails" and not mended:
            raise ConnectionResetError

    declare(store, books, is_async, concurrency=1)
    publish(store, "returns", "fails")
    store.drain()
    [letter] = store.dead_letters.list()
    assert effects_in(store) == ["returns before", "returns after", "fails before"]
    assert "committed some of its writes by itself" in letter.errors[-1].error
    mended.append(store.dead_letters.replay())
    store.drain()
    assert effects_in(store)[3:] == ["fails before", "fails after"] and count(store, handler_transactions) == 0


@on_sqlite
@pytest.mark.parametrize("is_async", [False, True])
def test_commit_hooks_run_around_the_real_commit(store, hook, is_async):
    def publish_gathered(session):
        for data in session.info.pop("events", []):
            store.publish(session, "order.shipped", data)

    def books(tx, message):
        tx.info["events"] = [f"shipped {message.attempt}"]
        if message.data == "writes":
            tx.execute(effect("booked"))
            tx.commit()
            sa.event.listen(tx, "after_commit", lambda session: after.append("its own"))
            assert message.attempt == 2

    after = []
    hook("before_commit", publish_gathered)
    hook("after_commit", lambda session: after.append((count(store, inbox), effects_in(store))))
    declare(store, books, is_async)
    publish(store, "writes")
    store.drain()
    assert after == [(1, ["booked"]), "its own"]
    publish(store, "only gathers")
    store.drain()
    assert [letter.message.data for letter in store.dead_letters.list()] == ["shipped 2", "shipped 1"]


@on_sqlite
def test_a_hook_that_fails_after_the_commit_does_not_repeat_the_handler(store, hook):
    hook("after_commit", lambda session: 1 / 0)
    declare(store, record, is_async=False, attempts=1)
    publish(store, 1)
    store.drain()
    assert (effects_in(store), store.status().backlog, store.status().dead_letters) == (["1"], 0, 0)


@on_postgresql
def test_a_handler_may_choose_its_isolation_level_and_a_failed_commit_is_its_failure(empty_url):
    store, levels = Store(empty_url), []

    def books(tx, message):
        tx.execute(sa.text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        levels.append(tx.scalar(sa.text("SHOW transaction_isolation")) + tx.scalar(sa.text("SHOW statement_timeout")))
        tx.execute(sa.text("CREATE TEMPORARY TABLE t (n INT UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
        tx.execute(sa.text("INSERT INTO t VALUES (1111), (1111)"))

    declare(store, books, is_async=False, attempts=1)
    store.migrate()
    publish(store, 1)
    store.drain()
    [error] = store.dead_letters.list()[0].errors
    assert levels == ["serializable31s"] and "unique" in error.error and "=(1111)" not in error.error + error.traceback
    store.close()


@on_sqlite
@pytest.mark.parametrize("is_async", [False, True])
def test_handlers_that_never_use_tx_take_no_connection_and_leak_nothing_to_each_other(store, is_async):
    tenant, seen, sessions, checkouts = contextvars.ContextVar("tenant", default=None), [], [], []

    def plain(tx, message):
        seen.append((message.id, tenant.get()))
        tenant.set(message.id)
        sessions.append(tx)

    async def coroutine(tx, message):
        plain(tx.sync_session, message)

    store.handler("order.paid", name="books", concurrency=2)(coroutine if is_async else plain)
    engine = store.async_engine.sync_engine if is_async else store.engine
    sa.event.listen(engine, "engine_connect", checkouts.append)
    for _ in range(2):
        with store.engine.begin() as tx:
            store.publish_many(tx, "order.paid", range(50), id=str)
        checkouts.clear()
        store.drain()
        assert not checkouts
    assert sorted(seen) == sorted((str(number), None) for number in range(50))
    with pytest.raises(RuntimeError, match="after its handler had ended"):
        sessions[0].execute(effect("late"))


@on_sqlite
def test_a_message_is_on_record_before_the_next_of_its_key_begins(store):
    records = []
    declare(store, lambda tx, message: records.append(count(store, inbox)), is_async=False)
    publish(store, *range(20), key="k")
    store.drain()
    assert records == list(range(20))


@on_sqlite
def test_a_dead_letter_says_that_its_last_attempt_had_committed_by_itself(store):
    @store.handler("order.paid", name="books", attempts=1)
    def books(tx, message):
        tx.execute(effect(message.data))
        COMMITS["on the driver"](tx)
        raise ValueError("no such account")

    publish(store, 1)
    store.drain()
    [letter] = store.dead_letters.list()
    assert "no such account" in letter.errors[-2].error and "by itself" in letter.errors[-1].error


def start(store, saga, input=None):
    with store.engine.begin() as tx:
        return store.start(tx, saga, input)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("how", COMMITS)
def test_a_local_step_that_commits_by_itself_has_its_effect_once(store, how, is_async):
    mended = []

    def book(tx, step):
        tx.execute(effect(f"{step.input} before"))
        COMMITS[how](tx)
        tx.execute(effect(f"{step.input} after"))
        if step.input == "fails" and not mended:
            raise ConnectionResetError

    async def in_async(step):
        await step.tx.run_sync(book, step)

    saga = Saga("order")
    saga.step("book", in_async if is_async else lambda step: book(step.tx, step), undo=None, local=True, backoff=0.001)
    store.register(saga)
    returns = start(store, saga, "returns")
    store.drain()
    fails = start(store, saga, "fails")
    store.drain()
    assert [store.saga(id).state for id in (returns, fails)] == ["completed", "stuck"]
    assert effects_in(store) == ["returns before", "returns after", "fails before"]
    assert "by itself" in store.saga(fails).reason and "ConnectionResetError" in store.saga(fails).reason
    mended.append(store.sagas.retry(fails))
    store.drain()
    assert (store.saga(fails).state, effects_in(store)[3:]) == ("completed", ["fails before", "fails after"])
    assert count(store, handler_transactions) == 0


@on_postgresql
@pytest.mark.parametrize("ending", ["refusal", "cancel", "undo", "lost worker"])
def test_however_a_local_step_ends_after_its_own_commit_the_saga_waits_for_a_person(store, ending, monkeypatch):
    def book(step):
        step.tx.execute(effect("booked"))
        COMMITS["in SQL"](step.tx)
        if ending == "cancel":
            return store.sagas.cancel(step.saga_id).state
        if ending == "lost worker":
            monkeypatch.setattr(attempts, "judge", give_the_message_back)
        raise StepFailed("no")

    def give_the_message_back(action, error):
        """Nothing is recorded, so the next delivery finds the step in flight."""
        monkeypatch.undo()
        raise Postpone("gone", retry_after=0.001)

    def refuse(step):
        raise StepFailed("no")

    saga = Saga("order")
    if ending == "undo":
        saga.step("book", lambda step: None, undo=book, local=True, backoff=0.001).step("pay", refuse, undo=None)
    else:
        saga.step("book", book, undo=None, local=True, backoff=0.001)
    id = start(store, store.register(saga))
    store.drain()
    assert (store.saga(id).state, effects_in(store)) == ("stuck", ["booked"])
    store.sagas.resolve(id, "finished by hand")
    store.drain()
    assert store.saga(id).state == ("compensated" if ending in ("cancel", "undo") else "completed")


def test_a_local_step_that_only_takes_the_connection_is_retried(store):
    def book(step):
        step.tx.connection().execute(effect(step.attempt))
        assert step.attempt == 2

    id = start(store, store.register(Saga("order").step("book", book, undo=None, local=True, backoff=0.001)))
    store.drain()
    assert (store.saga(id).state, effects_in(store), count(store, handler_transactions)) == ("completed", ["2"], 0)
