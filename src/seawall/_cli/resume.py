"""`seawall resume`: lets workers take a paused subscription's messages again."""

import click

from seawall._cli._store import opened, store_argument


@click.command()
@store_argument
@click.argument("subscription")
def command(target: str, subscription: str) -> None:
    """Let the workers take a paused subscription's messages again.

    STORE is module:attribute or a database URL.
    """
    with opened(target) as store:
        changed = store.resume(subscription)
    click.echo(f"{subscription} is resumed." if changed else "It was not paused.")
