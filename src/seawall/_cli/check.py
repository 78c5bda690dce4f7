"""`seawall check`: read a Python project, and report the calls that are not ready for a failure."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from seawall._check import CannotCheck
from seawall._check.reports.notices import give_up, printable, warn
from seawall._check.result import Result
from seawall._util.extras import needs_extra

_FOUND_DEFECTS = 1
_FORMATS = ("text", "json", "sarif", "github")


@click.command("check")
@click.argument("paths", nargs=-1, type=click.Path(exists=True))
@click.option("--format", "form", type=click.Choice(_FORMATS), default="text", help="The default is text.")
@click.option("--explain", metavar="RULE", help="Show a rule's reasons, examples and standard, and check nothing.")
@click.option("--baseline", type=click.Path(dir_okay=False), help="The file of accepted defects.")
@click.option("--write-baseline", is_flag=True, help="Accept today's defects, so that only new ones fail.")
@click.option("--no-baseline", is_flag=True, help="Report the defects in the baseline too.")
@click.option("--include-tests", is_flag=True, help="Also read tests and migrations.")
def command(
    paths: tuple[str, ...],
    form: str,
    explain: str | None,
    baseline: str | None,
    write_baseline: bool,
    no_baseline: bool,
    include_tests: bool,
) -> None:
    """Find missing timeouts, retry storms and dual writes, without running the code.

    Exits with 0 if there is no defect, 1 if there is, and 2 if it could not run.
    """
    with needs_extra("check"):
        from seawall._check import baseline as baselines
        from seawall._check.reading.settings import read_settings
        from seawall._check.rules import RULES
        from seawall._check.run import check

    targets = [Path(os.path.abspath(path)) for path in paths or ["."]]
    try:
        settings = read_settings(targets[0], RULES)
        if explain is not None:
            _explain(explain, settings.root)
            return
        file = Path(baseline) if baseline else settings.baseline
        use_baseline = (baseline or file.exists()) and not (write_baseline or no_baseline)
        settings = replace(settings, include_tests=settings.include_tests or include_tests)
        with _without_collecting():
            result = check(targets, settings, baselines.read_baseline(file) if use_baseline else ())
        warn(result.warnings)
        if write_baseline:
            warn([f"skipped {each.path}: {each.reason}" for each in result.skipped])
            count = baselines.write_baseline(file, result, settings.home, targets)
            click.echo(printable(f"Accepted defects in {os.path.relpath(file)}: {count}"))
            return
        _print(result, form)
    except CannotCheck as error:
        give_up(error)
    except BrokenPipeError:  # As under `| head`, which click handles.
        raise
    except Exception:  # Python would exit with 1, which here means that the code has defects.
        give_up(CannotCheck(f"the checker failed; please report this:\n{traceback.format_exc()}"))
    sys.exit(_FOUND_DEFECTS if result.defects else 0)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The syntax trees live until the process ends, so looking for garbage among them only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _explain(name: str, root: Path) -> None:
    from seawall._check.reports.text import explanation
    from seawall._check.rules import RULES
    from seawall._check.stack import read_stack
    from seawall._check.standards import resolve_standards

    if name.lower() not in RULES:
        raise CannotCheck(f"there is no rule {name!r}; the rules are {', '.join(RULES)}")
    standards = resolve_standards(root)
    warn(standards.warnings)
    click.echo(explanation(RULES[name.lower()], standards, read_stack(root)))


def _print(result: Result, form: str) -> None:
    from seawall._check.reports import machine, text

    if form == "text":
        text.print_result(result, Console(highlight=False, width=None if sys.stdout.isatty() else 160))
    else:
        click.echo({"json": machine.as_json, "sarif": machine.as_sarif, "github": machine.as_github}[form](result))
