"""Wakes this process's workers when a publisher commits. The others find the message by polling.

`NOTIFY` would reach them sooner, but PostgreSQL commits the transactions that use it one at a time.
"""

import os
from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy.orm import Session


class Wakers:
    def __init__(self) -> None:
        self._by_process: dict[Callable[[], None], int] = {}

    def add(self, wake: Callable[[], None]) -> None:
        self._by_process[wake] = os.getpid()

    def discard(self, wake: Callable[[], None]) -> None:
        self._by_process.pop(wake, None)

    def wake(self, *_: object) -> None:
        for wake, process in list(self._by_process.items()):
            if process == os.getpid():
                wake()

    def wake_on_commit(self, tx: Session | sa.Connection) -> None:
        # SQLAlchemy's registry of listeners goes by address, which a later session may share, so `tx` keeps the note.
        if self._by_process and self not in (listening := vars(tx).setdefault("_seawall_wakers", set())):
            listening.add(self)
            sa.event.listen(tx, "after_commit" if isinstance(tx, Session) else "commit", self.wake)
