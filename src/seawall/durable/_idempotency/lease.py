"""One request's hold on its key, and what is written when the request ends."""

import time
import uuid
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa

from seawall._calls.classify.classifier import causes
from seawall._calls.trail import Trail
from seawall._headers import names
from seawall._server import problems
from seawall._server.failures import failure_of
from seawall._server.problems import Answer
from seawall._util import events
from seawall.durable._idempotency import caller_transaction, endings, identity, responses, table
from seawall.durable._idempotency.caller_transaction import Cursor
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.endings import Ending, KeyDecision
from seawall.durable._idempotency.events import KeyOverrun, ResponseNotKept
from seawall.durable._idempotency.undoing import StillRunning
from seawall.durable._store import Tx

if TYPE_CHECKING:
    from seawall.durable._idempotency.keys import Keys

current_lease: ContextVar["Lease | None"] = ContextVar("seawall.idempotency", default=None)
# After so many, on a database that takes other writes, it is the body that does not fit.
_MOST_REFUSED_WRITES = 3


class KeyLost(RuntimeError):
    """The key was undone, or another request has taken it over. The transaction must not commit."""


class Lease:
    """An adapter runs the handler inside `with lease:`, and then calls `end`. The handler sees it as a `Claim`."""

    def __init__(self, keys: "Keys", caller: tuple[str, ...], key: str, *, atomic: bool) -> None:
        self.key, self.digest = key, identity.key_digest(caller, key)
        self.token, self.atomic = uuid.uuid4().hex, atomic
        # It was taken over from a request that had died.
        self.resumed = False
        # If set, the client must get this, whatever the handler makes of the error that it was given.
        self.refusal: Answer | None = None
        self.keys, self.caller, self._trail = keys, caller, Trail()
        self._completing = False
        self._refused_writes = 0
        self._ending: Ending | None = None
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        self._reset = current_lease.set(self)
        self._trail.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._trail.__exit__()
        with suppress(ValueError):  # left in another context than it was entered in
            current_lease.reset(self._reset)

    def ending_for(self, error: BaseException | None) -> Ending:
        """For a handler that gave no response. It is what Seawall's middleware answers, on whichever side that is."""
        if error is not None and (failure := failure_of(error)) is not None:
            return Ending(*problems.failure_answer(failure))
        return Ending(*responses.problem("outcome_unknown", self.keys.docs_url))

    def is_refusal(self, error: BaseException) -> bool:
        """Whether `refusal` says all that there is to say of this error."""
        return self.refusal is not None and any(isinstance(each, KeyLost | StillRunning) for each in causes(error))

    def end(self, ending: Ending) -> DatabaseTask[None] | None:
        """Start to store the ending, or to free the key. Only the first call counts. It does not block."""
        if self._ending is not None:
            return None
        if self.refusal is not None:
            ending = Ending(503, [], b"")
        elif ending.body is not None and len(ending.body) > self.keys.max_response_bytes:
            ending = ending._replace(body=None)
        self._ending = self._marked(ending) if self.refusal is None else ending
        return self.keys.renewer.settle(self)

    def write_ending(self, connection: sa.Connection) -> None:
        ending = self._ending
        assert ending is not None
        if self._completing or self._refused_writes:
            connection.execute(table.RENEW, self.renewal)  # waits for the handler's transaction, if that is still open
        if self._refused_writes >= _MOST_REFUSED_WRITES:
            ending = ending._replace(body=None)
        while (record := table.read(connection, self.digest)) is not None and record.holder == self.token:
            try:
                if record.state == table.DONE or self._write_over(connection, record.state, ending):
                    return
            except sa.exc.DBAPIError:
                self._refused_writes += 1
                raise
        if ending.status < 400 and not ending.is_failure and not self._completing:
            events.emit(KeyOverrun())

    @property
    def renewal(self) -> dict[str, Any]:
        return {"this": self.digest, "held_by": self.token, "lease": self.keys.times["lease"]}

    @property
    def is_past_keeping(self) -> bool:
        return time.monotonic() - self._began > self.keys.keep

    def commit(self, tx: Tx | Cursor, ending: Ending, effect: str) -> bool:
        """Complete the key in the handler's transaction. False if this request has done so before."""
        self._completing = True
        values = {"state": table.COMMITTED, "effect": effect, **self._columns(self._marked(ending))}
        if caller_transaction.write(tx, table.CHANGE, values | self._expecting(table.RUNNING)):
            return True
        record = caller_transaction.read(tx, self.digest)
        if record is not None and (record.holder, record.state) == (self.token, table.COMMITTED):
            return False
        undone = record is not None and record.state == table.UNDONE
        self.refusal = self.keys.refuse("key_undone" if undone else "key_in_use")
        raise KeyLost("the key was undone" if undone else "this request no longer holds its key")

    def _write_over(self, connection: sa.Connection, state: str, ending: Ending) -> bool:
        committed = state == table.COMMITTED
        rolled_back = self._completing and not committed
        decision_for = endings.decision_for(ending, committed=committed, rolled_back=rolled_back, atomic=self.atomic)
        values = self._expecting(state) | {"lease": 0}
        if decision_for is KeyDecision.FREE:
            # The row of a resumed key stays, for an undo to know that the first request may have had its effect.
            statement = table.CHANGE if self.resumed else table.DELETE
            return bool(connection.execute(statement, values | {"holder": ""} if self.resumed else values).rowcount)
        values["state"] = table.DONE
        if decision_for is KeyDecision.STORE:
            if rolled_back and ending.status < 400:  # its commit failed after it had answered
                ending = self.ending_for(None)
            values |= self._columns(ending)
            if not committed:
                in_doubt = not self.atomic and (rolled_back or (self.resumed and ending.status >= 400))
                values["effect"] = endings.effect(ending, in_doubt=in_doubt)
        written = bool(connection.execute(table.CHANGE, values).rowcount)
        if written and decision_for is KeyDecision.STORE and ending.body is None:
            events.emit(ResponseNotKept(ending.status))
        return written

    def _expecting(self, state: str) -> dict[str, Any]:
        return {"this": self.digest, "held_by": self.token, "seen_state": state, **self.keys.times}

    def _columns(self, ending: Ending) -> dict[str, Any]:
        return responses.columns(*ending, cookies=self.keys.replay_cookies)

    def _marked(self, ending: Ending) -> Ending:
        """With the marks that Seawall's middleware adds. If it is further out, it adds them too late to be stored."""
        headers = ending.headers
        if self._trail.degraded:
            headers = [header for header in headers if header[0].lower() != names.DEGRADED.lower()]
        return ending._replace(headers=problems.marked(ending.status, headers, self._trail, None))
