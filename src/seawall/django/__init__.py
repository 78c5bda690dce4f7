"""Seawall for Django: an app, a middleware and the `SEAWALL` setting.

The middleware (`_middleware.py`) passes each request through the same admission as the ASGI and WSGI middleware, and
`_orm.py` bounds the ORM's queries. `_stores.py` makes a `Store` on Django's database, so that messages, tasks and mail
commit with the application's `atomic` blocks. This package only translates, and the layers below it decide.

`store` and `health` are made from the settings when they are first asked for, so `settings.py` may import from here.
The names that use the store are imported on first use too, since only they need SQLAlchemy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from seawall._policies.shedding.shedder import Shed
from seawall._server.routes import EXEMPT, Route
from seawall._util.extras import needs_extra

with needs_extra("django"):
    from seawall.django._middleware import Middleware
    from seawall.django._probes import get_health

if TYPE_CHECKING:
    from seawall._server.health.probes import Health
    from seawall.django._messages import first_time, handler, publish, publish_many, send_task, signal, start
    from seawall.django._stores import DjangoStore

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
    "publish_many",
    "send_task",
    "signal",
    "start",
    "store",
]


def __getattr__(name: str) -> object:
    if name in ("first_time", "handler", "publish", "publish_many", "send_task", "signal", "start"):
        return getattr(import_module("seawall.django._messages"), name)
    if name == "store":
        return import_module("seawall.django._stores").get_store()
    if name == "health":
        return get_health()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
