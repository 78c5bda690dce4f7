"""One idempotency key for each logical write, however often it is sent.

Inside `protect`, the whole function is retried, and it builds its requests anew. So each write is compared with those
of the function's earlier attempts, and reuses the key of the one that it matches.

A write that matches none, while an earlier write has still to be repeated, is not sent. It may be a new write, or the
earlier one with a new timestamp. A new key could charge a card twice, and the old key could bring back a wrong answer.
"""

import hashlib
import itertools
import math
import re
import uuid
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from seawall._calls.attempt import Attempt
from seawall._calls.errors import Rejected
from seawall._http_client.bodies import peek

_BOUNDARY = re.compile(r'boundary="?([^";\s]+)', re.IGNORECASE)

_sequence = itertools.count()


class ChangedWrite(Rejected):
    """A retried function made a write that may or may not be one of those that it had made before."""

    reason = "changed_write"


@dataclass(eq=False)
class KeyedWrite:
    identity: Hashable = None
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    # Sends that may have reached the server.
    sends: int = 0
    # When it was last begun, and when the server gave its final answer, as numbers from `_sequence`.
    began: int = -1
    settled: float = math.inf

    def settle(self) -> None:
        """Record that the server has given its final answer to this write."""
        self.settled = next(_sequence)


def identity(method: str, url: object, body: Iterable[object], content_type: str | None) -> Hashable:
    """What a repeat of this write would have in common with it. A body that can be read only once matches nothing."""
    # A multipart boundary is random for each request, so it is left out of the comparison.
    boundary = found[1].encode() if (found := _BOUNDARY.search(content_type or "")) else b""
    digest = hashlib.sha256()
    for source in body:
        for chunk in peek(source):
            if chunk is None:
                return object()
            digest.update(chunk.replace(boundary, b"") if boundary else chunk)
        digest.update(b"\0")
    return method, str(url), digest.digest()


def write_for(attempt: Attempt, identify: Callable[[], Hashable]) -> KeyedWrite | None:
    """The earlier write that this request repeats, or else a new one. None if it may be either."""
    around = list(attempts_around(attempt))
    if not around:
        return KeyedWrite()
    identity = identify()
    with around[-1].state.lock:
        write_logs: list[_WriteLog] = [each.call.memo.setdefault(__name__, _WriteLog()).of(each) for each in around]
        write = next(filter(None, (write_log.earlier(identity) for write_log in write_logs)), None)
        if write is None:
            if any(write_log.awaits_a_repeat() for write_log in write_logs):
                return None
            write = KeyedWrite(identity)
        for write_log in write_logs:
            write_log.enter(write)
        write.began = next(_sequence)
        return write


def attempts_around(attempt: Attempt) -> Iterator[Attempt]:
    """The enclosing attempts that can be retried, of whatever dependency, innermost first."""
    scope = attempt.outer
    while scope is not None:
        if isinstance(scope, Attempt) and scope.owner is None:
            yield scope
        scope = scope.outer


class _WriteLog:
    """The writes that were made within one protected call."""

    def __init__(self) -> None:
        self._all: dict[KeyedWrite, None] = {}
        self._number = 0
        # The writes of earlier attempts that this attempt has not repeated yet.
        self._by_identity: dict[Hashable, deque[KeyedWrite]] = {}
        self._missing: set[KeyedWrite] = set()
        self._awaited: list[KeyedWrite] = []
        # When the latest write that this attempt has repeated was first begun.
        self._resumed_at = -1

    def of(self, attempt: Attempt) -> "_WriteLog":
        """This log, made ready for `attempt`. At the start of an attempt, no earlier write has been repeated."""
        if attempt.call.attempts != self._number:
            self._number, self._resumed_at = attempt.call.attempts, -1
            self._by_identity, self._missing, self._awaited = {}, set(self._all), list(self._all)
            for write in self._all:
                self._by_identity.setdefault(write.identity, deque()).append(write)
        return self

    def earlier(self, identity: Hashable) -> KeyedWrite | None:
        alike = self._by_identity.get(identity)
        while alike:
            if (write := alike.popleft()) in self._missing:
                return write
        return None

    def enter(self, write: KeyedWrite) -> None:
        self._all[write] = None
        if write in self._missing:
            self._missing.remove(write)
            self._resumed_at = max(self._resumed_at, write.began)

    def awaits_a_repeat(self) -> bool:
        """Whether this attempt has yet to repeat a write that an earlier attempt sent.

        A function may resume part-way. So it may skip a write that had its answer before a repeated write was begun.
        """
        while self._awaited:
            write = self._awaited[-1]
            if write in self._missing and write.sends and write.settled > self._resumed_at:
                return True
            self._awaited.pop()
        return False
