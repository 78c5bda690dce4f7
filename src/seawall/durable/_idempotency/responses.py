"""Responses: which ones free a key, how the others are stored and replayed, and the refusals.

A response may hold session cookies or tokens, so its headers and body are stored encrypted (`encryption.py`).
"""

import json
from base64 import b64decode
from collections.abc import Iterable
from enum import Enum, auto
from http import HTTPStatus
from typing import Any, NamedTuple

from seawall._server.problems import DO_NOT_RETRY, Answer, Header, retry_after
from seawall._util import events
from seawall.durable._idempotency.encryption import decrypt, encrypt, is_encrypted
from seawall.durable._idempotency.events import KeyAnswered
from seawall.durable._idempotency.identity import MAX_KEY_LENGTH
from seawall.durable._idempotency.table import APPLIED, NONE, UNKNOWN, KeyRecord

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
# Each says that the request was not carried out and should be sent again: elsewhere, with credentials, or later.
_TRY_AGAIN = frozenset({307, 308, 401, 407, 408, 421, 425, 429, 503})
_RETRY_AFTER = ("retry-after", "retry-after-ms")


class Ending(NamedTuple):
    """How the handler ended. `body` is None if it was too large, or broke off."""

    status: int
    headers: list[Header]
    body: bytes | None

    @property
    def only_says_try_again(self) -> bool:
        """Whether the response refuses the request and invites a repeat.

        `X-Should-Retry: false` is added when a call that the handler made has failed, so that handler had begun.
        """
        lowered = [(name.lower(), value.strip().lower()) for name, value in self.headers]
        if self.status in _TRY_AGAIN:
            return not (DO_NOT_RETRY in lowered and self.status in (429, 503))
        names_a_wait = any(name in _RETRY_AFTER for name, _ in lowered)
        return 400 <= self.status < 500 and names_a_wait and DO_NOT_RETRY not in lowered

    @property
    def is_failure(self) -> bool:
        return self.status >= 500 or self.status in _TRY_AGAIN or self.only_says_try_again


class KeyDecision(Enum):
    STORE = auto()
    KEEP_COMMITTED = auto()
    FREE = auto()


def decision_for(ending: Ending, *, committed: bool, rolled_back: bool, atomic: bool, has_written: bool) -> KeyDecision:
    """`committed` and `rolled_back` are about a transaction in which the handler completed the key.

    `has_written` is true if Seawall saw the handler write. A repeat would write again, whatever the response says.
    """
    if committed:
        return KeyDecision.KEEP_COMMITTED if ending.is_failure or ending.body is None else KeyDecision.STORE
    if ending.only_says_try_again and not has_written:
        return KeyDecision.FREE
    if atomic and (ending.is_failure or (rolled_back and ending.status < 400)):
        return KeyDecision.FREE
    return KeyDecision.STORE


def effect(ending: Ending, *, in_doubt: bool = False) -> str:
    """`in_doubt`: a part of the effect may stand without the rest, as when the completing transaction rolled back."""
    if in_doubt or ending.is_failure:
        return UNKNOWN
    return APPLIED if ending.status < 400 else NONE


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


def refuse(reason: str, docs_url: str | None) -> Answer:
    """`problem`, reported to the event stream."""
    answer = problem(reason, docs_url)
    events.emit(KeyAnswered(reason, answer.status))
    return answer


def without_retry_after(headers: Iterable[Header]) -> list[Header]:
    return [header for header in headers if header[0].lower() not in _RETRY_AFTER]


def columns(ending: Ending, secret: bytes, *, cookies: bool) -> dict[str, Any]:
    lowered = [(name.lower(), value) for name, value in ending.headers]
    kept = [each for each in lowered if each[0] not in _NOT_STORED and (cookies or each[0] != "set-cookie")]
    body = None if ending.body is None else encrypt(ending.body, secret)
    return {"status": ending.status, "headers": encrypt(json.dumps(kept).encode(), secret), "body": body}


def stored(record: KeyRecord, secret: bytes) -> Answer | None:
    if record.status is None or record.body is None:
        return None
    body = decrypt(record.body, secret) if is_encrypted(record.body) else b64decode(record.body)
    return Answer(record.status, _headers(record, secret), body)


def replay(record: KeyRecord, secret: bytes, docs_url: str | None) -> Answer:
    if record.status is None:  # the process died before the handler answered
        answer = problem("outcome_unknown", docs_url)
    elif (whole := stored(record, secret)) is not None:
        answer = whole
    else:  # without its body, the first status would look like a whole response
        location = [each for each in _headers(record, secret) if each[0] == "location"]
        answer = problem("response_not_kept", docs_url, extra=location, original_status=record.status)
    # Another try would only get the same failure again.
    headers = without_retry_after(answer.headers) if answer.status >= 400 else answer.headers
    if answer.status >= 500 or answer.status == 429:
        headers = [*(each for each in headers if each[0] != DO_NOT_RETRY[0]), DO_NOT_RETRY]
    return answer._replace(headers=[*headers, REPLAYED])


def _headers(record: KeyRecord, secret: bytes) -> list[Header]:
    text = record.headers or "[]"
    pairs = json.loads(decrypt(text, secret) if is_encrypted(text) else text)
    return [(name, value) for name, value in pairs]
