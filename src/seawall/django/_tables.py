"""Runs the SQL that ships with the migrations.

Each file is a copy of what one release's tables were. A migration that read today's definitions would make tomorrow's
tables, and the migration after it would then fail.
"""

import re
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

from django.db import OperationalError, transaction
from django.db.migrations.operations.base import Operation

from seawall._sql.conflicts import is_lock_not_available
from seawall.django import _conf

_FILES = resources.files("seawall.django") / "migrations" / "sql"
_MAKES = re.compile(
    r"CREATE TABLE (?P<table>\w+)"
    r"|CREATE (?:UNIQUE )?INDEX (?P<index>\w+) ON (?P<indexed>\w+)"
    r"|ALTER TABLE (?P<altered>\w+) ADD COLUMN (?P<column>\w+)"
)
_VERSIONS = "seawall_schema"
_LOCK_TRIES = 120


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
        connection = schema_editor.connection
        if connection.alias != _conf.store_alias():
            return
        for made in map(_MAKES.match, reversed(self._statements(connection))):
            if made is None:
                if self.version > 1:
                    schema_editor.execute(f"UPDATE {_VERSIONS} SET version = {self.version - 1}", None)
            elif made["table"]:
                schema_editor.execute(f"DROP TABLE IF EXISTS {made['table']}", None)
            elif made["column"]:
                schema_editor.execute(f"ALTER TABLE {made['altered']} DROP COLUMN {made['column']}", None)
            elif self.version > 1:
                table = f" ON {made['indexed']}" if connection.vendor == "mysql" else ""
                schema_editor.execute(f"DROP INDEX {made['index']}{table}", None)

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
            statements = self._statements(connection)
            changed = {made["indexed"] or made["altered"] for made in map(_MAKES.match, statements) if made}
            if connection.vendor == "postgresql" and (in_use := sorted(changed.intersection(tables))):
                _lock_tables(connection, in_use)
            for statement in statements:
                made = _MAKES.match(statement)
                if made and made["indexed"] in tables:
                    done = made["index"] in connection.introspection.get_constraints(cursor, made["indexed"])
                elif made and made["altered"]:
                    columns = connection.introspection.get_table_description(cursor, made["altered"])
                    done = any(column.name == made["column"] for column in columns)
                else:
                    done = made is not None and made["table"] in tables
                if not done:
                    yield statement


def _lock_tables(connection: Any, tables: list[str]) -> None:
    """All or none. Taken one by one, they would deadlock with a running worker or the application.

    Each wait is shorter than PostgreSQL's check for deadlocks, so it is the migration that gives way and tries again.
    """
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            with transaction.atomic(connection.alias), connection.cursor() as cursor:
                cursor.execute("SET LOCAL lock_timeout = '250ms'")
                cursor.execute(f"LOCK TABLE {', '.join(tables)}")
            return
        except OperationalError as error:
            if not is_lock_not_available(error.__cause__) or not tries_left:
                raise
            time.sleep(0.5)  # the application's writes have queued behind this attempt


def describe_old_failures(apps: object, schema_editor: Any) -> None:
    """Fill in the columns that version 2 added, for the messages that had failed before it."""
    connection = schema_editor.connection
    if connection.alias != _conf.store_alias() or not (_FILES / f"0002_{connection.vendor}.sql").is_file():
        return
    failed = "SELECT seq, errors, dead_at FROM seawall_queue WHERE errors IS NOT NULL AND cause IS NULL AND seq > %s"
    fill_in = "UPDATE seawall_queue SET last_error = %s, cause = %s, failing_since = %s WHERE seq = %s"
    last = 0
    with connection.cursor() as cursor:
        while True:
            cursor.execute(f"{failed} ORDER BY seq LIMIT 500", [last])
            if not (rows := cursor.fetchall()):
                return
            # Only now, because a project that has no messages may not have SQLAlchemy either.
            from seawall.durable._db.causes import columns_from_history

            for last, errors, dead_at in rows:
                new = columns_from_history(errors, dead=dead_at is not None)
                cursor.execute(fill_in, [new["last_error"], new["cause"], new["failing_since"], last])


def create_all(connection: Any) -> None:
    with connection.schema_editor() as schema_editor:
        for version in sorted({int(file.name.partition("_")[0]) for file in _FILES.iterdir()}):
            ShippedSQL(version).database_forwards("seawall", schema_editor, None, None)
