"""A Celery task class whose `delay()` goes through the outbox when it is called inside a transaction.

Use it with `Celery(task_cls="seawall.django.celery:Task")`.
"""

import copy
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import celery
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.transaction import atomic, on_commit

import seawall.celery
from seawall.celery._hooks import CommitHooks
from seawall.django import _conf, _coroutines, _enclosing, _orm
from seawall.django._messages import send_task
from seawall.django._stores import CALLERS_TRANSACTION, DjangoStore, get_outbox, get_store
from seawall.django._transactions import AtomicTransaction
from seawall.durable import Store
from seawall.durable._worker.transactions import HandlerTransaction

__all__ = ["Task"]

_sending_at_once = ContextVar("seawall.sending_at_once", default=False)


@contextmanager
def _at_once() -> Iterator[None]:
    token = _sending_at_once.set(True)
    try:
        yield
    finally:
        _sending_at_once.reset(token)


class Task(seawall.celery.Task):
    """Inside a transaction it is sent through the outbox. With `once=True` it runs in `transaction.atomic()`."""

    _sends_in_transaction = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _orm.protect_all()
        return super().__call__(*args, **kwargs)

    def apply_async(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> Any:
        options.update(zip(("task_id", "producer", "link", "link_error", "shadow"), positional, strict=False))
        if _sending_at_once.get() or self.app.conf.task_always_eager:
            return super().apply_async(args, kwargs, **options)
        elsewhere = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
        if _enclosing.is_open() or (elsewhere and _conf.get("CELERY") and get_outbox().app == self.app):
            if get_outbox().app != self.app:
                raise ImproperlyConfigured(f"{self.name} is not of SEAWALL['CELERY'], so its broker may differ")
            signature = celery.signature(self.name, args, kwargs, options, app=self.app)
            if not _enclosing.is_open():
                return get_outbox().send(CALLERS_TRANSACTION, signature)
            # Under a `TestCase` every task goes to the outbox, where the test can see it and needs no broker.
            with atomic(_conf.store_alias()) if _enclosing.is_a_test_case_alone() else nullcontext():
                return send_task(signature)
        # Without an outbox, a transaction can at least be waited for.
        if (postpone := elsewhere[0].on_commit if elsewhere else _coroutines.postponer()) is None:
            return super().apply_async(args, kwargs, **options)
        # A group's producer will be back in its pool by then.
        options |= {"task_id": options.get("task_id") or str(uuid.uuid4()), "producer": None}
        postpone(partial(self.apply_async, *copy.deepcopy((args, kwargs)), **options))
        return self.AsyncResult(options["task_id"])

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        send = partial(self.apply_async, *args, **kwargs)
        is_eager = self.app.conf.task_always_eager
        waits_elsewhere = _conf.store_alias() != DEFAULT_DB_ALIAS and connections[DEFAULT_DB_ALIAS].in_atomic_block
        if waits_elsewhere and (is_eager or _enclosing.is_open()):
            on_commit(send)  # or it would join the store's transaction, which may commit without this one
        elif is_eager:
            on_commit(send, using=_conf.store_alias())
        else:
            send()

    # Both raise once they have sent, which rolls an `atomic()` back. What they send must not go with it.

    def retry(self, *args: Any, **options: Any) -> Any:
        with _at_once():
            return super().retry(*args, **options)

    def replace(self, sig: Any) -> Any:
        with _at_once():
            return super().replace(sig)

    def _store_of_records(self) -> DjangoStore:
        return get_store()

    def _new_transaction(self, store: Store, timeout: float) -> HandlerTransaction:
        if self.request.is_eager or self.request.called_directly:
            return AtomicTransaction(timeout, owns_thread=False, has_caller=True)
        return _DeliveredTransaction(timeout, self)


class _DeliveredTransaction(AtomicTransaction):
    """The transaction of a task that a worker runs. Its hooks are the `on_commit` callbacks."""

    def __init__(self, timeout: float, task: Task) -> None:
        super().__init__(timeout, owns_thread=False)
        self._hooks = CommitHooks(task)

    def open(self) -> Any:
        connection = super().open()
        connection.on_commit(self._hooks.reached)
        return connection

    def commit(self) -> None:
        self._hooks.run(super().commit)
