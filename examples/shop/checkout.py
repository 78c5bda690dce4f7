"""The service that customers call. It runs the store's worker too."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Response
from sqlalchemy import text

import seawall
import seawall.asgi
import seawall.httpx2
import seawall.prometheus
import seawall.redis
from examples.shop import faults, settings
from examples.shop.ordering import checkout, create_tables, store
from examples.shop.participant import caller
from seawall import idempotency
from seawall.durable import SagaError, SagaRecord

health = seawall.Health()
metrics = seawall.prometheus.instrument()
recommendations = seawall.Dependency("recommendations", timeout=0.3)
recommender = seawall.httpx2.AsyncClient(recommendations, base_url=settings.url("recommendations"))


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    create_tables()
    seawall.prometheus.instrument(store)  # adds the backlog, now that it has tables
    if redis := os.environ.get("SEAWALL_REDIS"):
        seawall.redis.FleetOverrides(redis).follow()
    async with store.worker(health=health):
        yield


app = FastAPI(title="checkout", lifespan=lifespan)
app.add_route("/metrics", metrics.asgi_app)
app.add_middleware(
    idempotency.ASGIMiddleware,
    store=store,
    scope=caller,
    required=["POST /orders"],
    atomic=True,
    keep=settings.KEEP_KEYS,
)
app.add_middleware(
    seawall.asgi.Middleware,
    timeout=3.0,
    health=health,
    rate_limit="600/minute",
    key=caller,
    routes={
        # An order waits up to 2 s for its saga. Under a timeout of 3 s, that wait would look like overload.
        "POST /orders": seawall.asgi.Route(timeout=8.0),
        "/metrics": seawall.asgi.EXEMPT,
        "/confirmations": seawall.asgi.EXEMPT,
    },
)


@recommendations.protect(idempotent=True, fallback=seawall.Fallback(stale_for=600, key=lambda sku: sku, default=[]))
async def suggest(sku: str) -> Any:
    return (await recommender.get("/suggestions", params={"sku": sku})).raise_for_status().json()


@app.get("/products/{sku}")
async def product(sku: str) -> dict[str, object]:
    return {"sku": sku, "cents": price_of(sku), "suggestions": await suggest(sku)}


@app.post("/orders")
async def place(sku: Annotated[str, Body()], email: Annotated[str, Body(max_length=254)], response: Response) -> object:
    # A thread, so that SQLite's one write lock is not held while the event loop serves others.
    order = await asyncio.to_thread(accept, {"sku": sku, "cents": price_of(sku), "email": email})
    saga = await store.asaga(order, wait=2)
    response.status_code = {"completed": 201, "compensated": 402}.get(saga.state, 202)
    return describe(saga)


def accept(details: dict[str, object]) -> str:
    """The order, its saga and the request's idempotency key commit together."""
    with store.engine.begin() as tx:
        order = store.start(tx, checkout, details)
        tx.execute(text("INSERT INTO orders (id, sku, cents) VALUES (:id, :sku, :cents)"), {"id": order, **details})
        idempotency.current().complete(tx, {"order": order, "state": "running", "reason": None}, status=202)
    return order


@app.post("/confirmations", dependencies=[Depends(faults.obey("confirmations"))])
def confirm_payment(order: Annotated[str, Body(pattern=r"^[\w-]{1,64}$")], cents: Annotated[int, Body()]) -> None:
    """Billing's webhook. It may come twice, or before the charge is answered. A real one checks a signature."""
    with store.engine.begin() as tx:
        store.signal(tx, order, "paid", {"cents": cents})


@app.get("/orders/{order}")
async def look_up(order: str) -> object:
    try:
        return describe(await store.asaga(order))
    except SagaError:
        raise HTTPException(404, "no such order") from None


def price_of(sku: str) -> int:
    if sku not in settings.PRICES:
        raise HTTPException(404, "no such product")
    return settings.PRICES[sku]


def describe(saga: SagaRecord) -> dict[str, object]:
    return {"order": saga.id, "state": saga.state, "reason": saga.reason}
