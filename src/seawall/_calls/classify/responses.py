"""Reads the verdict off an HTTP response, whichever client it came from."""

import math
import time
from collections.abc import Mapping
from typing import Any

from seawall._calls.classify.verdicts import SUCCESS, Outcome, Verdict

_OUTCOMES = {
    429: Outcome.BUSY,
    502: Outcome.TRANSIENT,
    503: Outcome.TRANSIENT,
    504: Outcome.TRANSIENT,
    529: Outcome.TRANSIENT,  # "overloaded", from Anthropic's API
}
_LONGEST_HEADER = 64
# The attribute in which an adapter that has changed a response's headers keeps those that were sent.
SERVERS_HEADERS = "_seawall_servers_headers"


def judge_response(status: int, headers: Mapping[str, Any]) -> Verdict:
    """`headers` must answer to lower-case names."""
    if status < 400:
        return SUCCESS
    should_retry = str(headers.get("x-should-retry", "")).strip().lower()
    if status == 409 and should_retry == "true":  # an earlier attempt with this idempotency key is still running
        return Verdict(Outcome.BUSY, retry_after=retry_after(headers), status=status)
    return Verdict(
        _OUTCOMES.get(status, Outcome.FAILURE if status >= 500 else Outcome.IGNORED),
        timed_out=status == 504,
        retries_exhausted=should_retry == "false",
        retry_after=retry_after(headers),
        status=status,
    )


def judge_if_response(candidate: object) -> Verdict | None:
    """The verdict on anything that has a status and headers, as the responses of all the clients do."""
    status = getattr(candidate, "status_code", None) or getattr(candidate, "status", None)
    # Not `getattr`, to which a mock would answer.
    headers = getattr(candidate, "__dict__", {}).get(SERVERS_HEADERS, getattr(candidate, "headers", None)) or {}
    if not isinstance(status, int) or not 100 <= status <= 599 or not hasattr(headers, "get"):
        return None
    if type(headers) is dict:
        headers = {str(name).lower(): value for name, value in headers.items()}
    return judge_response(status, headers)


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """The seconds that the server asked for, or None if it did not, or not legibly."""
    if (milliseconds := number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    text = headers.get("retry-after")
    if (seconds := number(text)) is not None:
        return seconds
    if (then := _timestamp(text)) is None:
        return None
    # The server's own Date, where it sent one, makes the answer independent of our system clock.
    return max(0.0, then - (_timestamp(headers.get("date")) or time.time()))


def number(text: object) -> float | None:
    """A header's value as a number that is not negative, or None."""
    try:
        value = float(str(text))
    except ValueError:
        return None
    return value if not math.isnan(value) and value >= 0 else None


def _timestamp(text: object) -> float | None:
    if not isinstance(text, str) or len(text) > _LONGEST_HEADER:
        return None
    # Imported late: they would add half again to the time of `import seawall`.
    from datetime import UTC
    from email.utils import parsedate_to_datetime

    try:
        moment = parsedate_to_datetime(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
