"""Learns the difference between a proxy's clock and ours, which would otherwise look like time spent in a queue.

A wait that stays long is put to the test, by refusing every request. That is quick, so a real queue soon drains. If the
wait stays long even then, it must be the clocks' difference.
"""

import math

# All are multiples of the timeout. The test begins when every wait has been long for `_TEST_BEGINS`.
_TEST_BEGINS = 1
_TEST_LASTS = 1
_LONGEST_SILENCE = 30


class ProxyClock:
    def __init__(self) -> None:
        self._skew = 0.0
        self._long_since = self._last_long = -math.inf
        self._shortest_long = self._testing_since = math.inf

    def corrected(self, claimed: float, longest: float, timeout: float, now: float) -> float:
        """The claimed wait, less the error as far as it is known. Anything over `longest` is a long wait."""
        self._skew = min(self._skew, claimed)
        if claimed - self._skew <= longest:
            self._last_long = -math.inf
            return claimed - self._skew
        if now - self._last_long > _LONGEST_SILENCE * timeout:
            self._long_since, self._shortest_long, self._testing_since = now, math.inf, math.inf
        self._last_long, self._shortest_long = now, min(self._shortest_long, claimed)
        # The test is timed from its first refusal, since a request that ran before may have held the worker for long.
        if now - self._long_since >= _TEST_BEGINS * timeout:
            self._testing_since = min(self._testing_since, now)
        if now - self._testing_since > _TEST_LASTS * timeout:
            self._skew, self._last_long = self._shortest_long, -math.inf
        return claimed - self._skew

    def is_testing(self, now: float) -> bool:
        """After `corrected`: whether this long wait must be refused, even if the request could still succeed."""
        return self._testing_since <= now <= self._last_long
