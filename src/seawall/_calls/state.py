"""The state that all of a dependency's calls share, and the one lock around it.

The lock is never held across a call, a wait or a listener. It is re-entrant because the garbage collector can close an
abandoned stream, and so free its slot, in the middle of any other work.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from seawall._calls import overrides
from seawall._calls.call_events import BreakerChanged, Observed
from seawall._calls.settings import Settings
from seawall._policies.breaker import Breaker, State
from seawall._policies.breaker_pair import BreakerPair
from seawall._policies.budget import Budget
from seawall._policies.bulkhead import AUTOMATIC_CEILING, Bulkhead, Slots
from seawall._util import clock, events
from seawall._util.pauses import Latch
from seawall._util.records import Frozen
from seawall._util.threads import ThreadPool

if TYPE_CHECKING:
    from seawall._calls.rate_limiter.limiter import RateLimiter

_NO_BULKHEAD = Bulkhead(limit=sys.maxsize)


class Stats(Frozen):
    """A dependency at one moment, in this process. `successes` to `overruns` count attempts."""

    name: str
    state: State
    short_deadline_state: State
    in_flight: int
    queued: int
    limit: int | None
    budget: float | None
    calls: int
    attempts: int
    retries: int
    successes: int
    failures: int
    timeouts: int
    overruns: int
    rejections: int
    fallbacks: int
    # In observe-only mode, how often it would have done each of "refuse", "delay", "retry", "cut_short", "fall_back".
    would_have: Mapping[str, int]


class DependencyState:
    def __init__(self, settings: Settings, limiter: "RateLimiter | None") -> None:
        self.settings = settings
        self.limiter = limiter
        self.lock = threading.RLock()
        # With `breaker=None` these hear of no failure, and so stay closed.
        self.breakers = BreakerPair(settings.breaker or Breaker(), settings.timeout)
        self.slots: Slots[Latch] = Slots(settings.bulkhead or _NO_BULKHEAD)
        self.budget = Budget(settings.retry.budget) if settings.retry and settings.retry.budget else None
        # A call nested in another to the same dependency shares its slot, but needs a thread of its own.
        self.threads = ThreadPool(settings.name, max(AUTOMATIC_CEILING, 2 * (settings.bulkhead or Bulkhead()).ceiling))
        self.longest_attempt = min(settings.timeout, settings.total_timeout)
        # A quick start is both a call and an attempt, counted once.
        self.quick_starts = self.other_calls = self.other_attempts = self.retries = 0
        self.successes = self.failures = self.timeouts = self.overruns = self.rejections = self.fallbacks = 0
        self._would_have: Counter[str] = Counter()
        self.intercept_with(None)

    @property
    def calls(self) -> int:
        return self.quick_starts + self.other_calls

    def intercept_with(self, intercept: Callable[[Any, Any, bool], Any] | None) -> None:
        """For scripted faults: `intercept(attempt, function, is_async)` gives what to call in the function's place."""
        self.intercept = intercept
        self.is_plain = intercept is None and self.limiter is None and not self.settings.observe_only

    def would(self, action: str, reason: str) -> None:
        with self.lock:
            self._would_have[action] += 1
        events.emit(Observed(self.settings.name, action, reason))

    def announce(self, served: list[Latch] | None = None) -> None:
        """After leaving the lock: wake those who were handed a slot, and tell of changes to the breakers."""
        for latch in served or ():
            latch.open()
        if not self.breakers.changes:
            return
        with self.lock:
            changes, self.breakers.changes = self.breakers.changes, []
        for change in changes:
            events.emit(BreakerChanged(self.settings.name, *change))

    def stats(self) -> Stats:
        forced = overrides.in_force(self.settings.name, "breaker")
        state = None if forced is None else cast(State, forced.action)
        with self.lock:
            return Stats(
                name=self.settings.name,
                state=state or self.breakers.main.state,
                short_deadline_state=self.breakers.short.state,
                in_flight=self.slots.in_flight,
                queued=len(self.slots.waiting),
                limit=self.slots.limit if self.settings.bulkhead else None,
                budget=self.budget.left(clock.now(), self.calls) if self.budget else None,
                calls=self.calls,
                attempts=self.quick_starts + self.other_attempts,
                retries=self.retries,
                successes=self.successes,
                failures=self.failures,
                timeouts=self.timeouts,
                overruns=self.overruns,
                rejections=self.rejections,
                fallbacks=self.fallbacks,
                would_have=dict(self._would_have),
            )
