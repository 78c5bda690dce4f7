"""Each test is written once, as plain code. With an async driver it runs on an event loop, through SQLAlchemy's own
greenlet bridge, which is how `AsyncConnection` runs everything.
"""

import asyncio
import contextlib
import functools
import time

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import seawall
import seawall.sqlalchemy
from seawall._sql import database
from seawall.sqlalchemy._private_names import await_, greenlet_spawn
from tests.support.databases import shared_server
from tests.support.processes import wait_until

DRIVERS = {
    "psycopg": ("postgresql", "postgresql+psycopg", False),
    "psycopg2": ("postgresql", "postgresql+psycopg2", False),
    "psycopg_async": ("postgresql", "postgresql+psycopg", True),
    "asyncpg": ("postgresql", "postgresql+asyncpg", True),
    "pymysql": ("mariadb", "mysql+pymysql", False),
    "aiomysql": ("mariadb", "mysql+aiomysql", True),
    "pysqlite": ("sqlite", "sqlite+pysqlite", False),
    "aiosqlite": ("sqlite", "sqlite+aiosqlite", True),
}
POSTGRESQL = ["psycopg", "psycopg2", "psycopg_async", "asyncpg"]
SERVERS = [*POSTGRESQL, "pymysql", "aiomysql"]
SQLITE = ["pysqlite", "aiosqlite"]
ASYNC = [name for name, (_, _, is_async) in DRIVERS.items() if is_async]

COUNT_FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e9) SELECT i FROM n"
SLOW = {
    "postgresql": "SELECT pg_sleep(30)",
    "mariadb": "SELECT SLEEP(30)",
    "sqlite": f"SELECT max(i) FROM ({COUNT_FOREVER})",
}
SHORT = 0.1
# PyMySQL would load the system's certificates for each connection.
NO_TLS = {"ssl_disabled": "true"}
OTHER_SESSIONS = {
    "postgresql": "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()",
    "mariadb": "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()",
}


@functools.cache
def plain_engine(url):
    return sa.create_engine(
        sa.make_url(url).update_query_dict(NO_TLS if "pymysql" in url else {}), poolclass=sa.NullPool
    )


@functools.cache
def kept_database(kind):
    """Making and dropping a database takes longer than most tests do. Gives the URL and a connection."""
    url = shared_server(kind).create_database()
    return url, plain_engine(url).connect().execution_options(isolation_level="AUTOCOMMIT")


def end_sessions(kind, admin):
    """True if there were none."""
    sessions = admin.exec_driver_sql(OTHER_SESSIONS[kind]).scalars().all()
    for session in sessions:
        with contextlib.suppress(sa.exc.DBAPIError):  # it has just ended by itself
            admin.exec_driver_sql(f"KILL {session}" if kind == "mariadb" else f"SELECT pg_terminate_backend({session})")
    return not sessions


class Rig:
    """A database with two accounts, an unprotected engine on it (`plain`), and a maker of protected ones."""

    def __init__(self, driver, url):
        self.kind, scheme, self.is_async = DRIVERS[driver]
        self.driver, self.url, self.slow = driver, sa.make_url(url).set(drivername=scheme), SLOW[self.kind]
        if driver == "pymysql":
            self.url = self.url.update_query_dict(NO_TLS)
        self.plain, self.engines = plain_engine(url), []
        with self.plain.begin() as connection:
            connection.exec_driver_sql("DROP TABLE IF EXISTS items")
            connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS accounts (id INTEGER PRIMARY KEY, balance INTEGER)")
            connection.exec_driver_sql("DELETE FROM accounts")
            connection.exec_driver_sql("INSERT INTO accounts VALUES (1, 100), (2, 100)")

    def public_engine(self, dependency=None, url=None, **options):
        self.db = dependency or seawall.Dependency("db", timeout=20)
        create = create_async_engine if self.is_async else sa.create_engine
        if self.driver == "aiosqlite":
            options.setdefault("poolclass", sa.AsyncAdaptedQueuePool)  # the default from SQLAlchemy 2.0.38 on
        engine = seawall.sqlalchemy.protect(create(url or self.url, **options), self.db)
        self.engines.append(getattr(engine, "sync_engine", engine))
        return engine

    def engine(self, *args, **options):
        self.public_engine(*args, **options)
        return self.engines[-1]

    def balances(self):
        with self.plain.connect() as connection:
            return connection.exec_driver_sql("SELECT balance FROM accounts ORDER BY id").scalars().all()

    @contextlib.contextmanager
    def locked(self):
        with self.plain.connect() as other:
            other.exec_driver_sql("UPDATE accounts SET balance = 0 WHERE id = 1")
            yield

    def sleepers(self):
        sessions = "pg_stat_activity WHERE state = 'active' AND datname = current_database() AND query"
        if self.kind == "mariadb":
            sessions = "information_schema.processlist WHERE db = DATABASE() AND info"
        with self.plain.connect() as connection:
            return connection.exec_driver_sql(f"SELECT count(*) FROM {sessions} = '{self.slow}'").scalar()

    def dispose(self):
        for engine in self.engines:
            engine.dispose()


@pytest.fixture
def database_url(driver, tmp_path):
    kind = DRIVERS[driver][0]
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    url, admin = kept_database(kind)
    wait_until(lambda: end_sessions(kind, admin), what="the last test's sessions to end")
    return url


@pytest.fixture
def rig(driver, database_url, monkeypatch):
    # A busy machine must not be taken for a frozen server.
    monkeypatch.setattr(database, "GRACE_SECONDS", 10)
    monkeypatch.setattr(database, "LEAST_SECONDS_TO_FINISH", 10)
    return Rig(driver, database_url)


def on(drivers):
    """Run a plain test, which takes `rig`, on each of these drivers."""

    def decorate(test):
        @functools.wraps(test)
        def run(rig, **fixtures):
            def whole():
                try:
                    test(rig, **fixtures)
                finally:
                    rig.dispose()

            asyncio.run(greenlet_spawn(whole)) if rig.is_async else whole()

        return pytest.mark.parametrize("driver", list(drivers))(run)

    return decorate


def in_transaction(rig, source, body):
    """`body` is plain code, for either kind of source."""

    async def bridged(opened, *args):
        return await opened.run_sync(body, *args)

    return seawall.sqlalchemy.transaction(source)(bridged if rig.is_async else body)


def result_of(value):
    return await_(value) if asyncio.iscoroutine(value) else value


@contextlib.contextmanager
def gives_up(kind=seawall.DeadlineExceeded, *, after=SHORT, within=4):
    """The block, under a short deadline, must raise soon but not before its time."""
    began = time.monotonic()
    with pytest.raises(kind) as caught, seawall.deadline(after) if after else contextlib.nullcontext():
        yield caught
    assert 0.75 * (after or 0) <= time.monotonic() - began < within


def ask(connection, sql):
    return connection.exec_driver_sql(sql).scalar()


def run_on_driver(rig, driver, sql):
    """On the driver's own object, which SQLAlchemy calls `driver_connection`."""
    run = driver.query if rig.kind == "mariadb" else driver.cursor().execute if not rig.is_async else driver.execute
    return await_(run(sql)) if rig.is_async else run(sql)
