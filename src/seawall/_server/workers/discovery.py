"""Finds the pool that the current request runs in.

Servers do not tell an application how many workers it has. Gunicorn's worker and gRPC's executor are found on the
stack, once, and anyio's limiter through its public interface. Under any other server there is no pool, and no rule.
"""

import asyncio
import logging
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Container
from typing import Any

from seawall._server.workers.pools import AsyncThreadPool, ProcessPool, WorkerPool
from seawall._server.workers.shared_file import open_shared_file
from seawall._util import events
from seawall._util.forks import after_fork
from seawall._util.text import describe_error

_GUNICORN_SYNC, _GUNICORN_THREADS = "gunicorn.workers.sync", "gunicorn.workers.gthread"


class _Found:
    """The pools of this process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.has_looked_for_gunicorn = False
        self.gunicorn: WorkerPool | None = None
        self.by_executor: weakref.WeakKeyDictionary[Any, WorkerPool] = weakref.WeakKeyDictionary()
        self.of_thread = threading.local()


_found = _Found()


def gunicorn_pool() -> WorkerPool | None:
    """Call this in a request that gunicorn serves. Its gevent and eventlet workers have no pool."""
    if not _found.has_looked_for_gunicorn:
        with _found.lock:
            if not _found.has_looked_for_gunicorn:
                _found.gunicorn = _look_for_gunicorn()
                _found.has_looked_for_gunicorn = True
    return _found.gunicorn


def executor_pool() -> WorkerPool | None:
    """The pool of the `ThreadPoolExecutor` that this thread belongs to, as under a blocking gRPC server."""
    if not hasattr(_found.of_thread, "pool"):
        reference = _variable_on_stack("executor_reference", ("concurrent.futures.thread",))
        executor = reference and reference()
        size = getattr(executor, "_max_workers", None)
        with _found.lock:
            _found.of_thread.pool = size and _found.by_executor.setdefault(executor, WorkerPool(size))
    pool: WorkerPool | None = _found.of_thread.pool
    return pool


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


def _look_for_gunicorn() -> WorkerPool | None:
    try:
        if (worker := _variable_on_stack("self", (_GUNICORN_THREADS,))) is not None:
            # Each threaded process has a queue of its own, so it need not know of the others.
            return WorkerPool(worker.cfg.threads)
        if (worker := _variable_on_stack("self", (_GUNICORN_SYNC,))) is None:
            return None
        if worker.cfg.workers < 2:
            return WorkerPool(1)
        # The listening socket tells apart two servers that have the same process id, as in two containers.
        server = f"{worker.ppid}-{os.fstat(worker.sockets[0].fileno()).st_ino}"
        return ProcessPool(worker.cfg.workers, open_shared_file(server))
    except OSError as error:
        reason = f"they cannot share a file ({describe_error(error)}). Set TMPDIR to a folder that they can write to"
    except AttributeError as error:
        reason = f"this release of gunicorn is not supported ({describe_error(error)}). Upgrade Seawall"
    events.log(logging.WARNING, "workers", f"a hung route can take all of gunicorn's workers, since {reason}")
    # With no view of the other workers, it is still known that this one should not wait for a dependency.
    return WorkerPool(1)


def _variable_on_stack(name: str, modules: Container[str]) -> Any:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in modules and name in frame.f_locals:
            return frame.f_locals[name]
    return None


def _forget() -> None:
    global _found
    _found = _Found()


# A child process has neither its parent's threads nor its lock on the shared file.
after_fork(_forget)
