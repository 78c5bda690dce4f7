"""A breaker for blocking calls that are made on an event loop's thread.

Such a call stops every request in its process while it waits. The usual breaker needs several timeouts to open and
spends a whole timeout on each probe, so the process would stand still for most of an outage. This one opens at the
first timeout, and its probes are short.
"""

import math

_FIRST_PROBE_SHARE = 0.1


class EventLoopBreaker:
    """`timeout` is the time that a request has. After each timeout, the breaker is open for that long."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._open_until = -math.inf
        self._timeouts_in_a_row = 0

    def open_for(self, now: float) -> float:
        """The seconds until a call may be made, or 0 if it may be made now."""
        return max(0.0, self._open_until - now)

    @property
    def call_limit(self) -> float:
        """How long the next call may take.

        Probes get 1, 2, 1, 4, 1, 2, 1, 8... tenths of the timeout. Most are short, and yet a host that has come back
        slower than before is found in the end.
        """
        count = self._timeouts_in_a_row
        return min(self._timeout, _FIRST_PROBE_SHARE * self._timeout * (count & -count)) if count else math.inf

    def record(self, now: float, seconds: float, *, timed_out: bool) -> None:
        """A call took `seconds`. One that timed out early, as under a caller's short deadline, proves nothing."""
        if not timed_out:
            self._timeouts_in_a_row = 0
        elif seconds >= min(self.call_limit, self._timeout) / 2:
            self._timeouts_in_a_row += 1
            self._open_until = now + self._timeout
