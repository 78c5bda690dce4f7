"""What is said in the handler's place: a refusal, or the stored response."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from seawall._server.problems import DO_NOT_RETRY, Answer, Header, retry_after
from seawall.durable._idempotency.identity import MAX_KEY_LENGTH
from seawall.durable._idempotency.table import Record

REPLAYED: Header = ("idempotent-replayed", "true")

_PROBLEMS = {
    "key_missing": (400, "This operation needs an Idempotency-Key header."),
    "key_invalid": (400, f"Send one Idempotency-Key of 1 to {MAX_KEY_LENGTH} printable ASCII characters."),
    "caller_unknown": (400, "An Idempotency-Key belongs to a caller, and this request does not identify one."),
    "request_incomplete": (400, "The request's body did not arrive whole. It was not processed."),
    "key_in_use": (409, "A request with this key is still being processed. Try again."),
    "key_undone": (410, "The operation with this key has been cancelled."),
    "request_too_large": (413, "The body is too large for a request with an Idempotency-Key."),
    "key_reused": (422, "This Idempotency-Key was used for a different request."),
    "outcome_unknown": (500, "The request with this key failed and may have had its effect. It will not run again."),
    "response_not_kept": (500, "The request with this key was processed, but its response could not be kept."),
    "keys_unavailable": (503, "The Idempotency-Key could not be checked. The request was not processed."),
}
# These describe one connection or one moment.
_NOT_STORED = frozenset(
    {"connection", "keep-alive", "proxy-connection", "trailer", "transfer-encoding", "upgrade", "date"}
    | {"ratelimit", "ratelimit-policy", "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"}
)


def problem(reason: str, docs_url: str | None = None, *, extra: Iterable[Header] = (), **members: object) -> Answer:
    status, detail = _PROBLEMS[reason]
    fields = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, "reason": reason, **members}
    headers = [("content-type", "application/problem+json"), ("cache-control", "no-store"), *extra]
    if docs_url is not None:
        fields["type"] = docs_url
        headers.append(("link", f'<{docs_url}>; rel="describedby"'))
    if status in (409, 503):
        headers.append(retry_after(1))
    if status == 409:
        headers.append((DO_NOT_RETRY[0], "true"))  # sets it apart from a conflict of the application's own
    body = json.dumps(fields).encode()
    return Answer(status, [*headers, ("content-length", str(len(body)))], body)


def columns(status: int, headers: Iterable[Header], body: bytes | None, *, cookies: bool) -> dict[str, Any]:
    lowered = [(name.lower(), value) for name, value in headers]
    kept = [each for each in lowered if each[0] not in _NOT_STORED and (cookies or each[0] != "set-cookie")]
    return {"status": status, "headers": json.dumps(kept), "body": None if body is None else b64encode(body).decode()}


def stored(record: Record) -> Answer | None:
    if record.status is None or record.body is None:
        return None
    return Answer(record.status, _headers(record), b64decode(record.body))


def replay(record: Record, docs_url: str | None) -> Answer:
    # Without its body, the first status would pass for a whole response. A 4xx would say that nothing happened.
    status, headers, body = stored(record) or problem(
        "response_not_kept",
        docs_url,
        extra=[each for each in _headers(record) if each[0] == "location"],
        original_status=record.status,
    )
    if status >= 500 or status == 429:  # another try would only get this again
        headers = [each for each in headers if each[0] not in ("retry-after", "retry-after-ms", DO_NOT_RETRY[0])]
        headers.append(DO_NOT_RETRY)
    return Answer(status, [*headers, REPLAYED], body)


def _headers(record: Record) -> list[Header]:
    return [(name, value) for name, value in json.loads(record.headers or "[]")]
