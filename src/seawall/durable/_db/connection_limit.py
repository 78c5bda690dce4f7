"""Keeps a store's handlers from taking all the connections of a pool that they share with the application."""

import math
import threading
from concurrent.futures import Future
from typing import Self

import sqlalchemy as sa

from seawall.sqlalchemy._private_names import most_connections

_HANDLERS_SHARE = 0.75

# It is done once its holder may take a connection.
Permit = Future[None]


class ConnectionLimit:
    """Threads and coroutines get permits in the order of asking, so a busy handler starves no other."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._granted: set[Permit] = set()
        self._waiting: dict[Permit, None] = {}

    @classmethod
    def of(cls, engine: sa.Engine) -> Self:
        if engine.name == "sqlite":  # it has one writer, and its own wait for the lock sleeps and is unfair
            return cls(1)
        most = most_connections(engine.pool) if isinstance(engine.pool, sa.QueuePool) else None
        return cls(max(1, int(most * _HANDLERS_SHARE)) if most else math.inf)

    def request(self) -> Permit:
        permit = Permit()
        with self._lock:
            self._waiting[permit] = None
            self._grant()
        return permit

    def release(self, permit: Permit) -> None:
        """Give it back, or stop waiting for it. Any thread may call this, and more than once."""
        with self._lock:
            self._granted.discard(permit)
            self._waiting.pop(permit, None)
            permit.cancel()
            self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._granted) < self._size:
            del self._waiting[permit := next(iter(self._waiting))]
            if permit.set_running_or_notify_cancel():
                self._granted.add(permit)
                permit.set_result(None)
