"""Flask. The middleware goes outside the application and whatever it has put around `wsgi_app`."""

from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from types import ModuleType
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall._calls import trail
from seawall.auto import _patching, _process, _settings, _work
from seawall.auto._patching import Function
from seawall.wsgi import Middleware

_PROTECTED = "_seawall_protected"
_MOST_LAYERS = 64


def patch(module: ModuleType) -> None:
    _patching.wrap(module.Flask, "__call__", _protected)


def _protected(original: Function) -> Function:
    def __call__(app: Any, environ: WSGIEnvironment, start_response: StartResponse) -> Any:
        # An application that is mounted in another is inside that one's middleware.
        if _work.under_way() is not None or _is_websocket(environ):
            return original(app, environ, start_response)
        protected = vars(app).get(_PROTECTED) or vars(app).setdefault(_PROTECTED, _protect(app, original))
        return protected(environ, start_response)

    return __call__


def _is_websocket(environ: WSGIEnvironment) -> bool:
    """Its handler lives as long as the connection. Werkzeug gives such a request to no route but a WebSocket's."""
    if environ.get("HTTP_UPGRADE", "").lower() != "websocket":
        return False
    return "upgrade" in (word.strip() for word in environ.get("HTTP_CONNECTION", "").lower().split(","))


def _protect(app: Any, call: Function) -> WSGIApplication:
    _process.begin_work()
    tracked = partial(_tracked, partial(call, app))
    is_wrapped = trail.current.get() is not None
    return (
        tracked if is_wrapped or _has_middleware(app) else Middleware(tracked, **_settings.current.middleware_options)
    )


def _has_middleware(app: Any) -> bool:
    """By convention, each WSGI middleware keeps the next as `app`."""
    layer = app.wsgi_app
    for _ in range(_MOST_LAYERS):
        if isinstance(layer, Middleware):
            return True
        layer = getattr(layer, "app", None)
    return False


def _tracked(app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    def start_with_status(status: str, *rest: Any, **keywords: Any) -> Any:
        code = work.respond(given := int(status[:3]))
        return start_response(status if code == given else f"{code} {HTTPStatus(code).phrase}", *rest, **keywords)

    with _work.request_type() as work:
        return app(environ, start_with_status)
