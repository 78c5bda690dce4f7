"""`Task`, the base class that drops copies of a task and gives it a deadline.

Brokers deliver at least once. A deduplication record that commits with the task's writes makes them happen once.
"""

import contextlib
import functools
import math
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import celery
import sqlalchemy as sa
from celery.exceptions import Ignore

from seawall._calls import deadlines, serving
from seawall._calls.trail import Trail
from seawall._server.request_calls import RequestCalls
from seawall._server.request_deadline import RequestDeadline
from seawall._util import clock, validation
from seawall.celery import _follow_ups, _private_names
from seawall.celery._deduplication import SECONDS_TO_COMMIT, dedup_record_of, logger, put_back_on_error
from seawall.celery._hooks import DeliveredTransaction
from seawall.durable import Store
from seawall.durable._db.sql import Write
from seawall.durable._worker.transactions import HandlerTransaction, SessionTransaction

if TYPE_CHECKING:
    _Base = celery.Task[..., Any]
else:
    _Base = celery.Task

# How long the database keeps the transaction of a task that has no limit of its own.
_LONGEST_SECONDS = 86_400.0
# PostgreSQL keeps this setting in 32 bits of milliseconds.
_LONGEST_IDLE_SETTING = 2_000_000

# The header that names one call of `Outbox.send`. Two calls may share a task id, and both must then run.
SENDING = "seawall_sending"
outbox_stores: weakref.WeakKeyDictionary[celery.Celery, Store] = weakref.WeakKeyDictionary()


class Task(_Base):
    """A base class that drops what the outbox has sent twice, and adds options to `@app.task`.

    `deadline` is the seconds that each run gives its protected calls, at most the task's hard limit. The run's
    first write lifts it. With `once`, a run happens in a transaction on `store`, which is `self.tx`, and only one run
    for each task id commits.
    """

    deadline: validation.Duration | None = None
    once = False
    store: Store | None = None
    # Whether `delay()` is part of the transaction that it is called in.
    _sends_in_transaction = False

    def __init__(self) -> None:
        if self.deadline is not None:
            self.deadline = validation.seconds(f"{self.name}: deadline", self.deadline)
        # Without these options, a task whose worker or child process dies would be lost.
        if validation.flag(f"{self.name}: once", self.once):
            # Set on the class. Celery would put the app's default there, which would later look like the user's choice.
            task = type(self)
            chosen = vars(task)
            if not chosen.get("acks_late", True):
                raise ValueError(f"{self.name}: once=True needs acks_late, or a run that is rolled back would be lost")
            task.acks_late = self.acks_late = True
            # Unlike a rejection, a retry is counted, so a task that kills every process comes to an end.
            retries = chosen.get("retry_on_worker_lost", "reject_on_worker_lost" not in chosen)
            task.retry_on_worker_lost = self.retry_on_worker_lost = retries
            if retries and not _private_names.CAN_RETRY_ON_WORKER_LOST:
                task.reject_on_worker_lost = self.reject_on_worker_lost = True

    @classmethod
    def on_bound(cls, app: celery.Celery) -> None:
        if cls.once:
            _follow_ups.register(app)

    @property
    def tx(self) -> Any:
        """The transaction of this run of a task that has `once=True`."""
        try:
            return vars(self.request)["seawall_tx"]
        except KeyError:
            raise AttributeError(f"{self.name} has a tx only while it runs, and only with once=True") from None

    def _store_of_records(self) -> Store | None:
        if isinstance(self.store, Store):
            return self.store
        # A `once` task must name its own store, because the outbox may be in another database.
        return None if self.once else outbox_stores.get(self.app)

    def _new_transaction(self, store: Store, timeout: float) -> HandlerTransaction:
        if self.request.is_eager or self.request.called_directly:
            return SessionTransaction(store.engine, timeout)
        return DeliveredTransaction(store.engine, timeout, self)

    def on_replace(self, sig: Any) -> Any:
        if not self.once or self.request.is_eager:
            return super().on_replace(sig)
        vars(self.request)["seawall_replacement"] = sig  # it must see this run's writes
        raise Ignore("Replaced by new task")

    def retry(self, *args: Any, **options: Any) -> Any:
        vars(self.request)["seawall_retrying"] = True
        return super().retry(*args, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        request = self.request
        delivered = not request.called_directly and "seawall_started" not in vars(request)
        with contextlib.ExitStack() as stack:
            if delivered:
                vars(request)["seawall_started"] = True
                stack.enter_context(deadlines.detached())
                self._drop_if_resent()
                stack.enter_context(Trail())
            else:
                # Called as a function, perhaps by itself: it has no id, and keeps its caller's deadline.
                self.push_request(args=args, kwargs=kwargs)
                stack.callback(self.pop_request)
            if (seconds := self._seconds(delivered)) is not None:
                stack.enter_context(_LiftableDeadline(seconds))
            if not self.once:
                return self.run(*args, **kwargs)
            return self._run_once(seconds or _LONGEST_SECONDS, args, kwargs)

    def _seconds(self, delivered: bool) -> float | None:
        # Not the soft limit: a task that catches it must still be able to clean up.
        limits: list[Any] = [self.deadline, self._hard_limit() if delivered else None]
        return min((float(limit) for limit in limits if limit), default=None)

    def _hard_limit(self) -> float | None:
        return (self.request.timelimit or [None])[0] or self.time_limit or self.app.conf.task_time_limit

    def _drop_if_resent(self) -> None:
        """Drop this task if the outbox has sent it before. The first copy to write its deduplication record runs.

        A task with `acks_late` has asked to run again after a crash, so it gets no record before it runs.
        """
        headers = self.request.headers or {}
        # The header is removed, or a retry of the task would look like a copy.
        sending = headers.pop(SENDING, None)
        if sending is None or self.once or self.acks_late or (store := self._store_of_records()) is None:
            return
        kept = {**headers, SENDING: sending}
        with (
            put_back_on_error(self, kept),
            deadlines.deadline(SECONDS_TO_COMMIT),
            contextlib.closing(self._new_transaction(store, SECONDS_TO_COMMIT)) as transaction,
        ):
            transaction.open()
            is_new = transaction.execute(dedup_record_of(store, SENDING, str(sending)))
            if is_new:
                # A failed commit may still have worked. So the task is put back without the header, or its own
                # record would make it look like a copy.
                del kept[SENDING]
                transaction.commit()
        if not is_new:
            self._drop()

    def _run_once(self, seconds: float, args: Any, kwargs: Any) -> Any:
        if (store := self._store_of_records()) is None:
            raise TypeError(f"{self.name} has once=True, so it needs store=, a seawall.durable.Store")
        request = self.request
        # A retry keeps the id, and so does the task that `replace` sends, which is other work.
        work = f"{self.name} {getattr(request, 'replaced_task_nesting', 0) or 0}"
        dedup_record = dedup_record_of(store, work, str(request.id or uuid.uuid4()))
        run = uuid.uuid4().hex
        own_dedup_record = _follow_ups.dedup_record_of_run(store, run)

        def commit(how: Callable[..., None], end: object) -> None:
            # `retry(throw=False)` returns, and the run that it has sent must not find a deduplication record.
            if "seawall_retrying" in vars(request):
                return
            with deadlines.detached(), deadlines.deadline(SECONDS_TO_COMMIT):
                # If the task rolled back and carried on, its records are gone, and a copy may have run meanwhile.
                if transaction.execute(own_dedup_record) and not transaction.execute(dedup_record):
                    self._drop()
                how(self, transaction, run, end)

        with contextlib.ExitStack() as stack:
            with put_back_on_error(self, request.headers), contextlib.ExitStack() as opening:
                transaction = opening.enter_context(contextlib.closing(self._new_transaction(store, seconds)))
                vars(request)["seawall_tx"] = transaction.open()
                # First, so that a copy waits here, and repeats none of the task's calls to other services.
                is_new = transaction.execute(dedup_record) and transaction.execute(own_dedup_record)
                if is_new and not (request.called_directly or request.is_eager):
                    _allow_idling(transaction, store, seconds, self._hard_limit() or _LONGEST_SECONDS)
                stack.push(opening.pop_all())
            if not is_new:
                self._drop()
            try:
                result = self.run(*args, **kwargs)
            except Ignore:  # the task has ended well, and wants no result stored
                commit(_follow_ups.commit_with_replacement, vars(request).pop("seawall_replacement", None))
                raise
            commit(_follow_ups.commit_with_result, result)
            return result

    def _drop(self) -> NoReturn:
        logger.info("%s[%s]: dropped, it has run before", self.name, self.request.id)
        raise Ignore  # a return would store a result of None, and start the next task of a chain again


class _LiftableDeadline:
    """A run's deadline follows a request's rule: once the run has had an effect, it refuses and cuts nothing more."""

    def __init__(self, seconds: float) -> None:
        self._deadline = RequestDeadline(clock.now() + seconds, seconds)
        self._calls = RequestCalls(self._deadline, None, has_trusted_deadline=True)

    def __enter__(self) -> None:
        self._tokens = deadlines.current.set(self._deadline), serving.current.set(self._calls)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._deadline.end(has_succeeded=error is None)
        self._calls.is_open = False
        deadlines.current.reset(self._tokens[0])
        serving.current.reset(self._tokens[1])


def _allow_idling(transaction: HandlerTransaction, store: Store, deadline: float, longest: float) -> None:
    """The database would end a transaction that is idle for the deadline, even after a call has had its effect."""
    seconds = math.ceil(min(longest, _LONGEST_IDLE_SETTING)) + 1
    statements = {
        "postgresql": f"SET LOCAL idle_in_transaction_session_timeout = {1000 * seconds}",
        "mysql": f"SET wait_timeout = {seconds}",  # the transaction puts the session's own back when it ends
    }
    if deadline < longest and (statement := statements.get(store._database.dialect)):
        transaction.execute(_write(statement))


@functools.cache
def _write(statement: str) -> Write:
    """One object for each text, since its compiled form is cached by identity."""
    return Write(sa.text(statement), {})
