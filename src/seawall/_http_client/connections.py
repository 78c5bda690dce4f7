"""The bookkeeping of a connection pool, for any client's connections. It opens and closes nothing itself.

It replaces the libraries' own pools, which have three faults. They cannot retire a connection by age, they let a forked
child use its parent's sockets, and they get slower as they grow. No step here awaits, so none can be cancelled halfway.
"""

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from seawall._calls.deadlines import NEVER
from seawall._calls.dependency import Dependency
from seawall._calls.errors import BulkheadFull
from seawall._calls.pool_usage import PoolUsage, measure_pool
from seawall._calls.state import DependencyLike
from seawall._http_client.exchange import Exchange, active
from seawall._http_client.pool import Pool, most_connections, most_idle, retirement
from seawall._policies.slots import Slots
from seawall._util import clock
from seawall._util.forks import after_fork
from seawall._util.pauses import Latch, Until
from seawall._util.registry import Registry
from seawall._util.text import duration

# The rest of the time left remains for the request itself.
_POOL_WAIT_SHARE = 0.5


def longest_pool_wait(exchange: Exchange) -> float:
    return max(0.0, _POOL_WAIT_SHARE * exchange.progress.seconds_left())


def pool_full(dependency: DependencyLike, waited: float) -> BulkheadFull:
    name = dependency.name
    message = f"{name}: not called, all the connections are in use and none came free in {duration(waited)}"
    return BulkheadFull(message, dependency=name, retry_after=dependency.timeout / 2)


class Pooled:
    """One connection of the pool. `users` counts the requests on it, which can be several with HTTP/2."""

    __slots__ = ("connection", "idle_since", "key", "retires_at", "users")

    def __init__(self, key: Hashable, connection: Any, retires_at: float) -> None:
        self.key = key
        self.connection = connection
        self.retires_at = retires_at
        self.idle_since = 0.0
        self.users = 1


class Connections:
    """A request calls `reserve` (or else `queue`), then `take`, and at its end `give_back`.

    Connections that must be closed gather in `retired`, for the adapter to close outside the lock.
    """

    def __init__(self, pool: Pool, dependency: Dependency) -> None:
        self._pool = pool
        self._dependency = dependency
        self._size = most_connections(pool, dependency.settings.bulkhead)
        self._most_idle = most_idle(pool)
        self._idle_seconds = pool.idle_timeout or NEVER
        self.forget()
        _all.add(self)
        measure_pool(self)

    def pool_usage(self) -> PoolUsage:
        limit = None if self._size == sys.maxsize else self._size
        return PoolUsage(self._dependency.name, self._slots.in_flight, len(self._slots.waiting), limit)

    def forget(self) -> None:
        """Start empty. After a fork the sockets are the parent's, and closing one would end its TLS session."""
        # Re-entrant, because the garbage collector can give back a dropped stream's connection at any point.
        self._lock = threading.RLock()
        self._slots: Slots[Latch] = Slots(self._size, sys.maxsize)
        self._busy: set[Pooled] = set()
        self._idle: OrderedDict[Pooled, None] = OrderedDict()
        self._idle_by_key: dict[Hashable, dict[Pooled, None]] = {}
        self.retired: deque[Any] = deque()

    def reserve(self) -> bool:
        with self._lock:
            return self._slots.take()

    @contextmanager
    def queue(self, longest: float | None = None) -> Iterator[Until]:
        """Queue to reserve a connection. The block waits on the yielded pause. Raises BulkheadFull on a timeout."""
        exchange, began, waiter = active.get(), clock.now(), Latch()
        seconds = self._dependency.timeout / 2 if exchange is None else longest_pool_wait(exchange)
        with self._lock:
            if self._slots.take():
                waiter.open()
            else:
                self._slots.join(waiter)
        try:
            yield Until(waiter, seconds if longest is None else min(seconds, longest))
        except BaseException:
            if not self._withdraw(waiter):
                self._free()
            raise
        finally:
            if exchange is not None:
                exchange.progress.waited_for_pool(clock.now() - began)
        if self._withdraw(waiter):
            error = pool_full(self._dependency, clock.now() - began)
            raise error if exchange is None else exchange.own_error(error)

    def take(self, key: Hashable, create: Callable[[], Any]) -> Pooled:
        """Turn a reservation into the connection that was used last, or else a new one. `create` must not block."""
        now = clock.now()
        try:
            with self._lock:
                self._retire_idle(now, self._most_idle)
                while idle := self._idle_by_key.get(key):
                    pooled = next(reversed(idle))
                    self._leave_idle(pooled)
                    if now < pooled.retires_at:
                        pooled.users = 1
                        break
                    self.retired.append(pooled.connection)
                else:
                    self._retire_idle(now, self._size - self._slots.in_flight)
                    pooled = Pooled(key, create(), retirement(self._pool))
                self._busy.add(pooled)
                return pooled
        except BaseException:
            self._free()
            raise

    def share(self, key: Hashable, has_room: Callable[[Any], bool]) -> Pooled | None:
        """A busy connection that can carry another request, as in HTTP/2. It needs no reservation."""
        now = clock.now()
        with self._lock:
            for pooled in self._busy.copy():
                if pooled.key == key and pooled.users and now < pooled.retires_at and has_room(pooled.connection):
                    pooled.users += 1
                    return pooled
        return None

    def give_back(self, pooled: Pooled, *, reusable: bool) -> None:
        now = clock.now()
        with self._lock:
            pooled.users -= 1
            if pooled.users or pooled not in self._busy:
                return
            self._busy.remove(pooled)
            if reusable and now < pooled.retires_at:
                pooled.idle_since = now
                self._idle[pooled] = self._idle_by_key.setdefault(pooled.key, {})[pooled] = None
                self._retire_idle(now, self._most_idle)
            else:
                self.retired.append(pooled.connection)
        self._free()

    def retire_all(self, *, busy_too: bool) -> None:
        with self._lock:
            self._retire_idle(clock.now(), 0)
            for pooled in self._busy.copy():
                pooled.retires_at = -NEVER
                if busy_too:
                    self.retired.append(pooled.connection)

    def to_close(self) -> Iterator[Any]:
        while self.retired:
            try:
                yield self.retired.popleft()
            except IndexError:  # another thread took the last one
                return

    def held(self) -> list[Any]:
        with self._lock:
            return [pooled.connection for pooled in (*self._busy, *self._idle)]

    def _withdraw(self, waiter: Latch) -> bool:
        with self._lock:
            return self._slots.withdraw(waiter)

    def _free(self) -> None:
        with self._lock:
            served = self._slots.free()
        for waiter in served or ():
            waiter.open()

    def _retire_idle(self, now: float, keep: int) -> None:
        while self._idle:
            oldest = next(iter(self._idle))
            if len(self._idle) <= keep and now - oldest.idle_since < self._idle_seconds:
                return
            self._leave_idle(oldest)
            self.retired.append(oldest.connection)

    def _leave_idle(self, pooled: Pooled) -> None:
        del self._idle[pooled], self._idle_by_key[pooled.key][pooled]
        if not self._idle_by_key[pooled.key]:
            del self._idle_by_key[pooled.key]


_all: Registry[Connections] = Registry()


def _forget_all() -> None:
    for connections in _all.living():
        connections.forget()


after_fork(_forget_all)
