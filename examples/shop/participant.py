"""What billing, inventory and mail share: each request has its effect once, and none after its undo."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from fastapi import Depends, FastAPI
from sqlalchemy import text

import seawall
import seawall.asgi
from examples.shop import faults, settings
from seawall import idempotency
from seawall.durable import Store


def participant(name: str, store: Store, *schema: str, has_handlers: bool = False) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        store.migrate()
        with store.engine.begin() as tx:
            for statement in schema:
                tx.execute(text(statement))
        async with store.worker() if has_handlers else nullcontext():
            yield

    app = FastAPI(title=name, lifespan=lifespan, dependencies=[Depends(faults.obey(name))])
    app.add_middleware(idempotency.ASGIMiddleware, store=store, scope=caller, atomic=True, keep=settings.KEEP_KEYS)
    app.add_middleware(seawall.asgi.Middleware, timeout=1.0, health=seawall.Health())
    return app


def caller(request: seawall.asgi.Request) -> str | None:
    """The user who sent the request. It stands for authentication: in this shop, a token is just its user's name.

    A real service verifies the token here and returns the user's id, which stays the same when the token is refreshed.
    """
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None
