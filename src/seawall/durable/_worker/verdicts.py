"""Turns the error that ended an attempt into what happens to its message, and reports that as an event."""

import random

from seawall._util import events
from seawall.durable._db.sql import Row
from seawall.durable._queue import failure_history, retries
from seawall.durable._queue.consumer import CallRefused, DeliveryFailure, GiveUp, Job, LeftToOthers, Outage, Postpone
from seawall.durable.events import DeliveryFailed, DeliveryPostponed

# With no wait at all, a row would go among the new ones, which no claim passes over.
_SHORTEST_WAIT = 0.001


def judge(error: Exception, job: Job, row: Row, outage_wait: float) -> DeliveryFailure:
    """`outage_wait` is the runner's pause between probes, should the error be an `Outage`."""
    rule, draw = job.consumer.retry, random.random()
    age = max(0, job.claimed_at - (row.failing_since or job.claimed_at)) / 1000
    tries = row.attempts + row.retries + 1
    wait: float | None
    if isinstance(error, Outage):
        asked = retries.bounded(error.retry_after)
        failure = DeliveryFailure(str(error), None, max(outage_wait, asked), None, holds_subscription=asked > 0)
    elif isinstance(error, LeftToOthers):
        failure = DeliveryFailure(str(error), None, _SHORTEST_WAIT, None)
    elif isinstance(error, Postpone):
        wait = retries.postponement(age, draw, error.retry_after)
        failure = DeliveryFailure(
            str(error), None, rule.within_age(wait, age) if isinstance(error, CallRefused) else wait, None
        )
    elif isinstance(error, GiveUp):
        failure = DeliveryFailure(failure_history.summarize(error), failure_history.trace(error), None)
    else:
        summary, wait = failure_history.summarize(error), rule.wait(tries, draw, retries.retry_after_of(error))
        if rule.uses_attempt(error):
            failure = DeliveryFailure(
                summary, failure_history.trace(error), wait if row.attempts + 1 < rule.attempts else None
            )
        else:
            wait = rule.within_age(wait, age)
            # An outage gives every message the same traceback many times over. The first and the last are enough.
            details = None if row.retries and wait is not None else failure_history.trace(error)
            failure = DeliveryFailure(summary, details, wait, "retries")
    if failure.retry_in is not None:  # settling reports a dead letter, once it is sure
        about = job.consumer.name, row.topic, row.id
        if failure.counts_in == "attempts":
            events.emit(DeliveryFailed(*about, tries, failure.error, failure.retry_in))
        else:
            events.emit(DeliveryPostponed(*about, failure.error, failure.retry_in))
    return failure
