"""The rules of leases and lanes. Each round is played by hand, so these races come out the same way every time."""

import asyncio
import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from seawall.durable._db import schema
from seawall.durable._db.link import Abandoned, Link
from seawall.durable._db.schema import DONE, queue
from seawall.durable._queue import leases, poll_cycle
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import Failure, LostLease, RunnerResources
from seawall.durable._queue.rows import message_of
from seawall.durable._worker.threads import Threads
from tests.durable.support import (
    MemoryBroker,
    effect,
    effects_in,
    on_postgresql,
    on_servers,
    on_sqlite,
    publish,
    record,
)

LAST_FAILURE = Failure("TimeoutError", None, retry_in=None)


@pytest.fixture
def books(store):
    store.handler("order.paid", name="books")(record)
    store.migrate()


def run(store, *finished, worker="one", renew=None, suspect_only=False):
    """Settle these jobs, and return those claimed."""
    demands = [Demand(consumer, lanes=10, bytes=2**20, window=10) for consumer in store._consumers.values()]
    request = poll_cycle.CycleRequest(worker, 300, finished, renew, demands, dispatch=True, suspect_only=suspect_only)
    with store._database.open("claim") as connection:
        return poll_cycle.run(connection, store._database.dialect, request).jobs


def deliver(job):
    row, threads = job.rows[0], Threads("test")
    try:
        asyncio.run(job.consumer.deliver(message_of(row), row, job, RunnerResources(threads, set())))
    finally:
        threads.close()


def ended(job, failure=None):
    job.done, job.failure = int(failure is None), failure
    return job


def data(jobs):
    return [message_of(job.rows[0]).data for job in jobs]


def end_first_leases(store):
    with store.engine.begin() as tx:
        tx.execute(queue.update().where(queue.c.lease.is_not(None)).values(due_at=1))


def end_renewals(store):
    with store.engine.begin() as tx:
        tx.execute(schema.leases.update().values(expires_at=1))


@pytest.mark.parametrize("failure", [None, LAST_FAILURE])
def test_a_worker_that_lost_its_lease_can_neither_commit_nor_settle(store, books, failure):
    publish(store, "first", "second", key="k")
    [stale] = run(store)
    end_first_leases(store)
    [current] = run(store, worker="two")
    with pytest.raises(LostLease):
        deliver(stale)
    assert run(store, ended(stale, failure)) == [] and store.status().dead_letters == 0
    deliver(current)
    assert effects_in(store) == ["first"] and data(run(store, ended(current))) == ["second"]


def test_an_attempt_that_was_written_off_cannot_commit_during_the_backoff(store, books):
    publish(store, 1)
    [job] = run(store)
    assert run(store, ended(job, Failure("TimeoutError", None, retry_in=300))) == []
    with pytest.raises(LostLease):
        deliver(job)
    assert effects_in(store) == []


def test_a_commit_counts_though_its_worker_saw_an_error(store, books):
    publish(store, "first", "second", key="k")
    [job] = run(store)
    deliver(job)
    assert data(run(store, ended(job, LAST_FAILURE))) == ["second"] and store.status().dead_letters == 0


def test_a_commit_counts_though_its_worker_died_just_after(store, books):
    publish(store, "first", "second", key="k")
    deliver(*run(store))
    end_first_leases(store)
    assert data(run(store, worker="two")) == ["second"]


@on_servers
def test_a_commit_in_progress_is_passed_over_by_others_and_awaited_by_its_own_worker(store, books):
    publish(store, 1)
    [job] = run(store)
    end_first_leases(store)
    with ThreadPoolExecutor(1) as pool:
        with store.engine.begin() as committing:
            committing.execute(queue.update().where(queue.c.seq == job.rows[0].seq).values(state=DONE))
            assert run(store, worker="two") == []
            settling = pool.submit(run, store, ended(job, LAST_FAILURE))
            time.sleep(0.2)
        assert settling.result() == []
    assert (store.status().backlog, store.status().dead_letters) == (0, 0)


def test_a_renewal_holds_until_it_ends_whoever_else_renews(store, books):
    publish(store, 1)
    [job] = run(store)
    run(store, renew={job.token})
    end_first_leases(store)
    assert run(store, worker="two", renew=set()) == []
    end_renewals(store)
    assert [job.rows[0].attempts for job in run(store, worker="two")] == [1]


def test_the_turn_of_a_dead_listener_passes_on_when_it_ends(store):
    def take(holder):
        with store._database.open("write") as connection:
            return leases.take_turn(connection, "listen", holder, 300)

    assert take("one") and not take("two")
    end_renewals(store)
    assert take("two") and not take("one")


def test_the_death_of_a_relay_uses_no_attempt(store):
    store.route("order.*", MemoryBroker(), attempts=1)
    store.migrate()
    publish(store, 1)
    run(store)
    end_first_leases(store)
    assert [job.rows[0].attempts for job in run(store, worker="two")] == [0]


def test_a_run_that_ends_early_leaves_its_unsent_rows(store):
    store.route("order.*", MemoryBroker())
    store.migrate()
    publish(store, *range(5), key="k")
    [job] = run(store)
    assert len(job.rows) == 5
    job.done = 2
    assert [message_of(row).data for row in run(store, job)[0].rows] == [2, 3, 4]


@on_sqlite
def test_on_sqlite_a_round_has_the_write_lock_before_it_reads(store):
    with (
        store._database.open("claim"),
        contextlib.closing(sqlite3.connect(store.engine.url.database, timeout=0)) as other,
        pytest.raises(sqlite3.OperationalError, match="locked"),
    ):
        other.execute("BEGIN IMMEDIATE")


def test_each_subscription_moves_along_a_key_by_itself(store, books):
    store.handler("order.*", name="mail")(record)
    store.migrate()
    publish(store, "refund", "refund again", topic="order.refunded", key="k")
    assert data(run(store)) == ["refund"]
    publish(store, "first", "second", key="k")
    [job] = run(store)
    assert data([job]) == ["first"] and data(run(store, ended(job))) == ["second"]


def test_a_transaction_whose_time_is_up_does_not_commit(store):
    link = Link()
    link._sever = lambda: None  # the thread that cuts the connection comes too late
    with pytest.raises(Abandoned), store._database.open("write", link) as connection:
        connection.execute(effect("late"))
        link.cut()
    assert effects_in(store) == []


@on_postgresql
def test_only_a_claim_may_commit_ahead_of_the_disk(store):
    """What a listener writes is acknowledged to the broker next."""
    for mode, waits in {"claim": "off", "write": "on"}.items():
        with store._database.open(mode) as connection:
            assert connection.scalar(sa.text("SHOW synchronous_commit")) == waits


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_worker_that_has_caught_up_leases_new_messages_as_it_copies_them(store, books):
    publish(store, 1, 2)
    statements = []
    sa.event.listen(store._database.bookkeeping, "before_cursor_execute", lambda *call: statements.append(call[2]))
    jobs = run(store)
    assert sorted(data(jobs)) == [1, 2] and not any(statement.startswith("UPDATE") for statement in statements)
    assert run(store, worker="two") == []
    end_first_leases(store)
    assert [job.rows[0].attempts for job in run(store, worker="two")] == [1, 1]
    with pytest.raises(LostLease):
        deliver(jobs[0])


@pytest.mark.parametrize("failure", [None, Failure("KeyError", None, retry_in=300), LAST_FAILURE])
def test_a_new_message_waits_behind_one_that_runs_or_backs_off_or_is_dead(store, books, failure):
    publish(store, "first", key="k")
    [job] = run(store)
    if failure:
        run(store, ended(job, failure))
    publish(store, "second", key="k")
    publish(store, "tomorrow", delay=86400)
    publish(store, "other", key="other")
    assert data(run(store)) == ["other"]
    [status] = store.status().subscriptions
    assert (status.backlog + status.dead_letters, status.delayed) == (3, 1)


def test_a_new_message_does_not_overtake_one_that_no_worker_has_claimed_yet(store, new_store, books):
    publish(store, "first", key="k")
    assert run(new_store()) == []  # with no handler, it only dispatches
    publish(store, "second", key="k")
    assert data(run(store)) == ["first"]


@on_sqlite
@pytest.mark.parametrize(("messages", "taken"), [(range(11), 10), (["x" * 600_000] * 3, 2)])
def test_no_more_is_leased_than_there_is_room_for(store, books, messages, taken):
    publish(store, *messages)
    assert len(run(store)) == taken


@on_sqlite
def test_no_new_message_is_leased_in_the_round_that_takes_a_suspect(store, books):
    store.handler("order.shipped", name="mail")(record)
    store.migrate()
    publish(store, "suspect")
    for _ in range(2):
        assert data(run(store)) == ["suspect"]
        end_first_leases(store)
    publish(store, "new", topic="order.shipped")
    assert data(run(store, suspect_only=True)) == ["suspect"]
