"""The pages that list and show messages, dead letters, sagas, workers and dependencies."""

from typing import Any

from werkzeug.exceptions import NotFound
from werkzeug.utils import redirect
from werkzeug.wrappers import Response

from seawall._metrics.tables import level_of
from seawall.console import _timeline
from seawall.console._context import ConsoleContext
from seawall.durable import SagaError
from seawall.durable._db.schema import UNCLAIMED, UNCLAIMED_INCOMING, UNREADABLE
from seawall.durable._db.sql import to_milliseconds
from seawall.durable._queue.dead_letters import Cause
from seawall.durable.sagas import _machine

_MESSAGE_STATES: Any = ("retrying", "in_flight", "delayed", "ready")
_SAGA_STATES = ("stuck", "running", "waiting", "compensating", "completed", "compensated")
_MOST_COUNTED = 1000
# Retries lie in the same range of the index as the other states. Counting those may mean reading every retry.
_MANY_RETRIES = 10_000


def messages(context: ConsoleContext) -> Response:
    state: Any = context.text("state", _MESSAGE_STATES, "retrying")
    queued, subscription = context.store.messages, context.optional("subscription")
    retries = queued.count("retrying", subscription=subscription, at_most=_MANY_RETRIES)
    counts = dict.fromkeys(_MESSAGE_STATES) | {"retrying": min(retries, _MOST_COUNTED)}
    if retries < _MANY_RETRIES:
        counts |= {
            each: queued.count(each, subscription=subscription, at_most=_MOST_COUNTED) for each in _MESSAGE_STATES[1:]
        }
    return context.render(
        "messages.html",
        state=state,
        subscription=subscription,
        counts=counts,
        most_counted=_MOST_COUNTED,
        page=context.page(queued.list(state, subscription=subscription, **context.paging)),
    )


def message(context: ConsoleContext) -> Response:
    number = context.number("number")
    if (found := context.store.messages.get(number)) is None:
        raise NotFound(f"Message {number} is not in the queue. It has been delivered, discarded or cancelled.")
    return context.render("message.html", item=found, shows_payload=_shows_payload(context, f"message {number}"))


def dead_letters(context: ConsoleContext) -> Response:
    subscription, sought = context.optional("subscription"), (context.optional("find") or "").strip()
    if sought:
        found = context.store.messages.list("dead", subscription=subscription, id_or_key=sought, **context.paging)
        return context.render("dead_letters.html", subscription=subscription, sought=sought, page=context.page(found))
    groups = [each for each in context.store.dead_letters.causes() if subscription in (None, each.subscription)]
    return context.render(
        "dead_letters.html",
        subscription=subscription,
        sought="",
        total=sum(each.count for each in groups),
        page=context.page_of(groups),
    )


def dead_letter_group(context: ConsoleContext) -> Response:
    group = _group(context)
    found = context.store.messages.list("dead", subscription=group.subscription, cause=group.cause, **context.paging)
    return context.render("dead_letter_group.html", group=group, page=context.page(found))


def confirm(context: ConsoleContext) -> Response:
    """The form names the latest death that was counted, so that those who die after it are left alone."""
    verb, group = context.text("action", ("replay", "discard")), _group(context)
    return context.render(
        "confirm.html",
        verb=verb,
        group=group,
        until=to_milliseconds(group.last_died_at) + 1,
        is_unclaimed=group.subscription in (UNCLAIMED, UNCLAIMED_INCOMING),
        is_unreadable=group.subscription == UNREADABLE,
    )


def sagas(context: ConsoleContext) -> Response:
    """One box finds a saga by its id, and otherwise the sagas of that name."""
    store, name = context.store, (context.optional("name") or "").strip() or None
    state: Any = context.optional("state") and context.text("state", _SAGA_STATES)
    found = store.sagas.list(state=state, name=name, **context.paging)
    if name and not found:
        try:
            return redirect(context.url("/saga", id=store.saga(name).id), 303)
        except SagaError:
            pass
    return context.render("sagas.html", states=_SAGA_STATES, state=state, name=name, page=context.page(found))


def saga(context: ConsoleContext) -> Response:
    try:
        found = context.store.saga(context.text("id"))
    except SagaError as error:
        raise NotFound(f"{str(error)[:1].upper()}{str(error)[1:]}.") from None
    return context.render(
        "saga.html",
        saga=found,
        next=_machine.decide(found.plan, found.history),
        steps=_timeline.steps_of(found),
        page=context.page_of(_timeline.entries_of(found)),
        shows_payload=_shows_payload(context, f"saga {found.id}"),
    )


def workers(context: ConsoleContext) -> Response:
    return context.render("workers.html", page=context.page_of(context.store.workers()))


def dependencies(context: ConsoleContext) -> Response:
    tables = context.dependencies.tables() if context.dependencies else {}
    # The overview has the backlogs, fresh from the database.
    pages = {headings: context.page_of(rows) for headings, rows in tables.items() if headings[:1] != ("Backlog",)}
    longest = max(pages.values(), key=lambda page: page.has_more, default=context.page([]))
    return context.render("dependencies.html", tables=pages, page=longest, level_of=level_of)


def _group(context: ConsoleContext) -> Cause:
    wanted = context.text("subscription"), context.text("cause")
    for group in context.store.dead_letters.causes():
        if (group.subscription, group.cause) == wanted:
            return group
    raise NotFound("No dead letter has this cause any more. They have been replayed or discarded.")


def _shows_payload(context: ConsoleContext, what: str) -> bool:
    if asked := context.optional("payload") == "show":
        context.log(f"viewed the payload of {what}")
    return asked
