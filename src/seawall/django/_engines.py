"""Makes the store's own connections from `DATABASES`, so that nobody has to write the address twice."""

from typing import Any

import sqlalchemy as sa
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from seawall._sql.private_names import abortable
from seawall.django._drivers import package_of
from seawall.durable._db.sql import dialect_of

# What Django gives its driver in order to convert values in its own way.
_DJANGOS_OWN = ("context", "cursor_factory", "conv", "detect_types")


def url_of(alias: str) -> sa.URL:
    connection = connections[alias]
    given = connection.settings_dict
    if (dialect := dialect_of(connection.vendor)) == "sqlite":
        # Publishing works in memory too, and only a worker needs a file.
        return sa.URL.create("sqlite", database="(in memory)" if in_memory(alias) else str(given["NAME"]))
    driver = package_of(connection).lower()
    host, port = given["HOST"] or None, int(given["PORT"]) if str(given["PORT"]).isdecimal() else None
    return sa.URL.create(
        f"{dialect}+{driver}", given["USER"] or None, given["PASSWORD"] or None, host, port, given["NAME"] or None
    )


def connect_as_django_does(engine: sa.Engine, alias: str) -> None:
    """The settings are read for each connection: `OPTIONS` fit in no URL, and a test run changes `NAME`."""

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: object, positional: object, from_url: dict[str, Any]) -> Any:
        refuse_memory(alias)
        django = connections.create_connection(alias)
        given = {name: value for name, value in django.get_connection_params().items() if name not in _DJANGOS_OWN}
        kept = {name: from_url[name] for name in ("context", "connect_timeout", "timeout") if name in from_url}
        driver = dialect.loaded_dbapi.connect(**kept | given)
        if role := django.settings_dict["OPTIONS"].get("assume_role"):
            with driver.cursor() as cursor:
                cursor.execute("SELECT set_config('role', %s, false)", [role])
            driver.commit()
        return abortable(driver)


def queue_for_the_write_lock(alias: str) -> None:
    """By default, a SQLite transaction that reads and then writes fails at once if the store has written in between.

    Not under `ATOMIC_REQUESTS`, where it would put all requests in single file.
    """
    connection: Any = connections[alias]
    given = connection.settings_dict
    if connection.vendor == "sqlite" and not given["ATOMIC_REQUESTS"] and "transaction_mode" not in given["OPTIONS"]:
        connection.transaction_mode = given["OPTIONS"]["transaction_mode"] = "IMMEDIATE"


def in_memory(alias: str) -> bool:
    connection: Any = connections[alias]
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())


def refuse_memory(alias: str) -> None:
    if in_memory(alias):
        raise ImproperlyConfigured(
            "a worker cannot share a SQLite database in memory. For tests, give it a file: "
            f"DATABASES[{alias!r}]['TEST'] = {{'NAME': 'test.sqlite3'}}"
        )
