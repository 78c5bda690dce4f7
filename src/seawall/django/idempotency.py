"""Idempotency keys for views. It only translates; `durable/_idempotency` decides.

A decorator, and no middleware, so that authentication, CSRF and permissions are checked before each replay too.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, iscoroutinefunction, sync_to_async
from django.core import exceptions
from django.core.handlers.exception import response_for_exception
from django.db import connections, transaction
from django.http import Http404, HttpRequest
from django.http.multipartparser import MultiPartParserError

import seawall.django._requires_durable  # noqa: F401
from seawall._headers.names import IDEMPOTENCY_KEY
from seawall._server.problems import Answer
from seawall.django import _conf, _enclosing, _private_names
from seawall.django._contents import content_of
from seawall.django._coroutines import run_here
from seawall.django._stores import get_store
from seawall.django._transactions import beginning_as
from seawall.django._translation import api_view_of, request_of, response_of
from seawall.django._view_keys import ViewKeys
from seawall.durable._idempotency.claim import Undo, current
from seawall.durable._idempotency.lease import STORE_WAIT, Lease
from seawall.durable._idempotency.responses import Ending, effect
from seawall.durable._idempotency.table import Cursor

__all__ = ["complete", "current", "idempotent", "undo"]

View = TypeVar("View", bound=Callable[..., Any])

# Raising one of these is how a view answers with a 4xx.
_CLIENT_ERRORS = (
    *(Http404, MultiPartParserError),
    *(exceptions.PermissionDenied, exceptions.BadRequest, exceptions.SuspiciousOperation),
)


def idempotent(
    *, scope: Callable[[HttpRequest], object], atomic: bool = False, **options: Any
) -> Callable[[View], View]:
    """Run the view once for each `Idempotency-Key` of each `scope(request)`, and give repeats its first response.

    With `atomic`, the view runs in `transaction.atomic()`, and the key commits with its writes. The other options are
    those of the middlewares of `seawall.idempotency`.
    """
    if not isinstance(atomic, bool) or not isinstance(options.get("required", True), bool):
        raise TypeError("on a view, atomic and required are True or False")
    guard = _KeyedView(ViewKeys(get_store(), scope=scope, atomic=atomic, **options), scope)  # type: ignore[arg-type]

    def decorate(view: Any) -> Any:
        opted_out = _private_names.non_atomic_aliases(view)

        def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            plain = functools.partial(run_here, view) if iscoroutinefunction(view) else view
            return guard.serve(request, lambda: plain(request, *args, **kwargs), _atomic_aliases(atomic, opted_out))

        async def async_guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
            if not guard.applies_to(request) and not atomic:
                return await view(request, *args, **kwargs)
            serving = asyncio.ensure_future(sync_to_async(guarded)(request, *args, **kwargs))
            try:
                return await asyncio.shield(serving)
            except asyncio.CancelledError:
                await asyncio.wait([serving])  # the client has left, and its retry will want this response
                raise

        decorated: Any = functools.wraps(view)(async_guarded if iscoroutinefunction(view) else guarded)
        # The response must be stored after the commit, so the transactions of ATOMIC_REQUESTS begin further in.
        _private_names.set_non_atomic_aliases(decorated, set(connections))
        return decorated

    return decorate


def complete(json: object, **response: Any) -> None:
    """`Claim.complete` in the enclosing `transaction.atomic()`, for a view that is not `atomic=True`."""
    with _enclosing_tx() as tx:
        current().complete(tx, json, **response)


def undo(key: str) -> Undo:
    """`Claim.undo` in the enclosing `transaction.atomic()`."""
    with _enclosing_tx() as tx:
        return current().undo(tx, key)


class _KeyedView:
    def __init__(self, keys: ViewKeys, scope: Callable[[HttpRequest], object]) -> None:
        self._keys, self._scope = keys, scope

    def applies_to(self, request: HttpRequest) -> bool:
        return self._keys.applies_to(request.method or "", "/", has_key=IDEMPOTENCY_KEY in request.headers)

    def serve(self, request: HttpRequest, view: Callable[[], Any], aliases: Sequence[str]) -> Any:
        if not self.applies_to(request):
            with _transactions(aliases, writing=False):
                return view()
        if isinstance(lease := self._begin(request), Answer):
            return response_of(lease)
        if (loop := _loop_of_coroutines()) is not None and not self._keys.writes_in_place:
            lease.watch_tasks(loop)
        with lease:
            try:
                try:
                    with _transactions(aliases, writing=True):
                        response = _rendered(request, view())
                        if lease.atomic:
                            self._complete(lease, response, aliases)
                except Exception as error:
                    response = _rendered(request, _response_to(request, error))
                sent = dict(lease.headers_to_send(response.status_code, response.items()))
                for name in [name for name, _ in response.items() if name not in sent]:
                    del response[name]
                ending = self._ending(response)
            except BaseException as error:
                _end(lease, lease.ending_for(error))
                if not lease.is_refusal(error):
                    raise
            else:
                _end(lease, ending)
        return response if lease.refusal is None else response_of(lease.refusal)

    def _begin(self, request: HttpRequest) -> Lease | Answer:
        if _enclosing.is_open() and not _enclosing.is_a_test_case_alone():
            raise exceptions.ImproperlyConfigured(
                "@idempotent is inside a transaction, which could roll back after the response was stored. Put it "
                "outside @atomic. Under ATOMIC_REQUESTS, a class needs it on `dispatch`, or else "
                "transaction.non_atomic_requests there"
            )
        keys, seen = self._keys, request_of(request)
        if isinstance(lease := keys.screen(seen, self._scope(request)), Answer):
            return lease
        if (body := content_of(request)) is None:
            return keys.refuse("request_incomplete")
        if len(body) > keys.max_request_bytes:
            return keys.refuse("request_too_large")
        return keys.begin(lease, seen, request.META.get("QUERY_STRING", ""), body) or lease

    def _complete(self, lease: Lease, response: Any, aliases: Sequence[str]) -> None:
        ending = self._ending(response)
        if ending.is_failure:
            for alias in aliases:
                transaction.set_rollback(True, alias)  # the key will be freed, so nothing may remain
        elif ending.status < 400 or not transaction.get_rollback(_conf.store_alias()):
            with _enclosing_tx() as tx:
                lease.commit(tx, ending, effect(ending))

    def _ending(self, response: Any) -> Ending:
        cookies = [("set-cookie", cookie.OutputString()) for cookie in response.cookies.values()]
        kept = not response.streaming and len(response.content) <= self._keys.settings.max_response_bytes
        body = (b"" if response.status_code in (204, 304) else response.content) if kept else None
        return Ending(response.status_code, [*response.items(), *cookies], body)


def _loop_of_coroutines() -> asyncio.AbstractEventLoop | None:
    """The event loop that has called this thread, if one has. `async_to_sync` runs its coroutines there."""
    return getattr(SyncToAsync.threadlocal, "main_event_loop", None)


@contextmanager
def _enclosing_tx() -> Iterator[Cursor]:
    with _enclosing.cursor() as cursor:
        yield Cursor(cursor, cursor.db.vendor)


def _atomic_aliases(atomic: bool, opted_out: set[str]) -> list[str]:
    """Where the view runs in a transaction. The store's is first, so that the key commits last."""
    ours = _conf.store_alias()
    found = {alias for alias, given in connections.settings.items() if given["ATOMIC_REQUESTS"]} - opted_out
    return sorted(found | {ours} if atomic else found, key=lambda alias: (alias != ours, alias))


@contextmanager
def _transactions(aliases: Sequence[str], *, writing: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for alias in aliases:
            # Other requests lease their keys meanwhile, after which SQLite would not let a reader start to write.
            with beginning_as(connections[alias], "IMMEDIATE") if writing else nullcontext():
                stack.enter_context(transaction.atomic(alias))
        yield


def _response_to(request: HttpRequest, error: Exception) -> Any:
    if (api_view := api_view_of(request)) is not None:
        return api_view.handle_exception(error)
    if not isinstance(error, _CLIENT_ERRORS):
        raise error
    return response_for_exception(request, error)


def _rendered(request: HttpRequest, response: Any) -> Any:
    if (api_view := api_view_of(request)) is not None:
        response = api_view.finalize_response(request, response)
    return response.render() if callable(getattr(response, "render", None)) else response


def _end(lease: Lease, ending: Ending) -> None:
    if (storing := lease.end(ending)) is not None:
        storing.block(STORE_WAIT)
