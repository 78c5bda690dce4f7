"""`publish`, `start` and the store's other everyday calls, which here use Django's current transaction as `tx`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import seawall.django._requires_durable  # noqa: F401
from seawall._util.validation import Duration
from seawall.django import _enclosing
from seawall.django._coroutines import run_here
from seawall.django._stores import get_outbox, get_store
from seawall.django._transactions import AtomicTransaction, noting_outages
from seawall.durable import Message, Saga
from seawall.durable.sagas._definition import is_async

F = TypeVar("F", bound=Callable[[Any], object])


def publish(
    topic: str,
    data: object,
    *,
    key: str | None = None,
    id: str | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Duration = 0,
) -> str:
    """Add a message in the enclosing `transaction.atomic()`. Returns the message's id."""
    return get_store().publish(_enclosing.connection(), topic, data, key=key, id=id, headers=headers, delay=delay)


def publish_many(topic: str, rows: Iterable[Any], **options: Any) -> list[str]:
    """Add a message for each of `rows` in the enclosing `transaction.atomic()`. See `Store.publish_many`."""
    return get_store().publish_many(_enclosing.connection(), topic, rows, **options)


def start(saga: Saga, input: object = None, **options: Any) -> str:
    """Start a saga if the enclosing `transaction.atomic()` commits. The options are those of `Store.start`."""
    return get_store().start(_enclosing.connection(), saga, input, **options)


def signal(saga_id: str, name: str, data: object = None) -> bool:
    """End a saga's wait if the enclosing `transaction.atomic()` commits. Returns whether this signal is the first."""
    return get_store().signal(_enclosing.connection(), saga_id, name, data)


def send_task(signature: Any, *, key: str | None = None) -> Any:
    """Have a Celery task sent if the enclosing `transaction.atomic()` commits. Returns its `AsyncResult`."""
    return get_outbox().send(_enclosing.connection(), signature, key=key)


def first_time(name: str, id: str, *, source: str = "") -> bool:
    """Record `id` in the enclosing `transaction.atomic()`, and tell whether `name` is yet to handle it."""
    return get_store().first_time(_enclosing.connection(), name, id, source=source)


def handler(topics: str | Sequence[str], *, name: str, **settings: Any) -> Callable[[F], F]:
    """Have `function(message)` handle these topics inside `transaction.atomic()`. Settings are `Store.handler`'s."""

    def register(function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"the handler {name!r} is a generator, so calling it would do nothing")
        try:
            inspect.signature(function).bind("message")
        except TypeError:
            raise TypeError(f"the handler {name!r} must take one argument: the message") from None

        def run(tx: object, message: Message) -> object:
            with noting_outages():
                return run_here(function, message) if is_async(function) else function(message)

        get_store().handler(topics, name=name, transaction=AtomicTransaction, **settings)(run)
        return function

    return register
