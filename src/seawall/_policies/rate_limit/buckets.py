"""The token bucket and the leaky bucket. A key's whole state is the time at which its allowance is all back."""

import math

from seawall._policies.rate_limit.algorithm import Answer
from seawall._policies.rate_limit.rates import RateLimit


class Bucket:
    """A token bucket lets a call through if the debt with it fits the burst; a leaky bucket, if there is no debt."""

    __slots__ = ("_leaky", "_limit", "_room", "ticks_per_microsecond", "ticks_per_unit")

    def __init__(self, limit: RateLimit) -> None:
        self._limit = limit
        self._leaky = limit.algorithm == "leaky_bucket"
        # A third of a second is no whole number of microseconds, but it is a whole number of these ticks.
        common = math.gcd(limit.count, limit.microseconds)
        self.ticks_per_microsecond = limit.count // common
        self.ticks_per_unit = limit.microseconds // common
        self._room = limit.burst * self.ticks_per_unit

    def decide(self, state: int | None, now: int, cost: int, ahead: int, slack: int, take: bool) -> Answer:
        scale, unit = self.ticks_per_microsecond, self.ticks_per_unit
        # Each sum makes a new int, so the usual case does few. For most limits a tick is a microsecond.
        if scale != 1:
            now *= scale
        if take and not ahead and not slack:
            paid_at = (now if state is None or state < now else state) + cost * unit
            if (owed := paid_at - now) <= self._room:
                return paid_at, 0, (self._room - owed) // unit, owed if scale == 1 else -(-owed // scale), self._limit
        debt = 0 if state is None else state - now
        if debt < 0 and -debt > slack * scale:
            debt = 0
        excess = debt + (ahead + (1 if self._leaky else cost)) * unit - self._room
        wait = -(-excess // scale) if excess > 0 else 0
        if take and not wait:
            debt += cost * unit
            state = now + debt
        if debt <= 0:
            return state, wait, self._limit.burst, 0, self._limit
        left = (self._room - debt) // unit
        return state, wait, left if left > 0 else 0, -(-debt // scale), self._limit
