"""Decides whether a request runs, is refused or gets a stored response.

An adapter calls `applies_to`, then `screen` with what `scope` gives, reads the body, and calls `begin` or `abegin`.
Each may give an `Answer` to send. With a `Lease` it runs the handler inside `with lease:`, and tells a `Recorder`.
"""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NotRequired, TypedDict

import sqlalchemy as sa

from seawall._calls.deadlines import time_left
from seawall._headers.names import IDEMPOTENCY_KEY, SAFE_METHODS
from seawall._server.problems import Answer
from seawall._server.request import Request
from seawall._server.routes import RouteTable
from seawall._util import events, validation
from seawall.durable._idempotency import identity, responses, table
from seawall.durable._idempotency.database_task import DATABASE_ERRORS, DatabaseTask
from seawall.durable._idempotency.events import KeyAnswered, KeyTrouble
from seawall.durable._idempotency.lease import NOT_RUN, Lease, LeaseSettings, declared_length
from seawall.durable._idempotency.renewer import LeaseRenewer
from seawall.durable._queue import failure_history
from seawall.durable._store import Store

Routes = bool | str | Sequence[str]

# Each lost race means that another request has just claimed or freed the key.
_TRIES = 3


class KeyOptions(TypedDict):
    store: Store
    scope: Callable[[Request], Any]
    required: NotRequired[Routes]
    atomic: NotRequired[Routes]
    keep: NotRequired[validation.Duration]
    max_request_bytes: NotRequired[int]
    max_response_bytes: NotRequired[int]
    replay_cookies: NotRequired[bool]
    docs_url: NotRequired[str | None]


class Keys:
    """The idempotency keys of one service. Making one connects to nothing."""

    def __init__(
        self,
        store: Store,
        *,
        scope: Callable[[Request], Any],
        required: Routes = True,
        atomic: Routes = False,
        keep: validation.Duration = table.KEEP,
        max_request_bytes: int = 10 * 1024 * 1024,
        max_response_bytes: int = 1024 * 1024,
        replay_cookies: bool = True,
        docs_url: str | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be a seawall.durable.Store, not a {type(store).__name__}")
        if not callable(scope):
            raise TypeError("scope must be a function that tells who sent a request, or users would share responses")
        if docs_url is not None and not re.fullmatch(r"[!#-;=?-~]+", docs_url):
            raise ValueError(f"docs_url must be a URL, with any spaces or non-ASCII text escaped, not {docs_url!r}")
        self.scope, self._database = scope, store._database
        self._required = _routes("required", ["POST /*", "PATCH /*"] if required is True else required)
        self._atomic = _routes("atomic", atomic)
        self.max_request_bytes = validation.count("max_request_bytes", max_request_bytes)
        self.settings = LeaseSettings(
            store,
            table.check_keep(keep),
            validation.count("max_response_bytes", max_response_bytes),
            validation.flag("replay_cookies", replay_cookies),
            docs_url,
        )
        self._renewer = LeaseRenewer(self._database)

    @property
    def renewer(self) -> LeaseRenewer:
        if self._renewer.pid != os.getpid():  # threads do not survive a fork
            self._renewer = LeaseRenewer(self._database)
        return self._renewer

    def applies_to(self, method: str, path: str, *, has_key: bool) -> bool:
        return method not in SAFE_METHODS and (has_key or self._required.find(method, path))

    def screen(self, request: Request, caller: object) -> Lease | Answer:
        """Check the headers, without the database. The lease is not held until `begin` returns None."""
        if (header := request.headers.get(IDEMPOTENCY_KEY)) is None:
            return self.refuse("key_missing")
        if (key := identity.parse_key(header)) is None:
            return self.refuse("key_invalid")
        if (parts := identity.caller_parts(caller)) is None:
            return self.refuse("caller_unknown")
        if (declared_length(request.headers.get("content-length")) or 0) > self.max_request_bytes:
            return self.refuse("request_too_large")
        atomic = self._atomic.find(request.method, request.path)
        return Lease(self.settings, parts, key, atomic=atomic, settle=lambda lease: self.renewer.settle(lease))

    def begin(self, lease: Lease, request: Request, query: str, body: bytes, mount: str = "") -> Answer | None:
        """None if the handler is to run. `mount` is the part of the path in front of the application's own."""
        database_task = self.renewer.send(partial(self._take, lease, request, mount, query, body))
        try:
            database_task.block(self._timeout())
        except BaseException:
            self._give_up(lease, database_task)
            raise
        return self._begun(lease, database_task)

    async def abegin(self, lease: Lease, request: Request, query: str, body: bytes, mount: str = "") -> Answer | None:
        database_task = self.renewer.send(partial(self._take, lease, request, mount, query, body))
        try:
            await database_task.wait(self._timeout())
        except BaseException:
            self._give_up(lease, database_task)
            raise
        return self._begun(lease, database_task)

    def refuse(self, reason: str) -> Answer:
        return responses.refuse(reason, self.settings.docs_url)

    def _timeout(self) -> float:
        left = time_left()
        return self._database.timeout if left is None else min(left, self._database.timeout)

    def _take(
        self, lease: Lease, request: Request, mount: str, query: str, body: bytes, connection: sa.Connection
    ) -> table.KeyRecord | str | None:
        """The record to replay, the reason to refuse, or None if the key is now the lease's."""
        content_type = request.headers.get("content-type", "")
        fingerprint = identity.fingerprint(request.method, mount + request.path, query, content_type, body)
        for _ in range(_TRIES):
            record, is_in_use = _read(connection, lease.digest)
            known = record is not None and not record.has_expired
            if record is not None and known and (obstacle := _obstacle(record, fingerprint, is_in_use=is_in_use)):
                return obstacle
            lease.resumed = known
            values = {"fingerprint": fingerprint, "state": table.RUNNING, "holder": lease.token, **self.settings.times}
            values["effect"] = table.NONE if lease.atomic else table.UNKNOWN
            statement: sa.Insert | sa.Update
            if record is None:
                statement = table.insert(self._database.dialect)
                values["digest"] = lease.digest
            else:
                statement = table.TAKE_OVER
                values |= {"this": lease.digest, "held_by": record.holder, "seen_state": record.state}
                values |= dict.fromkeys(("status", "headers", "body"))
            try:
                taken = connection.execute(statement, values)
            except DATABASE_ERRORS:
                # The row may have been written though the reply was lost. Left there, it would look like a crash.
                self.renewer.hold(lease)
                lease.end(NOT_RUN)
                raise
            if taken.rowcount:
                self.renewer.hold(lease)
                return None
        return "key_in_use"

    def _begun(self, lease: Lease, database_task: DatabaseTask[table.KeyRecord | str | None]) -> Answer | None:
        try:
            found = database_task.result()
        except DATABASE_ERRORS as error:
            self._give_up(lease, database_task)
            events.emit(KeyTrouble("claiming a key", failure_history.summarize(error)))
            return self.refuse("keys_unavailable")
        if isinstance(found, table.KeyRecord):
            answer = responses.replay(found, lease.secret, self.settings.docs_url)
            events.emit(KeyAnswered("replayed", answer.status))
            return answer
        return None if found is None else self.refuse(found)

    def _give_up(self, lease: Lease, database_task: DatabaseTask[Any]) -> None:
        """Stop waiting for the claim. If it is granted later, nobody will run the handler, so free the key then."""

        def free(future: Future[Any]) -> None:
            if not future.cancelled() and future.exception() is None and future.result() is None:
                lease.end(NOT_RUN)

        database_task.abandon()
        database_task.future.add_done_callback(free)


def _read(connection: sa.Connection, digest: str) -> tuple[table.KeyRecord | None, bool]:
    """The key's record, and whether it is in use.

    A row that its handler's transaction has locked cannot be renewed, so the lock stands for its lease.
    """
    record = table.read(connection, digest)
    if record is not None and record.state == table.RUNNING and not record.is_leased:
        # That transaction may have just committed, and the first reading would then pass for a crash.
        if (latest := table.read(connection, digest, unless_locked=True)) is None:
            return record, True
        record = latest
    return record, record is not None and record.is_leased


def _obstacle(record: table.KeyRecord, fingerprint: str, *, is_in_use: bool) -> table.KeyRecord | str | None:
    """The record to replay, the reason to refuse, or None if the handler may run."""
    if record.fingerprint not in (None, fingerprint):
        return "key_reused"
    if record.state == table.UNDONE:
        return "key_undone"
    if is_in_use:
        return "key_in_use"
    # A running key whose lease has run out belongs to a process that died. Only an atomic route is safe to run again.
    return None if record.state == table.RUNNING and record.effect == table.NONE else record


def _routes(name: str, routes: Routes) -> RouteTable[bool]:
    if isinstance(routes, bool):
        return RouteTable({}, routes)
    if not isinstance(routes, Sequence):
        raise TypeError(f'{name} must be True, False or routes such as ["POST /orders"], not {routes!r}')
    return RouteTable(dict.fromkeys([routes] if isinstance(routes, str) else routes, True), False)
