"""What happens to a placed order: a saga reserves, charges and waits for the payment, and then a receipt is sent."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import text

import seawall
import seawall.httpx2
from examples.shop import settings
from seawall.durable import GiveUp, Message, Saga, StepContext, StepFailed, Store

store = Store(settings.database("checkout"), lease=settings.LEASE, source="shop")


@dataclass
class OrderConfirmed:
    order: str
    email: str


def client_of(service: str, **options: Any) -> seawall.httpx2.AsyncClient:
    dependency = seawall.Dependency(service, timeout=1.0, **options)
    return seawall.httpx2.AsyncClient(dependency, base_url=settings.url(service), headers={"Authorization": "checkout"})


billing, inventory = client_of("billing"), client_of("inventory")
# With a breaker, and without `attempts=` below, receipts would wait for the mail to come back. That is better
# for a real shop. Here they become dead letters, so that you have some to replay.
mail = client_of("mail", breaker=None)


async def post(client: seawall.httpx2.AsyncClient, path: str, step: StepContext, **body: object) -> Any:
    response = await client.post(path, json=body, headers={"Idempotency-Key": step.idempotency_key})
    if response.status_code in (402, 404):  # a sure "no". After any other failure, the call may have had its effect.
        raise StepFailed(response.json()["detail"])
    if response.status_code == 403:  # No retry can help.
        raise GiveUp(response.json()["detail"])
    return response.raise_for_status().json()


async def reserve(step: StepContext) -> None:
    await post(inventory, "/reservations", step, order=step.saga_id, sku=step.input["sku"])


async def release(step: StepContext) -> None:
    await post(inventory, "/releases", step, key=step.forward_key)


async def charge(step: StepContext) -> Any:
    return await post(billing, "/charges", step, order=step.saga_id, cents=step.input["cents"])


async def refund(step: StepContext) -> None:
    await post(billing, "/refunds", step, key=step.forward_key)


def confirm(step: StepContext) -> None:
    step.tx.execute(text("UPDATE orders SET confirmed = 1 WHERE id = :id"), {"id": step.saga_id})
    store.publish(step.tx, "order.confirmed", OrderConfirmed(step.saga_id, step.input["email"]))


checkout = Saga("checkout", version=2, deadline=60)
checkout.step("reserve", reserve, undo=release, attempts=3, backoff=0.2)
checkout.step("charge", charge, undo=refund, attempts=3, backoff=0.2)
checkout.wait_for("paid", timeout=45)
checkout.step("confirm", confirm, undo=None, local=True, pivot=True)
store.register(checkout)


@store.handler("order.confirmed", name="receipts", data=OrderConfirmed, attempts=3, backoff=0.2)
async def send_receipt(tx: object, message: Message) -> None:
    confirmed: OrderConfirmed = message.data
    if "@" not in confirmed.email:
        raise GiveUp("the address has no @")
    body, headers = {"order": confirmed.order, "email": confirmed.email}, {"Idempotency-Key": message.id}
    (await mail.post("/receipts", json=body, headers=headers)).raise_for_status()


def create_tables() -> None:
    store.migrate()
    with store.engine.begin() as tx:
        columns = "id TEXT PRIMARY KEY, sku TEXT, cents INTEGER, confirmed INTEGER DEFAULT 0"
        tx.execute(text(f"CREATE TABLE IF NOT EXISTS orders ({columns})"))
