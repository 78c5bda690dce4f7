"""Django, under WSGI or ASGI. This does what the settings in the Django guide would, when a handler is made."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.signals import request_started
from django.db.backends.signals import connection_created
from django.utils.decorators import sync_and_async_middleware
from django.utils.module_loading import import_string

from seawall.auto import _patching, _process, _settings, _work
from seawall.auto._patching import Function


def patch(module: ModuleType) -> None:
    _patching.wrap(module.BaseHandler, "load_middleware", _with_middleware)


def _with_middleware(original: Function) -> Function:
    def load_middleware(handler: Any, *arguments: Any, **keywords: Any) -> None:
        # Imported late, because importing it imports Django's handlers, which is what sets this patch off.
        from seawall.django import Middleware, _conf, _orm

        theirs = settings.MIDDLEWARE
        ours = [f"{__name__}.track_work"]
        if not any(Middleware in getattr(import_string(path), "__mro__", ()) for path in theirs):
            ours.insert(0, "seawall.django.Middleware")
            options = {name.upper(): value for name, value in _settings.current.middleware_options.items()}
            settings.SEAWALL = {**options, **getattr(settings, "SEAWALL", {})}
            _conf.given.cache_clear()
            request_started.connect(_orm.protect_all)
            connection_created.connect(_orm.protect)
        settings.MIDDLEWARE = [*ours, *theirs]
        try:
            original(handler, *arguments, **keywords)
        finally:
            settings.MIDDLEWARE = theirs

    return load_middleware


@sync_and_async_middleware
def track_work(get_response: Function) -> Callable[[Any], Any]:
    def tracked(request: Any) -> Any:
        _process.begin_work()
        with _work.request_type() as work:
            return _with_status(work, get_response(request))

    async def tracked_async(request: Any) -> Any:
        _process.begin_work()
        with _work.request_type() as work:
            return _with_status(work, await get_response(request))

    return tracked_async if iscoroutinefunction(get_response) else tracked


def _with_status(work: _work.Work, response: Any) -> Any:
    response.status_code = work.respond(response.status_code)
    return response
