"""Learns the difference between a proxy's clock and ours, which would otherwise look like time spent in a queue.

Refusing a request is quick, so a real queue soon drains. If the wait stays long while every request is being refused,
it must be the clocks' difference.
"""

import math

# Both are multiples of the timeout.
_LONGEST_DRAIN = 2
_LONGEST_SILENCE = 30


class ProxyClock:
    def __init__(self) -> None:
        self._skew = 0.0
        self._refusing_since = self._last_refusal = -math.inf
        self._shortest_refused = math.inf

    def corrected(self, claimed: float, longest: float, timeout: float, now: float) -> float:
        """The claimed wait, less the error as far as it is known. Anything over `longest` is being refused."""
        self._skew = min(self._skew, claimed)
        if claimed - self._skew <= longest:
            self._last_refusal = -math.inf
            return claimed - self._skew
        if now - self._last_refusal > _LONGEST_SILENCE * timeout:
            self._refusing_since, self._shortest_refused = now, math.inf
        self._last_refusal, self._shortest_refused = now, min(self._shortest_refused, claimed)
        if now - self._refusing_since > _LONGEST_DRAIN * timeout:
            self._skew, self._last_refusal = self._shortest_refused, -math.inf
        return claimed - self._skew
