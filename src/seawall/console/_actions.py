"""What the console's forms do. Each action calls the store, and returns a sentence for the user and the log."""

import json
from collections.abc import Callable, Collection
from typing import Any, get_args
from urllib.parse import parse_qsl

from werkzeug.wrappers import Response

from seawall._util.text import describe_error
from seawall.console._context import ConsoleContext
from seawall.console._templates import counted
from seawall.durable._db.sql import to_datetime
from seawall.durable._message import MAX_NAME_LENGTH
from seawall.durable._queue.dead_letters import Filter
from seawall.durable.sagas._registry import Resolution

Action = Callable[[ConsoleContext], str]

# The fields that say what an action was aimed at. A note or a result may be private, and is not logged.
_LOGGED_FIELDS = ("subscription", "cause", "number", "id", "outcome")
_LATEST_TIME = 2**47


def perform(context: ConsoleContext, action: Action, pages: Collection[str]) -> Response:
    """Do it, log it whatever comes of it, and send the user back to one of `pages`."""
    fields = [f"{name}={value[:MAX_NAME_LENGTH]!r}" for name in _LOGGED_FIELDS if (value := context.optional(name))]
    attempted = " ".join([context.request.path.strip("/"), *fields])
    path, _, query = context.text("back", default="/").partition("?")
    back = context.url(path, **dict(parse_qsl(query))) if path in pages else context.url("/")
    try:
        outcome = action(context)
    except ValueError as error:  # The store has refused, and says why.
        context.log(f"{attempted}: refused: {error}")
        return context.redirect(back, f"Nothing was changed: {error}.", done=False)
    except Exception as error:
        context.log(f"{attempted}: failed, perhaps in part: {describe_error(error)}")
        raise
    context.log(f"{attempted}: {outcome}")
    return context.redirect(back, outcome, done=True)


def _pause(context: ConsoleContext) -> str:
    name = context.text("subscription")
    changed = context.store.pause(name, by=_who(context))
    return f"Paused {name}. What is in flight will finish." if changed else f"{name} was paused already."


def _resume(context: ConsoleContext) -> str:
    name = context.text("subscription")
    return f"Resumed {name}." if context.store.resume(name) else f"{name} was not paused."


def _retry_now(context: ConsoleContext) -> str:
    numbers = [context.number("number")] if context.optional("number") else None
    count = context.store.messages.retry_now(numbers=numbers, subscription=context.optional("subscription"))
    return f"{counted(count, 'message')} will be tried now." if count else "Nothing was waiting for a retry any more."


def _cancel_message(context: ConsoleContext) -> str:
    number = context.number("number")
    if not context.store.messages.cancel(numbers=[number]):
        raise ValueError(f"message {number} is not delayed any more")
    return f"Cancelled message {number}."


def _replay(context: ConsoleContext) -> str:
    chosen, count = _chosen_dead_letters(context)
    replayed = context.store.dead_letters.replay(**chosen)
    left = f" {count - replayed:,} left: unreadable, or no subscription takes the topic." * (replayed < count)
    return f"Replayed {counted(replayed, 'dead letter')}.{left}"


def _discard(context: ConsoleContext) -> str:
    chosen, _ = _chosen_dead_letters(context)
    return f"Discarded {counted(context.store.dead_letters.discard(**chosen), 'dead letter')}."


def _chosen_dead_letters(context: ConsoleContext) -> tuple[Filter, int]:
    """One by its number, or a group that is no larger than the user was told."""
    if context.optional("number"):
        chosen, confirmed = Filter(numbers=[context.number("number")]), 1
    else:
        until = to_datetime(context.number("until", most=_LATEST_TIME))
        chosen = Filter(subscription=context.text("subscription"), cause=context.text("cause"), until=until)
        confirmed = context.number("count")
    count = context.store.dead_letters.count(**chosen)
    if count > confirmed:
        raise ValueError(f"you confirmed {confirmed:,}, and the group now has {count:,}")
    if not count:
        raise ValueError("it has been replayed or discarded already")
    return chosen, count


def _retry_saga(context: ConsoleContext) -> str:
    return f"Retried. The saga is {context.store.sagas.retry(context.text('id')).state}."


def _cancel_saga(context: ConsoleContext) -> str:
    saga = context.store.sagas.cancel(context.text("id"), _signed(context, context.optional("reason")))
    return f"Cancelled. The saga is {saga.state}."


def _resolve_saga(context: ConsoleContext) -> str:
    id, note = context.text("id"), _signed(context, context.text("note"))
    outcome: Any = context.text("outcome", get_args(Resolution))
    try:
        result = json.loads(context.optional("result") or "null")
    except (ValueError, RecursionError):
        raise ValueError('the result must be JSON, such as {"refund": "re_123"}') from None
    # "Done" speaks of the step that the user saw, and the saga may be stuck on another by now.
    if len(context.store.saga(id).history) != context.number("entries"):
        raise ValueError("the saga has moved on since you opened it, so look at it again")
    return f"Resolved. The saga is {context.store.sagas.resolve(id, note, outcome=outcome, result=result).state}."


def _signed(context: ConsoleContext, note: str | None) -> str:
    return f"{note} (by {_who(context)})" if note else f"by {_who(context)}"


def _who(context: ConsoleContext) -> str:
    return (context.user or "")[:100]


ACTIONS: dict[str, Action] = {
    "/subscription/pause": _pause,
    "/subscription/resume": _resume,
    "/messages/retry": _retry_now,
    "/messages/cancel": _cancel_message,
    "/dead-letters/replay": _replay,
    "/dead-letters/discard": _discard,
    "/saga/retry": _retry_saga,
    "/saga/cancel": _cancel_saga,
    "/saga/resolve": _resolve_saga,
}
