"""Reads the verdict off an HTTP response, whichever client it came from."""

import math
import time
from collections.abc import Mapping
from typing import Any

from seawall._calls.classify.verdicts import SUCCESS, Outcome, Verdict

_OUTCOMES = {
    **dict.fromkeys((408, 425, 429), Outcome.BUSY),
    **dict.fromkeys((502, 503, 504), Outcome.TRANSIENT),
    **dict.fromkeys((521, 522, 523, 524), Outcome.TRANSIENT),  # Cloudflare could not get an answer from the origin
    529: Outcome.TRANSIENT,  # "overloaded", from Anthropic's API
}
_TIMEOUTS = (504, 522, 524)
# The first is sent by OpenAI, Anthropic and Seawall. Either may say "true" or "false".
_ADVICE_HEADERS = ("x-should-retry", "stripe-should-retry")
_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_LONGEST_HEADER = 64
# The attribute in which an adapter that has changed a response's headers keeps those that were sent.
SERVERS_HEADERS = "_seawall_servers_headers"


def judge_response(status: int, headers: Mapping[str, Any]) -> Verdict:
    """`headers` must answer to lower-case names."""
    if status < 400:
        return SUCCESS
    advice = {str(headers.get(name, "")).strip().lower() for name in _ADVICE_HEADERS}
    outcome = _OUTCOMES.get(status, Outcome.FAILURE if status >= 500 else Outcome.IGNORED)
    if "true" in advice:
        outcome = Outcome.TRANSIENT if status >= 500 else Outcome.BUSY
    return Verdict(
        outcome,
        timed_out=status in _TIMEOUTS,
        retries_exhausted="false" in advice,
        retry_after=retry_after(headers),
        status=status,
        conflict=outcome is Outcome.BUSY and status != 429,
    )


def lower_case(headers: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).lower(): value for name, value in headers.items()}


def judge_if_response(candidate: object) -> Verdict | None:
    """The verdict on anything that has a status and headers, as the responses of all the clients do."""
    status = getattr(candidate, "status_code", None) or getattr(candidate, "status", None)
    # A mock would invent the attribute if it were asked with `getattr`.
    headers = getattr(candidate, "__dict__", {}).get(SERVERS_HEADERS, getattr(candidate, "headers", None)) or {}
    if not isinstance(status, int) or not 100 <= status <= 599 or not hasattr(headers, "get"):
        return None
    return judge_response(status, lower_case(headers) if type(headers) is dict else headers)


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """The wait that the server asked for, in seconds. None if the header is missing or malformed."""
    for name in _MILLISECOND_HEADERS:
        if (milliseconds := number(headers.get(name))) is not None:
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
