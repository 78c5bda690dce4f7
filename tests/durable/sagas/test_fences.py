"""The rules that matter only when two things meet: a stop, a stale message, a lost commit, a deadline."""

import asyncio
import contextlib
import threading
import time

import pytest
import sqlalchemy as sa

import seawall
from seawall.durable import Saga, SagaError
from seawall.durable._worker.transactions import SessionTransaction
from seawall.durable.events import LeaseLost
from seawall.durable.sagas import _maintenance, _records, _runner
from tests.durable.sagas.support import DOWN, NO, Calls, finish, start
from tests.durable.support import effect, effects_in, eventually, of_type, on_sqlite

pytestmark = on_sqlite


def kinds(saga):
    return [entry.kind for entry in saga.history]


@contextlib.asynccontextmanager
async def hanging(store, undo):
    """A worker that is in the middle of a step, and is stopped at the end."""
    began = asyncio.Event()

    async def hang(context):
        began.set()
        await asyncio.sleep(600)

    id = start(store, store.register(Saga("hang").step("a", hang, undo=undo, attempts=1)))
    async with store.worker(grace=0.01):
        await asyncio.wait_for(began.wait(), 60)
        yield id


async def test_the_step_of_a_stopped_worker_is_undone(store):
    async with hanging(store, (calls := Calls()).step("undo")) as id:
        pass
    await store.worker().run(drain=True)
    assert (store.saga(id).state, calls) == ("compensated", ["undo"])


async def test_a_cancel_counts_the_step_in_flight_of_a_saga_flagged_as_stuck(store):
    async with hanging(store, (calls := Calls()).step("undo")) as id:
        pass
    with store.engine.begin() as tx:
        _records.flag_stuck(tx, "no worker")
    store.sagas.cancel(id)
    await store.worker().run(drain=True)
    assert (store.saga(id).state, calls) == ("compensated", ["undo"])


async def test_a_cancelled_saga_has_not_ended_while_a_step_is_in_flight(store):
    async with hanging(store, None) as id:
        assert store.sagas.cancel(id).state == "compensating"


async def test_a_saga_that_runs_elsewhere_is_not_flagged(new_store, monkeypatch):
    monkeypatch.setattr(_maintenance, "LEASES_FOR_A_DEPLOY", -1)
    async with hanging(store := new_store(), None) as id:
        new_store()._watch_sagas()
        assert store.saga(id).state == "running"


def test_an_ended_saga_is_never_flagged_with_those_that_no_worker_knows(store):
    saga = finish(store, Calls().saga())
    with store.engine.begin() as tx:
        assert _records.flag_stuck(tx, "no worker") == 0
    with pytest.raises(SagaError, match="not stuck"):
        store.sagas.resolve(saga.id, "a slip", outcome="compensated")


def test_a_step_after_the_pivot_cannot_be_resolved_as_refused(store):
    saga = finish(store, Calls().saga(pivot="a", b=[NO]))
    with pytest.raises(SagaError, match="only a pivot"):
        store.sagas.resolve(saga.id, "it did not happen", outcome="refused")


def test_a_local_commit_that_went_unanswered_counts_and_a_cancel_stops_the_next_step(store, monkeypatch):
    def lose_the_answer(transaction):
        commit(transaction)
        if not cancelled:
            cancelled.append(store.sagas.cancel("it"))
            raise DOWN

    def is_on_record(context):
        assert store.saga("it").history[-1].undo

    cancelled, commit, calls = [], SessionTransaction.commit, Calls()
    monkeypatch.setattr(SessionTransaction, "commit", lose_the_answer)
    saga = Saga("pay").step("a", calls.step("a"), undo=calls.step("undo_a", is_on_record), local=True)
    ended = finish(store, saga.step("b", calls.step("b"), undo=calls.step("undo_b")), id="it")
    assert (kinds(ended), calls) == (["done", "cancelled", "done"], ["a", "undo_a"])


def test_a_stale_message_does_not_run_the_saga(store):
    saga = store.register((calls := Calls()).saga())
    start(store, saga, id="once")
    with store.engine.begin() as tx:
        tx.exec_driver_sql("DELETE FROM seawall_queue")
        tx.execute(*store.sagas.starting(saga, id="once").writes[1])
    store.drain()
    assert calls == []


def test_a_worker_that_lost_its_lease_writes_nothing(store, emitted):
    def taken_over(context):
        with store.engine.begin() as tx:
            tx.exec_driver_sql("UPDATE seawall_sagas SET holder = 'another', revision = revision + 1")

    saga = finish(store, Calls().saga(a=[taken_over]))
    assert (kinds(saga), len(of_type(emitted, LeaseLost))) == (["failed", "done", "done", "done"], 1)


def test_an_id_that_is_used_again_has_new_keys(new_store):
    store = new_store(keep_sagas=0.001)
    saga = store.register((calls := Calls()).saga())
    for _ in range(2):
        start(store, saga, id="order-7")
        store.drain()
        time.sleep(0.01)
        store._purge_sagas()
    assert len({context.idempotency_key for context in calls.contexts}) == 6


def test_an_undos_result_is_not_among_the_results(store):
    calls = Calls()
    assert finish(store, calls.saga(c=[NO])).results == calls.contexts[-1].results == {"a": "A", "b": "B"}


def test_a_step_that_returns_a_coroutine_is_told_so(store):
    assert "make it an async def" in finish(store, Saga("a").step("a", lambda _: asyncio.sleep(0), undo=None)).reason


def test_a_step_that_hangs_is_cancelled_before_its_undo(store, patient_undos):
    seen = []

    async def hang(context):
        try:
            await asyncio.sleep(600)
        finally:
            seen.append("cancelled")

    finish(store, Saga("hang").step("a", hang, undo=lambda _: seen.append("undo"), timeout=0.05, attempts=1))
    assert seen == ["cancelled", "undo"]


async def test_a_thread_that_outlives_its_timeout_is_counted(store, monkeypatch):
    go_on, counted, abandon = threading.Event(), [], _runner.attempts._abandon

    def watched(work, resources, local):
        abandon(work, resources, local)
        counted.append(len(resources.stuck))

    monkeypatch.setattr(_runner.attempts, "_abandon", watched)
    start(store, store.register(Saga("a").step("a", lambda _: go_on.wait(60), undo=None, timeout=0.05, attempts=1)))
    await store.worker().run(drain=True)
    go_on.set()
    assert counted == [1]


def test_a_local_step_that_hangs_loses_its_transaction(store, monkeypatch):
    cut = threading.Event()
    monkeypatch.setattr(SessionTransaction, "abort", lambda transaction: cut.set())
    finish(store, Saga("a").step("a", lambda _: cut.wait(5), undo=None, local=True, timeout=0.05, attempts=1))
    assert cut.is_set()


def test_a_local_step_that_cannot_begin_uses_no_attempt(store, monkeypatch):
    begin, faults = SessionTransaction._begin, [sa.exc.TimeoutError("the pool is empty")]

    def flaky(transaction, connection):
        if faults:
            raise faults.pop()
        begin(transaction, connection)

    monkeypatch.setattr(SessionTransaction, "_begin", flaky)
    write = lambda context: context.tx.execute(effect("once")).close()  # noqa: E731
    saga = finish(store, Saga("a").step("a", write, undo=None, local=True, attempts=1))
    assert (kinds(saga), effects_in(store)) == (["postponed", "done"], ["once"])


def test_the_deadline_shortens_the_steps_before_the_pivot_and_no_undo(store):
    left, calls = {}, Calls()

    def note(context):
        left[calls[-1]] = seawall.time_left()

    saga = Saga("a", deadline=600).step("a", calls.step("a", note), undo=None, timeout=3600)
    saga.step("pivot", calls.step("pivot", note), undo=None, pivot=True, timeout=3600)
    finish(store, saga.step("after", calls.step("after", note), undo=None, timeout=3600))
    failing = Saga("b", deadline=600)
    finish(store, failing.step("a", calls.step("b", DOWN), undo=calls.step("undo", note), timeout=3600, attempts=1))
    assert left["a"] <= 600 < min(left["pivot"], left["after"], left["undo"])


@pytest.mark.parametrize(("deadline", "least", "most"), [(None, 1700, 3600), (600, 500, 600)])
async def test_a_backoff_is_as_long_as_asked_but_ends_at_the_deadline(store, deadline, least, most):
    id = start(store, store.register(Calls().saga(deadline=deadline, a=[seawall.CircuitOpen(retry_after=1800)])))
    async with store.worker():
        await eventually(lambda: kinds(store.saga(id)) == ["postponed"])
    with store.engine.connect() as tx:
        due_at = tx.exec_driver_sql("SELECT max(due_at) FROM seawall_queue").scalar()
    assert least < due_at / 1000 - time.time() <= most
