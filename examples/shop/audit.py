"""Compares the books of the four services, straight from their files and with none of Seawall's code."""

import contextlib
import sqlite3
from dataclasses import dataclass

from examples.shop import settings

_RULES = {
    "charged twice": "SELECT order_id FROM billing.charges GROUP BY order_id HAVING count(*) > 1",
    "refunded twice": "SELECT order_id FROM billing.charges WHERE refunds > 1",
    "reserved twice": "SELECT order_id FROM inventory.reservations GROUP BY order_id HAVING count(*) > 1",
    "two receipts": "SELECT order_id FROM mail.receipts GROUP BY order_id HAVING count(*) > 1",
    "confirmed, but not paid": "SELECT id FROM (SELECT id, cents FROM confirmed EXCEPT SELECT * FROM paid)",
    "confirmed, but not reserved": "SELECT id FROM confirmed EXCEPT SELECT order_id FROM inventory.reservations",
    "paid, but not confirmed": "SELECT order_id FROM paid EXCEPT SELECT id FROM excused",
    "reserved, but not confirmed": "SELECT order_id FROM inventory.reservations EXCEPT SELECT id FROM excused",
    "a receipt, but not confirmed": "SELECT order_id FROM mail.receipts EXCEPT SELECT id FROM confirmed",
    "not settled yet": "SELECT id FROM busy",
}
_VIEWS = """
    WITH confirmed AS (SELECT id, cents FROM orders WHERE confirmed),
         paid AS (SELECT order_id, cents FROM billing.charges WHERE refunds = 0),
         busy AS (SELECT id FROM seawall_sagas WHERE state NOT IN ('completed', 'compensated')),
         excused AS (SELECT id FROM confirmed UNION SELECT id FROM busy)
"""
_STOCK = (
    "SELECT sku, units + (SELECT count(*) FROM inventory.reservations r WHERE r.sku = s.sku) FROM inventory.stock s"
)


@dataclass(frozen=True)
class Audit:
    orders: int
    confirmed: int
    refunded: int
    receipts: int
    problems: list[str]


def audit() -> Audit:
    """Run it when the shop is quiet: the files are not read at one instant."""
    files = {
        name: f"{(settings.DATA / name).as_uri()}.db?mode=rw" for name in ("checkout", "billing", "inventory", "mail")
    }
    with contextlib.closing(sqlite3.connect(files.pop("checkout"), uri=True)) as books:
        for name, file in files.items():
            books.execute(f"ATTACH ? AS {name}", [file])
        problems = [
            f"{order}: {fault}" for fault, query in _RULES.items() for (order,) in books.execute(_VIEWS + query)
        ]
        for sku, units in books.execute(_STOCK):
            if units != settings.OPENING_STOCK[sku]:
                problems.append(f"{sku}: {units:,} in stock or reserved, of {settings.OPENING_STOCK[sku]:,}")
        counted = ("orders", "orders WHERE confirmed", "billing.charges WHERE refunds", "mail.receipts")
        orders, confirmed, refunded, receipts = (
            books.execute(f"SELECT count(*) FROM {c}").fetchone()[0] for c in counted
        )
    return Audit(orders, confirmed, refunded, receipts, problems)
