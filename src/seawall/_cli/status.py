"""`seawall status`: whether work is flowing, read from the database alone, so that it needs no running worker."""

from datetime import timedelta

import click

from seawall._cli._listing import print_listing
from seawall._cli._store import json_option, opened, print_json, store_argument
from seawall._util.text import printable


@click.command()
@store_argument
@json_option
def command(target: str, as_json: bool) -> None:
    """Show each backlog and what holds it up, the dead letters, and the sagas that have not ended.

    STORE is module:attribute or a database URL, and defaults to $SEAWALL_STORE.
    """
    with opened(target) as store:
        status = store.status()
    if as_json:
        totals = {"backlog": status.backlog, "oldest_age": status.oldest_age, "dead_letters": status.dead_letters}
        print_json({**totals, "stuck_sagas": status.stuck_sagas, **vars(status)})
        return
    rows: list[list[object]] = [["(outbox)", status.outbox, _age(status.outbox_age), None, None, None, None, None]]
    for each in status.subscriptions:
        counts = [each.in_flight, each.retrying, each.delayed, each.dead_letters]
        rows.append([each.name, each.backlog, _age(each.oldest_age), *counts, " ".join(each.topics)])
    headings = ["Subscription", "Backlog", "Oldest", "In flight", "Retrying", "Delayed", "Dead", "Topics"]
    print_listing(headings, rows, last_is_optional=True)
    if status.sagas:
        click.echo()
        rows = [
            [saga.name, saga.running, saga.waiting, saga.compensating, saga.stuck, _age(saga.oldest_age)]
            for saga in status.sagas
        ]
        print_listing(["Saga", "Running", "Waiting", "Compensating", "Stuck", "Oldest"], rows)
    reasons = ["(outbox): no worker is running"] if status.outbox and not status.workers else []
    reasons += [f"{each.name}: {each.why}" for each in status.subscriptions if each.why]
    if reasons:
        click.echo("\n" + "\n".join(map(printable, reasons)))


def _age(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=round(seconds))
