"""The follow-up task, which stores a `once` task's result and starts its callbacks.

Celery does those after a task returns, so a crash just after the commit would lose them. A `once` task therefore hands
them to the follow-up, which it sends before it commits. The follow-up waits for the transaction to end, and goes on
only if the run that sent it has committed. Its name and arguments wait in brokers through a deploy, so they can never
change.
"""

import contextlib
from typing import Any

import celery
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject
from celery.result import result_from_tuple
from kombu.exceptions import OperationalError

from seawall._calls import deadlines
from seawall.celery._deduplication import SECONDS_TO_COMMIT, dedup_record_of, logger, put_back_on_error
from seawall.celery._private_names import ignores_result
from seawall.durable import Store
from seawall.durable._db.sql import Write
from seawall.durable._queue.failure_history import summarize
from seawall.durable._worker.transactions import HandlerTransaction

_NAME = "seawall.follow_up"
_ROUTING = ("queue", "exchange", "routing_key", "priority")
# What a result backend reads of a request, and what it reads too under `result_extended`.
_FOR_BACKEND = ("id", "parent_id", "group", "group_index", "chord", "reply_to", "correlation_id")
_EXTENDED = ("task", "args", "kwargs", "hostname", "retries", "delivery_info", "stamps", "stamped_headers")


def register(app: Any) -> None:
    redelivered = {"acks_late": True, "reject_on_worker_lost": True, "retry_on_worker_lost": False}
    app.task(name=_NAME, base=celery.Task, bind=True, shared=False, ignore_result=True, **redelivered)(_follow_up)


def dedup_record_of_run(store: Store, run: str) -> Write:
    """Copies of a task share its deduplication record, and this one tells which of them committed."""
    return dedup_record_of(store, _NAME, run)


def commit_with_result(task: Any, transaction: HandlerTransaction, run: str, result: object) -> None:
    """Celery is left to store the result, which does no harm twice, but to start no link, chain or chord itself."""
    request = task.request
    is_ignored = ignores_result(task)
    is_stored = not (is_ignored or isinstance(task.backend, DisabledBackend))
    has_followers = request.callbacks or request.chain or request.chord
    if request.called_directly or request.is_eager or not (is_stored or has_followers):
        transaction.commit()
        return
    links = [task.app.signature(each) for each in request.callbacks or ()]
    for link in links:
        task.add_trail(link.freeze())  # with an id of its own, a link that is sent twice is known for a copy
    fields = _FOR_BACKEND + _EXTENDED if task.app.conf.result_extended else _FOR_BACKEND
    ended = {name: request.get(name) for name in fields} | {"ignore_result": is_ignored}
    ended["children"] = [each.as_tuple() for each in request.children]
    followers = {"link": links, "chain": request.chain, "link_error": request.errbacks}
    _send(task, run, {"result": task.backend.prepare_value(result), "ended": ended}, **followers)
    transaction.commit()
    # These are removed only after the commit. If it fails, Celery needs them to report the failure.
    request.callbacks = request.chain = request.chord = None


def commit_with_replacement(task: Any, transaction: HandlerTransaction, run: str, replacement: Any) -> None:
    if replacement is not None and task._sends_in_transaction:
        replacement.delay()
    elif replacement is not None:
        _send(task, run, {"replacement": replacement})
    transaction.commit()


def _send(task: Any, run: str, work: dict[str, object], **options: Any) -> None:
    came_by = task.signature_from_request().options
    options |= {name: came_by[name] for name in _ROUTING if name in came_by}
    # Events and logs show a task's arguments, and these hold another's result.
    options |= {"kwargsrepr": "{...}", "serializer": task.serializer, "add_to_parent": False}
    try:
        task.app.tasks[_NAME].apply_async((task.name, task.request.id, run), work, **options)
    except OperationalError as error:  # the broker's fault, so the task is rolled back but has not failed
        raise Reject(summarize(error), requeue=True) from None


def _follow_up(
    self: Any, name: str, id: str, run: str, result: object = None, ended: Any = None, replacement: Any = None
) -> object:
    """Celery passes what this returns to its links and chain, which are those of the task that it follows."""
    with put_back_on_error(self, self.request.headers):
        task = self.app.tasks[name]
        committed = _has_committed(task, run)
        if committed and replacement is not None:
            self.app.signature(replacement).delay()
        elif committed:
            children = [result_from_tuple(each, self.app) for each in ended["children"]]
            request = Context({**ended, "children": children})
            task.backend.mark_as_done(id, result, request)
    if not committed:
        logger.info("%s[%s]: nothing follows a run that was rolled back", name, id)
        raise Ignore
    return result


def _has_committed(task: Any, run: str) -> bool:
    """Writing the run's deduplication record waits for its transaction, as a read would not.

    This one is always rolled back.
    """
    store = task._store_of_records()
    with (
        deadlines.detached(),
        deadlines.deadline(SECONDS_TO_COMMIT),
        contextlib.closing(task._new_transaction(store, SECONDS_TO_COMMIT)) as transaction,
    ):
        transaction.open()
        return not transaction.execute(dedup_record_of_run(store, run))
