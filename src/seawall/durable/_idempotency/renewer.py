"""One process's background work: it renews leases, stores what could not be stored at once, and purges.

It is a thread, so a handler that blocks the event loop keeps its lease. The thread ends when nothing is held.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from seawall._util import events
from seawall._util.clock import real_now
from seawall.durable._db.database import Database
from seawall.durable._idempotency import table
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.events import KeyTrouble
from seawall.durable._idempotency.lease import Lease
from seawall.durable._queue import failure_history

T = TypeVar("T")

_THREADS = 8
_PURGE_EVERY = 600


class LeaseRenewer:
    def __init__(self, database: Database) -> None:
        self.pid = os.getpid()
        self._database = database
        # Not the shared `ThreadPool`: this work must queue, and a response must be stored even as the process exits.
        self._for_requests = ThreadPoolExecutor(_THREADS, "seawall-keys")
        # A separate pool, so that a flood of requests cannot delay the renewal of running ones.
        self._for_maintenance = ThreadPoolExecutor(2, "seawall-keys-maintenance")
        self._lock = threading.Lock()
        # When each lease was last renewed. The references are weak, so a lease that its adapter has dropped runs out.
        self._held: weakref.WeakKeyDictionary[Lease, float] = weakref.WeakKeyDictionary()
        self._unsettled: dict[Lease, DatabaseTask[None]] = {}
        self._running = False
        self._purge_at = 0.0

    def send(self, work: Callable[[sa.Connection], T]) -> DatabaseTask[T]:
        return DatabaseTask(self._for_requests, self._database, work)

    def hold(self, lease: Lease) -> None:
        now = real_now()
        with self._lock:
            self._held[lease] = now
            must_start, self._running = not self._running, True
            if must_purge := now >= self._purge_at:
                self._purge_at = now + _PURGE_EVERY
        # Under gevent, starting a thread lets other greenlets run, and one that met the lock could freeze them all.
        if must_start:
            try:
                threading.Thread(target=self._run, name="seawall-keys-leases", daemon=True).start()
            except RuntimeError:
                self._running = False
                raise
        if must_purge:
            threading.Thread(target=self._purge, name="seawall-keys-purge", daemon=True).start()

    def settle(self, lease: Lease) -> DatabaseTask[None]:
        """Write the lease's ending. Until that works it is tried again, and the lease stays held."""
        database_task = self.send(lease.write_ending)
        with self._lock:
            self._unsettled[lease] = database_task
        database_task.future.add_done_callback(partial(self._settled, lease))
        return database_task

    def _settled(self, lease: Lease, future: Future[None]) -> None:
        if future.cancelled():
            return
        if (error := future.exception()) is not None:
            events.emit(KeyTrouble("storing a response", failure_history.summarize(error)))
        if error is None or lease.is_past_keeping:
            with self._lock:
                self._unsettled.pop(lease, None)
                self._held.pop(lease, None)

    def _run(self) -> None:
        seconds = self._database.lease
        while True:
            time.sleep(min(seconds / 6, 1))
            with self._lock:
                if not self._held:
                    self._running = False
                    return
            renew = partial(self._renew, real_now() - seconds / 3)
            for doing, step in (("renewing leases", renew), ("storing a response", self._settle_again)):
                try:
                    step()
                except Exception as error:  # if this thread ended, no lease would be renewed again
                    events.emit(KeyTrouble(doing, failure_history.summarize(error)))

    def _renew(self, older_than: float) -> None:
        with self._lock:
            due = [lease for lease, renewed in self._held.items() if renewed <= older_than]
        if due:
            database_task = DatabaseTask(self._for_maintenance, self._database, partial(self._write_renewals, due))
            database_task.block(self._database.lease / 3)
            database_task.abandon()
            database_task.result()

    def _write_renewals(self, due: list[Lease], connection: sa.Connection) -> None:
        began = real_now()
        free = table.unlocked(connection, self._database.dialect, [lease.digest for lease in due])
        if due := [lease for lease in due if lease.digest in free]:
            connection.execute(table.RENEW, [lease.renewal for lease in due])
        with self._lock:
            self._held.update({lease: began for lease in due if lease in self._held})

    def _settle_again(self) -> None:
        with self._lock:
            unsettled = list(self._unsettled.items())
        for lease, database_task in unsettled:
            if not database_task.future.done():
                if database_task.future.running():
                    database_task.abandon()
            elif database_task.future.cancelled() or database_task.future.exception() is not None:
                self.settle(lease)

    def _purge(self) -> None:
        try:
            table.purge(self._database)
        except Exception as error:
            events.emit(KeyTrouble("purging", failure_history.summarize(error)))
