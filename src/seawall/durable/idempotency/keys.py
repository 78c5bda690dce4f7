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

from seawall.calls import events
from seawall.calls.deadlines import time_left
from seawall.durable import errors
from seawall.durable.idempotency import answers, identity, table
from seawall.durable.idempotency.endings import Ending
from seawall.durable.idempotency.errands import DATABASE_ERRORS, Errand
from seawall.durable.idempotency.events import KeyAnswered, KeyTrouble
from seawall.durable.idempotency.keeper import Keeper
from seawall.durable.idempotency.lease import Lease
from seawall.durable.store import Store
from seawall.http.names import IDEMPOTENCY_KEY
from seawall.http.problems import SAFE_METHODS, Answer
from seawall.policies import checks
from seawall.serving.request import Request
from seawall.serving.routes import RouteTable

Routes = bool | str | Sequence[str]

# Each lost race means that another request has just claimed or freed the key.
_TRIES = 3


class Options(TypedDict):
    store: Store
    scope: Callable[[Request], Any]
    required: NotRequired[Routes]
    atomic: NotRequired[Routes]
    keep: NotRequired[checks.Duration]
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
        keep: checks.Duration = table.KEEP,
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
        self.store, self.scope, self.docs_url, self._database = store, scope, docs_url, store.database
        self._required = _routes("required", ["POST /*", "PATCH /*"] if required is True else required)
        self._atomic = _routes("atomic", atomic)
        self.keep = table.check_keep(keep)
        self.times = {"lease": round(store.database.lease * 1000), "keep": round(self.keep * 1000)}
        self.max_request_bytes = checks.count("max_request_bytes", max_request_bytes)
        self.max_response_bytes = checks.count("max_response_bytes", max_response_bytes)
        self.replay_cookies = checks.flag("replay_cookies", replay_cookies)
        self._keeper = Keeper(self._database)

    @property
    def keeper(self) -> Keeper:
        if self._keeper.pid != os.getpid():  # threads do not survive a fork
            self._keeper = Keeper(self._database)
        return self._keeper

    def applies_to(self, method: str, path: str, *, has_key: bool) -> bool:
        return method not in SAFE_METHODS and (has_key or self._required.find(method, path))

    def screen(self, request: Request, caller: object) -> Lease | Answer:
        """All that the headers decide. The lease is not held until `begin` returns None."""
        if (header := request.headers.get(IDEMPOTENCY_KEY)) is None:
            return self.refuse("key_missing")
        if (key := identity.parse_key(header)) is None:
            return self.refuse("key_invalid")
        if (parts := identity.caller_parts(caller)) is None:
            return self.refuse("caller_unknown")
        if (declared_length(request.headers.get("content-length")) or 0) > self.max_request_bytes:
            return self.refuse("request_too_large")
        return Lease(self, parts, key, atomic=self._atomic.find(request.method, request.path))

    def begin(self, lease: Lease, request: Request, query: str, body: bytes, mount: str = "") -> Answer | None:
        """None if the handler is to run. `mount` is the part of the path in front of the application's own."""
        errand = self.keeper.send(partial(self._take, lease, request, mount, query, body))
        try:
            errand.block(self._patience())
        except BaseException:
            self._give_up(lease, errand)
            raise
        return self._begun(lease, errand)

    async def abegin(self, lease: Lease, request: Request, query: str, body: bytes, mount: str = "") -> Answer | None:
        errand = self.keeper.send(partial(self._take, lease, request, mount, query, body))
        try:
            await errand.wait(self._patience())
        except BaseException:
            self._give_up(lease, errand)
            raise
        return self._begun(lease, errand)

    def refuse(self, reason: str) -> Answer:
        answer = answers.problem(reason, self.docs_url)
        events.emit(KeyAnswered(reason, answer.status))
        return answer

    def _patience(self) -> float:
        left = time_left()
        return self._database.patience if left is None else min(left, self._database.patience)

    def _take(
        self, lease: Lease, request: Request, mount: str, query: str, body: bytes, connection: sa.Connection
    ) -> table.Record | str | None:
        """The record to replay, the reason to refuse, or None if the key is now the lease's."""
        content_type = request.headers.get("content-type", "")
        fingerprint = identity.fingerprint(request.method, mount + request.path, query, content_type, body)
        for _ in range(_TRIES):
            record = table.read(connection, lease.digest)
            known = record is not None and not record.has_expired
            if record is not None and known and (obstacle := _obstacle(record, fingerprint)) is not None:
                return obstacle
            lease.resumed = known
            values = {"fingerprint": fingerprint, "state": table.RUNNING, "holder": lease.token, **self.times}
            values["effect"] = table.NONE if lease.atomic else table.UNKNOWN
            if record is None:
                taken = connection.execute(table.insert(self._database.family), values | {"digest": lease.digest})
            else:
                seen = {"this": lease.digest, "held_by": record.holder, "seen_state": record.state}
                taken = connection.execute(
                    table.TAKE_OVER, values | seen | dict.fromkeys(("status", "headers", "body"))
                )
            if taken.rowcount:
                self.keeper.hold(lease)
                return None
        return "key_in_use"

    def _begun(self, lease: Lease, errand: Errand[table.Record | str | None]) -> Answer | None:
        try:
            found = errand.result()
        except DATABASE_ERRORS as error:
            self._give_up(lease, errand)
            events.emit(KeyTrouble("claiming a key", errors.summarize(error)))
            return self.refuse("keys_unavailable")
        if isinstance(found, table.Record):
            answer = answers.replay(found, self.docs_url)
            events.emit(KeyAnswered("replayed", answer.status))
            return answer
        return None if found is None else self.refuse(found)

    def _give_up(self, lease: Lease, errand: Errand[Any]) -> None:
        """The lease may yet be granted, with nobody left to run its handler."""

        def free(future: Future[Any]) -> None:
            if not future.cancelled() and future.exception() is None and future.result() is None:
                lease.end(Ending(503, [], b""))

        errand.abandon()
        errand.future.add_done_callback(free)


def declared_length(header: str | None) -> int | None:
    text = (header or "").strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def _obstacle(record: table.Record, fingerprint: str) -> table.Record | str | None:
    if record.fingerprint not in (None, fingerprint):
        return "key_reused"
    if record.state == table.UNDONE:
        return "key_undone"
    if record.is_leased:
        return "key_in_use"
    return None if record.state == table.RUNNING else record


def _routes(name: str, routes: Routes) -> RouteTable[bool]:
    if isinstance(routes, bool):
        return RouteTable({}, routes)
    if not isinstance(routes, Sequence):
        raise TypeError(f'{name} must be True, False or routes such as ["POST /orders"], not {routes!r}')
    return RouteTable(dict.fromkeys([routes] if isinstance(routes, str) else routes, True), False)
