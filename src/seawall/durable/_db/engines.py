"""From what the application gives, a URL or an engine, to the sync and async engines that the store needs."""

import math
import uuid
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from seawall._calls.classify.database_errors import says_read_only
from seawall._util import clock
from seawall._util.extras import needs_extra
from seawall._util.forks import after_fork
from seawall._util.registry import Registry
from seawall.durable._db.sql import dialect_of
from seawall.sqlalchemy._private_names import cache_asyncpg_statements, connect_argument_names

# For a URL that names no driver, or one of the other kind. The first that is installed is used.
_SYNC_DRIVERS = {"postgresql": ["psycopg", "psycopg2"], "mysql": ["pymysql"], "sqlite": ["pysqlite"]}
_ASYNC_DRIVERS = {"postgresql": ["psycopg", "asyncpg"], "mysql": ["aiomysql"], "sqlite": ["aiosqlite"]}
_EXTRAS = {"postgresql": "postgresql", "mysql": "mysql", "sqlite": "durable"}

# A connection that Seawall itself has used this lately is handed out without a ping.
_HEALTHY_FOR = 0.25

_made_here: Registry[sa.Engine] = Registry()


def parse(url: str | sa.URL) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        raise ValueError("the database must be an engine, or a URL such as postgresql://user@host/name") from None
    return parsed.set(drivername="postgresql") if parsed.drivername == "postgres" else parsed


def check_durable(url: sa.URL) -> None:
    in_memory = url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"
    if dialect_of(url.get_backend_name()) == "sqlite" and in_memory:
        raise ValueError("a SQLite database in memory is private to one connection: give a file, sqlite:///app.db")


def sync_engine(like: sa.URL | AsyncEngine) -> sa.Engine:
    url, options = (like, {}) if isinstance(like, sa.URL) else _settings_of(like.sync_engine)
    dialect = dialect_of(url.get_backend_name())
    if "+" not in url.drivername or url.get_dialect().is_async:
        url = _with_driver(url, _SYNC_DRIVERS[dialect])
    with needs_extra(_EXTRAS[dialect]):
        return _set_up(sa.create_engine(url, execution_options=options, **_options(url)))


def async_engine(like: sa.URL | sa.Engine) -> AsyncEngine:
    url, options = (like, {}) if isinstance(like, sa.URL) else _settings_of(like)
    dialect = dialect_of(url.get_backend_name())
    if "+" not in url.drivername or not url.get_dialect().is_async:
        url = _with_driver(url, _ASYNC_DRIVERS[dialect])
    with needs_extra(_EXTRAS[dialect]):
        engine = create_async_engine(url, execution_options=options, **_async_options(url))
    _set_up(engine.sync_engine)
    return engine


def bookkeeping_engine(engine: sa.Engine) -> sa.Engine:
    """Connects as `engine` does, but from a pool of its own, so that a busy application cannot starve the leases.

    Its connections are in autocommit mode: the caller begins each transaction in SQL, in the way that it needs.
    """
    pool = engine.pool.recreate()

    @sa.event.listens_for(pool, "connect")
    def prepare(connection: Any, record: object) -> None:
        if dialect_of(engine.name) == "mysql":
            # Under REPEATABLE READ our gap locks would hold up the application's inserts.
            engine.dialect.set_isolation_level(connection, "READ COMMITTED")
        engine.dialect.set_isolation_level(connection, "AUTOCOMMIT")

    options = {name: value for name, value in engine.get_execution_options().items() if name != "isolation_level"}
    return _forgotten_on_fork(
        sa.Engine(pool, engine.dialect, engine.url, execution_options=options, hide_parameters=True)
    )


def reconnect_after_failover(engine: sa.Engine) -> None:
    """A demoted server keeps its connections open. Taking its refusal for a disconnection empties the pool."""
    if engine.name != "sqlite" and not sa.event.contains(engine, "handle_error", _disconnect_if_read_only):
        sa.event.listen(engine, "handle_error", _disconnect_if_read_only)


def is_read_only(error: BaseException) -> bool:
    return says_read_only(getattr(error, "orig", None) or error)


def note_healthy(connection: sa.Connection) -> None:
    if not connection.invalidated:
        connection.info["seawall_healthy_at"] = clock.real_now()


def _disconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    if is_read_only(context.original_exception):
        context.is_disconnect = True


def _set_up(engine: sa.Engine) -> sa.Engine:
    """For an engine that the store has made."""
    may_cache = engine.url.query.get("prepared_statement_cache_size") != "0"

    def on_connect(connection: Any, record: Any) -> None:
        record.info["seawall_healthy_at"] = clock.real_now()
        driver = record.driver_connection
        # Behind PgBouncer, a prepared statement is lost with its transaction.
        if engine.driver == "psycopg" and not _is_direct(connection, driver.info.backend_pid):
            driver.prepare_threshold = None
        elif engine.driver == "asyncpg" and may_cache and _is_direct(connection, driver.get_server_pid()):
            cache_asyncpg_statements(connection)

    def ping(connection: Any, record: Any, proxy: object) -> None:
        """As `pool_pre_ping`, but a busy worker does not pay a round trip for each message."""
        if clock.real_now() - record.info.pop("seawall_healthy_at", -math.inf) > _HEALTHY_FOR:
            try:
                engine.dialect.do_ping(connection)
            except Exception as error:
                raise sa.exc.InvalidatePoolError from error

    if engine.name != "sqlite":
        sa.event.listen(engine, "connect", on_connect)
        sa.event.listen(engine, "checkout", ping)
    return _forgotten_on_fork(engine)


def _is_direct(connection: Any, announced_pid: int) -> bool:
    """Whether it reaches PostgreSQL with no pooler between. A pooler gives out made-up process ids."""
    cursor = connection.cursor()
    cursor.execute("SELECT pg_backend_pid()")
    pid: int = cursor.fetchone()[0]
    cursor.close()
    connection.rollback()
    return pid == announced_pid


def _settings_of(engine: sa.Engine) -> tuple[sa.URL, dict[str, Any]]:
    """Its URL and execution options, which suit any driver. `connect_args` do not, and TLS must not get lost."""
    _, from_url = engine.dialect.create_connect_args(engine.url)
    names = connect_argument_names(engine.pool)
    if tls := [name for name in names if name.startswith("ssl") and name not in from_url]:
        raise ValueError(
            f"the engine has {', '.join(tls)} in connect_args, and the store needs both a sync and an async engine. "
            "One made from the URL would connect without that: give both, as Store(engine, async_engine=...)"
        )
    return engine.url, dict(engine.get_execution_options())


def _with_driver(url: sa.URL, drivers: list[str]) -> sa.URL:
    driver = next(filter(find_spec, drivers), drivers[0])
    # asyncpg has its own name for libpq's `sslmode`.
    old, new = ("sslmode", "ssl") if driver == "asyncpg" else ("ssl", "sslmode")
    if (driver == "asyncpg" or url.drivername.endswith("+asyncpg")) and old in url.query:
        url = url.difference_update_query([old]).update_query_dict({new: str(url.query[old])})
    if driver != "asyncpg":  # the others refuse this option
        url = url.difference_update_query(["prepared_statement_cache_size"])
    if driver == "aiomysql":  # it has no such setting, and uses TLS only when asked
        url = url.difference_update_query(["ssl_disabled"])
    return url.set(drivername=f"{url.get_backend_name()}+{driver}")


def _options(url: sa.URL) -> dict[str, Any]:
    on_sqlite = url.get_backend_name() == "sqlite"
    # SQLite's `timeout` is the wait for its one write lock.
    name, seconds = ("timeout", 30) if on_sqlite else ("connect_timeout", 10)
    if url.get_driver_name() in ("asyncpg", "pg8000"):
        name = "timeout"
    connect_args: dict[str, Any] = {} if name in url.query else {name: seconds}
    if url.get_driver_name() == "asyncpg":  # it prepares every statement, and PgBouncer would mix up the names
        connect_args |= {"statement_cache_size": 0, "prepared_statement_cache_size": 0}
        connect_args["prepared_statement_name_func"] = lambda: f"seawall_{uuid.uuid4().hex}"
    return {"pool_size": 12, "max_overflow": 28, "pool_use_lifo": True, "connect_args": connect_args}


def _async_options(url: sa.URL) -> dict[str, Any]:
    if url.get_backend_name() == "sqlite" and sa.__version__.startswith("2.0."):
        # Most of these releases cannot stop the thread of a pooled aiosqlite connection, so the process never exits.
        return {"poolclass": sa.NullPool, "connect_args": _options(url)["connect_args"]}
    return _options(url)


def _forgotten_on_fork(engine: sa.Engine) -> sa.Engine:
    _made_here.add(engine)
    return engine


def _forget_connections() -> None:
    for engine in _made_here.living():
        engine.dispose(close=False)


after_fork(_forget_connections)
