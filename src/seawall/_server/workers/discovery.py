"""Finds the pool that the current request runs in.

WSGI does not tell an application how many workers it has. So the objects of gunicorn, waitress and gRPC are found on
the stack, once. uWSGI and anyio have public interfaces. Under any other server there is no pool, and no rule applies.
"""

import asyncio
import logging
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from seawall._server.workers.pools import AsyncThreadPool, ProcessPool, WorkerPool
from seawall._server.workers.shared_file import open_shared_file
from seawall._util import events
from seawall._util.forks import after_fork
from seawall._util.text import describe_error


class _FoundPools:
    """The pools of this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # By the server's own object that runs the pool.
        self.by_owner: weakref.WeakKeyDictionary[Any, WorkerPool] = weakref.WeakKeyDictionary()
        # A thread belongs to one pool for life, so each looks only once.
        self.of_thread = threading.local()


_found = _FoundPools()


def wsgi_pool(environ: Mapping[str, Any]) -> WorkerPool | None:
    if "gunicorn.socket" in environ:
        # The gevent and eventlet workers have no pool. Each request there is a new "thread", which would look again.
        if "gunicorn.workers.base_async" in sys.modules:
            return None
        return _pool_of_this_thread("gunicorn", _gunicorn_pool)
    if "uwsgi.version" in environ:
        return _pool_of_this_thread("uWSGI", _uwsgi_pool)
    if "waitress.client_disconnected" in environ:
        return _pool_of_this_thread("waitress", _waitress_pool)
    return None


def grpc_pool() -> WorkerPool | None:
    """Call this in a handler that runs on a thread."""
    return _pool_of_this_thread("gRPC", _executor_pool)


class AnyioPools:
    """Gives the pool of anyio's threads, of which each event loop has its own."""

    def __init__(self) -> None:
        self._latest: tuple[weakref.ref[asyncio.AbstractEventLoop], WorkerPool] | None = None

    def of(self, loop: asyncio.AbstractEventLoop) -> WorkerPool | None:
        if (latest := self._latest) is not None and latest[0]() is loop:
            return latest[1]
        # An application that has not imported anyio runs nothing on its threads.
        if (to_thread := sys.modules.get("anyio.to_thread")) is None:
            return None
        pool = AsyncThreadPool(to_thread.current_default_thread_limiter())
        self._latest = weakref.ref(loop), pool
        return pool


def _pool_of_this_thread(server: str, look: Callable[[], WorkerPool | None]) -> WorkerPool | None:
    if not hasattr(_found.of_thread, "pool"):
        try:
            _found.of_thread.pool = look()
        except AttributeError as error:
            _warn(server, f"this release of it is not supported ({describe_error(error)}). Upgrade Seawall")
            _found.of_thread.pool = None
    pool: WorkerPool | None = _found.of_thread.pool
    return pool


def _gunicorn_pool() -> WorkerPool | None:
    if (worker := _variable_on_stack("self", "gunicorn.workers.gthread")) is not None:
        # Each threaded process has a queue of its own, so it need not know of the others.
        return _pool_of(worker, lambda: WorkerPool(worker.cfg.threads))
    if (worker := _variable_on_stack("self", "gunicorn.workers.sync")) is None:
        return None
    return _pool_of(worker, lambda: _processes("gunicorn", worker.cfg.workers, worker.ppid, worker.sockets[0].fileno()))


def _uwsgi_pool() -> WorkerPool | None:
    uwsgi: Any = sys.modules.get("uwsgi")
    if "gevent" in uwsgi.opt or "async" in uwsgi.opt:
        return None
    if uwsgi.cores > 1:
        return _pool_of(uwsgi, lambda: WorkerPool(uwsgi.cores))
    return _pool_of(uwsgi, lambda: _processes("uWSGI", uwsgi.numproc, uwsgi.masterpid(), uwsgi.sockets[0]))


def _waitress_pool() -> WorkerPool | None:
    # The outermost frame of this module is that of the dispatcher, which owns the threads.
    dispatcher = _variable_on_stack("self", "waitress.task")
    return dispatcher and _pool_of(dispatcher, lambda: WorkerPool(len(dispatcher.threads)))


def _executor_pool() -> WorkerPool | None:
    reference = _variable_on_stack("executor_reference", "concurrent.futures.thread")
    executor = reference and reference()
    return executor and _pool_of(executor, lambda: WorkerPool(executor._max_workers))


def _pool_of(owner: object, make: Callable[[], WorkerPool]) -> WorkerPool:
    with _found.lock:
        if owner not in _found.by_owner:
            _found.by_owner[owner] = make()
        return _found.by_owner[owner]


def _processes(server: str, count: int, master: int, listening_socket: int) -> WorkerPool:
    """The pool of single-threaded processes that accept connections from one socket."""
    if count > 1:
        try:
            # The socket tells apart two servers whose masters have the same process id, as in two containers.
            return ProcessPool(count, open_shared_file(f"{master}-{os.fstat(listening_socket).st_ino}"))
        except OSError as error:
            _warn(server, f"they cannot share a file ({describe_error(error)}). Set TMPDIR to a writable folder")
    # A pool of one refuses nothing, but still keeps its calls from waiting for a dependency to recover.
    return WorkerPool(1)


def _variable_on_stack(name: str, module: str) -> Any:
    """Its value in the outermost frame of that module that has it, or None."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == module]
    return next((frame.f_locals[name] for frame in reversed(frames) if name in frame.f_locals), None)


def _warn(server: str, reason: str) -> None:
    events.log(logging.WARNING, "workers", f"a hung route can take all the workers of {server}, since {reason}")


def _forget() -> None:
    global _found
    _found = _FoundPools()


# A child process has neither its parent's threads nor its lock on the shared file.
after_fork(_forget)
