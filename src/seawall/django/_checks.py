"""The system checks for `manage.py check`. They find settings that work, but protect less than they seem to."""

from importlib import import_module
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from seawall.django import _conf, _drivers, _orm
from seawall.django._middleware import configured_admission

_MIDDLEWARE = {"seawall.django.Middleware", "seawall.django._middleware.Middleware"}


def check_project(**arguments: Any) -> list[checks.CheckMessage]:
    found: list[checks.CheckMessage] = []
    if _MIDDLEWARE.intersection(settings.MIDDLEWARE):
        try:
            configured_admission()
        except ImproperlyConfigured as error:
            found.append(checks.Error(str(error), id="seawall.E001"))
    elif "TIMEOUT" in _conf.given():
        hint = "Put 'seawall.django.Middleware' first in MIDDLEWARE."
        found.append(checks.Warning("SEAWALL['TIMEOUT'] is set, and nothing applies it.", hint, id="seawall.W001"))
    if _conf.task_backends():
        try:
            import_module("seawall.django._tasks.backend")
        except (ImproperlyConfigured, ImportError) as error:
            found.append(checks.Error(str(error), id="seawall.E002"))
    for alias in _orm.dependencies():
        if connections[alias].vendor != "unknown" and _drivers.driver_connection_class(connections[alias]) is None:
            message = f"Queries on the database {alias!r} ignore the deadline: Seawall cannot stop its driver."
            hint = f"Use psycopg, mysqlclient, PyMySQL or SQLite, or set SEAWALL['DATABASES'] = {{{alias!r}: None}}."
            found.append(checks.Warning(message, hint, id="seawall.W002"))
    return found
