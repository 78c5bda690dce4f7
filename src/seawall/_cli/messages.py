"""`seawall messages`: see what waits in the queue and why, retry it now, or cancel a delayed message."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from seawall._cli._listing import print_listing
from seawall._cli._loading import CannotRun
from seawall._cli._store import format_time, json_option, opened, print_json, store_argument
from seawall._util.text import printable

if TYPE_CHECKING:
    from seawall.durable import Message
    from seawall.durable._queue.failure_history import RecordedError

_STATES = click.Choice(["retrying", "in-flight", "delayed", "ready"], case_sensitive=False)


@click.group()
def command() -> None:
    """List, show, retry or cancel the messages in the queue.

    STORE is module:attribute or a database URL.
    """


@command.command("list")
@store_argument
@click.option("--state", type=_STATES, default="retrying", show_default=True)
@click.option("--subscription", help="The handler or route.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=100, show_default=True)
@json_option
def list_(target: str, state: Any, subscription: str | None, limit: int, as_json: bool) -> None:
    """List the messages in one state, each with its last error."""
    with opened(target) as store:
        found = store.messages.list(state.replace("-", "_"), subscription=subscription, limit=limit + 1)
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [
            [each.number, each.subscription, each.id, each.failures, format_time(each.due_at), each.last_error]
            for each in found[:limit]
        ]
        print_listing(["Number", "Subscription", "Id", "Failures", "Due (UTC)", "Last error"], rows)
    else:
        click.echo(f"No message is {state.replace('-', ' ')}.")
    if len(found) > limit:
        click.echo("There are more: raise --limit, or filter.", err=True)


@command.command()
@store_argument
@click.argument("number", type=int)
@json_option
def show(target: str, number: int, as_json: bool) -> None:
    """Show one message: its data, and its errors with their times."""
    with opened(target) as store:
        found = store.messages.get(number)
    if found is None or found.message is None:
        raise CannotRun(f"there is no message {number} in the queue: it may have been delivered")
    if as_json:
        print_json(found)
        return
    facts = {"Subscription": found.subscription, "State": found.state.replace("_", " "), "Due": found.due_at}
    print_message({**facts, "Last error": found.last_error}, found.message, found.errors)


@command.command()
@store_argument
@click.argument("numbers", nargs=-1, type=int)
@click.option("--subscription", help="Every retrying message of this handler or route.")
@click.option("--all", "everything", is_flag=True, help="Every retrying message.")
def retry(target: str, numbers: tuple[int, ...], subscription: str | None, everything: bool) -> None:
    """Try retrying messages now, without waiting for their backoff."""
    if not (numbers or subscription or everything):
        raise click.UsageError("say which: give their numbers, --subscription or --all")
    with opened(target) as store:
        count = store.messages.retry_now(numbers=numbers or None, subscription=subscription)
    click.echo(f"{count:,} message{'s' * (count != 1)} will be tried now.")
    if count < len(set(numbers)):
        raise CannotRun(f"{len(set(numbers)) - count:,} of those named were not waiting for a retry")


@command.command()
@store_argument
@click.argument("numbers", nargs=-1, type=int)
@click.option("--id", help="The message's id. It is cancelled for every subscription.")
def cancel(target: str, numbers: tuple[int, ...], id: str | None) -> None:
    """Delete delayed messages before they are due."""
    if bool(numbers) == (id is not None):
        raise click.UsageError("say which: give their numbers, or else --id")
    with opened(target) as store:
        count = store.messages.cancel(numbers=numbers or None, id=id)
    click.echo(f"Cancelled {count:,} message{'s' * (count != 1)}.")
    if count < (named := len(set(numbers)) or 1):
        raise CannotRun(f"{named - count:,} of those named could not be cancelled: only a delayed message can")


def print_message(facts: dict[str, object], message: "Message", errors: Sequence["RecordedError"]) -> None:
    own = {"Topic": message.topic, "Id": message.id, "Source": message.source, "Key": message.key, "Time": message.time}
    lines = [f"{name}: {value}" for name, value in {**facts, **own}.items() if value is not None]
    lines += [f"Header {name}: {value}" for name, value in message.headers.items()]
    lines += f"Data: {json.dumps(message.data, indent=2, ensure_ascii=False)}".split("\n")
    for error in errors:
        lines += ["", f"{format_time(error.time)} UTC: {error.error}"]
    if errors and (details := errors[-1].traceback):
        lines += details.split("\n")
    click.echo("\n".join(printable(line) for line in lines))
