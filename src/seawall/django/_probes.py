"""The project's `Health`, from `SEAWALL["HEALTH"]`."""

from functools import cache, partial

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from seawall._server.health.probes import Health
from seawall.django import _conf, _orm


def get_health() -> Health:
    if (health := configured_health()) is None:
        raise ImproperlyConfigured("seawall.django.health needs SEAWALL['HEALTH'] = True")
    return health


@cache
def configured_health() -> Health | None:
    given = _conf.get("HEALTH") or None
    if given is None or isinstance(given, Health):
        return given
    if given is not True:
        raise ImproperlyConfigured(f"SEAWALL['HEALTH'] must be True, a seawall.Health or the path to one: {given!r}")
    health = Health()
    for alias in _orm.dependencies():
        if connections[alias].vendor != "unknown":  # a project with no database has a dummy
            health.check(_orm.name_of(alias), partial(_ask_database, alias))
    return health


def _ask_database(alias: str) -> None:
    """A check runs on a thread of its own, where no end of a request would close the connection."""
    connection = connections[alias]
    _orm.protect(connection)
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    finally:
        connection.close()
