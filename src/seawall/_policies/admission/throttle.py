"""The lowered limit that follows what a weakened dependency, or its quota, can take.

It counts only attempts that are running. A stream that is being read, or a thread that has been abandoned, still holds
a slot but is left out: it could otherwise fill a small limit for good.
"""

import heapq
import math

from seawall._policies.admission.breaker_pair import ABOUT_AS_IMPATIENT
from seawall._policies.admission.history import History
from seawall._policies.admission.ticket import AttemptResult, Signal
from seawall._policies.bulkhead import AUTOMATIC_CEILING

# Throttling ends when no call has been held back for this long.
_UNNEEDED_SECONDS = 2.0
# Under a quota the limit grows more slowly, since overshooting it costs a call one of its attempts.
_GROWTH_UNDER_QUOTA = 0.25
# After a 429, the attempt's place stays unused for its Retry-After, or for this long if that is shorter or absent.
_LONGEST_COOLDOWN = 1.0
# Under this limit, too few attempts are running to be the cause of a queue at the dependency.
_LOW_LIMIT = 8
# A dependency that has been overloaded may be small, so that only one or two attempts are surely too few.
_LOW_LIMIT_AFTER_OVERLOAD = 3
# When no attempt has timed out for this many timeouts, the queue that an overload left has drained.
_CALM_TIMEOUTS = 10
# Each time that a queue was taken for slowness by nature, the calm must last this many times longer, up to a bound.
_CALM_GROWTH, _MOST_CALM_TIMEOUTS = 4, 160


class Throttle:
    def __init__(self, limit: float, full_timeout: float, history: History) -> None:
        self.limit = limit
        self._full_timeout, self._history = full_timeout, history
        # Whether the breaker last opened for 429s, and whether it has opened for those or for timeouts at all.
        self.is_under_quota = self.was_overloaded = False
        # The time that the callers who suffered had, and the latency with no queue at the dependency.
        self._timeout, self._fastest = 0.0, math.inf
        # Of the answered attempts, the one that started last. And how much longer some take than others, with no queue.
        self._newest: AttemptResult | None = None
        self._spread = 0.0
        # The same, presumed from slow answers in a calm. A timeout disproves it.
        self._presumed_spread, self._calm_timeouts = 0.0, _CALM_TIMEOUTS
        self._opened_at = self._needed_at = self._started_at = self._timed_out_at = -math.inf
        self._last_failed = True
        self._cooldowns: list[float] = []

    def breaker_opened(self, result: AttemptResult, timeout: float) -> None:
        self.is_under_quota = result.asks_to_slow_down
        self.was_overloaded |= self.is_under_quota or result.signal is Signal.TIMEOUT
        if result.signal is Signal.TIMEOUT:
            self._note_timeout(result)
        self._presumed_spread = 0.0
        self._timeout, self._fastest, self._spread = max(self._timeout, timeout), math.inf, 0.0
        self._opened_at = self._needed_at = self._started_at = result.ended

    def applies_to(self, allowed: float) -> bool:
        """If only impatient callers have suffered, an attempt with more time than theirs is not throttled."""
        return self._timeout >= self._full_timeout or allowed <= ABOUT_AS_IMPATIENT * self._timeout

    def has_room(self, running: int, now: float) -> bool:
        """Attempts that have overrun their timeout and cannot be stopped must not keep all others out."""
        return self._in_use(running, now) + 1 <= self.limit or now >= self._overrun_at

    def next_room(self) -> float:
        """When there may be room although no attempt has ended."""
        return min(self._overrun_at, self._cooldowns[0] if self._cooldowns else math.inf)

    def note_start(self, now: float) -> None:
        self._started_at = now

    def note_holding_back(self, now: float) -> None:
        self._needed_at = now

    def is_needed(self, now: float) -> bool:
        return now <= self._needed_at + _UNNEEDED_SECONDS

    def record(self, result: AttemptResult, running: int, *, is_open: bool) -> bool:
        """Move the limit. False if throttling has proved useless. `running` includes the attempt that has ended."""
        in_use, step = self._in_use(running, result.ended), 0.0
        follows_failure, self._last_failed = self._last_failed, not result.is_answer
        if result.is_answer:
            self._learn_spread(result)
            step = self._step_by_latency(result.seconds)
        elif result.signal is Signal.TIMEOUT:
            self._note_timeout(result)
            # A quick success shows that there is no queue at the dependency, so this request hung by itself.
            has_no_queue = 0 < self._history.latency < self._timeout / 4
            step = 0 if has_no_queue or result.allowed < self._timeout / 2 else -1
        elif self.is_under_quota and result.asks_to_slow_down:
            if follows_failure and in_use == 1 and not is_open:
                return False  # even a lone attempt is refused, so sending less does not help
            step = self._step_by_quota(result, running, is_open)
        # A limit that is not being used has not been tested, and so does not grow.
        if step < 0 or 2 * in_use >= self.limit:
            self.limit = min(AUTOMATIC_CEILING, max(1, self.limit + step))
        return True

    @property
    def _overrun_at(self) -> float:
        return self._started_at + self._full_timeout + _LONGEST_COOLDOWN

    def _in_use(self, running: int, now: float) -> int:
        while self._cooldowns and self._cooldowns[0] <= now:
            heapq.heappop(self._cooldowns)
        return running + len(self._cooldowns)

    def _note_timeout(self, result: AttemptResult) -> None:
        if self._presumed_spread > self._spread:
            self._calm_timeouts = min(_MOST_CALM_TIMEOUTS, _CALM_GROWTH * self._calm_timeouts)
        self._timed_out_at, self._presumed_spread = result.ended, 0.0

    def _learn_spread(self, result: AttemptResult) -> None:
        """Once a request that started later has been answered, this one is past any queue. The rest is its own time.

        Without this, a mix of quick and slow requests would look like a queue, and keep the limit at its lowest.
        """
        if self._newest is None or result.started >= self._newest.started:
            self._newest = result
        elif self.limit < _LOW_LIMIT:
            self._spread = max(self._spread, result.ended - self._newest.ended)
        # With few attempts running and no recent sign of overload, there is no queue to explain a slow answer.
        has_been_calm = result.ended - self._timed_out_at > self._calm_timeouts * self._timeout
        if has_been_calm and self.limit < (_LOW_LIMIT_AFTER_OVERLOAD if self.was_overloaded else _LOW_LIMIT):
            self._presumed_spread = max(self._presumed_spread, result.seconds - self._fastest)

    def _step_by_latency(self, seconds: float) -> float:
        """Aim halfway between the best latency and the timeout: the dependency stays busy, and answers come in time."""
        self._fastest = seconds if self.limit < 2 else min(self._fastest, seconds)
        spread = max(self._spread, self._presumed_spread)
        step = max(-1, 1 - max(0.0, seconds - spread) / ((self._fastest + self._timeout) / 2))
        return step * _GROWTH_UNDER_QUOTA if self.is_under_quota and step > 0 else step

    def _step_by_quota(self, result: AttemptResult, running: int, is_open: bool) -> float:
        """Drop to the attempts that the dependency has accepted."""
        heapq.heappush(self._cooldowns, result.ended + min(result.retry_after or math.inf, _LONGEST_COOLDOWN))
        if not is_open:
            return min(0, running - 1 - self.limit)
        # A probe that is refused says nothing about the limit, but an attempt that was counted in it does.
        return -1 if result.started < self._opened_at else 0
