"""How many attempts may run at once in a fault domain.

An explicit `Bulkhead(limit=)` is a plain `Limit`. The default is an `AdaptiveLimit`, which ignores latency while all
is well, so that a dependency which is slow but healthy is never throttled. Only once its breaker has opened does it
search for the dependency's capacity, and it stops when nobody has had to wait for a while.
"""

import heapq
import math

from seawall._policies.admission.breaker_pair import ABOUT_AS_IMPATIENT
from seawall._policies.admission.history import History
from seawall._policies.admission.ticket import Result, Signal
from seawall._policies.bulkhead import AUTOMATIC_CEILING

# Throttling ends when no call has been held back for this long.
_THROTTLE_SECONDS = 2.0
# Under a quota the limit grows more slowly, since overshooting it costs a call one of its attempts.
_GROWTH_UNDER_QUOTA = 0.25
# The slot of an attempt that got a 429 stays unused for its Retry-After, or for this long if that is shorter or absent.
_LONGEST_COOLDOWN = 1.0
_BUSY_WEIGHT = 0.05
_NEVER_REACHED = 1_000_000_000


class Limit:
    """A limit that never changes."""

    # Whether the limit has been lowered, and whether that was because of 429s.
    is_throttled = is_under_quota = False

    def __init__(self, value: float) -> None:
        self.value = value

    @property
    def steady_below(self) -> int:
        """With fewer attempts than this in flight, another may start, and its success will change nothing."""
        return int(min(self.value, _NEVER_REACHED))

    def throttles(self, allowed: float) -> bool:
        """Whether an attempt with this much time is subject to a lowered limit."""
        return False

    def has_room(self, in_flight: int, now: float, *, throttled: bool) -> bool:
        return in_flight + 1 <= self.value

    def next_release(self) -> float:
        """When a slot will come free although no attempt has ended."""
        return math.inf

    def breaker_opened(self, in_flight: int, result: Result, timeout: float) -> None:
        pass

    def breaker_closed(self, *, has_queue: bool) -> None:
        pass

    def note_demand(self, now: float, *, is_holding_back: bool) -> None:
        pass

    def record(self, result: Result, in_flight: int, *, breaker_is_open: bool, is_first_failure: bool) -> None:
        pass


class AdaptiveLimit(Limit):
    def __init__(self, usual: int, timeout: float, history: History) -> None:
        super().__init__(usual)
        self._usual, self._full_timeout, self._history = usual, timeout, history
        # While throttled: the time that the callers who suffered had, and the latency with no queue at the dependency.
        self._timeout = timeout
        self._fastest = math.inf
        self._was_overloaded = self._last_failed = False
        self._opened_at = self._needed_at = -math.inf
        self._cooldowns: list[float] = []
        # The moving average of the attempts in flight at successes, since the present trouble began.
        self._busy = 0.0

    @property
    def steady_below(self) -> int:
        if self.is_throttled:
            return 0
        return int(self.value if self.value >= AUTOMATIC_CEILING else self.value / 2 - 1)

    def throttles(self, allowed: float) -> bool:
        return self.is_throttled and (
            self._timeout >= self._full_timeout or allowed <= ABOUT_AS_IMPATIENT * self._timeout
        )

    def has_room(self, in_flight: int, now: float, *, throttled: bool) -> bool:
        if not throttled:
            return in_flight + 1 <= max(self.value, self._usual)
        while self._cooldowns and self._cooldowns[0] <= now:
            heapq.heappop(self._cooldowns)
        return in_flight + len(self._cooldowns) + 1 <= self.value

    def next_release(self) -> float:
        return self._cooldowns[0] if self._cooldowns else math.inf

    def breaker_opened(self, in_flight: int, result: Result, timeout: float) -> None:
        """Start from the usual number in flight, so that the queue does not rush at the dependency when it is back."""
        if not self.is_throttled:
            self.value = max(1, min(self.value, max(in_flight, self._busy)))
            self._timeout = timeout
        self.is_throttled, self.is_under_quota = True, result.asks_to_slow_down
        self._timeout, self._fastest = max(self._timeout, timeout), math.inf
        self._opened_at = self._needed_at = result.ended
        self._was_overloaded |= self.is_under_quota or result.signal is Signal.TIMEOUT

    def breaker_closed(self, *, has_queue: bool) -> None:
        if not has_queue and not self._was_overloaded:
            self._stop_throttling()

    def note_demand(self, now: float, *, is_holding_back: bool) -> None:
        if is_holding_back:
            self._needed_at = now
        elif self.is_throttled and now > self._needed_at + _THROTTLE_SECONDS:
            self._stop_throttling()

    def record(self, result: Result, in_flight: int, *, breaker_is_open: bool, is_first_failure: bool) -> None:
        """`in_flight` still includes the attempt that has ended."""
        if result.signal is Signal.NONE:
            return
        if result.is_answer:
            self._busy += _BUSY_WEIGHT * (in_flight - self._busy)
        elif is_first_failure:
            self._busy = in_flight
        if self.is_throttled:
            step = self._step_while_throttled(result, in_flight, breaker_is_open)
        elif result.signal is Signal.TIMEOUT and not result.cut_short:
            step = max(-1, self._usual - self.value)
        else:
            step = result.is_answer
        self._last_failed = not result.is_answer
        # A limit that is not being used has not been tested, and so does not grow.
        if step < 0 or 2 * (in_flight + len(self._cooldowns)) >= self.value:
            self.value = min(AUTOMATIC_CEILING, max(1, self.value + step))

    def _step_while_throttled(self, result: Result, in_flight: int, breaker_is_open: bool) -> float:
        if result.is_answer:
            return self._step_by_latency(result.seconds)
        if result.signal is Signal.TIMEOUT:
            # A quick success shows that there is no queue at the dependency, so this request hung by itself.
            has_no_queue = 0 < self._history.latency < self._timeout / 4
            return 0 if has_no_queue or result.allowed < self._timeout / 2 else -1
        if self.is_under_quota and result.asks_to_slow_down:
            return self._step_by_quota(result, in_flight, breaker_is_open)
        return 0

    def _step_by_latency(self, seconds: float) -> float:
        """Aim halfway between the best latency and the timeout: the dependency stays busy, and answers come in time."""
        self._fastest = seconds if self.value < 2 else min(self._fastest, seconds)
        step = max(-1, 1 - seconds / ((self._fastest + self._timeout) / 2))
        return step * _GROWTH_UNDER_QUOTA if self.is_under_quota and step > 0 else step

    def _step_by_quota(self, result: Result, in_flight: int, breaker_is_open: bool) -> float:
        """Drop to the attempts that the dependency has accepted."""
        self.has_room(in_flight, result.ended, throttled=True)
        if not breaker_is_open and self._last_failed and in_flight + len(self._cooldowns) == 1:
            # Even a lone attempt is refused. Sending less does not help, so the quota is not ours.
            self._stop_throttling()
            return 0
        heapq.heappush(self._cooldowns, result.ended + min(result.retry_after or math.inf, _LONGEST_COOLDOWN))
        if not breaker_is_open:
            return min(0, in_flight - 1 - self.value)
        # A probe that is refused says nothing about the limit, but an attempt that was counted in it does.
        return -1 if result.started < self._opened_at else 0

    def _stop_throttling(self) -> None:
        self.is_throttled = self._was_overloaded = self.is_under_quota = False
        self.value, self._cooldowns = max(self.value, self._usual), []
