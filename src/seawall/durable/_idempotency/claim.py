"""What a handler may do in its own transaction: complete its request's key, or undo another key.

An undo leaves a tombstone, because the call that it cancels may still be on its way. Both write the same row, so
whichever comes second sees the first.
"""

import json as json_module
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from seawall._server.problems import Answer, Header
from seawall._util.validation import Duration
from seawall.durable._db.sql import Dialect
from seawall.durable._idempotency import identity, responses, table
from seawall.durable._idempotency.lease import Lease, StillRunning, current_lease
from seawall.durable._idempotency.responses import Ending
from seawall.durable._idempotency.table import CallerTx
from seawall.durable._store import AsyncTx, Store, run_sync

_NO_JSON: Any = object()


@dataclass(frozen=True)
class Undo:
    """True if there may be something to undo. `effect` is "none", "applied" or "unknown"."""

    effect: str
    # An earlier undo of this key has committed.
    repeated: bool
    # What the forward request answered, if that is known.
    response: Answer | None

    def __bool__(self) -> bool:
        return self.effect != table.NONE and not self.repeated


def current() -> "Claim":
    """The claim of the request that is being handled."""
    if (lease := current_lease.get()) is None:
        raise LookupError(
            "no Idempotency-Key is claimed here: add the middleware, and have `required=` cover this route"
        )
    return Claim(lease)


class Claim:
    """`key` is as the client sent it, and `digest` stands for the caller and the key together.

    `resumed` is true if an earlier request with this key died before its commit, on an `atomic` route.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self.key, self.digest, self.resumed = lease.key, lease.digest, lease.resumed

    def complete(
        self,
        tx: CallerTx,
        json: object = _NO_JSON,
        *,
        status: int = 200,
        body: bytes | str = b"",
        headers: Mapping[str, str] | Iterable[Header] = (),
    ) -> None:
        """Record in `tx` that the request has had its effect, and what to answer should the handler get no further.

        Raises `KeyLost`, after which `tx` cannot commit.
        """
        ending = _given(json, status, body, headers)
        if len(ending.body or b"") > (most := self._lease.settings.max_response_bytes):
            raise ValueError(f"the response is over max_response_bytes, {most}")
        if not self._lease.commit(tx, ending, table.APPLIED):
            raise RuntimeError("this key is complete already: complete it once, in the transaction of its effect")

    async def acomplete(self, tx: AsyncTx, json: object = _NO_JSON, **response: Any) -> None:
        await run_sync(tx, self.complete, json, **response)

    def undo(self, tx: CallerTx, key: str) -> Undo:
        """Record in `tx` that this caller's request with `key` is cancelled, whether or not it has come yet."""
        if identity.named_key(key) == self.key:
            raise ValueError("a request cannot undo its own key: send the undo with another Idempotency-Key")
        lease, settings = self._lease, self._lease.settings
        try:
            return undo(settings.store, tx, lease.caller, key, keep=settings.keep)
        except StillRunning:
            lease.refusal = responses.refuse("key_in_use", settings.docs_url)
            raise

    async def aundo(self, tx: AsyncTx, key: str) -> Undo:
        return await run_sync(tx, self.undo, key)


def _given(json: object, status: int, body: bytes | str, headers: Mapping[str, str] | Iterable[Header]) -> Ending:
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise ValueError(f"status must be from 200 to 599, not {status!r}")
    given = [(name.lower(), value) for name, value in (headers.items() if isinstance(headers, Mapping) else headers)]
    if any(not (text.isascii() and text.isprintable()) for header in given for text in header):
        raise ValueError("the names and values of headers must be printable ASCII")
    given = [header for header in given if header[0] != "content-length"]
    if json is not _NO_JSON:
        if body:
            raise ValueError("give the response as JSON or as body=, not both")
        body = json_module.dumps(json, separators=(",", ":"), allow_nan=False)
        if "content-type" not in dict(given):
            given.append(("content-type", "application/json"))
    content = body.encode() if isinstance(body, str) else bytes(body)
    if status not in (204, 304):
        given.append(("content-length", str(len(content))))
    elif content:
        raise ValueError(f"a {status} response has no body")
    return Ending(int(status), given, content)


def undo(store: Store, tx: CallerTx, caller: identity.Caller, key: str, *, keep: Duration = table.KEEP) -> Undo:
    """`Claim.undo`, for an undo that comes as a message or a command. `caller` is what `scope` gives."""
    parts, parsed = identity.caller_parts(caller), identity.named_key(key)
    if parts is None or parsed is None:
        raise ValueError(f"an undo needs a caller, and a key of 1 to {identity.MAX_KEY_LENGTH} ASCII characters")
    digest, milliseconds = identity.key_digest(parts, parsed), round(table.check_keep(keep) * 1000)
    return _leave_tombstone(tx, store._database.dialect, digest, identity.response_secret(parts, parsed), milliseconds)


async def aundo(store: Store, tx: AsyncTx, caller: identity.Caller, key: str, *, keep: Duration = table.KEEP) -> Undo:
    return await run_sync(tx, partial(undo, store), caller, key, keep=keep)


def _leave_tombstone(tx: CallerTx, dialect: Dialect, digest: str, secret: bytes, keep: int) -> Undo:
    tombstone = {"state": table.UNDONE, "holder": uuid.uuid4().hex, "lease": 0, "keep": keep}
    table.write_in(tx, table.insert_or_lock(dialect), {**tombstone, "digest": digest, "effect": table.NONE})
    while (record := table.read_in(tx, digest)) is not None:
        if record.state == table.UNDONE:
            return Undo(record.effect, record.holder != tombstone["holder"], responses.stored(record, secret))
        if record.is_leased and record.effect == table.UNKNOWN:
            raise StillRunning("the request with this key is still running: try the undo again")
        seen = {"this": digest, "held_by": record.holder, "seen_state": record.state}
        if table.write_in(tx, table.CHANGE, tombstone | seen):
            return Undo(record.effect, False, responses.stored(record, secret))
    raise StillRunning("the key changed hands during its undo, which must run in a transaction: try it again")
