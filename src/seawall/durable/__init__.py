"""Work that must not be lost or doubled: an outbox, an inbox and sagas, in the application's own database.

A `Store` is the way in. `publish` writes a message in the caller's transaction, so the message exists if and only if
that commits. A `Worker` then delivers it to each subscription: a handler, or a route to a broker. A handler's writes
commit with a deduplication record, so they happen once even if the message is delivered twice. A message that keeps
failing becomes a dead letter.

All of this runs on one queue. `_db/` has its tables, `_queue/` the SQL by which workers share it, and `_worker/` the
process that delivers. `sagas/` and `brokers/` build on those. `_idempotency/` keeps HTTP idempotency keys in the same
database.
"""

from seawall._util.exports import export_errors
from seawall._util.extras import needs_extra

with needs_extra("durable"):
    import greenlet  # type: ignore[import-untyped]  # noqa: F401 - a missing extra fails here, with the install line
    import sqlalchemy  # noqa: F401

from seawall.durable._db.migrations import SchemaError
from seawall.durable._db.schema import metadata
from seawall.durable._message import InvalidMessage, Message
from seawall.durable._queue.consumer import GiveUp
from seawall.durable._queue.dead_letters import DeadLetter
from seawall.durable._queue.messages import QueuedMessage
from seawall.durable._queue.status import Status
from seawall.durable._queue.workers import WorkerStatus
from seawall.durable._store import Store
from seawall.durable._worker.worker import Worker
from seawall.durable.sagas._definition import Saga, SagaError, StepContext, StepFailed
from seawall.durable.sagas._records import SagaRecord

__all__ = [
    "DeadLetter",
    "GiveUp",
    "InvalidMessage",
    "Message",
    "QueuedMessage",
    "Saga",
    "SagaError",
    "SagaRecord",
    "SchemaError",
    "Status",
    "StepContext",
    "StepFailed",
    "Store",
    "Worker",
    "WorkerStatus",
    "metadata",
]

export_errors(__name__, GiveUp, InvalidMessage, SagaError, SchemaError, StepFailed)
