"""What a handler may do with its request's key: complete it, or undo another, in its own transaction."""

import json as json_module
from collections.abc import Iterable, Mapping
from typing import Any

from seawall._server.problems import Header
from seawall.durable._idempotency import identity, table, undoing
from seawall.durable._idempotency.caller_transaction import Cursor
from seawall.durable._idempotency.endings import Ending
from seawall.durable._idempotency.lease import Lease, current_lease
from seawall.durable._idempotency.undoing import StillRunning, Undo
from seawall.durable._store import AsyncTx, Tx, run_sync

_NO_JSON: Any = object()


def current() -> "Claim":
    """The claim of the request that is being handled."""
    if (lease := current_lease.get()) is None:
        raise LookupError(
            "no Idempotency-Key is claimed here: add the middleware, and have `required=` cover this route"
        )
    return Claim(lease)


class Claim:
    """`key` is as the client sent it, and `digest` stands for the caller and the key together.

    `resumed` is true if an earlier request with this key died on its way, and may have had a part of its effect.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self.key, self.digest, self.resumed = lease.key, lease.digest, lease.resumed

    def complete(
        self,
        tx: Tx | Cursor,
        json: object = _NO_JSON,
        *,
        status: int = 200,
        body: bytes | str = b"",
        headers: Mapping[str, str] | Iterable[Header] = (),
    ) -> None:
        """Record in `tx` that the request has had its effect, and what to answer should the handler get no further.

        Raises `KeyLost`, which must be left to roll `tx` back.
        """
        ending = _given(json, status, body, headers)
        if len(ending.body or b"") > (most := self._lease.keys.max_response_bytes):
            raise ValueError(f"the response is over max_response_bytes, {most}")
        if not self._lease.commit(tx, ending, table.APPLIED):
            raise RuntimeError("this key is complete already: complete it once, in the transaction of its effect")

    async def acomplete(self, tx: AsyncTx, json: object = _NO_JSON, **response: Any) -> None:
        await run_sync(tx, self.complete, json, **response)

    def undo(self, tx: Tx | Cursor, key: str) -> Undo:
        """Record in `tx` that this caller's request with `key` is cancelled, whether or not it has come yet."""
        if identity.named_key(key) == self.key:
            raise ValueError("a request cannot undo its own key: send the undo with another Idempotency-Key")
        lease, keys = self._lease, self._lease.keys
        try:
            return undoing.undo(keys.store, tx, lease.caller, key, keep=keys.keep)
        except StillRunning:
            lease.refusal = keys.refuse("key_in_use")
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
