"""One cycle of a worker's bookkeeping, in one transaction: renew, settle, dispatch and claim."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from seawall._util.events import Event
from seawall.durable._db import migrations
from seawall.durable._db.schema import HEAD, NOT_DUE, POSTPONED, UNCLAIMED, outbox, queue, subscriptions, versions
from seawall.durable._db.sql import BATCH, Dialect, Now, Row, constant, force_index
from seawall.durable._queue import claims, dispatch, leases
from seawall.durable._queue.claims import Choice, Demand, RowLease
from seawall.durable._queue.consumer import Consumer, Job
from seawall.durable._queue.dispatch import NOBODY_SUBSCRIBES, Batch, Dispatched, TopicRotation
from seawall.durable._queue.leases import Renewal
from seawall.durable._queue.poison import Admit
from seawall.durable._queue.retries import DRAIN_WAIT_SECONDS
from seawall.durable._queue.settling import Settlement
from seawall.durable._queue.subscriptions import STORED_COLUMNS, Subscription, find, gather, with_states
from seawall.durable.events import DeadLettered

_NOW = sa.select(Now())
_STORE = sa.select(
    Now().label("now"),
    sa.select(sa.func.max(versions.c.version)).scalar_subquery().label("version"),
    sa.select(sa.func.min(outbox.c.seq)).scalar_subquery().label("first"),
).subquery()
# The bound on the time also ends the scan before the index entries of finished leases, which stay until a vacuum.
_FIRST = claims.next_rows(subscriptions.c.name, queue.c.seq).limit(constant(1))
_SNAPSHOT = sa.select(
    _STORE,
    _FIRST.where(claims.is_ready()).scalar_subquery(),
    _FIRST.where(claims.is_timed(Now())).scalar_subquery(),
    *STORED_COLUMNS,
).select_from(with_states(_STORE.outerjoin(subscriptions, sa.true())))


@dataclass(frozen=True)
class QueueSnapshot:
    """What one cheap query tells: who subscribes, and which subscriptions have `ready` or `timed` rows that are due."""

    now: int
    published: bool
    stored: dict[str, Subscription]
    ready: set[str]
    timed: set[str]

    def open_to(self, consumer: Consumer) -> Subscription | None:
        """The consumer's stored subscription, unless that is paused, held or removed."""
        stored = find(self.stored, consumer.name)
        return None if stored is None or stored.paused or stored.held_until > self.now else stored

    def has_due(self, stored: Subscription | None) -> bool:
        return stored is not None and (stored.name in self.ready or stored.name in self.timed)

    def has_work_for(self, demands: Sequence[Demand]) -> bool:
        return self.published or any(self.has_due(self.open_to(demand.consumer)) for demand in demands)


@dataclass(frozen=True)
class CycleRequest:
    lease: float
    finished: Sequence[Job] = ()
    renewal: Renewal | None = None
    # None if the worker is stopping, and dispatches nothing more.
    rotation: TopicRotation | None = None
    demands: Sequence[Demand] = ()
    admit: Admit = Admit.ALL


@dataclass
class CycleResult:
    snapshot: QueueSnapshot
    events: list[Event]
    jobs: list[Job] = field(default_factory=list)
    # The consumers for which rows were put behind others, so that more may lie beyond them.
    crowded: set[Consumer] = field(default_factory=set)
    more: bool = False
    saw_suspect: bool = False


def snapshot(connection: sa.Connection) -> QueueSnapshot:
    rows = connection.execute(_SNAPSHOT).all()
    now, version, published = rows[0][:3]
    migrations.refuse_if_newer(version)  # a later release may have migrated while this worker ran
    named = [row[3:] for row in rows if row[5] is not None]
    return QueueSnapshot(
        now,
        published is not None,
        gather(row[2:] for row in named),
        ready={name for ready, _, name, *_ in named if ready is not None},
        timed={name for _, timed, name, *_ in named if timed is not None},
    )


def is_pending(connection: sa.Connection, consumers: Collection[Consumer]) -> bool:
    """Whether these consumers have work that `drain()` waits for.

    It does not wait for delayed messages, a paused subscription, what a dead letter holds back, or a long outage.
    """
    seen, wait_ms = snapshot(connection), DRAIN_WAIT_SECONDS * 1000
    stored = filter(None, (find(seen.stored, consumer.name) for consumer in consumers))
    names = [each.name for each in stored if not each.paused and each.held_until < seen.now + wait_ms]
    begun_or_due = (queue.c.due_at < NOT_DUE) & ((queue.c.position == HEAD) | (queue.c.due_at <= Now()))
    soon = (queue.c.state != POSTPONED) | (queue.c.due_at <= queue.c.failing_since + wait_ms)
    waiting = sa.select(queue.c.seq).where(queue.c.subscription.in_(names), begun_or_due, soon)
    queued = sa.exists(force_index("seawall_queue_due", waiting, queue))
    return bool(connection.scalar(sa.select(sa.exists(outbox.select()) | queued)))


def left_postponed(connection: sa.Connection, consumers: Collection[Consumer]) -> set[Consumer]:
    """Those that have a message which waits for an outage to end. A paused subscription is meant to wait."""
    seen = snapshot(connection)
    stored = {consumer: find(seen.stored, consumer.name) for consumer in consumers}
    names = {each.name: consumer for consumer, each in stored.items() if each and not each.paused}
    # A saga that waits for a signal or a timer is postponed too, but is not failing.
    has_failed = (queue.c.due_at < NOT_DUE) & (queue.c.state == POSTPONED) & queue.c.failing_since.is_not(None)
    failing = sa.select(queue.c.subscription).where(queue.c.subscription.in_(names), has_failed).distinct()
    return {names[name] for name in connection.scalars(force_index("seawall_queue_due", failing, queue))}


def run(connection: sa.Connection, dialect: Dialect, request: CycleRequest) -> CycleResult:
    events: list[Event] = []
    if request.renewal:
        leases.renew(connection, dialect, request.renewal, request.lease)
    if request.finished:
        now = connection.scalars(_NOW).one() if any(job.failure for job in request.finished) else 0
        Settlement(connection, dialect, now, events).settle(request.finished)
    batch = dispatch.lock_batch(connection, dialect, request.rotation) if request.rotation else Batch()
    # After the batch is locked. An older row of one of its keys is then either left behind, or seen in the queue.
    result = CycleResult(seen := snapshot(connection), events)
    lease = RowLease(seen.now, until=seen.now + round(request.lease * 1000))
    wanted = [(stored, demand) for demand in request.demands if (stored := seen.open_to(demand.consumer))]
    cycle = _Cycle(connection, dialect, request.admit, lease, result)
    dispatched = Dispatched()
    if batch.rows and not cycle.is_catching_up(batch, wanted):
        dispatched = cycle.dispatch(batch, wanted)
        if request.rotation and batch.is_full and not dispatched.moved:
            request.rotation.stand_back()
    for stored, demand in wanted:
        if seen.has_due(stored) or stored.name in dispatched.fed:
            is_crowded = demand.crowded or stored.name in dispatched.crowded
            cycle.claim(stored, dataclasses.replace(demand, crowded=is_crowded), is_fed=stored.name in dispatched.fed)
    for name in sorted(dispatched.crowded - {stored.name for stored, _ in wanted}):
        claims.place(connection, dialect, name)
    return result


@dataclass(frozen=True)
class _Cycle:
    """The second half of a cycle, which takes on new work and adds it to `result`."""

    connection: sa.Connection
    dialect: Dialect
    admit: Admit
    lease: RowLease
    result: CycleResult

    def is_catching_up(self, batch: Batch, wanted: Sequence[tuple[Subscription, Demand]]) -> bool:
        """Whether to leave the batch in the outbox, since it is all for quick consumers that have older rows to claim.

        Once they have none, each batch is leased as it is dispatched, which saves its claim.
        """
        seen = self.result.snapshot
        quick = {each.name for each, demand in wanted if demand.keys >= BATCH and not demand.crowded}
        if not (batch.is_full and self.admit is Admit.ALL and (behind := quick & seen.ready)):
            return False
        return all(dispatch.takers_of(topic, seen.stored) <= behind for topic in {row[1] for row in batch.rows})

    def dispatch(self, batch: Batch, wanted: Sequence[tuple[Subscription, Demand]]) -> Dispatched:
        seen, result = self.result.snapshot, self.result
        caught_up = {each.name: demand for each, demand in wanted if not (seen.has_due(each) or self._isolates(demand))}
        done = dispatch.dispatch(self.connection, self.dialect, batch, seen.stored, caught_up, self.lease)
        result.more = batch.is_full and done.moved > 0
        for topic, count in done.unclaimed.items():
            result.events.append(DeadLettered(UNCLAIMED, topic, NOBODY_SUBSCRIBES, count))
        for name, runs in done.leased.items():
            consumer = caught_up[name].consumer
            result.jobs += claims.jobs_of(self.connection, self.dialect, consumer, seen.stored[name], runs, self.lease)
        return done

    def claim(self, stored: Subscription, demand: Demand, *, is_fed: bool) -> None:
        connection, dialect, result, consumer = self.connection, self.dialect, self.result, demand.consumer
        choice = self._choose(stored, demand, is_fed)
        result.saw_suspect |= choice.suspect is not None
        if alone := self._isolates(demand):
            if choice.suspect is None or any(job.alone for job in result.jobs):
                return
            choice = Choice(lease=[choice.suspect])
        if choice.put_behind:
            result.crowded.add(consumer)
        result.more |= bool(choice.put_behind) or len(choice.lease) == BATCH
        if runs := claims.take(connection, dialect, stored.name, demand, choice, self.lease, alone=alone):
            result.jobs += claims.jobs_of(connection, dialect, consumer, stored, runs, self.lease, alone=alone)

    def _choose(self, stored: Subscription, demand: Demand, is_fed: bool) -> Choice:
        connection, seen, name = self.connection, self.result.snapshot, stored.name
        # A suspect may lie anywhere among the rows that the last cycle saw.
        most = BATCH if self._isolates(demand) else min(demand.keys, BATCH)
        timed: Sequence[Row] = []
        if name in seen.timed:
            most_timed = BATCH if demand.crowded else most
            timed = claims.lock_timed(connection, name, most_timed, seen.now, demand.left_to_others)
        if expired := [row.seq for row in timed if row.lease]:
            Settlement(connection, self.dialect, seen.now, self.result.events).recover(demand.consumer, stored, expired)
            timed = [row for row in timed if not row.lease]
        has_ready = expired or is_fed or name in seen.ready
        ready = claims.lock_ready(connection, self.dialect, name, most, crowded=demand.crowded) if has_ready else []
        return claims.choose(connection, self.dialect, name, demand, ready, timed)

    def _isolates(self, demand: Demand) -> bool:
        return self.admit is Admit.ONE_SUSPECT and demand.consumer.handles
