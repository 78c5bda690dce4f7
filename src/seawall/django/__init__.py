"""Seawall for Django: an app, a middleware and the `SEAWALL` setting. It only translates; other modules decide.

`store` and `health` are made from the settings when they are first asked for, so `settings.py` may import from here.
The names that use the store are imported on first use too, since only they need SQLAlchemy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from seawall.extras import needs_extra
from seawall.policies.shedding import Shed
from seawall.serving.routes import EXEMPT, Route

with needs_extra("django"):
    from seawall.django.middleware import Middleware
    from seawall.django.probes import get_health

if TYPE_CHECKING:
    from seawall.django.messages import first_time, handler, publish, send_task, start
    from seawall.django.stores import DjangoStore
    from seawall.serving.health import Health

    health: Health
    store: DjangoStore

__all__ = [
    "EXEMPT",
    "Middleware",
    "Route",
    "Shed",
    "first_time",
    "handler",
    "health",
    "publish",
    "send_task",
    "start",
    "store",
]


def __getattr__(name: str) -> object:
    if name in ("first_time", "handler", "publish", "send_task", "start"):
        return getattr(import_module("seawall.django.messages"), name)
    if name == "store":
        return import_module("seawall.django.stores").get_store()
    if name == "health":
        return get_health()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
