"""What the commands on a store share: finding it, reporting its faults in one line, and printing what it holds."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from seawall._cli._loading import CannotRun, load_attribute
from seawall._util.text import printable

if TYPE_CHECKING:
    from seawall.durable import Store

store_argument = click.argument("target", metavar="STORE", envvar="SEAWALL_STORE")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_WIDTH_WHEN_PIPED = 400


@contextlib.contextmanager
def opened(target: str, *, migrated: bool = True) -> Iterator["Store"]:
    """The store that `module:attribute` or a database URL names. With `migrated`, its tables must be there."""
    from seawall.durable import SchemaError, Store  # isort: skip - first, so that a missing extra is named
    from sqlalchemy.exc import SQLAlchemyError

    from seawall.durable._queue.failure_history import summarize

    store = None if "://" in target else load_attribute(target)
    try:
        store = Store(target) if "://" in target else store
        if not isinstance(store, Store):
            raise CannotRun(f"{target} is a {type(store).__name__}, not a seawall.durable.Store")
        with contextlib.closing(store):
            if migrated:
                path = store._database.url.database or ""
                if store._database.dialect == "sqlite" and not path.startswith("file:") and not os.path.exists(path):
                    raise CannotRun(f"there is no database at {printable(path)}")
                store.check()
            yield store
    except (SchemaError, ValueError, TimeoutError) as error:
        raise CannotRun(printable(str(error))) from error
    except SQLAlchemyError as error:
        raise CannotRun(f"the database failed: {summarize(error)}") from error


def format_time(time: datetime | None) -> str | None:
    return None if time is None else f"{time:%Y-%m-%d %H:%M:%S}"


def print_json(value: object) -> None:
    def plain(other: Any) -> object:
        return other.isoformat() if isinstance(other, datetime) else dataclasses.asdict(other)

    click.echo(json.dumps(value, default=plain, indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Numbers go to the right. Cells are other people's text, so neither markup nor terminal codes work in them."""
    table = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        numeric = any(isinstance(row[column], int) for row in rows)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    console.print(table)
