"""Charges and refunds. Like a payment provider, it confirms each charge later, with a webhook.

No constraint stops a second charge for an order, so the audit would see one.
"""

from typing import Annotated

from fastapi import Body, HTTPException
from sqlalchemy import text

import seawall
import seawall.httpx2
from examples.shop import settings
from examples.shop.participant import participant
from seawall import idempotency
from seawall.durable import Message, Store

CARD_LIMIT = 100_000

store = Store(settings.database("billing"), lease=settings.LEASE)
app = participant(
    "billing",
    store,
    "CREATE TABLE IF NOT EXISTS charges (order_id TEXT, cents INTEGER, key TEXT, refunds INTEGER DEFAULT 0)",
    "CREATE INDEX IF NOT EXISTS charges_by_key ON charges (key)",
    has_handlers=True,
)
checkout = seawall.httpx2.AsyncClient(seawall.Dependency("checkout", timeout=2.0), base_url=settings.url("checkout"))


@app.post("/charges")
def charge(order: Annotated[str, Body()], cents: Annotated[int, Body()]) -> dict[str, int]:
    if cents > CARD_LIMIT:
        raise HTTPException(402, "the card was declined")
    claim, answer = idempotency.current(), {"charged": cents}
    with store.engine.begin() as tx:
        values = {"order": order, "cents": cents, "key": claim.key}
        tx.execute(text("INSERT INTO charges (order_id, cents, key) VALUES (:order, :cents, :key)"), values)
        store.publish(tx, "charge.succeeded", {"order": order, "cents": cents})
        claim.complete(tx, answer)
    return answer


@store.handler("charge.succeeded", name="confirmations", backoff=0.2)
async def confirm(tx: object, message: Message) -> None:
    (await checkout.post("/confirmations", json=message.data)).raise_for_status()


@app.post("/refunds")
def refund(key: Annotated[str, Body(embed=True)]) -> None:
    claim = idempotency.current()
    with store.engine.begin() as tx:
        if claim.undo(tx, key):  # if the charge has not come yet, it will be refused when it does
            tx.execute(text("UPDATE charges SET refunds = refunds + 1 WHERE key = :key"), {"key": key})
        claim.complete(tx, None)
