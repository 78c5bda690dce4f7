"""How many attempts may hold a slot at once in a fault domain.

An explicit `Bulkhead(limit=)` is a plain `BulkheadLimit`. The default is an `AdaptiveBulkheadLimit`, which grows with
use and ignores latency, so that a dependency which is slow but healthy is never held back. Once its breaker has opened,
a `Throttle` below it searches for the dependency's capacity, until nobody has had to wait for a while.
"""

from seawall._policies.admission.history import History
from seawall._policies.admission.throttle import Throttle
from seawall._policies.admission.ticket import AttemptResult, Signal
from seawall._policies.bulkhead import AUTOMATIC_CEILING

# The weight of one success in the moving average of the attempts that are running.
_BUSY_WEIGHT = 0.05
_NEVER_REACHED = 1_000_000_000


class BulkheadLimit:
    """A limit that never changes."""

    def __init__(self, slots: float) -> None:
        self.slots = slots
        self.throttle: Throttle | None = None

    @property
    def value(self) -> float:
        """The limit in force."""
        return self.slots if self.throttle is None else min(self.slots, self.throttle.limit)

    @property
    def steady_below(self) -> int:
        """With fewer attempts than this in flight, another may start, and its success will change nothing."""
        return int(min(self.slots, _NEVER_REACHED))

    def breaker_opened(self, running: int, result: AttemptResult, timeout: float) -> None:
        pass

    def record(self, result: AttemptResult, in_flight: int, running: int, *, is_open: bool, was_healthy: bool) -> None:
        pass


class AdaptiveBulkheadLimit(BulkheadLimit):
    def __init__(self, usual: int, timeout: float, history: History) -> None:
        super().__init__(usual)
        self._usual, self._timeout, self._history = usual, timeout, history
        # The moving average of the attempts that were running at successes, since the present trouble began.
        self._busy = 0.0

    @property
    def steady_below(self) -> int:
        if self.throttle is not None:
            return 0
        return int(self.slots if self.slots >= AUTOMATIC_CEILING else self.slots / 2 - 1)

    def breaker_opened(self, running: int, result: AttemptResult, timeout: float) -> None:
        """Start from the usual number of attempts, so that the queue does not rush at the dependency when it is back.

        `timeout` is the time that the callers had whose attempts opened the breaker.
        """
        if self.throttle is None:
            self.throttle = Throttle(max(1, running, self._busy), self._timeout, self._history)
        self.throttle.breaker_opened(result, timeout)

    def record(self, result: AttemptResult, in_flight: int, running: int, *, is_open: bool, was_healthy: bool) -> None:
        """Both counts still include the attempt that has ended."""
        if result.signal is Signal.NONE:
            return
        if result.is_answer:
            self._busy += _BUSY_WEIGHT * (running - self._busy)
            # A limit that is not being used has not been tested, and so does not grow.
            self.slots += 2 * in_flight >= self.slots and self.slots < AUTOMATIC_CEILING
        elif was_healthy:
            self._busy = running
        if result.signal is Signal.TIMEOUT and not result.cut_short:
            self.slots = max(self._usual, self.slots - 1)
        if self.throttle is not None and not self.throttle.record(result, running, is_open=is_open):
            self.throttle = None
