"""`seawall pause`: stop every worker from taking a subscription's messages."""

import getpass

import click

from seawall._cli._store import opened, store_argument


@click.command()
@store_argument
@click.argument("subscription")
def command(target: str, subscription: str) -> None:
    """Have no worker take a subscription's messages until `seawall resume`. They still arrive, and wait.

    STORE is module:attribute or a database URL.
    """
    with opened(target) as store:
        changed = store.pause(subscription, by=login_name())
    click.echo(f"{subscription} is paused. What is in flight will finish." if changed else "It was paused already.")


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "the command line"
