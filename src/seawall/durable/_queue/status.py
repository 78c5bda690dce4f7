"""How much work waits, for how long, and why. Its queries only read, and take no lock."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.index_reads import distinct_values, unindexed
from seawall.durable._db.schema import AT_ONCE, DEAD, NOT_DUE, UNPLACED, outbox, queue, subscription_states
from seawall.durable._db.sql import Now, Select, constant, dialect_of, force_index, to_datetime
from seawall.durable._queue import dead_letters, subscriptions, workers
from seawall.durable._queue.dead_letters import Cause
from seawall.durable.sagas._maintenance import SagaStatus, unfinished

# The name under which the outbox is listed beside the subscriptions.
OUTBOX = "(outbox)"

# A backlog that is older than this many seconds, with nothing else in its way, is said to lack workers.
BEHIND_AFTER = 60
_FEWEST_ROWS_READ = 500


@dataclass(frozen=True)
class SubscriptionStatus:
    """`backlog` is all that is due and not yet delivered, what is in flight, retrying or blocked included.

    `blocked` messages wait for an earlier one with their key. `why` says what holds the backlog up, if anything does.
    `partial` says that counting stopped early, so that the counts, except `dead_letters`, are lower bounds.
    """

    name: str
    kind: str | None
    topics: tuple[str, ...]
    backlog: int = 0
    in_flight: int = 0
    delayed: int = 0
    dead_letters: int = 0
    oldest_age: float | None = None
    retrying: int = 0
    blocked: int = 0
    workers: int = 0
    paused_at: datetime | None = None
    paused_by: str | None = None
    last_error: str | None = None
    why: str | None = None
    partial: bool = False


@dataclass(frozen=True)
class Status:
    """`outbox` counts the messages that no worker has yet copied to their subscriptions. Ages are in seconds."""

    outbox: int
    outbox_age: float | None
    subscriptions: tuple[SubscriptionStatus, ...]
    sagas: tuple[SagaStatus, ...] = ()
    workers: int = 0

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


@dataclass
class _Counts:
    rows: int = 0
    backlog: int = 0
    in_flight: int = 0
    delayed: int = 0
    dead_letters: int = 0
    retrying: int = 0
    blocked: int = 0
    oldest: int | None = None
    partial: bool = False

    def add(self, other: "_Counts") -> None:
        for name in ("backlog", "in_flight", "delayed", "retrying", "blocked"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.oldest = min(filter(None, (self.oldest, other.oldest)), default=None)


def read(connection: sa.Connection, most_rows: int | None = None, causes: Sequence[Cause] | None = None) -> Status:
    """It reads each queued row once.

    With `most_rows` it reads about that many, and may give lower bounds. The dead letters are then counted from
    their `causes`, which a caller who has read them already may pass in.
    """
    published, published_since, now = read_outbox(connection, most_rows)
    is_long = most_rows is not None and _count(connection, sa.select(queue.c.seq), most_rows) == most_rows
    counted = _count_the_first(connection, most_rows, causes) if most_rows and is_long else _count_all(connection)
    stored = subscriptions.load(connection)
    states = {row.name: row for row in connection.execute(sa.select(subscription_states))}
    alive = [worker for worker in workers.read(connection) if worker.alive]
    running = Counter(
        found.name for worker in alive for name in worker.subscriptions if (found := subscriptions.find(stored, name))
    )
    listed = []
    for name in sorted(stored.keys() | counted.keys()):
        counts, known, state = counted.get(name, _Counts()), stored.get(name), states.get(name)
        each = SubscriptionStatus(
            name,
            kind=known.kind if known else None,
            topics=tuple(sorted(known.patterns)) if known else (),
            backlog=counts.backlog,
            in_flight=counts.in_flight,
            delayed=counts.delayed,
            dead_letters=counts.dead_letters,
            oldest_age=_age(counts.oldest, now),
            retrying=counts.retrying,
            blocked=counts.blocked,
            workers=running[name],
            paused_at=to_datetime(state.paused_at) if state and state.paused_at else None,
            paused_by=state.paused_by if state else None,
            last_error=_last_error(connection, name) if counts.retrying else None,
            partial=counts.partial,
        )
        held_for = (known.held_until - now) / 1000 if known else 0
        listed.append(dataclasses.replace(each, why=_why(each, held_for)))
    return Status(published, _age(published_since, now), tuple(listed), unfinished(connection), len(alive))


def read_outbox(connection: sa.Connection, most_rows: int | None = None) -> tuple[int, int | None, int]:
    """How many rows it has, when the oldest was published, and the time now."""
    rows = sa.select(outbox.c.created_at)
    first = (rows if most_rows is None else rows.order_by(outbox.c.seq).limit(most_rows)).subquery()
    count, oldest, now = connection.execute(sa.select(sa.func.count(), sa.func.min(first.c.created_at), Now())).one()
    return count, oldest, now


def _why(each: SubscriptionStatus, held_for: float) -> str | None:
    """All that is in the way, starting with what must be mended first."""
    reasons = []
    if each.paused_at:
        reasons.append(f"paused by {each.paused_by}" if each.paused_by else "paused")
    if (each.backlog or each.retrying) and not each.workers:
        reasons.append("no running worker has it")
    if held_for > 0:
        reasons.append(f"the receiver asked for a pause, which has {held_for:,.0f} s left")
    if each.dead_letters and each.blocked:
        reasons.append("dead letters hold back later messages with their keys")
    if each.retrying:
        reasons.append(f"{each.retrying:,}{'+' * each.partial} retrying after {each.last_error}")
    if not reasons and (each.oldest_age or 0) > BEHIND_AFTER:
        only_blocked = each.in_flight and each.backlog == each.in_flight + each.blocked
        reasons.append("it waits for the messages in flight" if only_blocked else "its workers are not keeping up")
    return "; ".join(reasons) or None


def _last_error(connection: sa.Connection, name: str) -> str | None:
    is_its_own = unindexed(queue.c.subscription, dialect_of(connection.dialect.name)) == name
    failing = sa.select(queue.c.last_error).where(queue.c.failing_since.is_not(None), is_its_own)
    latest = force_index("seawall_queue_failing", failing.order_by(queue.c.failing_since.desc()).limit(1), queue)
    error: str | None = connection.scalar(latest)
    return error


def _totals(rows: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    """In the order of the fields of `_Counts`."""
    alive, leased = rows.c.state != DEAD, rows.c.lease.is_not(None)
    due = alive & (rows.c.queued_at <= Now())
    delayed = alive & ~due & (rows.c.position == constant(UNPLACED))
    retrying, blocked = rows.c.failing_since.is_not(None) & ~leased, due & (rows.c.due_at == constant(NOT_DUE))
    counts = (sa.func.count(sa.case((each, 1))) for each in (due, leased, delayed, ~alive, retrying, blocked))
    return [sa.func.count(), *counts, sa.func.min(sa.case((due, rows.c.queued_at)))]


def _count_all(connection: sa.Connection) -> dict[str, _Counts]:
    totals = sa.select(queue.c.subscription, *_totals(queue)).group_by(queue.c.subscription)
    return {name: _Counts(*figures) for name, *figures in connection.execute(totals)}


def _count_the_first(connection: sa.Connection, most_rows: int, causes: Sequence[Cause] | None) -> dict[str, _Counts]:
    """For each subscription, count the first of its ready rows, of its timed rows and of those that are not due."""
    names, dead = distinct_values(connection, queue.c.subscription), Counter[str]()
    for group in dead_letters.causes(connection) if causes is None else causes:
        dead[group.subscription] += group.count
    most, due_at = max(_FEWEST_ROWS_READ, most_rows // (2 * len(names) or 1)), queue.c.due_at
    its_rows = sa.select(*queue.c["state", "lease", "queued_at", "position", "failing_since", "due_at"])
    its_rows = its_rows.where(queue.c.subscription == sa.bindparam("name")).order_by(due_at, queue.c.seq).limit(most)
    not_due = due_at >= constant(NOT_DUE)
    ranges = (due_at <= constant(AT_ONCE), (due_at > constant(AT_ONCE)) & ~not_due, not_due)
    firsts = [force_index("seawall_queue_due", its_rows.where(each), queue).subquery() for each in ranges]
    queries = [sa.select(*_totals(first)) for first in firsts]
    counted = {}
    for name in names:
        ready, timed, rest = (_Counts(*connection.execute(query, {"name": name}).one()) for query in queries)
        counts = counted[name] = _Counts(dead_letters=dead[name], partial=most in (ready.rows, timed.rows))
        if rest.rows == most:  # Dead letters may fill this range, so what they block is counted in the index alone.
            all_of_it = sa.select(due_at).where(queue.c.subscription == name, not_due)
            total = _count(connection, force_index("seawall_queue_due", all_of_it, queue), dead[name] + most)
            rest.backlog = rest.blocked = max(0, total - dead[name])
            counts.partial |= rest.blocked == most
        for part in (ready, timed, rest):
            counts.add(part)
    return counted


def _count(connection: sa.Connection, rows: Select, most: int) -> int:
    return connection.scalars(sa.select(sa.func.count()).select_from(rows.limit(most).subquery())).one()


def _age(since: int | None, now: int) -> float | None:
    return None if since is None else max(0, now - since) / 1000
