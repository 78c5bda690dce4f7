"""How much work one consumer should hold in one worker, from how its recent attempts went. Pure: time is passed in."""

from seawall._policies.retry import Retry
from seawall.durable._queue.retries import DRAIN_PATIENCE

# A quick consumer holds a reserve for this many seconds of work, so that it need not wait for each claim.
_RESERVE_SECONDS = 0.25
_QUICK = 0.1
_LARGEST_RESERVE = 1000  # messages

# This many outages in a row, with no success between them. From then on only a few messages try, now and again.
_OUTAGE_STREAK = 5
_PROBES = 10
_BETWEEN_PROBES = Retry(base=0.25, cap=2.0, jitter="additive")


class Capacity:
    def __init__(self, concurrency: int, batch: int) -> None:
        self._concurrency, self._batch = concurrency, batch
        self._mean_seconds: float | None = None
        self._outages = self._probings = 0
        self._next_probe = self._held_until = 0.0
        self._failing_since: float | None = None

    @property
    def reserve(self) -> int:
        """How many deliveries may wait in the worker for their turn. A slow consumer leaves them to other workers."""
        if self._mean_seconds is None or self._mean_seconds > _QUICK or self._outages >= _OUTAGE_STREAK:
            return 0
        covered = self._concurrency * _RESERVE_SECONDS / max(self._mean_seconds, 1e-6)
        return min(int(covered), _LARGEST_RESERVE // self._batch)

    def room(self, held: int, now: float) -> int:
        """How many more deliveries to claim, when the worker has `held` of them."""
        if now < self._held_until:
            return 0
        if self._outages >= _OUTAGE_STREAK:
            return min(self._concurrency - held, _PROBES) if now >= self._next_probe else 0
        return self._concurrency + self.reserve - held

    def may_go_on(self, now: float) -> bool:
        """Whether to deliver what was claimed before the latest failures."""
        return now >= self._held_until and self._outages < _OUTAGE_STREAK

    def has_stalled(self, now: float) -> bool:
        """Whether nothing has got through for so long that `drain()` should give up on it."""
        return self._failing_since is not None and now - self._failing_since > DRAIN_PATIENCE

    def claimed(self, now: float, draw: float) -> None:
        if self._outages >= _OUTAGE_STREAK and now >= self._next_probe:
            self._probings += 1
            self._next_probe = now + _BETWEEN_PROBES.backoff(self._probings, draw)

    def delivery_took(self, seconds: float) -> None:
        mean = self._mean_seconds
        self._mean_seconds = seconds if mean is None else mean + (seconds - mean) / 8

    def slowed_down(self) -> None:
        self._mean_seconds = None

    def progressed(self) -> None:
        self._outages = self._probings = 0
        self._failing_since = None

    def postponed(self, now: float) -> None:
        self._failing_since = self._failing_since or now

    def met_outage(self, now: float, hold: float, draw: float) -> float:
        """Returns how long the message should wait. `hold` is the pause that the other side asked for, or 0."""
        self._outages += 1
        self._held_until = max(self._held_until, now + hold)
        return _BETWEEN_PROBES.backoff(self._probings + 1, draw)
