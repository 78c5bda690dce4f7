"""Work on all sagas together: counting them, finding those that no worker will run, and deleting old ones."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from seawall._util.events import emit
from seawall.durable._db.database import Database
from seawall.durable._db.schema import queue, saga_signals
from seawall.durable._db.sql import BATCH, Now, delete_by_keys, for_keys, in_list
from seawall.durable._queue.leases import is_renewed
from seawall.durable.sagas import _records
from seawall.durable.sagas._records import ENDINGS, UNDER_WAY, sagas
from seawall.durable.sagas._runner import LEASES_FOR_A_DEPLOY, live_workers_of
from seawall.durable.sagas.events import SagasStillStuck


@dataclass(frozen=True)
class SagaStatus:
    """The sagas of one name that have not ended. `waiting` counts the running ones that are in a wait or a sleep.

    `oldest_age` is in seconds since the start. It leaves out the waiting ones, which are meant to take long.
    """

    name: str
    running: int = 0
    compensating: int = 0
    stuck: int = 0
    oldest_age: float | None = None
    waiting: int = 0


def unfinished(connection: sa.Connection) -> tuple[SagaStatus, ...]:
    is_waiting = (sagas.c.state == "running") & (sagas.c.wakes_at > Now())
    waiting, oldest = (
        sa.func.count(sa.case((is_waiting, 1))),
        sa.func.min(sa.case((is_waiting, None), else_=sagas.c.started_at)),
    )
    totals = sa.select(sagas.c.name, sagas.c.state, sa.func.count(), waiting, Now() - oldest)
    totals = totals.where(sagas.c.state.in_([*UNDER_WAY, "stuck"])).group_by(sagas.c.name, sagas.c.state)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    ages: dict[str, float] = {}
    for name, state, count, in_a_wait, age in connection.execute(totals):
        counts[name].update({state: count, "waiting": in_a_wait})
        if age is not None:
            ages[name] = max(ages.get(name, 0), int(age) / 1000)
    return tuple(SagaStatus(name, **counts[name], oldest_age=ages.get(name)) for name in sorted(counts))


def watch(database: Database, registered: Collection[str]) -> None:
    """Mark as stuck the sagas that no worker will run, and log all that are stuck again."""
    timeout = LEASES_FOR_A_DEPLOY * database.lease
    with database.open("read") as connection:
        for name in [each.name for each in unfinished(connection) if each.running or each.compensating]:
            its_rows = queue.c.subscription == _records.subscription_of(name)
            waited = connection.scalar(sa.select(Now() - sa.func.min(queue.c.queued_at)).where(its_rows))
            if waited is None:
                old_enough = sagas.c.name == name, sagas.c.started_at < Now() - round(timeout * 1000)
                reason = "its message was discarded from the queue: retry it"
                _records.flag_stuck(connection, reason, *old_enough, ~sa.exists().where(its_rows))
            elif name not in registered and waited > timeout * 1000 and not _is_being_run(connection, name, timeout):
                reason = f"no worker has run {name} for {timeout:g} s: it goes on when one that has it starts"
                _records.flag_stuck(connection, reason, sagas.c.name == name)
        statuses = unfinished(connection)
    for each in statuses:
        if each.stuck:
            emit(SagasStillStuck(each.name, each.stuck))


def _is_being_run(connection: sa.Connection, name: str, timeout: float) -> bool:
    if live_workers_of(name, connection):
        return True
    live_lease = queue.c.lease.is_not(None) & ((queue.c.due_at > Now()) | is_renewed())
    in_hand = sa.exists().where(queue.c.subscription == _records.subscription_of(name), live_lease)
    lately = sagas.c.state.in_(ENDINGS), sagas.c.ended_at > Now() - round(timeout * 1000), sagas.c.name == name
    return bool(connection.scalar(sa.select(in_hand | sa.exists().where(*lately))))


def purge(database: Database, keep: float) -> int:
    """Delete the sagas that ended more than `keep` seconds ago, and return how many. A stuck one has not ended."""
    is_old = sagas.c.state.in_(ENDINGS) & (sagas.c.ended_at < Now() - round(keep * 1000))
    # The deletes ask again, since another worker may purge an id meanwhile, and a new saga may then take it.
    its_signals = sa.delete(saga_signals).where(
        in_list(saga_signals.c.saga_id, database.dialect),
        sa.exists().where(sagas.c.id == saga_signals.c.saga_id, is_old),
    )
    total = 0
    while True:
        with database.open("read") as connection:
            ids = connection.scalars(sa.select(sagas.c.id).where(is_old).limit(BATCH)).all()
            for_keys(connection, its_signals, ids)
            for_keys(connection, delete_by_keys(sagas, database.dialect).where(is_old), ids)
        total += len(ids)
        if len(ids) < BATCH:
            break
    _purge_orphaned_signals(database, keep)
    return total


def _purge_orphaned_signals(database: Database, keep: float) -> None:
    """Delete the old signals whose saga was never started."""
    old = saga_signals.c.created_at < Now() - round(keep * 1000)
    orphans = sa.select(saga_signals.c.saga_id).where(old, ~sa.exists().where(sagas.c.id == saga_signals.c.saga_id))
    with database.open("read") as connection:
        ids = connection.scalars(orphans.limit(100 * BATCH)).all()
        for_keys(connection, sa.delete(saga_signals).where(old, in_list(saga_signals.c.saga_id, database.dialect)), ids)
