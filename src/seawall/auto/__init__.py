"""Protects a service as it is, by patching the libraries that it uses. `seawall run` calls this from outside.

- `_hook` notices each library as it is imported, and reports what is covered.
- `_servers` puts the middleware around the web frameworks, and keeps a Celery task's calls from hanging.
- `_clients` hands each library's requests to `_calls`, which runs them under their host's `Dependency`.

The patches only translate. The dependencies and the middleware are the ordinary ones, and make the decisions.
"""

from collections.abc import Mapping

from seawall._server.routes import Route
from seawall._util.validation import Duration
from seawall.auto import _hook, _settings

__all__ = ["protect"]


def protect(
    *,
    timeout: Duration,
    routes: Mapping[str, Route] | None = None,
    observe_only: bool = False,
    metrics: str | None = None,
    redis: str | None = None,
) -> None:
    """Give each request `timeout` seconds, and each host that the service calls a dependency.

    Call it once, before the application is made. `metrics` is an address such as "127.0.0.1:9464" at which to serve
    Prometheus metrics, and `redis` is the URL of the fleet's overrides. Under `seawall run` it does nothing, so that
    the command's options hold.
    """
    settings = _settings.checked(timeout, routes, observe_only, metrics, redis)
    _hook.check_libraries(metrics, redis)
    if _hook.is_watching():
        return
    _settings.current = settings
    _hook.watch(settings.timeout, observe_only)
