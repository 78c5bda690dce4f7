"""Keeps a copy of a response as it goes out, and ends the lease before the client can have all of it."""

import time
from collections.abc import Iterable

from seawall._server.problems import Header
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.endings import Ending
from seawall.durable._idempotency.keys import Keys, declared_length
from seawall.durable._idempotency.lease import Lease

# How long the end of a response waits to be stored. Not for good: the lock in the way may be the handler's own, in a
# transaction that its framework commits only after the response.
STORE_WAIT = 1.0


class Recorder:
    """`add` and `end` return the database task to wait for, up to `STORE_WAIT`, before anything more is sent."""

    def __init__(self, keys: Keys, lease: Lease) -> None:
        self._keys, self._lease = keys, lease
        self._head: tuple[int, list[Header]] | None = None
        self._body: bytearray | None = bytearray()
        self._size = 0
        self._give_up_at: float | None = None
        # The body's length, if the head tells it.
        self.length: int | None = None
        self.ended = False

    def start(self, status: int, headers: Iterable[Header]) -> None:
        self._head = status, list(headers)
        declared = next((value for name, value in self._head[1] if name.lower() == "content-length"), None)
        self.length = 0 if status in (204, 304) else declared_length(declared)

    def add(self, chunk: bytes, *, last: bool = False) -> DatabaseTask[None] | None:
        if self.ended or self._head is None:
            return None
        self._size += len(chunk)
        if self._size > self._keys.max_response_bytes:
            self._body = None
        elif self._body is not None:
            self._body += chunk
        if self.length is not None and self._size >= self.length:
            return self._end_with(self._body)
        return self._end_with(self._body if self.length is None else None) if last else None

    def end(self, error: BaseException | None = None) -> DatabaseTask[None] | None:
        """The handler is over. If its response is not, it has failed."""
        if self._head is not None and self._size:
            return self._end_with(None)
        self.ended = True
        return self._lease.end(self._lease.ending_for(error))

    def client_left(self) -> float:
        """For how many more seconds the response is worth making, for the retry that will ask for it."""
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + self._keys.store._database.lease
        return 0.0 if self.ended or self._body is None else max(0.0, self._give_up_at - time.monotonic())

    def _end_with(self, body: bytearray | None) -> DatabaseTask[None] | None:
        assert self._head is not None
        self.ended, self._body = True, None
        return self._lease.end(Ending(*self._head, None if body is None else bytes(body)))
