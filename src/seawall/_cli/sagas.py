"""`seawall sagas`: what an operator needs to find a stuck saga, see why, and send it on."""

import json
from typing import TYPE_CHECKING, Any

import click

from seawall._cli._listing import print_listing
from seawall._cli._loading import CannotRun
from seawall._cli._store import format_time, json_option, opened, print_json, print_table, store_argument
from seawall._util.text import printable

if TYPE_CHECKING:
    from seawall.durable import SagaRecord
    from seawall.durable.sagas._machine import HistoryEntry

_STATES = ("running", "waiting", "completed", "compensating", "compensated", "stuck")
_SYMBOLS = {"began": "...", "waiting": "...", "done": "ok", "refused": "no", "timed_out": "no"}
_SYMBOLS |= dict.fromkeys(("failed", "gave_up", "postponed", "retrying"), "??")


@click.group()
def command() -> None:
    """List, show, retry, cancel or resolve sagas.

    STORE is module:attribute or a database URL.
    """


@command.command("list")
@store_argument
@click.option("--state", type=click.Choice(_STATES, case_sensitive=False))
@click.option("--name", help="The saga's name.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=100, show_default=True)
@json_option
def list_(target: str, limit: int, as_json: bool, **conditions: Any) -> None:
    """List sagas, the latest first."""
    with opened(target) as store:
        sagas, total = store.sagas.list(limit=limit, **conditions), store.sagas.count(**conditions)
    if as_json:
        print_json(sagas)
    elif sagas:
        rows = [
            [each.id, each.name, each.version, _state(each), each.step, format_time(each.started_at), each.reason]
            for each in sagas
        ]
        print_listing(["Id", "Saga", "Version", "State", "Step", "Started (UTC)", "Reason"], rows)
    else:
        click.echo("No sagas.")
    if total > len(sagas):
        click.echo(f"{total - len(sagas):,} more: raise --limit, or filter.", err=True)


@command.command()
@store_argument
@click.argument("id")
@json_option
def show(target: str, id: str, as_json: bool) -> None:
    """Draw a saga's history: a column for each step, and a line for each attempt."""
    with opened(target) as store:
        saga = store.saga(id)
    if as_json:
        print_json(saga)
        return
    facts = {
        "Saga": f"{saga.name}, version {saga.version}",
        "State": _state(saga),
        "Step": saga.step,
        "Waits until": saga.wakes_at and f"{format_time(saga.wakes_at)} UTC",
        "Reason": saga.reason,
        "Started": f"{format_time(saga.started_at)} UTC",
        "Deadline": saga.deadline and f"{format_time(saga.deadline)} UTC",
        "Input": json.dumps(saga.input, ensure_ascii=False),
        "Idempotency keys": f"{saga.key_prefix}:STEP and {saga.key_prefix}:STEP:undo",
    }
    click.echo("\n".join(printable(f"{name}: {value}") for name, value in facts.items() if value) + "\n")
    steps = [f"{step.name}{' (pivot)' * step.pivot}" for step in saga.plan]
    print_table(["After", *steps, "What happened"], [_line(saga, entry) for entry in saga.history])


@command.command()
@store_argument
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every stuck saga.")
@click.option("--name", help="Every stuck saga of this name.")
def retry(target: str, ids: tuple[str, ...], everything: bool, name: str | None) -> None:
    """Send stuck sagas on, with their attempts anew."""
    if bool(ids) == bool(everything or name):
        raise click.UsageError("say which: give their ids, or else --name or --all")
    with opened(target) as store:
        from seawall.durable import SagaError

        chosen, refused = ids or store.sagas.ids(state="stuck", name=name), 0
        for id in chosen:
            try:
                _report(store.sagas.retry(id))
            except SagaError as error:
                refused += 1
                click.echo(printable(str(error)), err=True)
    if refused:
        raise CannotRun(f"{refused:,} of {len(chosen):,} could not be retried")
    if not chosen:
        click.echo("No saga is stuck.")


@command.command()
@store_argument
@click.argument("id")
@click.option("--reason", help="Kept in its history.")
def cancel(target: str, id: str, reason: str | None) -> None:
    """Have a saga turn back and undo its steps, unless it has reached its pivot."""
    with opened(target) as store:
        _report(store.sagas.cancel(id, reason))


@command.command()
@store_argument
@click.argument("id")
@click.option("--note", required=True, help="What you did. It is kept in the history.")
@click.option(
    "--as",
    "outcome",
    type=click.Choice(["done", "refused", "completed", "compensated"], case_sensitive=False),
    default="done",
    show_default=True,
    help="done: what it is stuck on has happened. refused: its pivot has not. The others close it, and run no more.",
)
@click.option("--result", type=json.loads, metavar="JSON", help="What the step would have returned.")
def resolve(target: str, id: str, note: str, **settled: Any) -> None:
    """Record what you have settled by hand in a stuck saga, and let it go on."""
    with opened(target) as store:
        _report(store.sagas.resolve(id, note, **settled))


def _state(saga: "SagaRecord") -> str:
    return "waiting" if saga.waiting_for and saga.state == "running" else saga.state


def _report(saga: "SagaRecord") -> None:
    click.echo(printable(f"{saga.id} is {saga.state}."))


def _line(saga: "SagaRecord", entry: "HistoryEntry") -> list[object]:
    symbol = _SYMBOLS.get(entry.kind, "*")
    cells = [
        (f"<- {symbol}" if entry.undo else f"{symbol} ->") if step.name == entry.step else "|" for step in saga.plan
    ]
    words = ["undo of" * entry.undo, entry.step, entry.kind.replace("_", " "), "by hand" * entry.by_hand]
    what = " ".join(filter(None, words)) + f" {entry.times:,} times" * (entry.times > 1)
    detail = entry.detail if entry.result is None else json.dumps(entry.result, ensure_ascii=False)
    if detail := detail and detail.removeprefix(entry.kind).removeprefix(": "):
        what += f": {detail}"
    return [f"{entry.at / 1000 - saga.started_at.timestamp():.2f} s", *cells, what]
