"""How much work waits, and for how long: four read-only queries, which take no lock."""

from dataclasses import dataclass

import sqlalchemy as sa

from seawall.durable._db.schema import ALONE, DEAD, LEASED, outbox, queue
from seawall.durable._db.sql import Now
from seawall.durable._queue import subscriptions
from seawall.durable.sagas._maintenance import SagaStatus, unfinished


@dataclass(frozen=True)
class SubscriptionStatus:
    """`backlog` is all that is due and not yet delivered, what is `in_flight` and behind a dead letter included."""

    name: str
    kind: str | None
    topics: tuple[str, ...]
    backlog: int = 0
    in_flight: int = 0
    delayed: int = 0
    dead_letters: int = 0
    oldest_age: float | None = None


@dataclass(frozen=True)
class Status:
    """`outbox` counts the messages that no worker has yet copied to their subscriptions. Ages are in seconds."""

    outbox: int
    outbox_age: float | None
    subscriptions: tuple[SubscriptionStatus, ...]
    sagas: tuple[SagaStatus, ...] = ()

    @property
    def backlog(self) -> int:
        return self.outbox + sum(each.backlog for each in self.subscriptions)

    @property
    def dead_letters(self) -> int:
        return sum(each.dead_letters for each in self.subscriptions)

    @property
    def stuck_sagas(self) -> int:
        return sum(each.stuck for each in self.sagas)

    @property
    def oldest_age(self) -> float | None:
        ages = [self.outbox_age, *(each.oldest_age for each in self.subscriptions)]
        return max((age for age in ages if age is not None), default=None)


def read(connection: sa.Connection) -> Status:
    published, oldest, now = connection.execute(
        sa.select(sa.func.count(), sa.func.min(outbox.c.created_at), Now())
    ).one()

    def age(since: int | None) -> float | None:
        return None if since is None else max(0, now - since) / 1000

    alive, due = queue.c.state != DEAD, queue.c.queued_at <= Now()
    counted = (alive & due, queue.c.state.in_([LEASED, ALONE]), alive & ~due, ~alive)
    totals = sa.select(
        queue.c.subscription,
        *(sa.func.count(sa.case((condition, 1))) for condition in counted),
        sa.func.min(sa.case((alive & due, queue.c.queued_at))),
    ).group_by(queue.c.subscription)
    queued = {name: figures for name, *figures in connection.execute(totals)}
    stored = subscriptions.load(connection)
    each = []
    for name in sorted(stored.keys() | queued.keys()):
        kind, topics = (stored[name].kind, tuple(sorted(stored[name].patterns))) if name in stored else (None, ())
        backlog, in_flight, delayed, dead, since = queued.get(name, (0, 0, 0, 0, None))
        each.append(SubscriptionStatus(name, kind, topics, backlog, in_flight, delayed, dead, age(since)))
    return Status(published, age(oldest), tuple(each), unfinished(connection))
