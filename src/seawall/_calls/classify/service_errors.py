"""Reads the errors of SDKs and protocols by their own retry rules. `known_errors.py` says which classes each is for."""

import re
from collections.abc import Mapping
from typing import Any

from seawall._calls.classify.responses import judge_if_response, judge_response, lower_case, number
from seawall._calls.classify.verdicts import BROKEN, BUSY, CONFLICT, FAILURE, IGNORED, TIMED_OUT, Outcome, Verdict

_GRPC_CODES = {
    "UNAVAILABLE": BROKEN,
    "DEADLINE_EXCEEDED": TIMED_OUT,
    "RESOURCE_EXHAUSTED": BUSY,
    "INTERNAL": FAILURE,
    "UNKNOWN": FAILURE,
    "DATA_LOSS": FAILURE,
}
# gRPC gives these the codes of an overloaded or broken server, but the message or the caller's code is at fault.
_GRPC_MISUSE = re.compile(
    r"message larger than max|metadata size exceeds|Exception (?:serializing request|iterating requests)"
)

# From botocore's standard retry mode. The last three of the second group arrive inside streams.
_AWS_CODES = {
    **dict.fromkeys(
        (
            *("throttling", "throttlingexception", "throttledexception", "ec2throttledexception", "slowdown"),
            *("requestthrottled", "requestthrottledexception", "requestlimitexceeded", "toomanyrequestsexception"),
            *("provisionedthroughputexceededexception", "bandwidthlimitexceeded", "limitexceededexception"),
        ),
        BUSY,
    ),
    **dict.fromkeys(
        (
            *("requesttimeout", "requesttimeoutexception", "idpcommunicationerror"),
            *("internalserverexception", "serviceunavailableexception", "modelstreamerrorexception"),
        ),
        BROKEN,
    ),
    **dict.fromkeys(("priorrequestnotcomplete", "transactioninprogressexception"), CONFLICT),
}

# The `code` or `type` of an error from OpenAI or Anthropic. Inside a stream there is no status to go by.
_LLM_CODES = {
    **dict.fromkeys(("overloaded_error", "server_is_overloaded", "api_error", "server_error"), BROKEN),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), BUSY),
    "timeout_error": TIMED_OUT,
}
_EXHAUSTED_QUOTAS = ("insufficient_quota", "billing_hard_limit_reached")

# Google's older APIs throttle with a 403, and tell it from a lack of permission by these reasons.
_GOOGLE_THROTTLING = ("rateLimitExceeded", "userRateLimitExceeded")


def grpc(error: Any) -> Verdict | None:
    if not hasattr(error, "code"):
        return None
    if hasattr(error, "details") and _GRPC_MISUSE.search(str(error.details())):
        return IGNORED
    verdict = _GRPC_CODES.get(error.code().name, IGNORED)
    trailers = error.trailing_metadata() if hasattr(error, "trailing_metadata") else None
    for name, value in trailers or ():
        if name == "grpc-retry-pushback-ms":
            milliseconds = number(value)
            if milliseconds is None:
                return verdict._replace(retries_exhausted=True)
            return verdict._replace(retry_after=milliseconds / 1000)
    return verdict


def aws(error: Any) -> Verdict:
    metadata = error.response.get("ResponseMetadata", {})
    verdict = _retrying_500(judge_response(metadata.get("HTTPStatusCode", 400), metadata.get("HTTPHeaders", {})))
    if by_code := _AWS_CODES.get(str(error.response.get("Error", {}).get("Code")).lower()):
        verdict = verdict._replace(outcome=by_code.outcome, conflict=by_code.conflict)
    has_retried = metadata.get("RetryAttempts") or metadata.get("RetryQuotaReached")
    return verdict._replace(retries_exhausted=True) if has_retried else verdict


def llm(error: Any) -> Verdict | None:
    verdict = judge_if_response(getattr(error, "response", None))
    if verdict is not None and verdict.outcome is not Outcome.SUCCESS:
        return by_llm_rules(verdict, error.body)
    codes = _llm_codes(error.body)
    if any(code in _EXHAUSTED_QUOTAS for code in codes):
        return FAILURE
    return next((_LLM_CODES[code] for code in codes if code in _LLM_CODES), verdict)


def by_llm_rules(verdict: Verdict, body: object) -> Verdict:
    """Amend the verdict on a response of OpenAI or Anthropic. `body` is its decoded JSON, if any."""
    if any(code in _EXHAUSTED_QUOTAS for code in _llm_codes(body)):
        return verdict._replace(outcome=Outcome.FAILURE)
    return _retrying_409(_retrying_500(verdict))


def _llm_codes(body: object) -> list[str]:
    inner = body.get("error", body) if isinstance(body, Mapping) else None
    return [str(inner.get(name)) for name in ("code", "type")] if isinstance(inner, Mapping) else []


def stripe(error: Any) -> Verdict | None:
    if not isinstance(error.http_status, int):
        return None
    verdict = _retrying_409(_retrying_500(judge_response(error.http_status, lower_case(error.headers or {}))))
    if error.code == "lock_timeout":  # a 429 about one object, and not about our rate
        return verdict._replace(conflict=True)
    return verdict._replace(outcome=Outcome.BUSY) if type(error).__name__ == "RateLimitError" else verdict


def elasticsearch(error: Any) -> Verdict | None:
    return judge_if_response(error.meta)


def google(error: Any) -> Verdict | None:
    if not isinstance(error.code, int):
        return None
    verdict = _retrying_500(judge_if_response(error.response) or judge_response(int(error.code), {}))
    if any(isinstance(each, Mapping) and each.get("reason") in _GOOGLE_THROTTLING for each in error.errors):
        return verdict._replace(outcome=Outcome.BUSY)
    return verdict


def azure(error: Any) -> Verdict | None:
    verdict = judge_if_response(error.response)
    return verdict and _retrying_500(verdict)


def smtp(error: Any) -> Verdict:
    """A reply from 400 to 499 means "try again later", and 421 that the server is closing (RFC 5321, 4.2.1)."""
    codes = [code for code, _ in error.recipients.values()] if hasattr(error, "recipients") else [error.smtp_code]
    if 421 in codes or -1 in codes:  # smtplib's code for a reply that it could not read
        return BROKEN
    if not codes or not all(400 <= code <= 499 for code in codes):
        return IGNORED
    # One full mailbox, or one greylisted address, is no reason to slow down the mail to all the others.
    return CONFLICT if hasattr(error, "recipients") else BUSY


def _retrying_500(verdict: Verdict) -> Verdict:
    """In general a 500 is a bug that would happen again. These services document theirs as passing."""
    return verdict._replace(outcome=Outcome.TRANSIENT) if verdict.status == 500 else verdict


def _retrying_409(verdict: Verdict) -> Verdict:
    """These services answer 409 while another request holds a lock or the same idempotency key."""
    is_final = verdict.retries_exhausted or verdict.status != 409
    return verdict if is_final else verdict._replace(outcome=Outcome.BUSY, conflict=True)
