"""`seawall db`: migrates a store, prints its schema as SQL, and removes subscriptions."""

import click

from seawall._cli._store import opened, store_argument


@click.group()
def command() -> None:
    """Make the store's tables, and remove subscriptions.

    STORE is module:attribute or a database URL, and defaults to $SEAWALL_STORE.
    """


@command.command()
@store_argument
def migrate(target: str) -> None:
    """Make the tables, and store the subscriptions that the module declares."""
    with opened(target, migrated=False) as store:
        from seawall.durable._db.schema import VERSION

        store.migrate()
        click.echo(f"The schema is at version {VERSION}.")


@command.command()
@click.argument("dialect", type=click.Choice(["postgresql", "mysql", "mariadb", "sqlite"], case_sensitive=False))
@click.option("--from", "version", type=click.IntRange(1), help="Print the upgrade from this version of the schema.")
def sql(dialect: str, version: int | None) -> None:
    """Print the SQL that makes the tables, for a migration tool of your own."""
    from seawall.durable._db.migrations import script

    click.echo(script(dialect, version or 0))


@command.command()
@store_argument
@click.option("--name", required=True, help="The handler or route.")
@click.option("--topic", help="Remove only this topic, written as it was declared.")
@click.option("--discard", is_flag=True, help="Delete the messages that still wait for it.")
def unsubscribe(target: str, name: str, topic: str | None, discard: bool) -> None:
    """Stop keeping messages for a handler or route that the code no longer has."""
    with opened(target) as store:
        store.unsubscribe(name, topic, discard=discard)
        click.echo(f"{name} no longer gets {topic or 'messages'}.")
