"""What the ASGI middleware must know of a Starlette or FastAPI application behind it. It imports neither."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from seawall._calls import deadlines
from seawall._server.handler_scope import HandlerCancelScope

_MOST_LAYERS = 64


def own_root_path(app: object) -> str:
    """The `root_path` that FastAPI will put in the scope once a request reaches it, or "" if it has none."""
    return next((getattr(layer, "root_path", "") for layer in _layers(app) if hasattr(layer, "user_middleware")), "")


def note_root_path(scope: Any, root_path: str) -> None:
    """Put it in the scope ahead of FastAPI, if the request's path begins with it."""
    if scope["path"].startswith(root_path):
        scope["root_path"] = root_path


def free_streams_from_deadline(app: object) -> None:
    """Make the deadline end for a stream as soon as its handler has started the response.

    `@app.middleware("http")` runs the handler in a task of its own, and passes the response on through a queue. So a
    stream begins its first call before we see the response start. A hook on the router sees the start in time.
    """
    layers = list(_layers(app))
    kinds = [type(layer) for layer in layers]
    kinds += [entry.cls for layer in layers for entry in getattr(layer, "user_middleware", ())]
    if not any(base.__name__ == "BaseHTTPMiddleware" for kind in kinds for base in getattr(kind, "__mro__", ())):
        return
    for layer in layers:
        router = getattr(layer, "router", layer)
        if hasattr(router, "routes") and hasattr(router, "middleware_stack"):
            if not isinstance(router.middleware_stack, _LeaveDeadlineOnResponse):
                router.middleware_stack = _LeaveDeadlineOnResponse(router.middleware_stack)
            return


class _LeaveDeadlineOnResponse:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    def __call__(self, scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> Awaitable[None]:
        def send_and_leave(message: Any) -> Awaitable[None]:
            # Only this task leaves the deadline. The code after `call_next` is in another, and stays bound.
            if message["type"] == "http.response.start" and isinstance(
                request := deadlines.innermost(), HandlerCancelScope
            ):
                deadlines.current.set(request.outer)
            return send(message)

        return self.app(scope, receive, send_and_leave)


def _layers(app: object) -> Iterator[Any]:
    """The middlewares in turn, and what the last one wraps. By convention each keeps the next as `app`."""
    for _ in range(_MOST_LAYERS):
        if app is None:
            return
        yield app
        app = getattr(app, "app", None)
