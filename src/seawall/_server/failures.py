"""Which uncaught errors are a dependency's fault and not a bug, and what the caller should hear of them."""

from typing import NamedTuple

from seawall._calls.classify.causes import causes
from seawall._calls.classify.known_errors import judge_if_known
from seawall._calls.classify.retry_info import are_retries_exhausted
from seawall._calls.errors import DeadlineExceeded, Rejected, SeawallError

_NO_RETRY_AFTER = "_seawall_no_retry_after"


class Failure(NamedTuple):
    """`status` is HTTP's.

    `retries_exhausted` means that the caller must not retry, since a layer nearer the fault has.
    """

    status: int
    reason: str
    retries_exhausted: bool = True
    retry_after: float | None = None


def drop_retry_after(error: BaseException) -> None:
    """Leave `Retry-After` out of the answer to this error, because a repeat of the request would only replay it."""
    vars(error)[_NO_RETRY_AFTER] = True


def failure_of(error: BaseException) -> Failure | None:
    """The answer for a dependency's failure, or None for any other error, which the framework must report."""
    failure = _failure_of(error)
    return failure._replace(retry_after=None) if failure and _NO_RETRY_AFTER in vars(error) else failure


def _failure_of(error: BaseException) -> Failure | None:
    if isinstance(error, ExceptionGroup):
        # One bug in the group is enough to let it pass.
        members = [failure_of(member) for member in error.exceptions]
        return members[0] if all(members) else None
    if not isinstance(error, Exception) or not (isinstance(error, SeawallError) or are_retries_exhausted(error)):
        return None
    for link in causes(error):
        if isinstance(link, Rejected):
            return Failure(503, link.reason, retry_after=link.retry_after)
        if isinstance(link, DeadlineExceeded):
            return Failure(504, "timeout")
        if verdict := judge_if_known(link):
            if verdict.timed_out:
                return Failure(504, "dependency_timeout")
            if verdict.unsent or verdict.status in (429, 503):
                return Failure(503, "dependency_unavailable", retry_after=verdict.retry_after)
    return Failure(502, "dependency_failed")
