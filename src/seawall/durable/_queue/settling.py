"""Writes down how deliveries ended: those of this worker, and those of a worker that has died."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa

from seawall._util.events import Event
from seawall.durable._db.causes import error_columns
from seawall.durable._db.schema import AT_ONCE, DEAD, NOT_DUE, POSTPONED, READY, RETRYING, queue
from seawall.durable._db.sql import (
    Dialect,
    Row,
    Select,
    delete_by_keys,
    for_keys,
    force_index,
    in_list,
    number,
    pairs_for_keys,
    update_by_keys,
)
from seawall.durable._queue import failure_history, inbox, ordering, poison, subscriptions
from seawall.durable._queue.consumer import Consumer, DeliveryFailure, Job
from seawall.durable._queue.poison import WORKER_LOST
from seawall.durable._queue.rows import delivery_columns, message_of, seq_of
from seawall.durable._queue.subscriptions import Subscription
from seawall.durable.events import DeadLettered, DeliveryFailed, DuplicateDropped, LeaseLost

# About as many rows as a worker holds behind its heads.
_MOST_SHARED_LOSSES = 1000
# A row that has failed stays at the head of its key, or comes to it, and so holds back the rest.
_RECORD_FAILURE = sa.update(queue).where(queue.c.seq == number("row")).values(**ordering.AS_HEAD, lease=sa.null())


class Settlement:
    """It gathers the changes to many rows, and writes each kind of change with one statement."""

    def __init__(self, connection: sa.Connection, dialect: Dialect, now: int, events: list[Event]) -> None:
        self._connection, self._dialect, self._now, self._events = connection, dialect, now, events
        self._found = inbox.Found()
        # Rows that are deleted. The successors of `_finished_heads` are brought forward.
        self._passed: list[int] = []
        self._finished_heads: list[int] = []
        self._given_back: list[int] = []
        self._failures: list[dict[str, object]] = []
        self._new_records: list[tuple[str, str]] = []
        self._closed_digests: list[str] = []
        self._holds: dict[str, int] = {}

    def settle(self, jobs: Sequence[Job]) -> None:
        """Record the jobs of this worker. One whose lease has passed to another worker changes nothing."""
        unusual, jobs = [], self._still_leased(jobs)
        self._check_receipts([job for job in jobs if job.receipt is not None and job.done])
        recorded = [job.digests[0] for job in jobs if job.recorded and job.done == len(job.rows) == 1]
        lost = inbox.confirm(self._connection, self._dialect, recorded)
        for job in jobs:
            if job.done == len(job.rows) == 1 and lost.isdisjoint(job.recorded):  # the common case
                self._finished_heads.append(seq_of(job.rows[0]))
                if job.unrecorded:
                    self._new_records.append((job.digests[0], job.stored.first_name))
            else:
                unusual.append(job)
        self._settle_one_by_one(unusual)
        self._write()

    def recover(self, consumer: Consumer, stored: Subscription, seqs: Sequence[int]) -> None:
        """Take back rows whose leases have run out, apart from any behind which a row is being placed just now."""
        rows = for_keys(self._connection, _expired(self._dialect), seqs)
        digests = {row.seq: inbox.digest_of(stored.first_name, row) for row in rows if consumer.deduplicates}
        self._found = inbox.look_up(self._connection, self._dialect, list(digests.values()))
        if rows and consumer.handles and consumer.run_length > 1:
            most = min(consumer.run_length - 1, max(1, _MOST_SHARED_LOSSES // len(rows)))
            ordering.share_loss(self._connection, self._dialect, stored.name, list(map(seq_of, rows)), most)
        for row in rows:
            if (digest := digests.get(row.seq)) in self._found.recorded:  # the worker died after it had committed
                self._finished_heads.append(row.seq)
                self._closed_digests.append(digest)
            elif not consumer.handles:
                self._given_back.append(row.seq)
            elif poison.is_poison(consumer, row.attempts + 1, row.state):
                self._fail(consumer, row, digest, row.errors, DeliveryFailure(WORKER_LOST, None, retry_in=None))
            else:
                self._fail(
                    consumer, row, digest, row.errors, DeliveryFailure(WORKER_LOST, None, retry_in=0), row.losses + 1
                )
                self._events.append(DeliveryFailed(consumer.name, row.topic, row.id, row.attempts + 1, WORKER_LOST, 0))
        self._write()

    def _check_receipts(self, jobs: Sequence[Job]) -> None:
        for consumer in {job.consumer for job in jobs}:
            for job in consumer.lost_commits(self._connection, [job for job in jobs if job.consumer is consumer]):
                job.done = 0

    def _settle_one_by_one(self, jobs: Sequence[Job]) -> None:
        in_doubt = [each for job in jobs if job.digests for each in (*job.recorded, *job.digests[job.done :][:1])]
        self._found = inbox.look_up(self._connection, self._dialect, in_doubt)
        ends = [(job, *self._end_of(job)) for job in jobs]
        failed = [job.rows[done] for job, done, failure in ends if failure]
        retried = [seq_of(row) for row in failed if row.attempts or row.retries or row.replays]
        histories = pairs_for_keys(self._connection, _histories(self._dialect), retried)
        for job, done, failure in ends:
            seqs = list(map(seq_of, job.rows[:done]))
            self._closed_digests += job.digests[:done]
            self._new_records += [(each, job.stored.first_name) for each in job.unrecorded if done >= job.done]
            if failure:
                row, digest = job.rows[done], job.digests[done] if job.digests else None
                self._passed += seqs
                self._fail(job.consumer, row, digest, histories.get(seq_of(row)), failure)
                if failure.holds_subscription and failure.retry_in:
                    until = self._now + round(failure.retry_in * 1000)
                    self._holds[job.stored.name] = max(until, self._holds.get(job.stored.name, 0))
            elif done:
                self._passed += seqs[1:]
                self._finished_heads.append(seqs[0])
            else:
                self._given_back.append(seq_of(job.rows[0]))

    def _still_leased(self, jobs: Sequence[Job]) -> list[Job]:
        """Lock the heads. That waits for a handler which has timed out and is committing just now."""
        heads = sorted(seq_of(job.rows[0]) for job in jobs)
        leases = pairs_for_keys(self._connection, _lock_leases(self._dialect), heads)
        still_leased = []
        for job in jobs:
            if is_ours := leases.get(seq_of(job.rows[0])) == job.token:
                still_leased.append(job)
            # A handler's commit is also refused when a copy of its message has committed first.
            if job.lost_lease and not (is_ours and job.digests):
                row = job.rows[job.done]
                self._events.append(LeaseLost(job.consumer.name, row.topic, row.id))
        return still_leased

    def _end_of(self, job: Job) -> tuple[int, DeliveryFailure | None]:
        """How many rows are finished, and how the next one failed. The deduplication records have the last word."""
        if job.recorded:
            for index, digest in enumerate(job.digests[: job.done]):
                if digest in job.recorded and digest not in self._found.recorded:
                    return index, None  # a failover has lost the commit
        if job.done < len(job.digests) and job.digests[job.done] in self._found.recorded:
            if job.digests[job.done] in job.recorded:  # a known copy, which the run ended too soon to drop
                row = job.rows[job.done]
                self._events.append(DuplicateDropped(job.consumer.name, row.topic, row.id))
            return job.done + 1, None  # it committed though its worker saw an error, or a copy of it did
        return job.done, job.failure

    def _fail(
        self,
        consumer: Consumer,
        row: Row,
        digest: str | None,
        history: str | None,
        failure: DeliveryFailure,
        losses: int = 0,
    ) -> None:
        if failure.retry_in is None and digest in self._found.begun and inbox.PARTLY_COMMITTED not in failure.error:
            # Whoever replays the dead letter must know this, whatever else went wrong.
            history = failure_history.append(history, self._now, failure.error, failure.traceback)
            failure = DeliveryFailure(inbox.PARTLY_COMMITTED, None, None, failure.counts_in)
        change = {"row": row.seq, "attempts": row.attempts, "retries": row.retries, "losses": losses}
        change |= error_columns(failure.error)
        if failure.counts_in:
            change[failure.counts_in] += 1
        if failure.counts_in or failure.retry_in is None:
            change["errors"] = failure_history.append(history, self._now, failure.error, failure.traceback)
        else:
            change["errors"] = history
        if failure.retry_in is not None:
            self._failures.append(
                change
                | {"due_at": self._now + round(failure.retry_in * 1000) if failure.retry_in else AT_ONCE}
                | {"state": RETRYING if failure.counts_in == "attempts" else POSTPONED}
                | {"failing_since": row.failing_since or self._now, "dead_at": None}
            )
            return
        self._failures.append(change | {"due_at": NOT_DUE, "state": DEAD, "failing_since": None, "dead_at": self._now})
        self._closed_digests += [digest] if digest else []  # so that a replay can run it
        if self._keeps_dead_letter(consumer, row, failure.error):
            self._events.append(DeadLettered(consumer.name, row.topic, failure.error))
        else:
            self._finished_heads.append(row.seq)

    def _keeps_dead_letter(self, consumer: Consumer, row: Row, error: str) -> bool:
        try:
            message = message_of(row)
        except ValueError:  # its JSON was damaged in the table
            return True
        return consumer.keeps_dead_letter(self._connection, message, error)

    def _write(self) -> None:
        connection, dialect = self._connection, self._dialect
        inbox.write_records(connection, dialect, self._new_records)
        inbox.forget_transactions(connection, dialect, self._found, self._closed_digests)
        # First, because a key's next head cannot take the place while the old one has it.
        for_keys(connection, delete_by_keys(queue, dialect), self._passed)
        if self._failures:
            connection.execute(_RECORD_FAILURE, self._failures)
        for_keys(connection, _give_back(dialect), self._given_back)
        ordering.remove_heads(connection, dialect, self._finished_heads)
        for name, until in sorted(self._holds.items()):
            subscriptions.hold(connection, dialect, name, until)


def _rows(dialect: Dialect, *columns: sa.ColumnElement[object]) -> Select:
    return force_index("PRIMARY", sa.select(*columns).where(in_list(queue.c.seq, dialect)), queue)


@cache
def _lock_leases(dialect: Dialect) -> Select:
    return _rows(dialect, queue.c.seq, queue.c.lease).with_for_update()


@cache
def _histories(dialect: Dialect) -> Select:
    return _rows(dialect, queue.c.seq, queue.c.errors)


@cache
def _expired(dialect: Dialect) -> Select:
    return _rows(dialect, *delivery_columns(queue), *queue.c["state", "losses", "errors"]).with_for_update(
        skip_locked=True
    )


@cache
def _give_back(dialect: Dialect) -> sa.Update:
    return update_by_keys(queue, dialect).values(state=READY, lease=sa.null(), due_at=AT_ONCE)
