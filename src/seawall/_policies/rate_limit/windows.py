"""The fixed window, which is cheap, and the sliding window, which is exact."""

from bisect import bisect_left, bisect_right

from seawall._policies.rate_limit.algorithm import Answer
from seawall._policies.rate_limit.rates import RateLimit

# When each call was let through, and the running total of units before each call and after the last.
Log = tuple[list[int], list[int]]


class FixedWindow:
    """A key's window opens with its first call, so that all keys do not come back at the top of the minute."""

    __slots__ = ("_count", "_limit", "_period")

    def __init__(self, limit: RateLimit) -> None:
        self._limit, self._count, self._period = limit, limit.count, limit.microseconds

    def decide(self, state: tuple[int, int] | None, now: int, cost: int, ahead: int, slack: int, take: bool) -> Answer:
        ends, used = state if state is not None and state[0] > now else (now + self._period, 0)
        wait = 0
        if (excess := used + ahead + cost - self._count) > 0:
            wait = ends - now + (excess - 1) // self._count * self._period
        elif take:
            used += cost
            state = ends, used
        return state, wait, self._count - used, ends - now if used else 0, self._limit


class SlidingWindow:
    """Remembers each call for one period. An estimate from two fixed windows would let "2 per 10 s" pass 3."""

    __slots__ = ("_count", "_limit", "_period")

    def __init__(self, limit: RateLimit) -> None:
        self._limit, self._count, self._period = limit, limit.count, limit.microseconds

    def decide(self, state: Log | None, now: int, cost: int, ahead: int, slack: int, take: bool) -> Answer:
        times, totals = state = state or ([], [0])
        first = bisect_right(times, now - self._period)
        used, wait = totals[-1] - totals[first], 0
        if (excess := used + ahead + cost - self._count) > 0:
            # Wait for the excess-th oldest unit to leave. In a long line, that unit has itself yet to enter.
            periods, older = divmod(excess - 1, self._count)
            entered = times[bisect_left(totals, totals[first] + older + 1) - 1] if older < used else now
            wait = entered + (periods + 1) * self._period - now
        elif take:
            # Deleting moves the rest, so it waits until that is cheap for each call deleted.
            if first and 4 * first >= len(times):
                del times[:first], totals[:first]
            times.append(now)
            totals.append(totals[-1] + cost)
            used += cost
        return state, wait, self._count - used, times[-1] + self._period - now if used else 0, self._limit
