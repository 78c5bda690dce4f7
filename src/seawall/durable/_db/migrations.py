"""Makes the tables, from any number of processes at once, and keeps a release away from tables it does not know."""

import contextlib
import time
from collections.abc import Iterator

import sqlalchemy as sa

from seawall.durable._db.database import POSTGRESQL_LOCK, Database, abandon
from seawall.durable._db.schema import VERSION, metadata, versions
from seawall.durable._db.sql import dialect_named, dialect_of, insert_if_new

_LOCK_SECONDS = 120


class SchemaError(RuntimeError):
    """The database does not hold the tables that this release works with."""


def migrate(database: Database) -> None:
    with database.open("read") as connection:
        if database.dialect == "sqlite" and database.made_from_url:
            _use_write_ahead_log(connection)
        with _alone(connection):
            if _stored_version(connection) == VERSION:
                return
            # MySQL commits each of these by itself, so each is skipped if an interrupted run has made it.
            for table in metadata.sorted_tables:
                table.create(connection, checkfirst=True)
                for index in table.indexes:
                    index.create(connection, checkfirst=True)
            _stamp(connection)


def check(connection: sa.Connection) -> None:
    """Raise unless the schema is this release's."""
    if _stored_version(connection) is None:
        _stamp(connection)


def refuse_if_newer(version: int | None) -> None:
    if version is not None and version > VERSION:
        raise SchemaError(
            f"the database has Seawall's schema version {version}, and this release knows only {VERSION}: "
            "upgrade Seawall. Nothing was changed"
        )


def script(dialect: str) -> str:
    """The SQL that `migrate` runs on an empty database."""
    dialect_of(dialect)
    compiler = dialect_named(dialect)
    statements: list[sa.ClauseElement] = []
    for table in metadata.sorted_tables:
        statements.append(sa.schema.CreateTable(table))
        statements += [sa.schema.CreateIndex(index) for index in sorted(table.indexes, key=lambda i: str(i.name))]
    statements.append(sa.insert(versions).values(version=VERSION))
    texts = (str(each.compile(dialect=compiler, compile_kwargs={"literal_binds": True})) for each in statements)
    return "\n\n".join(f"{text.strip()};" for text in texts)


def _stored_version(connection: sa.Connection) -> int | None:
    if not sa.inspect(connection).has_table(versions.name, connection.schema_for_object(versions)):
        return None
    version: int | None = connection.scalar(sa.select(sa.func.max(versions.c.version)))
    refuse_if_newer(version)
    return version


def _stamp(connection: sa.Connection) -> None:
    """Record the version if all its columns are there. Alembic makes the tables from `metadata`, but adds no row."""
    inspector = sa.inspect(connection)
    for table in metadata.sorted_tables:
        schema = connection.schema_for_object(table)
        if not inspector.has_table(table.name, schema):
            raise SchemaError(f"the table {table.name} is missing: call store.migrate(), or run `seawall db migrate`")
        present = {column["name"] for column in inspector.get_columns(table.name, schema)}
        if missing := sorted(set(table.columns.keys()) - present):
            raise SchemaError(f"the table {table.name} lacks {', '.join(missing)}: compare it with `seawall db sql`")
    connection.execute(insert_if_new(versions, dialect_of(connection.dialect.name)), {"version": VERSION})


@contextlib.contextmanager
def _alone(connection: sa.Connection) -> Iterator[None]:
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
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE"
            if dialect == "sqlite"
            else f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; "
            f"SELECT pg_advisory_xact_lock({POSTGRESQL_LOCK})"
        )
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        abandon(connection)
        raise


def _use_write_ahead_log(connection: sa.Connection) -> None:
    """So that readers and the writer do not block each other. The change ignores the busy timeout, hence the loop."""
    give_up = time.monotonic() + 30
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
            return
        except sa.exc.OperationalError as error:
            if "locked" not in str(error.orig) or time.monotonic() > give_up:
                raise
            time.sleep(0.02)
