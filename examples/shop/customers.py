"""Customers who do as a client should: one key for each order, and the same request again until it is answered."""

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import AsyncIterator

import httpx2

from examples.shop import settings

# The yacht is over the card's limit, and the unicorn is out of stock.
_WISHES = {"hat": 40, "scarf": 30, "boots": 20, "yacht": 5, "unicorn": 5}
_PATIENCE = 90


async def place_orders(count: int, at_once: int) -> AsyncIterator[httpx2.Response]:
    """The last answer to each order, as they come."""
    async with httpx2.AsyncClient(base_url=settings.url("checkout"), timeout=10, trust_env=False) as client:
        numbers, busy = iter(range(count)), set[asyncio.Task[httpx2.Response]]()
        while busy := busy | {
            asyncio.create_task(buy(client, n)) for n in itertools.islice(numbers, at_once - len(busy))
        }:
            done, busy = await asyncio.wait(busy, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                yield task.result()


async def buy(client: httpx2.AsyncClient, number: int) -> httpx2.Response:
    [sku] = random.Random(number).choices(list(_WISHES), list(_WISHES.values()))
    name = f"customer-{number % 100}"
    order = {"sku": sku, "email": f"{name}@example.com"}
    headers = {"Authorization": f"Bearer {name}", "Idempotency-Key": uuid.uuid4().hex}
    give_up, last = time.monotonic() + _PATIENCE, ""
    while time.monotonic() < give_up:
        try:
            response = await client.post("/orders", json=order, headers=headers)
            if response.status_code not in (409, 429, 503):
                return response
            last = f"{response.status_code} {response.text}"
        except httpx2.TransportError as error:
            last = repr(error)
        await asyncio.sleep(random.uniform(0.2, 0.8))
    raise TimeoutError(f"the checkout at {client.base_url} took no order for {_PATIENCE} s. Its last answer was {last}")
