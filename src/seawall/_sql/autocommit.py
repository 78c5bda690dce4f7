"""Tells whether a connection is in autocommit, which each driver reports in its own way."""

from typing import Any


def in_autocommit(connection: Any, driver: Any) -> bool:
    """Whether the next statement would commit by itself.

    `connection` speaks DB-API, and `driver` is the driver's own object, which differs if the driver is async.
    """
    if hasattr(driver, "get_autocommit"):  # MySQL
        return bool(driver.get_autocommit())
    if hasattr(driver, "in_transaction") and hasattr(driver, "total_changes"):  # SQLite
        # It is usual to put this driver in autocommit and then send BEGIN in SQL. Python 3.12 added `autocommit`.
        setting = getattr(driver, "autocommit", None)
        return not driver.in_transaction and (setting is True or driver.isolation_level is None)
    return bool(connection.autocommit)
