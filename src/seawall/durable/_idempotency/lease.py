"""`Lease` is one request's hold on its key, and writes how the request ended. `Recorder` copies the response for it."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from seawall._calls.classify.causes import causes
from seawall._calls.trail import LastingTrail
from seawall._headers import names
from seawall._server import problems
from seawall._server.failures import drop_retry_after, failure_of
from seawall._server.problems import Answer, Header
from seawall._server.request_calls import RequestCalls, enclosing_request
from seawall._server.tasks import Task, TaskFinder
from seawall._util import events
from seawall._util.clock import real_now
from seawall._util.pauses import Latch
from seawall.durable._idempotency import identity, responses, table
from seawall.durable._idempotency.database_task import DatabaseTask
from seawall.durable._idempotency.events import KeyOverrun, ResponseNotKept
from seawall.durable._idempotency.responses import Ending, KeyDecision
from seawall.durable._idempotency.table import CallerTx
from seawall.durable._store import Store

current_lease: ContextVar["Lease | None"] = ContextVar("seawall.idempotency", default=None)
_task_finder = TaskFinder(current_lease)
# What an adapter waits for, by `block` or `wait`, before it sends the end of a response.
Storing = DatabaseTask[None] | Latch
# The end of a response waits this many seconds to be stored. The wait is bounded because the row may be locked by the
# handler's own transaction, which some frameworks commit only after the response.
STORE_WAIT = 1.0
# If the database takes other writes and refuses the response this often, the body is too large for it.
_MOST_REFUSED_WRITES = 3
# An ending that frees the key.
NOT_RUN = Ending(503, [], b"")


class KeyLost(RuntimeError):
    """The key was undone, or another request has taken it over. The transaction must not commit."""


class StillRunning(RuntimeError):
    """The request to undo is running, and is not `atomic`, so nothing can stop its effect. Undo it later."""


@dataclass(frozen=True)
class LeaseSettings:
    """The options of a service that its leases need. `keep` is in seconds."""

    store: Store
    keep: float
    max_response_bytes: int
    replay_cookies: bool
    docs_url: str | None

    @property
    def times(self) -> dict[str, int]:
        """The parameters that the table's statements take, in milliseconds."""
        return {"lease": round(self.store._database.lease * 1000), "keep": round(self.keep * 1000)}


class Lease:
    """An adapter runs the handler inside `with lease:`, and then calls `end`. The handler sees it as a `Claim`."""

    def __init__(
        self,
        settings: LeaseSettings,
        caller: tuple[str, ...],
        key: str,
        *,
        atomic: bool,
        settle: Callable[["Lease"], DatabaseTask[None]],
    ) -> None:
        """`settle` starts `write_ending` in the background, and repeats it until it works."""
        self.secret, self._settle = identity.response_secret(caller, key), settle
        self.key, self.digest = key, identity.key_digest(caller, key)
        self.token, self.atomic = uuid.uuid4().hex, atomic
        # Whether an earlier request with this key died on an atomic route, and so had no effect.
        self.resumed = False
        # If set, the client must get this, whatever the handler makes of the error that it was given.
        self.refusal: Answer | None = None
        self.settings, self.caller, self._trail = settings, caller, LastingTrail()
        # The request that Seawall's middleware serves, if it can tell whether the handler has had an effect.
        self._request: RequestCalls | None = None
        self._completing = False
        self._refused_writes = 0
        self._ending: Ending | None = None
        # Whether the handler had written by the time of its ending, or a task that it left behind has since.
        self._has_written = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._own_task: Task | None = None
        # Whether the ending will be stored only once the handler's tasks have ended.
        self.awaits_tasks = False
        self._began = real_now()

    def __enter__(self) -> Self:
        self._reset = current_lease.set(self)
        self._trail.__enter__()
        if (request := enclosing_request()) is not None and not request.has_had_effect:
            self._request = request
        return self

    def __exit__(self, *exception: object) -> None:
        self._trail.__exit__()
        with suppress(ValueError):  # left in another context than it was entered in
            current_lease.reset(self._reset)

    def watch_tasks(self, loop: asyncio.AbstractEventLoop, own_task: Task | None = None) -> None:
        """The handler may start tasks on this loop. `own_task` is the one that it runs in itself, if any."""
        self._loop, self._own_task = loop, own_task

    def ending_for(self, error: BaseException | None) -> Ending:
        """The ending of a handler that gave no response: what Seawall's own middleware answers for its error."""
        if error is not None and (failure := failure_of(error)) is not None:
            if not self.atomic:
                drop_retry_after(error)
            return Ending(*problems.failure_answer(failure))
        return Ending(*responses.problem("outcome_unknown", self.settings.docs_url))

    def headers_to_send(self, status: int, headers: Iterable[Header]) -> list[Header]:
        """The response's headers. If repeats will get this same failure, it must not tell the client to retry."""
        headers = list(headers)
        frees_key = (
            not self._trail.has_written and self._with_call_headers(Ending(status, headers, b"")).only_says_try_again
        )
        if status >= 400 and not self.atomic and not frees_key:
            return responses.without_retry_after(headers)
        return headers

    def is_refusal(self, error: BaseException) -> bool:
        """Whether this error only reports `refusal`, so that the adapter sends that and does not raise."""
        return self.refusal is not None and any(isinstance(each, KeyLost | StillRunning) for each in causes(error))

    def end(self, ending: Ending) -> Storing | None:
        """Start to store the ending, or to free the key. Only the first call counts. It does not block."""
        if self._ending is not None:
            return None
        if self.refusal is not None:
            ending = NOT_RUN
        elif ending.body is not None and len(ending.body) > self.settings.max_response_bytes:
            ending = ending._replace(body=None)
        self._has_written = self._trail.has_written and self.refusal is None
        self._ending = self._with_call_headers(ending) if self.refusal is None else ending
        frees_key = self._ending.only_says_try_again and not self._has_written
        if frees_key and self.refusal is None and not self.atomic and (loop := self._loop) and loop.is_running():
            return self._settle_after_tasks(loop)
        return self._settle(self)

    def _settle_after_tasks(self, loop: asyncio.AbstractEventLoop) -> Latch:
        """`asyncio.gather` lets its other tasks run on after an error. If one wrote, a repeat would write again."""
        self.awaits_tasks, stored = True, Latch()

        def settle(_: object) -> None:
            self._has_written |= self._trail.has_written
            self._settle(self).future.add_done_callback(lambda _: stored.open())

        # In an empty context, so that the wait is not one of the handler's tasks itself.
        Context().run(asyncio.run_coroutine_threadsafe, self._wait_for_tasks(), loop).add_done_callback(settle)
        return stored

    async def _wait_for_tasks(self) -> None:
        """A task that outlasts a lease is taken for background work."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.store._database.lease):
                while tasks := await _task_finder.with_tasks(self, lambda found: set(found) - {self._own_task}):
                    await asyncio.wait(tasks)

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
        return {"this": self.digest, "held_by": self.token, "lease": self.settings.times["lease"]}

    @property
    def is_past_keeping(self) -> bool:
        return real_now() - self._began > self.settings.keep

    def commit(self, tx: CallerTx, ending: Ending, effect: str) -> bool:
        """Complete the key in the handler's transaction. False if this request has done so before."""
        self._completing = True
        values = {"state": table.COMMITTED, "effect": effect, **self._columns(self._with_call_headers(ending))}
        if table.write_in(tx, table.CHANGE, values | self._expecting(table.RUNNING)):
            return True
        record = table.read_in(tx, self.digest)
        if record is not None and (record.holder, record.state) == (self.token, table.COMMITTED):
            return False
        undone = record is not None and record.state == table.UNDONE
        self.refusal = responses.refuse("key_undone" if undone else "key_in_use", self.settings.docs_url)
        error = KeyLost("the key was undone" if undone else "this request no longer holds its key")
        table.keep_from_committing(tx, error)
        raise error

    def _write_over(self, connection: sa.Connection, state: str, ending: Ending) -> bool:
        committed = state == table.COMMITTED
        rolled_back = self._completing and not committed
        decision = responses.decision_for(
            ending, committed=committed, rolled_back=rolled_back, atomic=self.atomic, has_written=self._has_written
        )
        values = self._expecting(state) | {"lease": 0}
        if decision is KeyDecision.FREE:
            return bool(connection.execute(table.DELETE, values).rowcount)
        values["state"] = table.DONE
        if decision is KeyDecision.STORE:
            if rolled_back and ending.status < 400:  # its commit failed after it had answered
                ending = self.ending_for(None)
            values |= self._columns(ending)
            if not committed:
                values["effect"] = responses.effect(ending, in_doubt=rolled_back and not self.atomic)
        written = bool(connection.execute(table.CHANGE, values).rowcount)
        if written and decision is KeyDecision.STORE and ending.body is None:
            events.emit(ResponseNotKept(ending.status))
        return written

    def _expecting(self, state: str) -> dict[str, Any]:
        return {"this": self.digest, "held_by": self.token, "seen_state": state, **self.settings.times}

    def _columns(self, ending: Ending) -> dict[str, Any]:
        return responses.columns(ending, self.secret, cookies=self.settings.replay_cookies)

    def _with_call_headers(self, ending: Ending) -> Ending:
        """Add the headers that Seawall's middleware adds. From further out, it would add them too late to store."""
        headers = ending.headers
        had_effect = self._request is not None and self._request.has_had_effect
        if ending.status == 503 and had_effect:  # it is no longer a mere refusal, so it must not free the key
            headers = [*headers, problems.DO_NOT_RETRY]
        if self._trail.degraded:
            headers = [header for header in headers if header[0].lower() != names.DEGRADED.lower()]
        return ending._replace(headers=problems.with_call_headers(ending.status, headers, self._trail, None))


class Recorder:
    """Copies a response as it goes out, and ends the lease before the client can have all of it.

    `add` and `end` return what to wait for, up to `STORE_WAIT`, before anything more is sent.
    """

    def __init__(self, lease: Lease) -> None:
        self._settings, self._lease = lease.settings, lease
        self._head: tuple[int, list[Header]] | None = None
        self._body: bytearray | None = bytearray()
        self._size = 0
        self._give_up_at: float | None = None
        # The body's length, if the head tells it.
        self.length: int | None = None
        self.ended = False

    def start(self, status: int, headers: Iterable[Header]) -> list[Header]:
        """Note the status and headers, and return the headers to send."""
        self._head = status, self._lease.headers_to_send(status, headers)
        declared = next((value for name, value in self._head[1] if name.lower() == "content-length"), None)
        self.length = 0 if status in (204, 304) else declared_length(declared)
        return self._head[1]

    def add(self, chunk: bytes, *, last: bool = False) -> Storing | None:
        if self.ended or self._head is None:
            return None
        self._size += len(chunk)
        if self._size > self._settings.max_response_bytes:
            self._body = None
        elif self._body is not None:
            self._body += chunk
        if self.length is not None and self._size >= self.length:
            return self._end_with(self._body)
        return self._end_with(self._body if self.length is None else None) if last else None

    def end(self, error: BaseException | None = None) -> Storing | None:
        """The handler has ended. If its response is not complete, it has failed."""
        if self._head is not None and self._size:
            return self._end_with(None)
        self.ended = True
        return self._lease.end(self._lease.ending_for(error))

    def client_left(self) -> float:
        """The client has gone. Returns how many more seconds the handler may run, so that a retry gets its response."""
        if self._give_up_at is None:
            self._give_up_at = real_now() + self._settings.store._database.lease
        return 0.0 if self.ended or self._body is None else max(0.0, self._give_up_at - real_now())

    def _end_with(self, body: bytearray | None) -> Storing | None:
        assert self._head is not None
        self.ended, self._body = True, None
        return self._lease.end(Ending(*self._head, None if body is None else bytes(body)))


def declared_length(header: str | None) -> int | None:
    text = (header or "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None
