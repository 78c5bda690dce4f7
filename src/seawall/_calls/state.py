"""The state that all of a dependency's calls share, and the one lock around it.

The lock is never held across a call, a wait or a listener. It is re-entrant because the garbage collector can close an
abandoned stream, and so free its slot, in the middle of any other work.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol, cast

from seawall._calls import overrides
from seawall._calls.call_events import BreakerChanged, Observed, ThrottleChanged
from seawall._calls.classify.classifier import Classifier
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._calls.settings import Settings
from seawall._calls.stats import Stats
from seawall._policies.admission.controller import AdmissionController
from seawall._policies.admission.domain import BreakerChange
from seawall._policies.breaker import State
from seawall._policies.budget import Budget
from seawall._policies.bulkhead import AUTOMATIC_CEILING, Bulkhead
from seawall._policies.hedging import HedgeDelay
from seawall._policies.stale import StaleResults
from seawall._util import clock, events
from seawall._util.pauses import Latch
from seawall._util.threads import ThreadPool


class DependencyState:
    def __init__(self, settings: Settings, limiter: RateLimiter | None) -> None:
        self.settings = settings
        self.limiter = limiter
        self.lock = threading.RLock()
        self.admission = AdmissionController(settings.timeout, settings.breaker, settings.bulkhead)
        share = settings.retry and settings.retry._budget_share
        self.budget = Budget(share) if share else None
        # A call nested in another to the same dependency shares its slot, but needs a thread of its own.
        self.threads = ThreadPool(settings.name, max(AUTOMATIC_CEILING, 2 * (settings.bulkhead or Bulkhead())._ceiling))
        self.stale_results: dict[object, StaleResults] = {}
        self.hedge_delays: dict[str, HedgeDelay] = {}
        self.longest_attempt = min(settings.timeout, settings.total_timeout)
        self.calls = self.attempts = self.retries = self.hedges = 0
        self.successes = self.failures = self.timeouts = self.overruns = self.rejections = self.fallbacks = 0
        self._would_have: Counter[str] = Counter()
        self.intercept_with(None)

    def intercept_with(self, intercept: Callable[[Any, Any, bool], Any] | None) -> None:
        """For scripted faults: `intercept(attempt, function, is_async)` gives what to call in the function's place."""
        self.intercept = intercept
        self.allows_quick_start = intercept is None and self.limiter is None

    def would(self, action: str, reason: str) -> None:
        """Count what observe-only mode has left undone."""
        with self.lock:
            self._would_have[action] += 1
        events.emit(Observed(self.settings.name, action, reason))

    def announce(self) -> None:
        """Call this after leaving the lock. It wakes the calls whose wait is over, and reports changes of state."""
        shared, name = self.admission.shared, self.settings.name
        if not shared.wakers and not shared.changes:
            return
        with self.lock:
            wakers, changes, shared.wakers, shared.changes = shared.wakers, shared.changes, [], []
        for latch in wakers:
            cast(Latch, latch).open()
        for change in changes:
            endpoint = change.domain.name or None
            if isinstance(change, BreakerChange):
                events.emit(BreakerChanged(name, change.before, change.after, change.short_deadlines, endpoint))
            else:
                events.emit(ThrottleChanged(name, change.is_throttled, change.limit, endpoint))

    def stats(self) -> Stats:
        forced = overrides.in_force(self.settings.name, "breaker")
        with self.lock:
            summary = self.admission.summary(now := clock.now())
            stats = Stats(
                name=self.settings.name,
                state=summary.state if forced is None else cast(State, forced.action),
                short_deadline_state=summary.short_deadline_state,
                open_endpoints=summary.open_endpoints,
                throttled=summary.throttled,
                in_flight=summary.in_flight,
                queued=self.admission.shared.queued,
                waiting_for_recovery=summary.waiting_for_recovery,
                limit=summary.limit if self.settings.bulkhead else None,
                budget=self.budget.left(now, self.calls) if self.budget else None,
                calls=self.calls,
                attempts=self.attempts,
                retries=self.retries,
                hedges=self.hedges,
                successes=self.successes,
                failures=self.failures,
                timeouts=self.timeouts,
                overruns=self.overruns,
                rejections=self.rejections,
                fallbacks=self.fallbacks,
                would_have=dict(self._would_have),
            )
        self.announce()
        return stats


class DependencyLike(Protocol):
    """What the engine and the adapters see of a `Dependency`, which is built on top of them."""

    _state: DependencyState
    _classifier: Classifier
    _has_own_timeout: bool

    @property
    def settings(self) -> Settings: ...

    @property
    def name(self) -> str: ...

    @property
    def timeout(self) -> float: ...
