"""One round of a worker's bookkeeping, in one transaction: renew, settle, dispatch, claim."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from seawall._util.events import Event
from seawall.durable._db import migrations
from seawall.durable._db.schema import HEAD, NOT_DUE, UNCLAIMED, outbox, queue, subscriptions, versions
from seawall.durable._db.sql import Dialect, Now, constant, force_index
from seawall.durable._queue import claims, leases
from seawall.durable._queue.claims import Choice, Demand, Lease
from seawall.durable._queue.consumer import Job
from seawall.durable._queue.dispatch import NOBODY_SUBSCRIBES, dispatch
from seawall.durable._queue.settling import Settlement
from seawall.durable._queue.subscriptions import Subscription, gather
from seawall.durable.events import DeadLettered

_NOW = sa.select(Now())
_HEAD = sa.select(
    Now().label("now"),
    sa.select(sa.func.max(versions.c.version)).scalar_subquery().label("version"),
    sa.select(sa.func.min(outbox.c.seq)).scalar_subquery().label("first"),
).subquery()
# The bound also ends the scan before the index entries of finished leases, which stay until the next vacuum.
_FIRST_DUE = claims.next_rows(subscriptions.c.name, queue.c.seq).where(queue.c.due_at <= Now()).limit(constant(1))
_SNAPSHOT = sa.select(
    _HEAD,
    *subscriptions.c["name", "kind", "pattern"],
    _FIRST_DUE.scalar_subquery(),
).outerjoin_from(_HEAD, subscriptions, sa.true())


@dataclass(frozen=True)
class QueueSnapshot:
    """What one cheap query tells: who subscribes, and where work is due."""

    now: int
    published: bool
    stored: dict[str, Subscription]
    due: set[str]

    def has_work_for(self, demands: Sequence[Demand]) -> bool:
        return self.published or any(demand.consumer.name in self.due for demand in demands)


@dataclass(frozen=True)
class CycleRequest:
    worker: str
    lease: float
    finished: Sequence[Job]
    renew: Collection[str] | None
    demands: Sequence[Demand]
    dispatch: bool
    # No handler runs in the worker just now, and it wants none but a message suspected of killing workers.
    suspect_only: bool = False


@dataclass
class CycleResult:
    jobs: list[Job] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # The subscriptions in which rows were put behind others, so that more may lie beyond them.
    crowded: set[str] = field(default_factory=set)
    more: bool = False
    saw_suspect: bool = False


def snapshot(connection: sa.Connection) -> QueueSnapshot:
    rows = connection.execute(_SNAPSHOT).all()
    now, version, published = rows[0][:3]
    migrations.refuse_if_newer(version)  # a later release may have migrated while this worker ran
    named = [row[3:] for row in rows if row[3] is not None]
    return QueueSnapshot(
        now,
        published is not None,
        gather(row[:3] for row in named),
        due={name for name, _, _, first_due in named if first_due is not None},
    )


def is_pending(connection: sa.Connection, names: Collection[str]) -> bool:
    """Whether these subscriptions have work left, apart from delayed messages and what dead letters hold back."""
    begun_or_due = (queue.c.due_at < NOT_DUE) & ((queue.c.position == HEAD) | (queue.c.due_at <= Now()))
    waiting = sa.select(queue.c.seq).where(queue.c.subscription.in_(names), begun_or_due)
    queued = sa.exists(force_index("seawall_queue_due", waiting, queue))
    return bool(connection.scalar(sa.select(sa.exists(outbox.select()) | queued)))


def run(connection: sa.Connection, dialect: Dialect, request: CycleRequest) -> CycleResult:
    result, lease_ms = CycleResult(), round(request.lease * 1000)
    if request.renew is not None:
        leases.renew_claims(connection, request.worker, request.renew, connection.scalars(_NOW).one() + lease_ms)
    if request.finished:
        now = connection.scalars(_NOW).one() if any(job.failure for job in request.finished) else 0
        Settlement(connection, dialect, now, result.events).settle(request.finished)
    seen = snapshot(connection)
    lease = Lease(until=seen.now + lease_ms)
    fed = _dispatch(connection, dialect, request, seen, lease, result) if seen.published and request.dispatch else set()
    for demand in request.demands:
        consumer = demand.consumer
        if consumer.name not in seen.due and consumer.name not in fed:
            continue
        choice = _choose(connection, dialect, demand, seen, result)
        alone = request.suspect_only and consumer.handles
        if alone:
            if choice.suspect is None or any(job.alone for job in result.jobs):
                continue
            choice = Choice(lease=[choice.suspect])
        result.saw_suspect |= choice.suspect is not None
        if choice.put_behind:
            result.crowded.add(consumer.name)
        if runs := claims.take(connection, dialect, consumer, choice, lease, alone=alone):
            stored = seen.stored[consumer.name]
            result.jobs += claims.jobs_of(connection, dialect, consumer, stored, runs, lease, alone=alone)
    return result


def _dispatch(
    connection: sa.Connection,
    dialect: Dialect,
    request: CycleRequest,
    seen: QueueSnapshot,
    lease: Lease,
    result: CycleResult,
) -> set[str]:
    """Returns the subscriptions that were given rows which are yet to be claimed."""
    demands = [] if request.suspect_only else request.demands
    caught_up = {demand.consumer.name: demand for demand in demands if demand.consumer.name not in seen.due}
    dispatched = dispatch(connection, dialect, seen.stored, seen.now, caught_up, lease)
    result.more = dispatched.more
    for topic, count in dispatched.unclaimed.items():
        result.events.append(DeadLettered(UNCLAIMED, topic, NOBODY_SUBSCRIBES, count))
    for name, heads in dispatched.leased.items():
        runs = [[head] for head in heads]
        result.jobs += claims.jobs_of(connection, dialect, caught_up[name].consumer, seen.stored[name], runs, lease)
    return dispatched.fed


def _choose(
    connection: sa.Connection, dialect: Dialect, demand: Demand, seen: QueueSnapshot, result: CycleResult
) -> Choice:
    name = demand.consumer.name
    timed = claims.timed_rows(connection, demand, seen.now) if name in seen.due else []
    if expired := [row.seq for row in timed if row.lease]:
        Settlement(connection, dialect, seen.now, result.events).recover(demand.consumer, expired)
        timed = claims.timed_rows(connection, demand, seen.now)
    ready = claims.ready_rows(connection, demand)
    return claims.choose(demand, ready, [row for row in timed if not row.lease])
