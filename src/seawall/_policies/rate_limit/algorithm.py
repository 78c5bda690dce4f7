"""What every rate-limit algorithm answers. An algorithm holds no state, so one serves any number of keys."""

from typing import Any, Protocol

from seawall._policies.rate_limit.rates import RateLimit

# The key's new state, the wait (0 if allowed), the units left, the time until all are back, and the limit described.
Answer = tuple[Any, int, int, int, RateLimit]


class Algorithm(Protocol):
    """Times are whole microseconds. `limits.lua` does the same sums in Redis, and one test suite checks both."""

    def decide(self, state: Any, now: int, cost: int, ahead: int, slack: int, take: bool) -> Answer:
        """Find the wait for `cost` units, behind `ahead` units that others wait for. If it is 0 and `take`, take them.

        `state` is None for a new key. A caller that woke up to `slack` late is counted as having come on time.
        """
        ...
