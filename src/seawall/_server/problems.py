"""The answers that Seawall gives in a handler's place, as problem+json (RFC 9457).

They name a reason and never an exception's text, which may hold hosts, queries or secrets.
"""

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from seawall._calls.rate_limiter.decision import Decision
from seawall._calls.trail import Trail
from seawall._headers.names import DEGRADED, SHOULD_RETRY
from seawall._server.clients import is_insider
from seawall._server.context import RequestContext
from seawall._server.entry import RequestRefusal
from seawall._server.failures import Failure
from seawall._server.health.probes import ProbeReport
from seawall._server.rate_headers import rate_headers
from seawall._server.request import Request

Header = tuple[str, str]

LONGEST_RETRY_AFTER = 86400
# A dependency's wait is about its own trouble, or about one quota. Our callers should come back sooner and see.
_LONGEST_RETRY_AFTER_A_FAILURE = 60
DO_NOT_RETRY: Header = (SHOULD_RETRY.lower(), "false")
_NO_STORE: Header = ("cache-control", "no-store")
# Each of these would let some cache keep a degraded response in spite of `no-store`, or revalidate it as fresh.
# So would any that ends in "cache-control": each CDN has one of its own.
_CACHING_HEADERS = frozenset(
    {"surrogate-control", "edge-control", "x-accel-expires", "expires", "etag", "last-modified"}
)
_DETAILS = {
    "overloaded": "The service is over its capacity. The request was not processed.",
    "isolated": "Requests like this one are timing out, so only a few are let in. This one was not processed.",
    "expired": "The request's time ran out before it could start. It was not processed.",
    "client_rate_limited": "The rate limit is used up. The request was not processed.",
    "timeout": "The request ran out of time.",
    "dependency_timeout": "A service that this one depends on did not answer in time.",
    "dependency_failed": "A service that this one depends on failed.",
}
_OTHER_DETAIL = "A service that this one depends on is unavailable."


class Answer(NamedTuple):
    """A whole response. Header names are in lower case."""

    status: int
    headers: list[Header]
    body: bytes


def problem(status: int, reason: str, headers: Iterable[Header] = ()) -> Answer:
    body = _body(status, reason)
    own = [("content-type", "application/problem+json"), ("content-length", str(len(body))), _NO_STORE]
    return Answer(status, [*own, *((name.lower(), value) for name, value in headers)], body)


@lru_cache(maxsize=64)
def _body(status: int, reason: str) -> bytes:
    detail = _DETAILS.get(reason, _OTHER_DETAIL)
    fields = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, "reason": reason}
    return json.dumps(fields).encode()


def retry_after(seconds: float) -> Header:
    return "retry-after", str(max(1, math.ceil(min(seconds, LONGEST_RETRY_AFTER))))


def refusal_answer(refusal: RequestRefusal, request_context: RequestContext) -> Answer:
    """The answer never says "do not retry": the handler has not run, and another replica may have room."""
    if refusal.status == 429 and request_context.decision is not None:
        return problem(429, refusal.reason, rate_headers(request_context.decision))
    return problem(refusal.status, refusal.reason, [retry_after(refusal.retry_after)])


def failure_answer(failure: Failure) -> Answer:
    headers = [DO_NOT_RETRY] if failure.retries_exhausted else []
    if failure.retry_after is not None:
        headers.append(retry_after(min(failure.retry_after, _LONGEST_RETRY_AFTER_A_FAILURE)))
    return problem(failure.status, failure.reason, headers)


def probe_answer(report: ProbeReport, request: Request) -> Answer:
    """Only an insider is told of checks and dependencies. Anyone else learns no more than the status code says."""
    if not is_insider(request):
        report = ProbeReport(report.status, {"status": "ok" if report.status == 200 else "failed"})
    body = report.body
    headers = [(name.lower(), value) for name, value in report.headers]
    return Answer(report.status, [*headers, ("content-length", str(len(body)))], body)


def with_call_headers(status: int, headers: Iterable[Header], trail: Trail, decision: Decision | None) -> list[Header]:
    """A handler's headers, with what its caller must know of the calls that it made and of the quota that is left."""
    headers = list(headers)
    own = {name.lower() for name, _ in headers}
    if trail.retries_exhausted and (status >= 500 or status == 429) and DO_NOT_RETRY[0] not in own:
        headers.append(DO_NOT_RETRY)
    if trail.degraded:
        headers = [(name, value) for name, value in headers if not _allows_caching(name.lower())]
        headers += (DEGRADED.lower(), degraded_names(trail)), _NO_STORE
    if "ratelimit" not in own:
        headers += quota_headers(decision)
    return headers


def degraded_names(trail: Trail) -> str:
    return ", ".join(quote(name, safe="/:@") for name in sorted(trail.degraded))


def _allows_caching(name: str) -> bool:
    return name in _CACHING_HEADERS or name.endswith("cache-control")


def quota_headers(decision: Decision | None) -> list[Header]:
    return [] if decision is None else [(name.lower(), value) for name, value in rate_headers(decision)]
