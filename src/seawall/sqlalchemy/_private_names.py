"""Every undocumented name of SQLAlchemy that Seawall uses, checked when this file is imported."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from sqlalchemy import NullPool, Pool, QueuePool, create_engine, util
from sqlalchemy.pool import base
from sqlalchemy.util import concurrency, queue

from seawall._util.version_checks import require, unsupported


def connect_function(pool: Pool) -> Callable[[Any], Any]:
    """What the pool now calls, with a connection record, to open a connection."""
    return pool._invoke_creator


def replace_connect_function(pool: Pool, connect: Callable[[Any], Any]) -> None:
    """The `do_connect` event will not do: `creator=` bypasses it, and a listener that connects silences later ones."""

    @functools.wraps(pool._creator)  # `connect_argument_names` looks through the wrapper.
    def creator(connection_record: Any = None) -> Any:
        return connect(connection_record)

    pool._creator = creator


def connect_argument_names(pool: Pool) -> Iterable[str]:
    """SQLAlchemy keeps an engine's `connect_args` only in the closure of the function that connects."""
    connect = inspect.unwrap(pool._creator)
    return inspect.getclosurevars(connect).nonlocals.get("cparams", ()) if inspect.isfunction(connect) else ()


def idle_connections(pool: QueuePool) -> Any:
    """The queue in whose `get(block, timeout)` a caller waits for a connection. It raises `Empty` on a timeout."""
    return pool._pool


def most_connections(pool: QueuePool) -> int | None:
    return None if pool._max_overflow < 0 else pool.size() + pool._max_overflow


def cache_asyncpg_statements(connection: Any) -> None:
    """For an adapted connection that was made with `prepared_statement_cache_size=0`. It gets the default size."""
    require("SQLAlchemy", connection, "_prepared_statement_cache")
    connection._prepared_statement_cache = util.LRUCache(100)


def record_of(proxy: Any) -> Any:
    """The pool's entry for a connection, or None if it is detached. A first connection's proxy has no `info`."""
    return proxy._connection_record


def _check() -> None:
    require("SQLAlchemy", concurrency, "greenlet_spawn", "in_greenlet")
    require("SQLAlchemy", queue, "Empty")
    if not hasattr(util, "await_"):
        require("SQLAlchemy", util, "await_only")
    # None of these objects opens a connection.
    stand_in: Any = type("Connection", (), {"rollback": lambda self: None, "close": lambda self: None})
    pool = QueuePool(lambda: stand_in())
    require("SQLAlchemy", pool, "_creator", "_invoke_creator", "_pool", "_max_overflow")
    require("SQLAlchemy", pool._pool, "get")
    proxy = pool.connect()
    require("SQLAlchemy", proxy, "_connection_record")
    require("SQLAlchemy", base, "_ConnectionFairy")
    if not inspect.ismemberdescriptor(vars(base._ConnectionFairy).get("dbapi_connection")):
        raise unsupported("SQLAlchemy", "slot dbapi_connection in the pool's proxy")
    proxy.close()
    driver = type("Driver", (), {"paramstyle": "qmark", "sqlite_version_info": (3, 40)})
    engine = create_engine("sqlite://", module=driver, poolclass=NullPool, connect_args={"marker": True})
    if "marker" not in connect_argument_names(engine.pool):
        raise unsupported("SQLAlchemy", "cparams in the closure of its connect function")


_check()

Empty = queue.Empty
PoolProxy = base._ConnectionFairy
greenlet_spawn, in_greenlet = concurrency.greenlet_spawn, concurrency.in_greenlet
# SQLAlchemy 2.1 renamed it.
await_: Callable[[Any], Any] = getattr(util, "await_", None) or util.await_only
