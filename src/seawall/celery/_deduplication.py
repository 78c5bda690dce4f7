"""The deduplication records by which tasks know what has run, and what becomes of a task that cannot write its own."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from celery.exceptions import Ignore, Reject
from kombu.exceptions import EncodeError

from seawall.durable import Store
from seawall.durable._db.sql import Write
from seawall.durable._queue import inbox
from seawall.durable._queue.failure_history import summarize

logger = logging.getLogger("seawall.celery")

SECONDS_TO_COMMIT = 30
# The deduplication records of all tasks are stored under this name, so it can never change.
_SUBSCRIPTION = "(celery)"
_LONGEST_PAUSE_SECONDS = 10


def dedup_record_of(store: Store, kind: str, id: str) -> Write:
    """Its row count is 0 if the deduplication record exists.

    If another transaction is writing it, it waits for that to end.
    """
    return inbox.dedup_record(store._database.dialect, _SUBSCRIPTION, kind, id)


@contextlib.contextmanager
def put_back_on_error(task: Any, headers: Mapping[str, Any] | None) -> Iterator[None]:
    """For before the task has run. `retry` would use up its attempts, and so lose it in a long outage."""
    try:
        yield
    except Exception as error:
        request = task.request
        if request.called_directly or request.is_eager or isinstance(error, EncodeError):
            raise
        logger.warning("%s[%s]: put back, it cannot begin: %s", task.name, request.id, summarize(error))
        pause = min(task.default_retry_delay, _LONGEST_PAUSE_SECONDS)
        try:
            task.signature_from_request(countdown=pause, headers=headers).apply_async()
        except Exception as refusal:
            raise Reject(summarize(refusal), requeue=True) from None
        raise Ignore from None
