"""What no single saga does for itself: being counted, being missed by its worker, and being forgotten in the end."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from seawall._util.events import emit
from seawall.durable._db.database import Database
from seawall.durable._db.schema import queue
from seawall.durable._db.sql import BATCH, Now, delete_by_keys, for_keys, number
from seawall.durable._queue.leases import is_renewed
from seawall.durable.sagas import _records
from seawall.durable.sagas._records import ENDINGS, UNDER_WAY, sagas
from seawall.durable.sagas._runner import LEASES_FOR_A_DEPLOY
from seawall.durable.sagas.events import SagasStillStuck


@dataclass(frozen=True)
class SagaStatus:
    """The sagas of one name that have not ended. `oldest_age` is in seconds, since the start."""

    name: str
    running: int = 0
    compensating: int = 0
    stuck: int = 0
    oldest_age: float | None = None


def unfinished(connection: sa.Connection) -> tuple[SagaStatus, ...]:
    totals = sa.select(sagas.c.name, sagas.c.state, sa.func.count(), Now() - sa.func.min(sagas.c.started_at))
    totals = totals.where(sagas.c.state.in_([*UNDER_WAY, "stuck"])).group_by(sagas.c.name, sagas.c.state)
    counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    ages: defaultdict[str, int] = defaultdict(int)
    for name, state, count, age in connection.execute(totals):
        counts[name][state], ages[name] = count, max(ages[name], int(age))
    return tuple(SagaStatus(name, **counts[name], oldest_age=ages[name] / 1000) for name in sorted(counts))


def watch(database: Database, registered: Collection[str]) -> None:
    """Flag the sagas that no worker will come to, and tell again of all that are stuck."""
    timeout = LEASES_FOR_A_DEPLOY * database.lease
    with database.open("read") as connection:
        for name in [each.name for each in unfinished(connection) if each.running or each.compensating]:
            its_rows = queue.c.subscription == _records.subscription_of(name)
            waited = connection.scalar(sa.select(Now() - sa.func.min(queue.c.queued_at)).where(its_rows))
            if waited is None:
                forsaken = sagas.c.name == name, sagas.c.started_at < Now() - round(timeout * 1000)
                reason = "its message was discarded from the queue: retry it"
                _records.flag_stuck(connection, reason, *forsaken, ~sa.exists().where(its_rows))
            elif name not in registered and waited > timeout * 1000 and not _is_being_run(connection, name, timeout):
                reason = f"no worker has run {name} for {timeout:g} s: it goes on when one that has it starts"
                _records.flag_stuck(connection, reason, sagas.c.name == name)
        statuses = unfinished(connection)
    for each in statuses:
        if each.stuck:
            emit(SagasStillStuck(each.name, each.stuck))


def _is_being_run(connection: sa.Connection, name: str, timeout: float) -> bool:
    live_lease = queue.c.lease.is_not(None) & ((queue.c.due_at > Now()) | is_renewed())
    in_hand = sa.exists().where(queue.c.subscription == _records.subscription_of(name), live_lease)
    lately = sagas.c.state.in_(ENDINGS), sagas.c.ended_at > Now() - round(timeout * 1000), sagas.c.name == name
    return bool(connection.scalar(sa.select(in_hand | sa.exists().where(*lately))))


def purge(database: Database, keep: float) -> int:
    """Delete the sagas that ended more than `keep` seconds ago, and return how many. A stuck one has not ended."""
    old = sa.select(sagas.c.id).where(sagas.c.state.in_(ENDINGS), sagas.c.ended_at < Now() - number("keep"))
    total = 0
    while True:
        with database.open("read") as connection:
            ids = connection.scalars(old.limit(BATCH), {"keep": round(keep * 1000)}).all()
            for_keys(connection, delete_by_keys(sagas, database.dialect), ids)
        total += len(ids)
        if len(ids) < BATCH:
            return total
