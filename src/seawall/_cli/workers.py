"""`seawall workers`: who is working on a store, from the heartbeats in its database."""

import click

from seawall._cli._listing import print_listing
from seawall._cli._store import format_time, json_option, opened, print_json, store_argument


@click.command()
@store_argument
@json_option
def command(target: str, as_json: bool) -> None:
    """List the workers, with their handlers and last heartbeats. One that has died is listed for an hour.

    STORE is module:attribute or a database URL, and defaults to $SEAWALL_STORE.
    """
    with opened(target) as store:
        workers = store.workers()
    if as_json:
        print_json(workers)
    elif workers:
        rows = []
        for each in workers:
            health = ["alive" if each.alive else "silent", format_time(each.heartbeat_at), each.in_flight]
            rows.append([each.host, each.pid, *health, " ".join(each.subscriptions)])
        print_listing(["Host", "Process", "State", "Heartbeat (UTC)", "In flight", "Subscriptions"], rows)
    else:
        click.echo("No worker is running.")
