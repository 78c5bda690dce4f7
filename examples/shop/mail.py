"""Sends receipts. A row in `receipts` stands for a mail that has gone out."""

from typing import Annotated

from fastapi import Body
from sqlalchemy import text

from examples.shop import settings
from examples.shop.participant import participant
from seawall import idempotency
from seawall.durable import Store

store = Store(settings.database("mail"), lease=settings.LEASE)
app = participant("mail", store, "CREATE TABLE IF NOT EXISTS receipts (order_id TEXT, email TEXT)")


@app.post("/receipts")
def send(order: Annotated[str, Body()], email: Annotated[str, Body()]) -> None:
    with store.engine.begin() as tx:
        tx.execute(text("INSERT INTO receipts VALUES (:order, :email)"), {"order": order, "email": email})
        idempotency.current().complete(tx, None)
