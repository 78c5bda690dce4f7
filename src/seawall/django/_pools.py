"""Keeps a handler that has outlived its timeout from starving or spoiling Django's pool of psycopg connections."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_resizing = threading.Lock()


@contextmanager
def one_larger(pool: Any) -> Iterator[None]:
    """The pool cannot disown a connection that a thread still has. That one is cut, so the server sees no more."""
    _resize(pool, 1)
    try:
        yield
    finally:
        _resize(pool, -1)


def close_for_good(connection: Any) -> None:
    """A pool would take a cut connection for a sound one, unless a statement had failed on it."""
    if getattr(connection, "pool", None) and connection.connection is not None:
        connection.connection.close()
    connection.close()


def _resize(pool: Any, change: int) -> None:
    with _resizing:
        pool.resize(pool.min_size + change, pool.max_size + change)
