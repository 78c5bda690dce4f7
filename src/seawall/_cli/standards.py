"""`seawall standards`: the resilience standards that apply in this repository."""

import os
from pathlib import Path

import click

from seawall._check import CannotCheck
from seawall._check.reports.notices import give_up, warn
from seawall._util.extras import needs_extra


@click.command("standards")
@click.argument("path", type=click.Path(exists=True), default=".")
def command(path: str) -> None:
    """Print the standards that `seawall check` applies, and where each section came from."""
    with needs_extra("check"):
        from seawall._check.reading.settings import repository_root
        from seawall._check.reports.explanations import document
        from seawall._check.standards import resolve_standards

    try:
        standards = resolve_standards(repository_root(Path(os.path.abspath(path))))
    except CannotCheck as error:
        give_up(error)
    warn(standards.warnings)
    click.echo(document(standards))
