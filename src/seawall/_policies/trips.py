"""The rules that say when a breaker opens."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, assert_never

from seawall._util import validation

# (failures in a row, seconds since the first): the age keeps one bad instant at a high rate from opening the breaker.
_AUTOMATIC_STREAKS = ((20, 0.5), (5, 5.0))
_BUCKETS = 20


@dataclass(frozen=True, init=False)
class Consecutive:
    """Open after this many failures in a row."""

    failures: int

    def __init__(self, failures: int = 5) -> None:
        validation.set_fields(self, failures=validation.count("Consecutive failures", failures))


@dataclass(frozen=True, init=False)
class FailureCount:
    """Open after this many failures within `window`, whatever succeeded meanwhile."""

    failures: int
    window: float

    def __init__(self, failures: int = 5, window: validation.Duration = 30) -> None:
        validation.set_fields(
            self,
            failures=validation.count("FailureCount failures", failures),
            window=validation.seconds("FailureCount window", window),
        )


@dataclass(frozen=True, init=False)
class FailureRate:
    """Open when this share of at least `min_calls` attempts within `window` failed."""

    rate: float
    min_calls: int
    window: float

    def __init__(self, rate: float = 0.5, min_calls: int = 20, window: validation.Duration = 10) -> None:
        validation.set_fields(
            self,
            rate=validation.share("FailureRate rate", rate),
            min_calls=validation.count("FailureRate min_calls", min_calls),
            window=validation.seconds("FailureRate window", window),
        )


Trip = Literal["auto"] | Consecutive | FailureCount | FailureRate


class TripWindow:
    """The recent outcomes that one rule needs, in bounded memory."""

    def __init__(self, rule: Trip) -> None:
        self._rule = rule
        self.streak = 0
        self._streak_began = 0.0
        self._failed_at: deque[float] = deque(maxlen=rule.failures if isinstance(rule, FailureCount) else 0)
        self._buckets: deque[list[int]] = deque()  # [number, attempts, failures]

    @property
    def ignores_success(self) -> bool:
        return self.streak == 0 and not isinstance(self._rule, FailureRate)

    def succeeded(self, now: float) -> None:
        self.streak = 0
        if isinstance(self._rule, FailureRate):
            self._count(self._rule, now, failures=0)

    def failed(self, now: float) -> bool:
        """Record a failure, and say whether it opens the breaker."""
        if self.streak == 0:
            self._streak_began = now
        self.streak += 1
        match rule := self._rule:
            case "auto":
                age = now - self._streak_began
                return any(self.streak >= length and age >= least_age for length, least_age in _AUTOMATIC_STREAKS)
            case Consecutive():
                return self.streak >= rule.failures
            case FailureCount():
                self._failed_at.append(now)
                return len(self._failed_at) == rule.failures and now - self._failed_at[0] <= rule.window
            case FailureRate():
                self._count(rule, now, failures=1)
                attempts = sum(bucket[1] for bucket in self._buckets)
                failures = sum(bucket[2] for bucket in self._buckets)
                return attempts >= rule.min_calls and failures / attempts >= rule.rate
            case _:
                assert_never(rule)

    def _count(self, rule: FailureRate, now: float, failures: int) -> None:
        number, buckets = int(now * _BUCKETS / rule.window), self._buckets
        if not buckets or buckets[-1][0] < number:
            buckets.append([number, 0, 0])
            while buckets[0][0] <= number - _BUCKETS:
                buckets.popleft()
        buckets[-1][1] += 1
        buckets[-1][2] += failures
