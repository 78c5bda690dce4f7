"""Where the shop keeps its files, and which ports it takes. Every process and command reads the same variables."""

import os
from pathlib import Path

DATA = Path(os.environ.get("SHOP_DATA", "shop-data")).absolute()
FIRST_PORT = int(os.environ.get("SHOP_PORT", "8400"))
SERVICES = ("checkout", "billing", "inventory", "recommendations", "mail")
# Far under the default of 30 s, so that you need not wait long to see a killed service's work taken over.
LEASE = 3
# Seconds for which an idempotency key is kept: the default of 30 days, unless a soak wants to see them go.
KEEP_KEYS = float(os.environ.get("SHOP_KEEP_KEYS", 30 * 86400))

PRICES = {"hat": 1990, "scarf": 2490, "boots": 8900, "yacht": 90_000_000, "unicorn": 500}
OPENING_STOCK = {"hat": 1_000_000, "scarf": 1_000_000, "boots": 1_000_000, "yacht": 1_000_000, "unicorn": 0}


def port(service: str) -> int:
    return FIRST_PORT + SERVICES.index(service)


def url(service: str) -> str:
    return f"http://127.0.0.1:{port(service)}"


def database(service: str) -> str:
    return f"sqlite:///{DATA / service}.db"
