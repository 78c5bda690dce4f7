"""`seawall status`: whether work is flowing, read from the database alone, so that it needs no running worker."""

from datetime import timedelta

import click

from seawall._cli._store import json_option, opened, print_json, print_table, store_argument


@click.command()
@store_argument
@json_option
def command(target: str, as_json: bool) -> None:
    """Show the backlog, its oldest age, the dead letters and the sagas that have not ended.

    STORE is module:attribute or a database URL, and defaults to $SEAWALL_STORE.
    """
    with opened(target) as store:
        status = store.status()
    if as_json:
        totals = {"backlog": status.backlog, "oldest_age": status.oldest_age, "dead_letters": status.dead_letters}
        print_json({**totals, "stuck_sagas": status.stuck_sagas, **vars(status)})
        return
    rows: list[list[object]] = [["(outbox)", None, None, status.outbox, _age(status.outbox_age), None, None, None]]
    for each in status.subscriptions:
        figures = [each.backlog, _age(each.oldest_age), each.in_flight, each.delayed, each.dead_letters]
        rows.append([each.name, each.kind, " ".join(each.topics), *figures])
    print_table(["Subscription", "Kind", "Topics", "Backlog", "Oldest", "In flight", "Delayed", "Dead"], rows)
    if status.sagas:
        click.echo()
        rows = [
            [saga.name, saga.running, saga.compensating, saga.stuck, _age(saga.oldest_age)] for saga in status.sagas
        ]
        print_table(["Saga", "Running", "Compensating", "Stuck", "Oldest"], rows)


def _age(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=round(seconds))
