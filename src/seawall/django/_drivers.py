"""Finds the driver behind a Django connection, and the class that can stop its statements."""

from typing import Any

from seawall._sql.drivers import DRIVERS, DriverConnection


def package_of(connection: Any) -> str:
    """PyMySQL keeps its own name when it is installed as MySQLdb."""
    return str(getattr(getattr(connection, "Database", None), "__name__", "")).partition(".")[0]


def driver_connection_class(connection: Any) -> type[DriverConnection] | None:
    return DRIVERS.get(package_of(connection))
