"""`seawall drill -- COMMAND`: drills the user's own service, and prints or writes the report."""

import asyncio
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
from rich.console import Console

from seawall._drill.errors import DrillError
from seawall._drill.open_files import allow_many_sockets
from seawall._drill.service import terminal
from seawall._drill.service.page import page
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.runner import Drill
from seawall._drill.service.settings import DrillSettings
from seawall._startup.launch import CannotStart, check_command


def drill_service(
    settings: DrillSettings, routes: Sequence[PlannedRoute], *, as_json: bool, html: Path | None, log: Path | None
) -> bool:
    """Return whether the service met every target."""
    try:
        check_command(settings.command)
    except CannotStart as error:
        raise DrillError(str(error)) from None
    allow_many_sockets()
    errors = Console(stderr=True, highlight=False)
    with log.open("w+b") if log else tempfile.TemporaryFile() as output, terminal.watching(errors) as progress:
        drill = Drill(settings, routes, progress, output)
        terminal.print_intent(errors, settings, routes)
        try:
            report = asyncio.run(drill.run())
        except DrillError:
            if drill.first_run is not None:
                terminal.print_grids(errors, drill.first_run)
                errors.print("That was the service as it is. The run under seawall run could not finish.")
            raise
    if html:
        html.write_text(page(report), encoding="utf-8")
    if as_json:
        click.echo(json.dumps(report.as_json(), allow_nan=False))
    else:
        terminal.print_report(Console(highlight=False), report)
    if html:
        click.echo(f"Wrote {click.format_filename(html)}", err=True)
    return report.met
