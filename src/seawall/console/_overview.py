"""The pages that answer "is anything wrong, and why": the overview, and the page of one subscription."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import humanize
from werkzeug.exceptions import NotFound
from werkzeug.wrappers import Response

from seawall._metrics.tables import Cell
from seawall.console._charts import Chart, chart
from seawall.console._context import ConsoleContext
from seawall.console._templates import counted
from seawall.durable._db.schema import LISTENER
from seawall.durable._queue import dead_letters, samples, status
from seawall.durable._queue.dead_letters import Cause
from seawall.durable._queue.samples import Sample
from seawall.durable._queue.status import Status, SubscriptionStatus

# A page counts about this many rows itself. For a longer backlog it shows the workers' latest sample.
_MOST_ROWS = 20_000
_FRESH_MINUTES = 2
_MOST_PROBLEMS = 8
_RANGES = {"hour": 60, "day": 24 * 60}


@dataclass(frozen=True)
class Problem:
    level: Literal["bad", "warn"]
    title: str
    detail: str
    url: str


@dataclass(frozen=True)
class Row:
    """`backlog` is text, since a long one is an estimate or a lower bound."""

    status: SubscriptionStatus
    backlog: str
    chart: Chart


def overview(context: ConsoleContext) -> Response:
    with context.store._database.open("browse") as connection:
        causes = dead_letters.causes(connection)
        now = status.read(connection, _MOST_ROWS, causes)
        listed = [each for each in now.subscriptions if each.kind != LISTENER]
        page = context.page_of(sorted(listed, key=lambda each: not (each.why or each.dead_letters)))
        history = samples.read(connection, [each.name for each in page.items], _RANGES["hour"])
    problems = sorted(_problems(context, now, causes), key=lambda problem: problem.level)
    return context.render(
        "overview.html",
        status=now,
        is_outbox_partial=now.outbox >= _MOST_ROWS,
        problems=problems[:_MOST_PROBLEMS],
        problem_count=len(problems),
        page=page,
        rows=[_row(each, history[each.name], _RANGES["hour"]) for each in page.items],
    )


def subscription(context: ConsoleContext) -> Response:
    name, span = context.text("name"), context.text("range", list(_RANGES), "hour")
    with context.store._database.open("browse") as connection:
        causes = dead_letters.causes(connection)
        listed = status.read(connection, _MOST_ROWS, causes).subscriptions
        if (found := next((each for each in listed if each.name == name), None)) is None:
            raise NotFound("There is no such subscription. It may have been renamed or removed.")
        history = samples.read(connection, [name], _RANGES[span])[name]
    return context.render(
        "subscription.html",
        row=_row(found, history, _RANGES[span]),
        span=span,
        page=context.page_of([each for each in causes if each.subscription == name]),
    )


def _row(each: SubscriptionStatus, history: Sequence[Sample], minutes: int) -> Row:
    latest = history[-1] if history and history[-1].minutes_ago <= _FRESH_MINUTES else None
    if each.partial and latest and latest.backlog > each.backlog:
        return Row(each, f"≈ {latest.backlog:,}", chart(history, minutes))
    if not each.partial:  # The chart then ends with this very moment, and not with the last sample.
        earlier = [sample for sample in history if sample.minutes_ago]
        history = [*earlier, Sample(0, each.backlog, each.retrying, each.dead_letters)]
    return Row(each, f"{each.backlog:,}{'+' * each.partial}", chart(history, minutes))


def _problems(context: ConsoleContext, now: Status, causes: Sequence[Cause]) -> Iterator[Problem]:
    if now.backlog and not now.workers:
        advice = "Nothing is lost, and nothing moves until one starts: run `seawall worker`."
        yield Problem("bad", "No worker is running", advice, context.url("/workers"))
    elif now.outbox_age and now.outbox_age > status.BEHIND_AFTER:
        detail = f"Its oldest message has waited for {humanize.naturaldelta(now.outbox_age)}."
        yield Problem("warn", "The workers are not emptying the outbox", detail, context.url("/workers"))
    for saga in now.sagas:
        if saga.stuck:
            latest = context.store.sagas.list(state="stuck", name=saga.name, limit=1)
            reason = "".join(each.reason or "" for each in latest)
            url = context.url("/sagas", state="stuck", name=saga.name)
            yield Problem("bad", f"{saga.name} has {counted(saga.stuck, 'stuck saga')}", reason, url)
    for each in now.subscriptions:
        if each.dead_letters:
            its_causes = [group.cause for group in causes if group.subscription == each.name]
            others = [counted(len(its_causes) - 1, "other cause")] if len(its_causes) > 1 else []
            detail = ", and ".join([*its_causes[:1], *others])
            url = context.url("/dead-letters", subscription=each.name)
            yield Problem("bad", f"{each.name} has {counted(each.dead_letters, 'dead letter')}", detail, url)
        if each.why and (now.workers or each.retrying or each.paused_at):
            title = f"{each.name} is {'paused' if each.paused_at else 'held up'}"
            yield Problem("warn", title, each.why, context.url("/subscription", name=each.name))
    if context.dependencies:
        yield from _troubled_dependencies(context.dependencies.tables(), context.url("/dependencies"))


def _troubled_dependencies(tables: dict[tuple[str, ...], list[list[Cell]]], url: str) -> Iterator[Problem]:
    for headings, rows in tables.items():
        for name, *cells in rows if headings[:1] == ("Dependency",) else ():
            troubles = [
                f"{heading} {cell.text}" for heading, cell in zip(headings[1:], cells, strict=True) if cell.level
            ]
            if troubles:
                yield Problem("warn", f"The dependency {name.text} is in trouble", ", ".join(troubles), url)
