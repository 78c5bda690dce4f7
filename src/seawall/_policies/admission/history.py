"""How a fault domain has fared lately. Its breaker, its limit and the retry rule all read this."""

import math

# The weight of one attempt in `health`, and the time in which old failures fade.
_WEIGHT = 0.05
_FADE_SECONDS = 30.0
# Above this, `health` is rounded up to 1, so that successes need no longer be recorded in it.
_AS_GOOD_AS_NEW = 0.99


class History:
    """`health` is the moving share of attempts that succeed. It tells a lossy dependency from one that has stopped."""

    __slots__ = ("_updated_at", "health", "latency", "succeeded_at")

    def __init__(self) -> None:
        self.health = 1.0
        self._updated_at = -math.inf
        # When the latest success ended, and how long it took.
        self.succeeded_at = -math.inf
        self.latency = 0.0

    def inherit(self, other: "History") -> None:
        self.health, self._updated_at, self.latency = other.health, other._updated_at, other.latency

    def count(self, succeeded: bool, now: float) -> None:
        health = 1 - (1 - self.health) * math.exp(min(0.0, self._updated_at - now) / _FADE_SECONDS)
        health += _WEIGHT * (succeeded - health)
        self.health, self._updated_at = 1.0 if health > _AS_GOOD_AS_NEW else health, now
