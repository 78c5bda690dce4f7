"""How much work one consumer should hold in one worker, from how its recent attempts went. Pure: time is passed in."""

from seawall._policies.retry import Retry
from seawall.durable._queue.retries import DRAIN_WAIT_SECONDS

# A quick consumer holds a reserve, so that it need not wait for each claim. One whose deliveries take this many times
# as long as a cycle would gain little, and would keep keys from idle workers.
_SLOW_BESIDE_A_CYCLE = 2
# For the size of the reserve, a cycle counts as taking between these many seconds.
_SHORTEST_CYCLE, _LONGEST_CYCLE = 0.1, 0.5
_CYCLES_IN_RESERVE = 2.5
# A reserve that has lasted this many cycles is given back, so that another worker can take it.
_CYCLES_UNTIL_STALE = 10
_LARGEST_RESERVE = 1000  # messages

# This many outages in a row, with no success between them. From then on only a few messages try, now and again.
_OUTAGE_STREAK = 5
PROBES = 10
_BETWEEN_PROBES = Retry(base=0.25, cap=2.0, jitter="additive")
# `drain()` gives up only after this many postponements in a row. Fewer may be one slow message before good ones.
_STALL_STREAK = 5
_LONG_REST = 5.0  # seconds, well above the pause between probes
# After this many seconds, the worker looks again at what it has left to others. They may have stopped since.
_LEFT_FOR = 2.0


class Capacity:
    def __init__(self, concurrency: int, batch: int) -> None:
        self._concurrency, self._batch = concurrency, batch
        self._mean_seconds: float | None = None
        self._mean_cycle = _SHORTEST_CYCLE
        self._outages = self._probings = 0
        self._next_probe = self._held_until = 0.0
        # The first and last of the postponements that have followed each other with no progress between them.
        self._failing: tuple[float, float] | None = None
        self._postponements, self._progressed_at = 0, 0.0
        self._left_until: dict[str, float] = {}  # by reason. There is one for each version or topic that it lacks

    @property
    def _cycle_seconds(self) -> float:
        return max(self._mean_cycle, _SHORTEST_CYCLE)

    @property
    def reserve(self) -> int:
        """How many deliveries may wait in the worker for their turn. A slow consumer leaves them to other workers."""
        mean, slow = self._mean_seconds, min(_SLOW_BESIDE_A_CYCLE * self._mean_cycle, self._cycle_seconds)
        if mean is None or mean > slow or self._outages >= _OUTAGE_STREAK:
            return 0
        covered = self._concurrency * _CYCLES_IN_RESERVE * self._cycle_seconds / max(mean, 1e-6)
        return min(int(covered), _LARGEST_RESERVE // self._batch)

    @property
    def reserve_lasts(self) -> float:
        return _CYCLES_UNTIL_STALE * self._cycle_seconds

    def room(self, held: int, now: float) -> int:
        """How many more deliveries to claim, when the worker has `held` of them."""
        if now < self._held_until:
            return 0
        if self._outages >= _OUTAGE_STREAK:
            return min(self._concurrency - held, PROBES) if now >= self._next_probe else 0
        return self._concurrency + self.reserve - held

    def may_go_on(self, now: float) -> bool:
        """Whether to deliver what was claimed before the latest failures."""
        return now >= self._held_until and self._outages < _OUTAGE_STREAK

    @property
    def has_stalled(self) -> bool:
        """Whether nothing has got through for so long that `drain()` should give up on it."""
        if self._failing is None or self._postponements < _STALL_STREAK:
            return False
        return self._failing[1] - self._failing[0] > DRAIN_WAIT_SECONDS

    def claimed(self, now: float, draw: float) -> None:
        if self._outages >= _OUTAGE_STREAK and now >= self._next_probe:
            self._probings += 1
            self._next_probe = now + _BETWEEN_PROBES.backoff(self._probings, draw)

    def delivery_took(self, seconds: float) -> None:
        mean = self._mean_seconds
        self._mean_seconds = seconds if mean is None else mean + (seconds - mean) / 8

    def cycle_took(self, seconds: float) -> None:
        self._mean_cycle += (min(seconds, _LONGEST_CYCLE) - self._mean_cycle) / 4

    def slowed_down(self) -> None:
        self._mean_seconds = None

    def outage_ended(self) -> None:
        self._outages = self._probings = 0

    def progressed(self, now: float) -> None:
        self.outage_ended()
        self._failing, self._postponements, self._progressed_at = None, 0, now

    def postponed(self, since: float, now: float) -> None:
        """`since` is when the delivery began. After a long rest, a failure starts the count afresh."""
        since = max(since, self._progressed_at)
        self._postponements += 1
        first, last = self._failing or (since, since)
        self._failing = since if since - last > _LONG_REST else first, now

    def left_to_others(self, reason: str, now: float) -> None:
        self._left_until[reason] = now + _LEFT_FOR

    def leaves_to_others(self, now: float) -> list[str]:
        """The reasons of the postponed messages that it should not claim."""
        return [reason for reason, until in self._left_until.copy().items() if now < until]

    def met_outage(self, now: float, hold: float, draw: float) -> float:
        """Returns how long the message should wait. `hold` is the pause that the other side asked for, or 0."""
        self._outages += 1
        self._held_until = max(self._held_until, now + hold)
        return _BETWEEN_PROBES.backoff(self._probings + 1, draw)
