"""The tombstone. A call that its sender gave up on may still be under way, and must not land after its undo.

The undo and the forward call meet on one row, so whichever writes it second sees the first.
"""

import uuid
from dataclasses import dataclass
from functools import partial

from seawall._server.problems import Answer
from seawall._util.validation import Duration
from seawall.durable._db.sql import Dialect
from seawall.durable._idempotency import caller_transaction, identity, responses, table
from seawall.durable._store import AsyncTx, Store, Tx, run_sync


class StillRunning(RuntimeError):
    """The request to undo is running, and is not `atomic`, so nothing can stop its effect. Undo it later."""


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


def undo(
    store: Store, tx: Tx | caller_transaction.Cursor, caller: identity.Caller, key: str, *, keep: Duration = table.KEEP
) -> Undo:
    """`Claim.undo`, for an undo that comes as a message or a command. `caller` is what `scope` gives."""
    parts, parsed = identity.caller_parts(caller), identity.named_key(key)
    if parts is None or parsed is None:
        raise ValueError(f"an undo needs a caller, and a key of 1 to {identity.MAX_KEY_LENGTH} ASCII characters")
    digest, milliseconds = identity.key_digest(parts, parsed), round(table.check_keep(keep) * 1000)
    return _leave_tombstone(tx, store._database.dialect, digest, milliseconds)


async def aundo(store: Store, tx: AsyncTx, caller: identity.Caller, key: str, *, keep: Duration = table.KEEP) -> Undo:
    return await run_sync(tx, partial(undo, store), caller, key, keep=keep)


def _leave_tombstone(tx: Tx | caller_transaction.Cursor, dialect: Dialect, digest: str, keep: int) -> Undo:
    tombstone = {"state": table.UNDONE, "holder": uuid.uuid4().hex, "lease": 0, "keep": keep}
    caller_transaction.write(tx, table.insert_or_lock(dialect), {**tombstone, "digest": digest, "effect": table.NONE})
    while (record := caller_transaction.read(tx, digest)) is not None:
        if record.state == table.UNDONE:
            return Undo(record.effect, record.holder != tombstone["holder"], responses.stored(record))
        if record.is_leased and record.effect == table.UNKNOWN:
            raise StillRunning("the request with this key is still running: try the undo again")
        seen = {"this": digest, "held_by": record.holder, "seen_state": record.state}
        if caller_transaction.write(tx, table.CHANGE, tombstone | seen):
            return Undo(record.effect, False, responses.stored(record))
    raise StillRunning("the key changed hands during its undo, which must run in a transaction: try it again")
