"""What the end of an attempt means, for the retry loop, the breaker and the fallback."""

from enum import StrEnum
from typing import NamedTuple


class Outcome(StrEnum):
    """What a `classify=` function returns."""

    SUCCESS = "success"
    TRANSIENT = "transient"  # counts against the breaker, is retried, may fall back
    FAILURE = "failure"  # counts against the breaker, may fall back
    BUSY = "busy"  # a working dependency said "later": is retried, may fall back
    REJECTED = "rejected"  # refused on our side: may fall back
    IGNORED = "ignored"  # a bug or a bad request, which says nothing about the dependency


FAILED = frozenset({Outcome.TRANSIENT, Outcome.FAILURE})
RETRYABLE = frozenset({Outcome.TRANSIENT, Outcome.BUSY})
UNAVAILABLE = FAILED | RETRYABLE | {Outcome.REJECTED}


class Verdict(NamedTuple):
    outcome: Outcome
    timed_out: bool = False
    unsent: bool = False  # there is proof that nothing reached the dependency
    retries_exhausted: bool = False  # the dependency asked not to be retried, or its library has retried already
    retry_after: float | None = None
    status: int | None = None
    conflict: bool = False  # it is BUSY for a reason of its own, such as a lost race, and not because of a quota


# The attribute in which a call leaves its `RetryInfo` on the error or the response that it ends with.
RETRY_INFO = "_seawall_retry_info"

SUCCESS = Verdict(Outcome.SUCCESS)
IGNORED = Verdict(Outcome.IGNORED)
FAILURE = Verdict(Outcome.FAILURE)
BUSY = Verdict(Outcome.BUSY)
CONFLICT = Verdict(Outcome.BUSY, conflict=True)
BROKEN = Verdict(Outcome.TRANSIENT)
TIMED_OUT = Verdict(Outcome.TRANSIENT, timed_out=True)
UNREACHABLE = Verdict(Outcome.TRANSIENT, unsent=True)
CONNECT_TIMED_OUT = Verdict(Outcome.TRANSIENT, timed_out=True, unsent=True)
REJECTED = Verdict(Outcome.REJECTED, unsent=True)
