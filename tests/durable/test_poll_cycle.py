"""The rules of leases and keys. Each round is played by hand, so these races come out the same way every time."""

import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from seawall.durable import Store
from seawall.durable._db import schema
from seawall.durable._db.link import Abandoned, Link
from seawall.durable._db.schema import queue
from seawall.durable._db.sql import BATCH
from seawall.durable._queue import inbox, leases, poll_cycle
from seawall.durable._queue.claims import Demand
from seawall.durable._queue.consumer import DeliveryFailure, LeftToOthers, LostLease
from seawall.durable._queue.dispatch import TopicRotation
from seawall.durable._queue.poison import Admit
from seawall.durable._queue.rows import message_of
from seawall.durable._worker import verdicts
from seawall.durable._worker.delivery import Delivery, DeliveryAttempt
from seawall.durable.events import DuplicateDropped
from tests.durable.support import (
    MemoryBroker,
    effect,
    effects_in,
    end_first_leases,
    on_postgresql,
    on_servers,
    on_sqlite,
    publish,
    record,
)

LAST_FAILURE = DeliveryFailure("TimeoutError", None, retry_in=None)


@pytest.fixture
def books(store):
    store.handler("order.paid", name="books")(record)
    store.migrate()


@contextlib.contextmanager
def cycle(store, *finished, worker="one", renew=None, admit=Admit.ALL, keys=10, dispatch=True):
    """Settle these jobs, and give those claimed. The transaction stays open until the end of the block."""
    demands = [Demand(each, keys, 2**20, followers=1000) for each in store._consumers.values() if keys]
    renewal = None if renew is None else leases.Renewal(worker, renew, (), about=None)
    request = poll_cycle.CycleRequest(300, finished, renewal, TopicRotation() if dispatch else None, demands, admit)
    with store._database.open("claim") as connection:
        yield poll_cycle.run(connection, store._database.dialect, request).jobs


def run(store, *finished, **options):
    with cycle(store, *finished, **options) as jobs:
        return jobs


def deliver(job):
    handler = job.consumer
    fence = handler.new_fence(DeliveryAttempt(Delivery([job]), [(job, 0)], continues=False))
    fence.jobs[job.digests[0]] = job
    handler.run(handler.new_transaction(), fence, [message_of(job.rows[0])])
    fence.note_success()


def ended(job, failure=None):
    job.done, job.failure = int(failure is None), failure
    return job


def data(jobs):
    return [message_of(job.rows[0]).data for job in jobs]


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
    assert run(store, ended(job, DeliveryFailure("TimeoutError", None, retry_in=300))) == []
    with pytest.raises(LostLease):
        deliver(job)
    assert effects_in(store) == []


def test_a_commit_counts_though_its_worker_saw_an_error(store, books):
    publish(store, "first", "second", key="k")
    [job] = run(store)
    deliver(job)
    assert data(run(store, ended(job, LAST_FAILURE))) == ["second"] and store.status().dead_letters == 0


def test_a_copy_is_reported_though_its_run_ends_just_before_it(store, books):
    publish(store, 1, 1, id="same")
    [job] = run(store)
    deliver(job)
    with store._database.open("claim") as connection:
        result = poll_cycle.run(connection, store._database.dialect, poll_cycle.CycleRequest(300, [ended(job)]))
    assert result.events == [DuplicateDropped("books", "order.paid", "same")] and store.status().backlog == 0


def test_a_commit_counts_though_its_worker_died_just_after(store, books):
    publish(store, "first", "second", key="k")
    deliver(*run(store))
    end_first_leases(store)
    assert data(run(store, worker="two")) == ["second"]


@pytest.mark.parametrize("batch", [None, 100])
def test_a_message_deep_in_a_run_is_soon_suspected_if_it_kills_its_workers(store, batch):
    store.handler("order.paid", name="books", batch=batch)(lambda tx, message: None)
    store.migrate()
    publish(store, *range(12), "poison", key="k")
    deaths, jobs = 0, run(store)
    while not (jobs and jobs[0].alone and data(jobs) == ["poison"]):
        [job] = jobs or [None]
        if job is None:
            jobs = run(store, admit=Admit.ONE_SUSPECT) or run(store)
        elif message_of(job.rows[-1]).data == "poison":
            if batch is None:  # the messages before it have committed, one by one
                with store.engine.begin() as tx:
                    inbox.write_records(tx, store._database.dialect, [(each, "books") for each in job.digests[:-1]])
            deaths += 1
            end_first_leases(store)
            jobs = run(store)
        else:
            job.done = len(job.rows)
            jobs = run(store, job)
    assert deaths == 2


@on_servers
def test_a_commit_in_progress_is_passed_over_by_others_and_awaited_by_its_own_worker(store, books):
    publish(store, 1)
    [job] = run(store)
    end_first_leases(store)
    with ThreadPoolExecutor(1) as pool:
        with store.engine.begin() as committing:
            message = job.digests[0], job.token, job.rows[0].seq
            committing.execute(*inbox.completion(store._database.dialect, "books", [message]))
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
    link._shut_down = lambda: None  # the thread that aborts the connection comes too late
    with pytest.raises(Abandoned), store._database.open("write", link) as connection:
        connection.execute(effect("late"))
        link.abort()
    assert effects_in(store) == []


@on_postgresql
def test_only_a_claim_may_commit_ahead_of_the_disk(store):
    """What a listener writes is acknowledged to the broker next."""
    for mode, waits in {"claim": "off", "settle": "on", "shared": "on", "write": "on"}.items():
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


@on_postgresql
def test_a_worker_that_has_caught_up_copies_each_message_straight_to_its_place(store, books):
    publish(store, "a1", key="a")
    [running] = run(store)
    for each in ("a2", "b1", "b tomorrow", "b2", "a3", "b3"):
        publish(store, each, key=each[0], delay=86400 if "tomorrow" in each else 0)
    statements = []
    sa.event.listen(store._database.bookkeeping, "before_cursor_execute", lambda *call: statements.append(call[2]))
    [job] = run(store)
    assert not any(statement.startswith("UPDATE") for statement in statements)
    assert [message_of(row).data for row in job.rows] == ["b1", "b2", "b3"]
    runs = [[message_of(row).data for row in each.rows] for each in run(store, ended(running), ended(job))]
    assert sorted(runs) == [["a2", "a3"], ["b2", "b3"]]


@on_postgresql
def test_a_queue_that_does_not_own_its_sequence_takes_the_longer_way(empty_url):
    """A table that was cloned with LIKE, as for another tenant's schema, is such a one."""
    with contextlib.closing(Store(empty_url)) as store:
        store.handler("order.paid", name="books")(record)
        store.migrate()
        with store.engine.begin() as tx:
            tx.exec_driver_sql("ALTER SEQUENCE seawall_queue_seq_seq OWNED BY NONE")
        publish(store, 1, 2, 3, key="k")
        [job] = run(store)
        assert [message_of(row).data for row in job.rows] == [1, 2, 3]


@pytest.mark.parametrize("failure", [None, DeliveryFailure("KeyError", None, retry_in=300), LAST_FAILURE])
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
    assert data(run(store, admit=Admit.ONE_SUSPECT)) == ["suspect"]


@on_servers
def test_a_worker_does_not_wait_for_the_cycle_of_another(store, books):
    publish(store, *range(15))
    run(store, keys=0)
    with cycle(store) as first:
        publish(store, 15)
        second = run(store, worker="two")
    assert (data(first), data(second)) == (list(range(10)), list(range(10, 16)))


@on_servers
def test_a_row_stays_in_the_outbox_while_another_worker_moves_an_older_one_of_its_key(store, books):
    publish(store, "first", key="k")
    with cycle(store, keys=0):
        publish(store, "second", key="k")
        publish(store, "other", key="other")
        assert data(run(store, worker="two")) == ["other"]
    assert data(run(store, worker="two")) == ["first"]


@on_servers
@pytest.mark.parametrize("delay", [0, 0.001])
def test_a_new_row_does_not_pass_one_of_its_key_that_another_claim_holds(store, books, delay):
    publish(store, "first", "second", key="k", delay=delay)
    publish(store, "other", delay=delay)
    run(store, keys=0)
    with store._database.open("claim") as other_claim:
        first = other_claim.scalar(sa.select(sa.func.min(queue.c.seq)))
        other_claim.execute(sa.select(queue.c.seq).where(queue.c.seq == first).with_for_update())
        assert data(run(store)) == ["other"]
    assert data(run(store)) == ["first"]


@on_servers
@pytest.mark.parametrize("later", [["second"], ["second", "third"]])
def test_a_row_is_not_left_behind_a_head_that_is_being_removed(store, books, later):
    publish(store, "first", key="k")
    [job] = run(store)
    deliver(job)
    with cycle(store, ended(job), dispatch=False):
        publish(store, *later, key="k")
        assert run(store, worker="two") == []
    assert data(run(store, worker="two")) == ["second"]


@on_servers
def test_two_workers_cannot_each_give_a_key_a_head(store, books):
    """Publishers that do not take turns can commit in the opposite order of their numbers."""
    with ThreadPoolExecutor(1) as pool, store.engine.connect() as slow:
        store.publish(slow, "order.paid", "numbered first", key="k")
        publish(store, "committed first", key="k")
        with cycle(store) as jobs:
            slow.commit()
            second = pool.submit(run, store, worker="two")
            time.sleep(0.2)
        with contextlib.suppress(sa.exc.IntegrityError):
            assert second.result() == []
    assert data(jobs) == ["committed first"] and run(store, worker="two") == []
    assert data(run(store, ended(jobs[0]))) == ["numbered first"]


@pytest.mark.parametrize("messages", [["first"], ["first", "second"]])
def test_a_commit_that_a_failover_has_lost_is_made_again(store, books, messages):
    publish(store, *messages, key="k")
    [job] = run(store)
    deliver(job)
    with store.engine.begin() as tx:
        for table in (schema.inbox, schema.handler_transactions):
            tx.execute(table.delete())
    assert data(run(store, ended(job))) == ["first"]


def test_another_topic_leaves_the_outbox_ahead_of_a_flood_unless_that_would_reorder_a_key(store, books):
    store.handler(["click", "view"], name="stats")(record)
    store.migrate()
    with store.engine.begin() as tx:
        store.publish_many(tx, "click", range(1500), key="k")
    publish(store, "urgent", key="k")
    publish(store, "after the clicks", topic="view", key="k")
    publish(store, "on another key", topic="view", key="other")
    run(store, keys=0)
    with store.engine.connect() as connection:
        queued = connection.scalars(sa.select(queue.c.payload).where(queue.c.topic != "click")).all()
    assert sorted(queued) == ['"on another key"', '"urgent"']


@on_postgresql
def test_a_backlog_on_few_keys_is_placed_as_it_is_dispatched_so_that_a_claim_gets_runs(store, books):
    with store.engine.begin() as tx:
        store.publish_many(tx, "order.paid", range(300), key=lambda number: str(number % 30))
    run(store, keys=0)
    with cycle(store) as first:
        second = run(store, worker="two")
    assert (data(first), data(second)) == (list(range(10)), list(range(10, 20)))
    assert [message_of(row).data for row in second[0].rows] == list(range(10, 300, 30))


def test_a_worker_passes_over_what_it_has_left_to_others_who_may_have_it_at_once(store, books):
    def claim(*unwanted):
        demands = [Demand(store._consumers["books"], 10, 2**20, left_to_others=unwanted)]
        with store._database.open("claim") as connection:
            request = poll_cycle.CycleRequest(300, demands=demands)
            return data(poll_cycle.run(connection, store._database.dialect, request).jobs)

    publish(store, "old", "new", "lost")
    old, new, _ = run(store)
    end_first_leases(store)
    reasons = {old: LeftToOthers("it lacks 1"), new: LeftToOthers("it lacks 3")}
    run(store, *(ended(job, verdicts.judge(why, job, job.rows[0], 0)) for job, why in reasons.items()), keys=0)
    time.sleep(0.01)
    assert claim("it lacks 1") == ["new", "lost"]
    assert claim() == ["old"]


@on_sqlite
@pytest.mark.parametrize(("topic", "left"), [("order.paid", 2 * BATCH), ("password.reset", BATCH)])
def test_a_backlog_waits_in_the_outbox_for_a_quick_consumer_to_catch_up_unless_others_want_some(store, topic, left):
    store.handler("order.paid", name="books")(record)
    store.handler("password.reset", name="mail")(record)
    store.migrate()
    publish(store, "older")
    run(store, keys=0)
    publish(store, "next", topic=topic)
    with store.engine.begin() as tx:
        store.publish_many(tx, "order.paid", range(2 * BATCH - 1))
    assert "older" in data(run(store, keys=BATCH)) and store.status().outbox == left
    assert len(run(store, keys=BATCH)) == BATCH
