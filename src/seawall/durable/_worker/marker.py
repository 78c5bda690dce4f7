"""`Marker`, a row that shows afterwards whether a saga's local step has committed some of its writes by itself.

It does for a step what a fence's first statement does for a handler. It is written only before something that may
commit, and deleted just before the real commit, so an ordinary step pays nothing for it.
"""

import uuid

import sqlalchemy as sa

from seawall.durable._db.schema import handler_transactions
from seawall.durable._db.sql import Dialect, Write
from seawall.durable._queue import inbox

_DELETE = sa.delete(handler_transactions).where(
    *(handler_transactions.c[name] == sa.bindparam(name, type_=sa.String()) for name in ("digest", "lease"))
)


class Marker:
    """For one attempt. All the attempts of a step share a `digest`."""

    __slots__ = ("_dialect", "_token", "digest")

    def __init__(self, dialect: Dialect, digest: str) -> None:
        self._dialect, self.digest, self._token = dialect, digest, ""

    @property
    def was_written(self) -> bool:
        return bool(self._token)

    def writing(self, limit: float) -> Write:
        """Its row count is 0 if an earlier run of it still stands."""
        self._token = self._token or uuid.uuid4().hex
        return inbox.beginning(self._dialect, [(self.digest, self._token)], limit)

    def deleting(self) -> Write:
        return Write(_DELETE, {"digest": self.digest, "lease": self._token})

    def committed(self, connection: sa.Connection) -> list[Write]:
        """For each attempt of the step whose marker has committed, the statement that deletes it."""
        tokens = inbox.look_up(connection, self._dialect, [self.digest]).begun.get(self.digest, ())
        return [Write(_DELETE, {"digest": self.digest, "lease": token}) for token in tokens]
