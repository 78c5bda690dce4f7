"""Who takes which topics. It is stored, so that a process that does not know a handler cannot lose its messages."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import sqlalchemy as sa

from seawall.durable._db.schema import LISTENER, MAX_SUBSCRIPTION_LENGTH, outbox, queue, subscriptions

_NAME = re.compile(rf"\w[\w.:/@-]{{0,{MAX_SUBSCRIPTION_LENGTH - 1}}}")


@dataclass(frozen=True)
class Subscription:
    name: str
    kind: str
    patterns: tuple[str, ...]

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


def gather(rows: Iterable[tuple[str, str, str]]) -> dict[str, Subscription]:
    found: dict[str, Subscription] = {}
    for name, kind, pattern in rows:
        earlier = found[name].patterns if name in found else ()
        found[name] = Subscription(name, kind, (*earlier, pattern) if pattern else earlier)
    return found


def load(connection: sa.Connection) -> dict[str, Subscription]:
    stored = sa.select(subscriptions.c.name, subscriptions.c.kind, subscriptions.c.pattern)
    return gather((name, kind, pattern) for name, kind, pattern in connection.execute(stored))


def save(connection: sa.Connection, wanted: Iterable[Subscription]) -> None:
    """Only ever adds: an old worker that starts during a deploy must not undo what a new one stored."""
    stored = load(connection)
    for subscription in wanted:
        known = stored.get(subscription.name)
        if known and known.kind != subscription.kind:
            raise ValueError(f"{known.name!r} is stored as a {known.kind}: give this {subscription.kind} another name")
        new = set(subscription.patterns) - set(known.patterns) if known else set(subscription.patterns) or {""}
        for pattern in sorted(new):
            connection.execute(
                sa.insert(subscriptions), {"name": subscription.name, "kind": subscription.kind, "pattern": pattern}
            )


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
        # The topic's rows may stand among others in a lane. The worker drops each as it comes to the front.
        connection.execute(delete.where(subscriptions.c.pattern == pattern))
    else:
        connection.execute(delete)
        connection.execute(sa.delete(queue).where(its_rows))
