"""What the entry in `INSTALLED_APPS` does. Nothing here opens a connection."""

import sys
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.core.signals import request_started, setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.migrations.loader import MigrationLoader
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from seawall.django import _conf, _orm, _probes, _tables
from seawall.django._checks import check_project


class SeawallConfig(AppConfig):
    name = "seawall.django"
    label = "seawall"
    verbose_name = "Seawall"

    def ready(self) -> None:
        # Servers do not run the system checks, so a wrong setting is raised here.
        _orm.dependencies()
        _conf.store_alias()
        for connection in connections.all(initialized_only=True):  # It may be opened before the first request.
            _orm.protect(connection)
        request_started.connect(_orm.protect_all)
        connection_created.connect(_orm.protect)
        setting_changed.connect(_read_again)
        post_migrate.connect(_after_migrate, sender=self)
        checks.register(check_project)
        autodiscover_modules("seawall_handlers")


def _read_again(setting: str, **signal: Any) -> None:
    if setting == "SEAWALL":
        for cached in (_conf.given, _orm.dependencies, _probes.configured_health):
            cached.cache_clear()


def _after_migrate(using: str, **signal: Any) -> None:
    # Data migrations send this signal too, in a transaction that the store's own connection would wait for.
    if using != _conf.store_alias() or connections[using].in_atomic_block:
        return
    if MigrationLoader.migrations_module("seawall")[0] is None:
        # A test run with migrations turned off makes tables from models, and ours have none.
        _tables.create_all(connections[using])
    # A project that does not use the store has no subscriptions, and may not have SQLAlchemy.
    if _conf.get("CELERY") or "seawall.django._stores" in sys.modules:
        from seawall.django._stores import save_subscriptions

        save_subscriptions(connections[using])
