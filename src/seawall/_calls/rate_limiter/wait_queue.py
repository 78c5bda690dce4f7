"""Waiting for a rate limit, first come first served.

Only the first in a key's queue watches the clock, so one caller wakes for each permit. Nothing is booked ahead, so a
caller that leaves costs nothing, and a late wake-up can never bunch calls past the limit.
"""

import threading
from collections import OrderedDict

from seawall._calls.errors import RateLimited
from seawall._calls.rate_limiter.decision import Decision
from seawall._util import clock
from seawall._util.pauses import Latch, Pause, Sleep, Until
from seawall._util.text import duration

# Timers fire a little late. Were that time lost at each turn, a leaky bucket would run well under its rate.
_SLACK_MICROSECONDS = 5000
_ROUNDING = 1e-6


class PermitQueue:
    __slots__ = ("units", "waiters")

    def __init__(self) -> None:
        self.waiters: OrderedDict[Waiter, Latch] = OrderedDict()
        self.units = 0


class WaitQueues:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_key: dict[str, PermitQueue] = {}

    def units(self, key: str) -> int:
        queue = self.by_key.get(key)
        return 0 if queue is None else queue.units


class Waiter:
    """One caller's wait. Ask the storage with `ahead` and `slack`; after each refusal, take `pause` and ask again."""

    def __init__(self, queues: WaitQueues, key: str, cost: int, seconds: float) -> None:
        self._queues, self.key, self.cost = queues, key, cost
        self._give_up = clock.now() + seconds
        self._queue: PermitQueue | None = None
        self._is_first = self._has_waited = False
        self._asked_behind = 0

    def ahead(self) -> int:
        """The units that others are waiting for, and that this caller must leave to them."""
        if self._queue is None:
            self._asked_behind = self._queues.units(self.key)
        elif self._latch.is_open:
            self._is_first, self._asked_behind = True, 0
        return self._asked_behind

    @property
    def slack(self) -> int:
        return _SLACK_MICROSECONDS if self._has_waited else 0

    def pause(self, refusal: Decision) -> Pause | None:
        """None means to ask again at once. Raises `RateLimited` if the turn would come too late."""
        left = self._give_up - clock.now()
        if refusal.retry_after > left + _ROUNDING or (self._has_waited and not self._is_first):
            message = (
                f"the rate limit of {refusal.limit} is used up: the next turn is in {duration(refusal.retry_after)}, "
                f"and only {duration(max(0.0, left))} may be spent waiting"
            )
            raise RateLimited(message, retry_after=refusal.retry_after)
        if self._queue is None and self._join():
            return None
        self._has_waited = True
        return Sleep(refusal.retry_after) if self._is_first else Until(self._latch, left)

    def leave(self) -> None:
        if (queue := self._queue) is None:
            return
        with self._queues.lock:
            self._queue = None
            del queue.waiters[self]
            queue.units -= self.cost
            if not queue.waiters:
                del self._queues.by_key[self.key]
            elif self._latch.is_open:
                next(iter(queue.waiters.values())).open()

    def _join(self) -> bool:
        """True if the queue has changed since the storage was asked, so that it must be asked again."""
        self._latch = Latch()
        with self._queues.lock:
            queue = self._queue = self._queues.by_key.setdefault(self.key, PermitQueue())
            changed, self._asked_behind = queue.units != self._asked_behind, queue.units
            if not queue.waiters:
                self._is_first = True
                self._latch.open()
            queue.waiters[self] = self._latch
            queue.units += self.cost
        return changed
