"""Sagas that wait for a signal or sleep, and sagas that outlast an outage or a deploy."""

import threading
import time

import pytest
import sqlalchemy as sa

import seawall
from seawall.durable import InvalidMessage, Saga, SagaError
from seawall.durable._worker import capacity
from seawall.durable.events import DeliveryPostponed, WorkerTrouble
from seawall.durable.sagas import _batcher, _maintenance
from seawall.durable.sagas.events import SignalIgnored
from tests.durable.sagas.support import DOWN, NO, SHUT, Calls, finish, start
from tests.durable.support import eventually, of_type, on_mariadb, on_servers, on_sqlite
from tests.support.processes import wait_until


def checkout(calls, *, timeout=3600, pivot=False, **options):
    saga = Saga("checkout", **options)
    saga.step("charge", calls.step("charge"), undo=None if pivot else calls.step("refund"), pivot=pivot)
    return saga.wait_for("paid", timeout=timeout).step("ship", calls.step("ship"), undo=None)


def signal(store, id, data=None, name="paid"):
    with store.engine.begin() as tx:
        return store.signal(tx, id, name, data)


def rows(store, table):
    with store.engine.connect() as tx:
        return tx.exec_driver_sql(f"SELECT count(*) FROM seawall_{table}").scalar()


def drain_until_it_wakes(store, id):
    waiting_for = store.saga(id).waiting_for

    def has_woken():
        store.drain()
        return waiting_for is None or store.saga(id).waiting_for != waiting_for

    wait_until(has_woken)
    return store.saga(id)


def test_a_wait_outlives_its_worker_and_ends_when_a_signal_commits(new_store):
    first, second, web, calls = new_store(), new_store(), new_store(), Calls()
    saga = finish(first, checkout(calls))
    assert (saga.state, saga.step, saga.waiting_for) == ("running", "paid", "paid")
    assert 3590 < (saga.wakes_at - saga.started_at).total_seconds() < 3660
    [counts] = web.status().sagas
    assert (counts.waiting, counts.oldest_age, web.status().backlog) == (1, None, 0)
    assert web.sagas.ids(state="waiting") == [saga.id]
    second.register(checkout(calls))
    with web.engine.connect() as tx:
        web.signal(tx, saga.id, "paid", "rolled back")
    assert (signal(web, saga.id, {"cents": 1990}), signal(web, saga.id, {"cents": 1})) == (True, False)
    second.drain()
    saga = web.saga(saga.id)
    assert (saga.state, saga.step, saga.waiting_for, calls) == ("completed", None, None, ["charge", "ship"])
    assert (calls.contexts[-1].results["paid"], rows(web, "queue")) == ({"cents": 1990}, 0)


def test_a_signal_may_come_before_the_saga_starts(store):
    saga = store.register(checkout(Calls()))
    signal(store, "order-7", 1)
    store.drain()
    start(store, saga, id="order-7")
    store.drain()
    assert store.saga("order-7").results["paid"] == 1


@on_servers
def test_a_signal_that_commits_only_after_the_saga_began_and_waits_is_not_missed(store):
    saga = store.register(checkout(Calls()))
    with store.engine.connect().execution_options(isolation_level="REPEATABLE READ") as slow:
        store.signal(slow, "order-7", "paid")
        start(store, saga, id="order-7")
        store.drain()
        assert store.saga("order-7").waiting_for == "paid"
        slow.commit()
    store.drain()
    assert store.saga("order-7").state == "completed"


@pytest.mark.parametrize("then", ["goes on", "fails"])
def test_a_signal_that_comes_just_after_the_worker_looked_is_not_missed(store, monkeypatch, then):
    look, looked = _batcher.SagaBatcher.signal, []

    async def look_too_soon(batcher, id, name):
        found = await look(batcher, id, name)
        if not looked:
            looked.append(signal(store, id))
            await eventually(lambda: store.saga(id).state == "completed")
            if then == "fails":
                raise DOWN
        return found

    monkeypatch.setattr(_batcher.SagaBatcher, "signal", look_too_soon)
    store.register(saga := checkout(calls := Calls()))
    store._consumers["saga:checkout"].retry = store._consumers["saga:checkout"].retry.of(None, 60, 0.01)
    start(store, saga)
    store.drain()
    assert (calls, rows(store, "queue")) == (["charge", "ship"], 0)


async def test_signals_that_race_two_workers_each_end_their_wait(new_store):
    one, other, calls = new_store(), new_store(), Calls()
    saga = one.register(checkout(calls))
    other.register(checkout(calls))
    async with one.worker(), other.worker():
        for number in range(12):
            async with one.async_engine.begin() as tx:
                await one.astart(tx, saga, id=str(number))
            async with one.async_engine.begin() as tx:
                await one.asignal(tx, str(max(0, number - number % 3)), "paid")
        for number in range(12):
            async with one.async_engine.begin() as tx:
                await one.asignal(tx, str(number), "paid")
        await eventually(lambda: one.sagas.count(state="completed") == 12)
    assert calls.count("ship") == 12


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"timeout": 0.1}, "paid timed out: no signal came within 0.1 s"), ({"deadline": 0.5}, "its deadline passed")],
)
def test_a_timeout_turns_it_back_and_a_late_signal_is_logged(store, emitted, options, reason):
    saga = drain_until_it_wakes(store, finish(store, checkout(calls := Calls(), **options)).id)
    assert (saga.state, saga.reason) == ("compensated", reason) and "ship" not in calls
    signal(store, saga.id)
    signal(store, saga.id, name="piad")
    store.drain()
    reasons = {event.signal: event.reason for event in of_type(emitted, SignalIgnored)}
    assert reasons == {"paid": f"it came too late: {reason}", "piad": "it has no wait of that name"}
    assert store.saga(saga.id) == saga


@on_sqlite
@pytest.mark.parametrize("how", ["signal", "resolve"])
def test_a_timeout_after_the_pivot_is_stuck_until_the_signal_comes(store, how):
    saga = drain_until_it_wakes(store, finish(store, checkout(Calls(), timeout=0.01, pivot=True)).id)
    assert (saga.state, saga.step) == ("stuck", "paid") and "timed out after the pivot" in saga.reason
    signal(store, saga.id, 7) if how == "signal" else store.sagas.resolve(saga.id, "asked the bank", result=7)
    store.drain()
    assert (store.saga(saga.id).state, store.saga(saga.id).results["paid"]) == ("completed", 7)


def test_a_wait_can_be_cancelled(store):
    saga = finish(store, checkout(calls := Calls()))
    assert store.sagas.cancel(saga.id).waiting_for is None
    store.drain()
    assert (store.saga(saga.id).state, calls, rows(store, "queue")) == ("compensated", ["charge", "refund"], 0)


@on_sqlite
def test_a_sleep_ends_by_its_time_alone(store):
    calls = Calls()
    saga = Saga("trial").sleep("short", 0.05).step("a", calls.step("a"), undo=None, local=True).sleep("long", 600)
    id = start(store, store.register(saga))
    signal(store, id, name="long")
    store.drain()
    if store.saga(id).waiting_for == "short":
        drain_until_it_wakes(store, id)
    began, woke = store.saga(id).history[:2]
    assert (store.saga(id).waiting_for, calls) == ("long", ["a"]) and woke.at - began.at >= 50


@on_sqlite
def test_a_waiting_saga_is_not_taken_for_one_without_a_worker(new_store, monkeypatch):
    saga = finish(new_store(), checkout(Calls()))
    monkeypatch.setattr(_maintenance, "LEASES_FOR_A_DEPLOY", 0)
    (other := new_store())._watch_sagas()
    assert other.saga(saga.id).state == "running"


def test_signals_are_purged_with_their_saga_or_if_it_never_came(new_store):
    store = new_store(keep_sagas=0.001)
    saga = store.register(Saga("two").wait_for("paid").wait_for("packed"))
    for id in ("ended", "waiting", "unknown"):
        signal(store, id)
    signal(store, start(store, saga, id="ended"), name="packed")
    start(store, saga, id="waiting")
    store.drain()
    time.sleep(0.01)
    assert (store._purge_sagas(), rows(store, "saga_signals")) == (1, 1)


def test_a_slow_purge_spares_a_new_saga_that_has_taken_a_purged_id(new_store, monkeypatch):
    store = new_store(keep_sagas=0.001)
    saga, delete = store.register(Saga("one").wait_for("paid")), _maintenance.for_keys
    signal(store, start(store, saga, id="7"))
    store.drain()
    time.sleep(0.01)

    def overtaken(*arguments, **values):
        monkeypatch.setattr(_maintenance, "for_keys", delete)
        assert store._purge_sagas() == 1
        signal(store, start(store, saga, id="7"), "the second")
        return delete(*arguments, **values)

    monkeypatch.setattr(_maintenance, "for_keys", overtaken)
    store._purge_sagas()
    assert (rows(store, "sagas"), rows(store, "saga_signals")) == (1, 1)


@on_sqlite
def test_misuse_of_waits_is_refused_with_the_reason(store):
    with pytest.raises(ValueError, match="has a step 'paid' already"):
        checkout(Calls()).sleep("paid", 1)
    with pytest.raises(ValueError, match="under 100 years"):
        Saga("a").wait_for("paid", timeout=1e12)
    with pytest.raises(InvalidMessage, match="must be a str"):
        signal(store, 7)
    with pytest.raises(ValueError, match="AUTOCOMMIT"):
        store.signal(store.engine.connect().execution_options(isolation_level="AUTOCOMMIT"), "7", "paid")
    with pytest.raises(SagaError, match="only goes forward"):
        store.sagas.cancel(finish(store, checkout(Calls(), pivot=True)).id)


@on_sqlite
@pytest.mark.parametrize("where", ["undo", "pivot", "after"])
def test_where_it_cannot_turn_back_a_transient_failure_uses_no_attempt(store, where):
    calls = Calls()
    script = {where: [*[DOWN] * 24, SHUT]}
    saga = Saga("order").step("a", repr, undo=calls.step("undo", *script.get("undo", ())), backoff=1e-4)
    saga.step(
        "pivot",
        calls.step("pivot", *script.get("pivot", [NO] * (where == "undo"))),
        undo=None,
        pivot=True,
        backoff=1e-4,
    )
    saga.step("after", calls.step("after", *script.get("after", ())), undo=None, backoff=1e-4)
    object.__setattr__(saga._steps["a" if where == "undo" else where].retry, "cap", 0.001)
    ended = finish(store, saga)
    assert ended.state == ("compensated" if where == "undo" else "completed")
    assert [entry.times for entry in ended.history if entry.kind == "retrying"] == [25]
    assert max(context.attempt for context in calls.contexts) == 26


@on_sqlite
@pytest.mark.parametrize(("error", "options"), [(KeyError(), {}), (DOWN, {"attempts": 5}), (DOWN, {"retry_for": 0.05})])
def test_a_bug_or_a_given_limit_still_leaves_it_stuck(store, error, options):
    saga = Saga("order").step("pivot", repr, undo=None, pivot=True)
    saga.step("after", Calls().step("after", *[error] * 500), undo=None, backoff=0.002, **options)
    assert finish(store, saga).state == "stuck"


def test_drain_leaves_a_long_outage_in_the_queue_with_its_cause(store, emitted):
    assert finish(store, checkout(Calls())).waiting_for == "paid" and not of_type(emitted, WorkerTrouble)
    saga = Saga("order").step("pivot", repr, undo=None, pivot=True)
    saga.step("mail", Calls().step("mail", seawall.CircuitOpen(retry_after=600)), undo=None)
    assert finish(store, saga).step == "mail"
    assert [event.part for event in of_type(emitted, WorkerTrouble)] == ["draining saga:order"]
    with store.engine.connect() as tx:
        assert "CircuitOpen" in tx.scalar(sa.text("SELECT last_error FROM seawall_queue WHERE failing_since > 0"))


@pytest.mark.parametrize("deployed", [{"version": 2}, {"pivot": "b"}])
async def test_a_new_worker_leaves_an_old_saga_to_an_old_worker_that_runs(new_store, emitted, deployed, monkeypatch):
    def left():
        return [event.id for event in of_type(emitted, DeliveryPostponed) if "to another that has it" in event.error]

    monkeypatch.setattr(capacity, "_LEFT_FOR", 600)
    old, new, busy, go_on = new_store(), new_store(), threading.Event(), threading.Event()
    saga = old.register(Calls().saga(a=[lambda _: (busy.set(), go_on.wait(60))]), concurrency=1)
    new.register(Calls().saga(**deployed))
    start(old, saga)
    async with old.worker():
        await eventually(busy.is_set)
        ids = [start(old, saga) for _ in range(5)]
        async with new.worker():
            await eventually(lambda: len(left()) >= len(ids))
            go_on.set()
            assert {(await old.asaga(id, wait=60)).state for id in ids} == {"completed"}
    assert len(left()) == len(set(left()))


@on_mariadb
def test_an_id_with_a_trailing_space_cannot_reach_another_saga(store):
    saga = store.register(checkout(Calls()))
    start(store, saga, id="abc")
    with store.engine.begin() as tx:
        with pytest.raises(SagaError, match="trailing spaces"):
            store.signal(tx, "abc ", "paid", "wrong")
        with pytest.raises(SagaError, match="trailing spaces"):
            store.start(tx, saga, id="other ")
        assert store.signal(tx, "abc", "paid", "right")
    with pytest.raises(SagaError, match="there is no saga"):
        store.sagas.cancel("abc ")
    store.drain()
    assert (store.saga("abc").state, store.saga("abc").results["paid"]) == ("completed", "right")
