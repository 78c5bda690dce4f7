"""Runs a request's `auth=` again for each attempt.

requests applies auth once, when it prepares a request. A retry would then repeat a nonce or a timestamp, and digest
auth would not answer its challenge again. So a prepared request keeps a `Signer`, which has the request as it was
before auth.
"""

import copy
from collections.abc import Callable
from typing import Any

from requests import PreparedRequest, Request
from requests.exceptions import UnrewindableBodyError
from requests.hooks import default_hooks

from seawall._headers import names
from seawall._http_client.bodies import Body

Auth = Callable[[PreparedRequest], PreparedRequest]


class Signer:
    def __init__(self, auth: Auth, unsigned: PreparedRequest) -> None:
        self.auth = auth
        self.unsigned = unsigned
        self._body = Body([unsigned.body])

    def sign(self, key: Any = None) -> PreparedRequest:
        """A signed copy of the request, in which the auth finds this idempotency key."""
        if not self._body.rewind():
            raise UnrewindableBodyError("auth has read the request's body, which cannot be read again")
        request = self.unsigned.copy()
        if key:
            request.headers[names.IDEMPOTENCY_KEY] = key
        # The auth's hooks go before the caller's, as in requests.
        request.hooks = default_hooks()
        request.prepare_auth(self.auth)
        request.prepare_hooks(self.unsigned.hooks)
        self._body.used = request.body is not self.unsigned.body
        return request


class RequestWithAuth(PreparedRequest):
    """What `prepare_request` returns for a request that has auth."""

    signer: Signer | None = None
    # The request as the auth left it, to tell what the caller has changed since. None if the auth has not run yet.
    as_signed: PreparedRequest | None = None

    def copy(self) -> PreparedRequest:
        return _with_auth(super().copy(), self.signer, self.as_signed)

    def __getstate__(self) -> dict[str, Any]:
        """An auth may be a function that cannot be pickled, so a signed request leaves it behind."""
        return vars(self) if self.as_signed is None else vars(super().copy())


def prepare(
    prepare_request: Callable[[Request], PreparedRequest],
    request: Request,
    auth: Auth,
    sign_later: Callable[[PreparedRequest], bool],
) -> PreparedRequest:
    """Prepare a request with `prepare_request`, and keep what is needed to sign it again."""
    request = copy.copy(request)
    request.auth = lambda unsigned: unsigned  # None would bring in the session's auth, or that of .netrc.
    signer = Signer(auth, prepare_request(request))
    if sign_later(signer.unsigned):
        return _with_auth(signer.unsigned, signer, None)
    signed = signer.sign()
    is_repeatable = signed.body is signer.unsigned.body or Body([signer.unsigned.body]).is_in_memory
    if not is_repeatable:  # The auth has read or wrapped a stream, so what it made is all that can be sent.
        return signed
    as_signed = signed.copy()
    as_signed.hooks = {event: list(hooks) for event, hooks in signed.hooks.items()}
    return _with_auth(signed, signer, as_signed)


class AttemptRequests:
    """Makes the request for each attempt of one `send`. Each is a copy, so the caller's own is left as it was."""

    def __init__(self, request: PreparedRequest) -> None:
        self._request = request
        self._signer: Signer | None = getattr(request, "signer", None)
        self._as_signed: PreparedRequest | None = getattr(request, "as_signed", None)
        self._first: PreparedRequest | None = None
        if self._signer is not None and self._as_signed is None:
            self._signer = Signer(self._signer.auth, PreparedRequest.copy(request))
        elif self._as_signed is not None and _all_but_headers(self._as_signed) != _all_but_headers(request):
            self._signer = None  # The caller has made a different request of it.
        # What identifies the write. A signature may hold the time or a nonce.
        self.unsigned = request if self._signer is None else self._signer.unsigned

    def next(self, generated_key: str | None) -> PreparedRequest:
        first = self._first
        request = self._make(generated_key)
        if first is None:
            self._first = request
        elif (key := first.headers.get(names.IDEMPOTENCY_KEY)) and request.headers.get(names.IDEMPOTENCY_KEY) != key:
            # The auth makes up a key each time, and a new key would be a second write. So repeat the first request.
            fresh_body, request = request.body, first.copy()
            if not Body([request.body]).is_in_memory:
                request.body = fresh_body
        return request

    def _make(self, generated_key: str | None) -> PreparedRequest:
        has_fresh_signature = self._first is None and self._as_signed is not None and generated_key is None
        if self._signer is None or has_fresh_signature:
            request = PreparedRequest.copy(self._request)
            if generated_key is not None:
                request.headers[names.IDEMPOTENCY_KEY] = generated_key
            return request
        request = self._signer.sign(generated_key or self._request.headers.get(names.IDEMPOTENCY_KEY))
        if self._as_signed is not None:
            _repeat_edits(self._as_signed.headers, self._request.headers, request.headers)
        return request


def _with_auth(request: PreparedRequest, signer: Signer | None, as_signed: PreparedRequest | None) -> RequestWithAuth:
    made = RequestWithAuth()
    vars(made).update(vars(request), signer=signer, as_signed=as_signed)
    return made


def _all_but_headers(request: PreparedRequest) -> tuple[object, ...]:
    return request.method, request.url, request.body, request.hooks


def _repeat_edits(before: Any, after: Any, headers: Any) -> None:
    """Change `headers` as the caller changed `before` into `after`."""
    for name in before:
        if name not in after:
            headers.pop(name, None)
    headers.update({name: value for name, value in after.items() if before.get(name) != value})
