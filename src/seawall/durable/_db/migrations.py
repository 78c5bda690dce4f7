"""Makes and upgrades the tables, from any number of processes at once, and keeps a release away from newer ones.

Every version so far has only added tables, columns and indexes. So a migration adds what is missing, fills in the new
columns, and records the version last. One that was interrupted can simply run again.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from seawall._sql.conflicts import is_lock_not_available
from seawall._util import clock
from seawall.durable._db.causes import columns_from_history
from seawall.durable._db.database import POSTGRESQL_LOCK, Database, abandon
from seawall.durable._db.schema import ADDED_IN, VERSION, metadata, queue, versions
from seawall.durable._db.sql import BATCH, dialect_named, dialect_of, insert_if_new, number

_LOCK_SECONDS = 120
_HOW_TO_MIGRATE = "call store.migrate(), or run `seawall db migrate`"

_Part = sa.Table | sa.Column[Any] | sa.Index


class SchemaError(RuntimeError):
    """The database does not hold the tables that this release works with."""


def migrate(database: Database) -> None:
    give_up = clock.real_now() + _LOCK_SECONDS
    with database.open("read") as connection:
        if database.dialect == "sqlite" and database.made_from_url:
            _use_write_ahead_log(connection)
        while _stored_version(connection) != VERSION:
            try:
                with _migration_lock(connection):
                    if _stored_version(connection) != VERSION:
                        for part in list(_missing(connection)):
                            connection.execute(_create(part))
                        _finish(connection)
                return
            except sa.exc.OperationalError as error:
                if not is_lock_not_available(error.orig) or clock.real_now() > give_up:
                    raise
                time.sleep(0.5)  # the application's writes have queued behind this attempt


def check(connection: sa.Connection) -> None:
    """Raise unless the schema is this release's. Tables that another tool has made or upgraded are taken up here."""
    if (version := _stored_version(connection)) == VERSION:
        return
    for part in _missing(connection):
        if version is not None:
            raise SchemaError(
                f"the database has Seawall's schema version {version}, and this release needs {VERSION}: "
                + _HOW_TO_MIGRATE
            )
        if isinstance(part, sa.Table):
            raise SchemaError(f"the table {part.name} is missing: {_HOW_TO_MIGRATE}")
        assert part.table is not None
        raise SchemaError(f"the table {part.table.name} lacks {part.name}: {_HOW_TO_MIGRATE}")
    _finish(connection)


def refuse_if_newer(version: int | None) -> None:
    if version is not None and version > VERSION:
        raise SchemaError(
            f"the database has Seawall's schema version {version}, and this release knows only {VERSION}: "
            "upgrade Seawall. Nothing was changed"
        )


def script(dialect: str, from_version: int = 0) -> str:
    """The SQL that makes the tables in an empty database, or that adds what `from_version` lacks."""
    dialect_of(dialect)
    statements: list[sa.ClauseElement] = []
    for table in metadata.sorted_tables:
        is_new = ADDED_IN.get(table.name, 1) > from_version
        columns = [each for each in table.columns if ADDED_IN.get(f"{table.name}.{each.name}", 1) > from_version]
        indexes = [each for each in _indexes(table) if is_new or ADDED_IN.get(str(each.name), 1) > from_version]
        statements += map(_create, [*([table] if is_new else columns), *indexes])
    if not from_version:  # after an upgrade, `check` fills in the new columns and records the version
        statements.append(sa.insert(versions).values(version=VERSION))
    compiler = dialect_named(dialect)
    texts = (str(each.compile(dialect=compiler, compile_kwargs={"literal_binds": True})) for each in statements)
    return "\n\n".join(f"{text.strip()};" for text in texts)


def _stored_version(connection: sa.Connection) -> int | None:
    if not sa.inspect(connection).has_table(versions.name, connection.schema_for_object(versions)):
        return None
    version: int | None = connection.scalar(sa.select(sa.func.max(versions.c.version)))
    refuse_if_newer(version)
    return version


def _missing(connection: sa.Connection) -> Iterator[_Part]:
    inspector = sa.inspect(connection)
    for table in metadata.sorted_tables:
        schema = connection.schema_for_object(table)
        if not inspector.has_table(table.name, schema):
            yield table
            yield from _indexes(table)
            continue
        columns = {column["name"] for column in inspector.get_columns(table.name, schema)}
        indexes = {index["name"] for index in inspector.get_indexes(table.name, schema)}
        yield from (column for column in table.columns if column.name not in columns)
        yield from (index for index in _indexes(table) if index.name not in indexes)


def _indexes(table: sa.Table) -> list[sa.Index]:
    return sorted(table.indexes, key=lambda index: str(index.name))


def _create(part: _Part) -> sa.schema.ExecutableDDLElement:
    if isinstance(part, sa.Column):
        return _AddColumn(part)
    return sa.schema.CreateTable(part) if isinstance(part, sa.Table) else sa.schema.CreateIndex(part)


class _AddColumn(sa.schema.ExecutableDDLElement):
    def __init__(self, column: sa.Column[Any]) -> None:
        self.column = column


@compiles(_AddColumn)
def _add_column(element: _AddColumn, compiler: Any, **options: Any) -> str:
    table = compiler.preparer.format_table(element.column.table)
    return f"ALTER TABLE {table} ADD COLUMN {compiler.get_column_specification(element.column)}"


def _finish(connection: sa.Connection) -> None:
    """Fill in the columns that version 1 lacked, and record the version. Running workers of version 1 then stop."""
    failed = sa.select(*queue.c["seq", "errors", "dead_at"]).where(queue.c.errors.is_not(None))
    page, last = failed.where(queue.c.seq > number("last")).order_by(queue.c.seq).limit(BATCH), 0
    while rows := connection.execute(page, {"last": last}).all():
        changes = [{"row": seq, **columns_from_history(errors, dead=at is not None)} for seq, errors, at in rows]
        connection.execute(sa.update(queue).where(queue.c.seq == number("row")), changes)
        last = rows[-1].seq
    connection.execute(insert_if_new(versions, dialect_of(connection.dialect.name)), {"version": VERSION})
    connection.execute(sa.delete(versions).where(versions.c.version < VERSION))


@contextlib.contextmanager
def _migration_lock(connection: sa.Connection) -> Iterator[None]:
    """One process migrates at a time. On PostgreSQL and SQLite, it does so in one transaction."""
    dialect = dialect_of(connection.dialect.name)
    if dialect == "mysql":
        lock = "CONCAT('seawall', MD5(DATABASE()))"
        try:
            if not connection.exec_driver_sql(f"SELECT GET_LOCK({lock}, {_LOCK_SECONDS})").scalar():
                raise TimeoutError(f"another process has been migrating this database for over {_LOCK_SECONDS} s")
            yield
        finally:
            connection.invalidate()  # the lock ends with the connection
        return
    try:
        # The wait for a table is shorter than PostgreSQL's check for deadlocks. So if this transaction and one of
        # the application's wait for each other, this one gives way and tries again.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE"
            if dialect == "sqlite"
            else f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; "
            f"SELECT pg_advisory_xact_lock({POSTGRESQL_LOCK}); SET LOCAL lock_timeout = '500ms'"
        )
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        abandon(connection)
        raise


def _use_write_ahead_log(connection: sa.Connection) -> None:
    """So that readers and the writer do not block each other. The change ignores the busy timeout, hence the loop."""
    give_up = clock.real_now() + 30
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
            return
        except sa.exc.OperationalError as error:
            if "locked" not in str(error.orig) or clock.real_now() > give_up:
                raise
            time.sleep(0.02)
