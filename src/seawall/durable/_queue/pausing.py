"""Pauses a subscription for every worker. Its messages still arrive, and wait."""

import difflib

import sqlalchemy as sa

from seawall.durable._db.database import Database
from seawall.durable._db.schema import LISTENER, subscription_states
from seawall.durable._db.sql import Now, insert_if_new
from seawall.durable._message import check_name
from seawall.durable._queue import subscriptions


def pause(database: Database, name: str, by: str | None) -> bool:
    """False if it was paused already, which leaves the record of who did that."""
    return _change(database, name, paused=True, by=None if by is None else check_name("name of who pauses", by))


def resume(database: Database, name: str) -> bool:
    """False if it was not paused."""
    return _change(database, name, paused=False, by=None)


def stored_name(connection: sa.Connection, name: str) -> str:
    """The present name of a subscription that has messages of its own. Raises `ValueError` if there is none."""
    stored = {each.name: each for each in subscriptions.load(connection).values() if each.kind != LISTENER}
    if found := subscriptions.find(stored, name):
        return found.name
    hint = "".join(f": did you mean {other!r}?" for other in difflib.get_close_matches(name, stored, n=1))
    raise ValueError(f"there is no handler, route or saga with the subscription {name!r}{hint}")


def _change(database: Database, name: str, *, paused: bool, by: str | None) -> bool:
    # The exclusive lock waits for the claims in progress, so no worker claims a message after a pause has returned.
    with database.open("write") as connection:
        name = stored_name(connection, name)
        connection.execute(insert_if_new(subscription_states, database.dialect), {"name": name})
        paused_at = subscription_states.c.paused_at
        differs = paused_at.is_(None) if paused else paused_at.is_not(None)
        change = sa.update(subscription_states).where(subscription_states.c.name == name, differs)
        return connection.execute(change.values(paused_at=Now() if paused else None, paused_by=by)).rowcount == 1
