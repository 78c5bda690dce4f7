"""Runs the SQL that ships with the migrations.

Each file is a copy of what one release's tables were. A migration that read today's definitions would make tomorrow's
tables, and the migration after it would then fail.
"""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from django.db.migrations.operations.base import Operation

from seawall.django import _conf

_FILES = resources.files("seawall.django") / "migrations" / "sql"
_MAKES = re.compile(r"CREATE TABLE (?P<table>\w+)|CREATE (?:UNIQUE )?INDEX (?P<index>\w+) ON (?P<indexed>\w+)")
_VERSIONS = "seawall_schema"


class ShippedSQL(Operation):
    """Takes the store's database to a version of the schema. What `store.migrate()` has made already is kept."""

    reduces_to_sql = reversible = True

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Make Seawall's tables, version {self.version}"

    def state_forwards(self, app_label: str, state: object) -> None:
        """There are no models."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: object, to_state: object) -> None:
        connection = schema_editor.connection
        if connection.alias == _conf.store_alias():
            statements = self._statements(connection) if schema_editor.collect_sql else self._missing(connection)
            for statement in statements:
                schema_editor.execute(statement, None)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: object, to_state: object) -> None:
        if schema_editor.connection.alias == _conf.store_alias():
            for statement in reversed(self._statements(schema_editor.connection)):
                if (made := _MAKES.match(statement)) and made["table"]:
                    schema_editor.execute(f"DROP TABLE IF EXISTS {made['table']}", None)

    def _statements(self, connection: Any) -> list[str]:
        file = _FILES / f"{self.version:04}_{connection.vendor}.sql"
        # On a database that the store cannot use, the middleware still works.
        text = file.read_text(encoding="utf-8") if file.is_file() else ""
        return [statement.strip() for statement in text.split(";\n") if statement.strip()]

    def _missing(self, connection: Any) -> Iterator[str]:
        """MySQL commits each statement by itself, so an interrupted run leaves some of them done."""
        with connection.cursor() as cursor:
            tables = connection.introspection.table_names(cursor)
            if _VERSIONS in tables:
                cursor.execute(f"SELECT count(*) FROM {_VERSIONS} WHERE version >= %s", [self.version])
                if cursor.fetchone()[0]:
                    return
            for statement in self._statements(connection):
                made = _MAKES.match(statement)
                if made and made["indexed"] in tables:
                    done = made["index"] in connection.introspection.get_constraints(cursor, made["indexed"])
                else:
                    done = made is not None and made["table"] in tables
                if not done:
                    yield statement


def create_all(connection: Any) -> None:
    with connection.schema_editor() as schema_editor:
        for version in sorted({int(file.name.partition("_")[0]) for file in _FILES.iterdir()}):
            ShippedSQL(version).database_forwards("seawall", schema_editor, None, None)
