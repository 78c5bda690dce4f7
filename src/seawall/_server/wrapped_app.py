"""What the ASGI middleware must know of a Starlette or FastAPI application behind it. It imports neither."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from seawall._calls import deadlines
from seawall._server.request_deadline import RequestDeadline

_MOST_LAYERS = 64
_DEEPEST_MOUNT = 8


def own_root_path(app: object) -> str:
    """The `root_path` that FastAPI will put in the scope once a request reaches it, or "" if it has none."""
    return next((getattr(layer, "root_path", "") for layer in _layers(app) if hasattr(layer, "user_middleware")), "")


def note_root_path(scope: Any, root_path: str) -> None:
    """Put it in the scope ahead of FastAPI, if the request's path begins with it."""
    if scope["path"].startswith(root_path):
        scope["root_path"] = root_path


def free_streams_from_deadline(app: object, depth: int = 0) -> None:
    """Make the deadline end for a stream as soon as its handler has started the response.

    `@app.middleware("http")` runs the handler in a task of its own, and passes the response on through a queue. So a
    stream begins its first call before we see the response start. A hook on the router sees the start in time. A
    mounted application may have such a middleware of its own, so its router is treated likewise.
    """
    layers = list(_layers(app))
    kinds = [type(layer) for layer in layers]
    kinds += [entry.cls for layer in layers for entry in getattr(layer, "user_middleware", ())]
    starts_tasks = any(base.__name__ == "BaseHTTPMiddleware" for kind in kinds for base in getattr(kind, "__mro__", ()))
    routers = (getattr(layer, "router", layer) for layer in layers)
    router = next((each for each in routers if hasattr(each, "routes") and hasattr(each, "middleware_stack")), None)
    if router is None:
        return
    if starts_tasks and not isinstance(router.middleware_stack, _LeaveDeadlineOnResponse):
        router.middleware_stack = _LeaveDeadlineOnResponse(router.middleware_stack)
    if depth < _DEEPEST_MOUNT:
        # Of the routes, only a `Mount` or a `Host` has routes of its own.
        for mount in (route for route in router.routes if hasattr(route, "routes")):
            free_streams_from_deadline(getattr(mount, "app", None), depth + 1)


class _LeaveDeadlineOnResponse:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    def __call__(self, scope: Any, receive: Any, send: Callable[[Any], Awaitable[None]]) -> Awaitable[None]:
        def send_and_leave(message: Any) -> Awaitable[None]:
            # Only this task leaves the deadline. The code after `call_next` is in another, and stays bound.
            is_start = message["type"] == "http.response.start"
            if is_start and isinstance(request := deadlines.innermost(), RequestDeadline):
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
