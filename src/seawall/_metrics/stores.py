"""`StoreWatch`, which reads a store's backlog in the background, so that a scrape never waits for the database."""

import asyncio
import time
from collections.abc import Callable, Iterator

from seawall._metrics import catalogue as m
from seawall._metrics.background import Repeater, Role, warn
from seawall._metrics.gauges import Reading
from seawall.durable import Status, Store
from seawall.durable._queue import failure_history, status
from seawall.durable._worker.threads import Threads
from seawall.durable.sagas._maintenance import SagaStatus
from seawall.durable.sagas._records import subscription_of

# The query reads every queued row. However long the backlog, it takes at most this share of the time.
_MOST_SHARE_OF_TIME = 0.1
_LONGEST_PAUSE = 60.0
# An answer may be this late before the figures count as stale.
_GRACE = 5.0
# The store's figures go with the worker that read them, so another must take over soon.
_ASK_FOR_TURN_EVERY = 0.5


class StoreWatch:
    """`my_turn` says whether this process should ask. Of a server's workers, one is enough."""

    def __init__(self, store: Store, every: float, role: Role, my_turn: Callable[[str], bool]) -> None:
        self.store = store
        self._every, self._my_turn = every, my_turn
        self.forget()
        self.repeater = Repeater(f"reading the store {store.source!r}", self._poll, role)

    def forget(self) -> None:
        self._status: Status | None = None
        self._fresh_until = 0.0
        self._threads = Threads("metrics")

    def owners(self) -> Iterator[tuple[m.Labels, str]]:
        """The subscriptions and sagas that this process can count for."""
        for name, consumer in self.store._consumers.copy().items():
            yield m.SUBSCRIPTION, name
            if consumer.kind == "saga":
                yield m.SAGA, name.removeprefix(subscription_of(""))

    def read(self) -> Iterator[Reading]:
        """Stale figures stay, since an alert on dead letters must not end because the database is down."""
        name, last = self.store.source, self._status
        yield m.STORE_UP, (name,), int(time.monotonic() < self._fresh_until)
        if last is None:
            return
        idle = {saga: SagaStatus(saga) for owner, saga in self.owners() if owner == m.SAGA}
        for saga in (idle | {each.name: each for each in last.sagas}).values():
            yield m.STUCK_SAGAS, (name, saga.name), saga.stuck
            yield m.UNFINISHED_SAGAS, (name, saga.name), saga.running + saga.compensating + saga.stuck
            yield m.UNFINISHED_SAGAS_AGE, (name, saga.name), saga.oldest_age or 0
        yield m.BACKLOG, (name, m.OUTBOX), last.outbox
        yield m.BACKLOG_AGE, (name, m.OUTBOX), last.outbox_age or 0
        for each in last.subscriptions:
            yield m.BACKLOG, (name, each.name), each.backlog
            yield m.BACKLOG_AGE, (name, each.name), each.oldest_age or 0
            yield m.DEAD_LETTERS, (name, each.name), each.dead_letters

    def _poll(self) -> float:
        if not self._my_turn(self.store.source):
            return min(self._every, _ASK_FOR_TURN_EVERY)
        began = time.monotonic()
        try:
            # `call` aborts a connection that has gone silent, where `store.status()` would wait for ever.
            self._status = asyncio.run(self.store._database.call(self._threads, "read", status.read))
        except Exception as error:
            self._fresh_until = 0.0
            warn(f"reading the store {self.store.source!r}", failure_history.summarize(error))
            return self._every
        took = time.monotonic() - began
        pause = max(self._every, min(_LONGEST_PAUSE, took / _MOST_SHARE_OF_TIME))
        self._fresh_until = time.monotonic() + pause + took + _GRACE
        return pause
