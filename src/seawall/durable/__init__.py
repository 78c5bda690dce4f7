"""Work that must not be lost or doubled, kept in one leased queue on the application's own database."""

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
