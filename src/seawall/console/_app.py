"""The WSGI application: it checks each request, finds its page or action, and turns failures into pages."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from a2wsgi import WSGIMiddleware
from sqlalchemy.exc import SQLAlchemyError
from werkzeug.exceptions import Forbidden, HTTPException, MethodNotAllowed, NotFound, ServiceUnavailable
from werkzeug.wrappers import Request, Response

from seawall._util.text import describe_error
from seawall.console import _access, _actions, _overview, _pages, _templates
from seawall.console._access import Authorize, TokenLogin
from seawall.console._context import ConsoleContext
from seawall.console._dependencies import Dependencies
from seawall.console._time_limit import TimeLimit
from seawall.durable import SchemaError, Store

_log = logging.getLogger("seawall.console")

_PAGES: dict[str, Callable[[ConsoleContext], Response]] = {
    "/": _overview.overview,
    "/subscription": _overview.subscription,
    "/messages": _pages.messages,
    "/message": _pages.message,
    "/dead-letters": _pages.dead_letters,
    "/dead-letters/group": _pages.dead_letter_group,
    "/dead-letters/confirm": _pages.confirm,
    "/sagas": _pages.sagas,
    "/saga": _pages.saga,
    "/workers": _pages.workers,
    "/dependencies": _pages.dependencies,
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_LARGEST_FORM = 512 * 1024


class Console:
    """A WSGI application, which may be mounted under any path. For an ASGI application, mount `.asgi`.

    `authorize(request)` gets a Werkzeug request, and returns the user's name, or None to refuse. `read_only` may also
    be a function of the request. `hosts` are the domain names under which the console is reached. `metrics` are the
    URLs of metrics pages, from which it shows the dependencies.
    """

    def __init__(
        self,
        store: Store,
        *,
        authorize: Authorize,
        read_only: bool | Callable[[Request], bool] = False,
        hosts: str | Sequence[str] = (),
        metrics: str | Sequence[str] = (),
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"the console needs a seawall.durable.Store, not a {type(store).__name__}")
        if not callable(authorize) or inspect.iscoroutinefunction(authorize):
            raise TypeError("authorize must be a plain function that returns the user's name, or None to refuse")
        self._store, self._authorize, self._read_only = store, authorize, read_only
        self._hosts = {host.lower() for host in _listed(hosts)}
        self._dependencies = Dependencies(_listed(metrics)) if metrics else None
        self._is_schema_checked = False
        self._time_limit = TimeLimit()

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        return self._respond(Request(environ))(environ, start_response)

    @cached_property
    def asgi(self) -> Any:
        """The same console as an ASGI application. Its requests run in threads of its own."""
        return WSGIMiddleware(self, workers=4)  # type: ignore[arg-type]

    def _respond(self, request: Request, *, in_this_thread: bool = False) -> Response:
        request.max_content_length = _LARGEST_FORM
        context = ConsoleContext(request, self._store, self._dependencies)
        try:
            response = self._dispatch(context, in_this_thread)
        except HTTPException as error:
            response = context.render_error(error)
        except SchemaError as error:
            response = context.render_error(ServiceUnavailable(f"The database is not ready: {error}"))
        except (SQLAlchemyError, TimeoutError) as error:
            _log.warning("console: the database failed: %s", describe_error(error))
            response = context.render_error(ServiceUnavailable(f"The database failed: {describe_error(error)}"))
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _dispatch(self, context: ConsoleContext, in_this_thread: bool) -> Response:
        request = context.request
        _access.check_host(request, self._hosts)
        if asset := _templates.asset(request.path):
            return asset
        if isinstance(self._authorize, TokenLogin) and (logged_in := self._authorize.log_in(request)):
            return logged_in
        context.user = _access.identify(request, self._authorize)
        context.can_act = not (self._read_only(request) if callable(self._read_only) else self._read_only)
        view = _view_for(context)

        def respond() -> Response:
            if not self._is_schema_checked:
                self._store.check()
                self._is_schema_checked = True
            return view(context)

        return respond() if in_this_thread else self._time_limit.run(respond, is_action=request.method == "POST")


def _view_for(context: ConsoleContext) -> Callable[[ConsoleContext], Response]:
    request = context.request
    path = request.path.rstrip("/") or "/"
    if page := _PAGES.get(path):
        if request.method not in ("GET", "HEAD"):
            raise MethodNotAllowed(["GET", "HEAD"])
        return page
    if action := _actions.ACTIONS.get(path):
        if request.method != "POST":
            raise MethodNotAllowed(["POST"])
        if not context.can_act:
            raise Forbidden("This console is read-only for you, so nothing was changed.")
        _access.check_same_origin(request)
        return partial(_actions.perform, action=action, pages=_PAGES)
    raise NotFound("The console has no such page.")


def _listed(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
