"""`seawall dead-letters`: what an operator needs to see why a message failed, and to decide what becomes of it."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import click

from seawall._cli._listing import print_listing
from seawall._cli._loading import CannotRun
from seawall._cli._store import format_time, json_option, opened, print_json, store_argument
from seawall._cli.messages import print_message


def _time(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    try:
        time = None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter("write a time such as 2026-01-31 or 2026-01-31T09:30+01:00") from None
    return time and time.replace(tzinfo=time.tzinfo or UTC)


def _filters(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        click.option("--until", callback=_time, help="Dead before this ISO time; UTC unless it says otherwise."),
        click.option("--since", callback=_time, help="Dead at or after this ISO time; UTC unless it says otherwise."),
        click.option("--id", help="The message's id."),
        click.option("--key", help="The message's key."),
        click.option("--topic", help="The topic, in which * stands for any text."),
        click.option("--cause", help="A cause, exactly as `causes` prints it."),
        click.option("--subscription", help="The handler or route."),
    ):
        function = option(function)
    return function


def _given(filters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filters.items() if value is not None}


def _choice(function: Callable[..., None]) -> Callable[..., None]:
    function = click.option("--dry-run", is_flag=True, help="Count them, and change nothing.")(_filters(function))
    function = click.option("--all", "everything", is_flag=True, help="Every dead letter.")(function)
    return store_argument(click.argument("numbers", nargs=-1, type=int)(function))


@click.group()
def command() -> None:
    """List, show, replay or discard the messages that could not be delivered.

    STORE is module:attribute or a database URL.
    """


@command.command("list")
@store_argument
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True)
@_filters
def list_(target: str, limit: int, as_json: bool, **filters: Any) -> None:
    """List dead letters, the first queued first."""
    conditions = _given(filters)
    with opened(target) as store:
        letters, total = store.dead_letters.list(limit=limit, **conditions), store.dead_letters.count(**conditions)
    if as_json:
        print_json(letters)
    elif not letters:
        click.echo("No dead letters.")
    else:
        rows = []
        for letter in letters:
            what = [letter.number, letter.subscription, letter.message.topic, letter.message.key]
            rows.append([*what, letter.attempts, format_time(letter.died_at), letter.errors[-1].error])
        print_listing(["Number", "Subscription", "Topic", "Key", "Attempts", "Died (UTC)", "Last error"], rows)
    if total > len(letters):
        click.echo(f"{total - len(letters):,} more: raise --limit, or filter.", err=True)


@command.command()
@store_argument
@json_option
def causes(target: str, as_json: bool) -> None:
    """Count the dead letters by their last error, with its ids and numbers left out."""
    with opened(target) as store:
        groups = store.dead_letters.causes()
    if as_json:
        print_json(groups)
    elif groups:
        rows = [[each.count, each.subscription, format_time(each.last_died_at), each.cause] for each in groups]
        print_listing(["Count", "Subscription", "Last died (UTC)", "Cause"], rows)
    else:
        click.echo("No dead letters.")


@command.command()
@store_argument
@click.argument("number", type=int)
@json_option
def show(target: str, number: int, as_json: bool) -> None:
    """Show one dead letter: its message, and its errors with their times."""
    with opened(target) as store:
        letters = store.dead_letters.list(numbers=[number])
    if not letters:
        raise CannotRun(f"there is no dead letter {number}")
    [letter] = letters
    if as_json:
        print_json(letter)
        return
    facts = {"Subscription": letter.subscription, "Attempts": letter.attempts, "Replays": letter.replays}
    print_message(facts, letter.message, letter.errors)


@command.command()
@_choice
def replay(**options: Any) -> None:
    """Try dead letters again, with their attempts anew."""
    _act("replay", **options)


@command.command()
@_choice
def discard(**options: Any) -> None:
    """Delete dead letters for good, so that their keys flow again."""
    _act("discard", **options)


def _act(
    verb: str, target: str, numbers: tuple[int, ...], everything: bool, dry_run: bool, as_json: bool, **filters: Any
) -> None:
    conditions = _given({**filters, "numbers": numbers or None})
    if not (conditions or everything):
        raise click.UsageError("say which: give their numbers, a filter, or --all")
    with opened(target) as store:
        for number in numbers:
            if not store.dead_letters.count(numbers=[number]):
                raise CannotRun(f"there is no dead letter {number}. Nothing was changed")
        matched = store.dead_letters.count(**conditions)
        if verb == "replay":
            count = store.dead_letters.replay(dry_run=dry_run, **conditions)
        else:
            count = store.dead_letters.discard(everything=everything, dry_run=dry_run, **conditions)
    left = max(0, matched - count)
    if as_json:
        print_json({f"{verb}ed": count, "left": left, "dry_run": dry_run})
        return
    click.echo(f"{f'Would {verb}' if dry_run else f'{verb.title()}ed'} {count:,} dead letter{'s' * (count != 1)}.")
    if left:
        click.echo(f"{left:,} left: unreadable, or no subscription takes the topic.")
