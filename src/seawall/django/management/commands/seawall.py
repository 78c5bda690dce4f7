"""`manage.py seawall ...` is the `seawall` command, with the project loaded and its store filled in."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from seawall._util.extras import MissingExtra, needs_extra

with needs_extra("cli"):
    import click

    from seawall._cli._group import seawall

_STORE = "seawall.django:store"


class Command(BaseCommand):
    help = "Run a Seawall command on this project's store, such as: worker, status, dead-letters list."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("command", help="Add --help after it to see its options.")
        parser.add_argument("arguments", nargs=argparse.REMAINDER)

    def handle(self, *args: Any, command: str, arguments: list[str], **options: Any) -> None:
        try:
            code = seawall.main(_with_store([command, *arguments]), "manage.py seawall", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from error
        except MissingExtra as error:
            raise CommandError(str(error), returncode=2) from error
        except click.Abort as error:
            raise CommandError("stopped") from error
        if code:
            raise SystemExit(code)


def _with_store(words: Sequence[str]) -> list[str]:
    command: click.Command | None = seawall
    depth = 0
    while isinstance(command, click.Group) and depth < len(words):
        command = command.get_command(click.Context(command), words[depth])
        depth += 1
    takes_store = command is not None and any(each.envvar == "SEAWALL_STORE" for each in command.params)
    if takes_store and "--help" not in words:
        import_module("seawall.django._requires_durable")
    return [*words[:depth], *([_STORE] if takes_store else []), *words[depth:]]
