"""When a failed message is tried again, and when it becomes a dead letter. Pure: no I/O, and no clock.

A transient failure, as a `Dependency` would classify it, says that something else is down. It is retried until the
message has been failing for `retry_for` seconds. Any other failure uses one of the message's attempts.
"""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from seawall._calls.classify.causes import causes
from seawall._calls.classify.classifier import Classifier
from seawall._calls.classify.retry_info import retry_info_of
from seawall._calls.classify.verdicts import IGNORED, RETRYABLE, Outcome, Verdict
from seawall._policies.retry import Retry
from seawall._util import validation

DEFAULT_ATTEMPTS = 10
DEFAULT_RETRY_FOR = timedelta(days=3)
# `drain()` waits for the retry of a transient failure only if it is due this many seconds after the first failure.
DRAIN_WAIT_SECONDS = 10

_LONGEST_BACKOFF = 300
_LONGEST_RETRY_AFTER = 24 * 3600
_SHORTEST_POSTPONEMENT, _LONGEST_POSTPONEMENT = 0.25, 30
_CLASSIFIER = Classifier("worker", (), None)


def is_transient(error: BaseException) -> bool:
    """By the built-in rules, or by those of a `Dependency` that the error has come through."""
    if any((info := retry_info_of(link)) and info.transient for link in causes(error)):
        return True
    return _verdict_on(error).outcome in (*RETRYABLE, Outcome.REJECTED)


def retry_after_of(error: BaseException) -> float:
    """The wait that the failed service asked for, as with HTTP's `Retry-After`, or 0."""
    return bounded(_verdict_on(error).retry_after)


def _verdict_on(error: BaseException) -> Verdict:
    try:
        return _CLASSIFIER.judge_error(error)
    except Exception:  # an attribute of the error has raised, and its message must still be settled
        return IGNORED


def bounded(retry_after: float | None) -> float:
    return min(retry_after, _LONGEST_RETRY_AFTER) if retry_after and math.isfinite(retry_after) else 0


def postponement(age: float, draw: float, retry_after: float | None = None) -> float:
    """The wait after a call that was refused without being made, for a message that has waited `age` seconds.

    It grows with the age, so that a large backlog behind an open circuit does not keep the database busy.
    """
    wait = min(max(age / 4, _SHORTEST_POSTPONEMENT), _LONGEST_POSTPONEMENT)
    return max(wait, bounded(retry_after)) + wait * draw


@dataclass(frozen=True, slots=True)
class RetryRule:
    """A consumer's `attempts`, `retry_for` and `backoff`."""

    backoff: Retry
    retry_for: float
    # The user chose `attempts`, and then transient failures use them too.
    counts_every_failure: bool

    @classmethod
    def of(cls, attempts: int | None, retry_for: validation.Duration, backoff: validation.Duration) -> Self:
        base = validation.seconds("backoff", backoff)
        count = DEFAULT_ATTEMPTS if attempts is None else validation.count("attempts", attempts)
        seconds = validation.seconds("retry_for", retry_for)
        return cls(Retry(count, base, max(base, _LONGEST_BACKOFF)), seconds, attempts is not None)

    @property
    def attempts(self) -> int:
        return self.backoff.attempts

    def uses_attempt(self, error: BaseException) -> bool:
        return self.counts_every_failure or not is_transient(error)

    def wait(self, failures: int, draw: float, retry_after: float = 0) -> float:
        """Seconds until the next try. `draw` is random, from 0 to 1."""
        return self.backoff.backoff(failures, draw, retry_after or None)

    def within_age(self, wait: float, age: float) -> float | None:
        """`wait`, or None if a message that has been failing for `age` seconds is too old for another try."""
        return wait if age < self.retry_for else None
