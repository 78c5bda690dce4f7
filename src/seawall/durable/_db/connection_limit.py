"""Keeps a store's handlers from taking all the connections of a pool that they share with the application."""

import math
import threading
from concurrent.futures import Future
from typing import Self

import sqlalchemy as sa

from seawall.sqlalchemy._private_names import most_connections

_HANDLERS_SHARE = 0.75


class ConnectionLimit:
    """Threads and coroutines get their places in the order of asking, so a busy handler starves no other."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._waiting: dict[object, Future[None]] = {}

    @classmethod
    def of(cls, engine: sa.Engine) -> Self:
        if engine.name == "sqlite":  # it has one writer, and its own wait for the lock sleeps and is unfair
            return cls(1)
        most = most_connections(engine.pool) if isinstance(engine.pool, sa.QueuePool) else None
        return cls(max(1, int(most * _HANDLERS_SHARE)) if most else math.inf)

    def request(self, holder: object) -> Future[None] | None:
        """None if the holder may take a connection now, or else a future that is done once it may."""
        with self._lock:
            if holder in self._holders or len(self._holders) < self._size:
                self._holders.add(holder)
                return None
            turn = self._waiting[holder] = Future()
            return turn

    def release(self, holder: object) -> None:
        """Give the place back, or stop waiting for it. Any thread may call this, and more than once."""
        with self._lock:
            self._holders.discard(holder)
            if turn := self._waiting.pop(holder, None):
                turn.cancel()
            while self._waiting and len(self._holders) < self._size:
                turn = self._waiting.pop(first := next(iter(self._waiting)))
                if turn.set_running_or_notify_cancel():
                    self._holders.add(first)
                    turn.set_result(None)
