"""The table of subscriptions, which says who takes which topics.

It is in the database so that a process which does not know a handler cannot lose that handler's messages.
"""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from seawall.durable._db.schema import (
    LISTENER,
    MAX_SUBSCRIPTION_LENGTH,
    outbox,
    queue,
    subscription_states,
    subscriptions,
)
from seawall.durable._db.sql import Dialect, dialect_of, insert_if_new

_NAME = re.compile(rf"\w[\w.:/@-]{{0,{MAX_SUBSCRIPTION_LENGTH - 1}}}")

# What `gather` reads.
STORED_COLUMNS = [
    *subscriptions.c["name", "kind", "pattern"],
    *subscription_states.c["former_names", "paused_at", "held_until"],
]


@dataclass(frozen=True)
class Subscription:
    name: str
    kind: str
    patterns: tuple[str, ...]
    former_names: tuple[str, ...] = ()  # the oldest first
    paused: bool = False
    held_until: int = 0

    @property
    def first_name(self) -> str:
        """Its deduplication records are kept under this name, however often it is renamed."""
        return self.former_names[0] if self.former_names else self.name

    def takes(self, topic: str) -> bool:
        return self.kind != LISTENER and _matches_any(self.patterns, topic)


@lru_cache(maxsize=4096)
def _matches_any(patterns: tuple[str, ...], topic: str) -> bool:
    return any(matches(pattern, topic) for pattern in patterns)


def matches(pattern: str, topic: str) -> bool:
    """`*` stands for any text, dots included. Nothing else is special."""
    return fnmatch.fnmatchcase(topic, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def check_subscription_name(name: object, setting: str = "name") -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{setting} must be 1 to {MAX_SUBSCRIPTION_LENGTH} letters, digits or any of _.:/@- "
            f"and start with a letter or digit, not {name!r}"
        )
    return name


def with_states(rows: sa.FromClause) -> sa.FromClause:
    return rows.outerjoin(subscription_states, subscription_states.c.name == subscriptions.c.name)


def gather(rows: Iterable[Sequence[Any]]) -> dict[str, Subscription]:
    found: dict[str, Subscription] = {}
    for name, kind, pattern, former_names, paused_at, held_until in rows:
        earlier = found[name].patterns if name in found else ()
        patterns, former = (*earlier, pattern) if pattern else earlier, json.loads(former_names or "[]")
        found[name] = Subscription(name, kind, patterns, tuple(former), paused_at is not None, held_until or 0)
    return found


def load(connection: sa.Connection) -> dict[str, Subscription]:
    return gather(connection.execute(sa.select(*STORED_COLUMNS).select_from(with_states(subscriptions))))


def find(stored: Mapping[str, Subscription], name: str) -> Subscription | None:
    """By its name or a former one, so that a worker of the last release follows a rename."""
    return stored.get(name) or next((each for each in stored.values() if name in each.former_names), None)


def are_saved(connection: sa.Connection, wanted: Iterable[Subscription]) -> bool:
    stored = load(connection)
    return all(
        (known := stored.get(each.name)) is not None
        and known.kind == each.kind
        and set(each.patterns) <= set(known.patterns)
        and stored.keys().isdisjoint(each.former_names)
        for each in wanted
    )


def rows_to_move(connection: sa.Connection, wanted: Iterable[Subscription]) -> int:
    """How many queued messages `save` would move to a new name."""
    stored = load(connection)
    former = [known.name for each in wanted for name in each.former_names if (known := find(stored, name))]
    return connection.scalars(sa.select(sa.func.count()).where(queue.c.subscription.in_(former))).one()


def save(connection: sa.Connection, wanted: Sequence[Subscription]) -> None:
    """Call in an exclusive transaction. It removes no topic, so an old worker cannot undo what a new one stored."""
    stored = load(connection)
    for subscription in wanted:
        for former_name in subscription.former_names:
            _rename(connection, stored, former_name, subscription)
            stored = load(connection)
        known = find(stored, subscription.name)
        _check_kind(known, subscription)
        new = set(subscription.patterns) - set(known.patterns) if known else set(subscription.patterns) or {""}
        for pattern in sorted(new):
            row = {"name": (known or subscription).name, "kind": subscription.kind, "pattern": pattern}
            connection.execute(sa.insert(subscriptions), row)
    _refuse_shared(load(connection), wanted)


def _refuse_shared(stored: Mapping[str, Subscription], wanted: Sequence[Subscription]) -> None:
    """Two of one store's names that lead to one subscription would each get only some of its messages."""
    names: dict[str, str] = {}
    for each in wanted:
        if (known := find(stored, each.name)) and (other := names.setdefault(known.name, each.name)) != each.name:
            former = other if each.name == known.name else each.name
            raise ValueError(
                f"{former!r} is a former name of {known.name!r}, and the two would split its messages between them: "
                f"give {former!r} a name that has not been used"
            )


def hold(connection: sa.Connection, dialect: Dialect, name: str, until: int) -> None:
    """Have no worker take the subscription's messages before that time."""
    connection.execute(insert_if_new(subscription_states, dialect), {"name": name})
    is_sooner = sa.func.coalesce(subscription_states.c.held_until, 0) < until
    connection.execute(_update_state(name).where(is_sooner).values(held_until=until))


def _rename(connection: sa.Connection, stored: Mapping[str, Subscription], old: str, new: Subscription) -> None:
    """Move the topics, the messages and the state. Deliveries in progress go on, since they name rows by number."""
    before, after = find(stored, old), find(stored, new.name)
    if after and before in (None, after) and (after.name == new.name or before is None or before.name != old):
        return  # it has been done, perhaps with a later rename on top
    if after and before is not after:
        raise ValueError(
            f"{old!r} cannot be renamed, because {new.name!r} is stored already and has had messages of its own: "
            f"remove renamed_from=, and unsubscribe {old!r}"
        )
    _check_kind(before, new)
    old = before.name if before else old
    connection.execute(sa.delete(subscription_states).where(subscription_states.c.name == new.name))
    connection.execute(insert_if_new(subscription_states, dialect_of(connection.dialect.name)), {"name": old})
    former_names = json.dumps([*(before.former_names if before else ()), old])
    connection.execute(_update_state(old).values(name=new.name, former_names=former_names))
    connection.execute(sa.update(subscriptions).where(subscriptions.c.name == old).values(name=new.name))
    if connection.dialect.name == "postgresql":  # a large backlog takes longer to move than the usual limit allows
        connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
    connection.execute(sa.update(queue).where(queue.c.subscription == old).values(subscription=new.name))


def _check_kind(known: Subscription | None, wanted: Subscription) -> None:
    if known and known.kind != wanted.kind:
        raise ValueError(f"{known.name!r} is stored as a {known.kind}: give this {wanted.kind} another name")


def _update_state(name: str) -> sa.Update:
    return sa.update(subscription_states).where(subscription_states.c.name == name)


def remove(connection: sa.Connection, name: str, pattern: str | None, *, discard: bool) -> None:
    known = load(connection).get(name)
    if known is None or (pattern is not None and pattern not in known.patterns):
        raise ValueError(f"no subscription {name!r}{f' to {pattern!r}' if pattern else ''} is stored")
    kept = Subscription(name, known.kind, tuple(each for each in known.patterns if pattern not in (None, each)))
    its_rows = queue.c.subscription == name
    queued = sa.select(queue.c.topic, sa.func.count()).where(its_rows).group_by(queue.c.topic)
    published = sa.select(outbox.c.topic, sa.func.count()).group_by(outbox.c.topic)
    pending = [*connection.execute(queued), *(row for row in connection.execute(published) if known.takes(row.topic))]
    if not discard and (count := sum(count for topic, count in pending if not kept.takes(topic))):
        raise ValueError(f"{name!r} still has {count:,} messages that would be lost: let them finish, or discard them")
    delete = sa.delete(subscriptions).where(subscriptions.c.name == name)
    if kept.patterns:
        # The topic's rows may stand among others of their key. The worker drops each as it becomes the head.
        connection.execute(delete.where(subscriptions.c.pattern == pattern))
    else:
        connection.execute(delete)
        connection.execute(sa.delete(subscription_states).where(subscription_states.c.name == name))
        connection.execute(sa.delete(queue).where(its_rows))
