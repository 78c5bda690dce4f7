"""Starlette and FastAPI. The middleware goes outside the application, so that its error handlers see what they did."""

from types import ModuleType
from typing import Any

from seawall._calls import trail
from seawall.asgi import App, Message, Middleware, Receive, Send
from seawall.auto import _patching, _process, _settings, _work
from seawall.auto._patching import Function

_PROTECTED = "_seawall_protected"


def patch(module: ModuleType) -> None:
    _patching.wrap(module.Starlette, "__call__", _protected)


def _protected(original: Function) -> Function:
    async def __call__(app: Any, scope: Message, receive: Receive, send: Send) -> None:
        # An application that is mounted in another is inside that one's middleware.
        if scope["type"] != "http" or _PROTECTED in scope:
            await original(app, scope, receive, send)
            return
        scope[_PROTECTED] = True
        protected = vars(app).get(_PROTECTED) or vars(app).setdefault(_PROTECTED, _protect(app, original))
        await protected(scope, receive, send)

    return __call__


def _protect(app: Any, call: Function) -> App:
    _process.begin_work()
    tracked = _Tracked(app, call)
    is_wrapped = trail.current.get() is not None
    is_added = any(Middleware in getattr(entry.cls, "__mro__", ()) for entry in app.user_middleware)
    return tracked if is_wrapped or is_added else Middleware(tracked, **_settings.current.middleware_options)


class _Tracked:
    def __init__(self, app: Any, call: Function) -> None:
        # The middleware finds the application through this name.
        self.app = app
        self._call = call

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        def send_with_status(message: Message) -> Any:
            if message["type"] == "http.response.start":
                status = work.respond(message["status"])
                if status != message["status"]:
                    message = {**message, "status": status}
            return send(message)

        with _work.request_type() as work:
            await self._call(self.app, scope, receive, send_with_status)
