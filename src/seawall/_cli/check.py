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
from seawall._check.result import Result, shown
from seawall._util.extras import needs_extra

_FAILED = 1
_FORMATS = ("text", "json", "sarif", "github")


@click.command("check")
@click.argument("paths", nargs=-1, type=click.Path(exists=True))
@click.option("--format", "form", type=click.Choice(_FORMATS), default="text", help="The default is text.")
@click.option("--explain", metavar="RULE", help="Show a rule's reasons, examples and standard, and check nothing.")
@click.option("--baseline", type=click.Path(dir_okay=False), help="The file of accepted defects.")
@click.option("--write-baseline", is_flag=True, help="Accept today's defects, so that only new ones fail.")
@click.option("--no-baseline", is_flag=True, help="Report the defects in the baseline too.")
@click.option("--include-tests", is_flag=True, help="Also read tests and migrations.")
@click.option("--all", "everything", is_flag=True, help="Show every finding, however long the report.")
@click.option("--diff", "base", metavar="BASE", help="Report only what was added since this branch or commit.")
@click.option("--strict", is_flag=True, help="Fail if a file was skipped.")
@click.option("--fix", is_flag=True, help="Mend the defects that can be mended safely, then report the rest.")
@click.option("--preview", is_flag=True, help="Show what --fix would change, and change nothing.")
@click.option("--timeout", type=float, metavar="SECONDS", help="The timeout that --fix gives a call which has none.")
def command(
    paths: tuple[str, ...],
    form: str,
    explain: str | None,
    baseline: str | None,
    write_baseline: bool,
    no_baseline: bool,
    include_tests: bool,
    everything: bool,
    base: str | None,
    strict: bool,
    fix: bool,
    preview: bool,
    timeout: float | None,
) -> None:
    """Find missing timeouts, retry storms and dual writes, without running the code.

    Exits with 0 if there is no defect, 1 if there is, and 2 if it could not run.
    """
    with needs_extra("check"):
        from seawall._check import baseline as baselines
        from seawall._check.reading.settings import read_settings
        from seawall._check.rules import RULES
        from seawall._check.run import check

    if write_baseline and (base is not None or fix or preview):
        raise click.UsageError("--write-baseline records every defect as it is; run it without --diff and --fix")
    if timeout is not None and not 0.001 <= timeout <= 86_400:
        raise click.UsageError("--timeout is a number of seconds, from 0.001 to 86400")
    targets = [Path(os.path.abspath(path)) for path in paths or ["."]]
    try:
        settings = read_settings(targets[0], RULES)
        if explain is not None:
            _explain(explain, settings.root)
            return
        file = Path(baseline) if baseline else settings.baseline
        use_baseline = (baseline or file.exists()) and not (write_baseline or no_baseline)
        accepted = baselines.read_baseline(file) if use_baseline else ()
        settings = replace(settings, include_tests=settings.include_tests or include_tests)
        with _without_collecting():
            result = check(targets, settings, accepted, since=base, timeout=timeout)
            if (fix or preview) and _fix(result, settings.root, preview, _console(stderr=form != "text")):
                del result
                gc.collect()
                result = check(targets, settings, accepted, since=base, timeout=timeout)
        warn(result.warnings)
        if write_baseline or (preview and form == "text"):
            warn([f"skipped {each.path}: {each.reason}" for each in result.skipped])
        else:
            _print(result, form, everything)
        if write_baseline:
            count = baselines.write_baseline(file, result, settings.home, targets)
            click.echo(printable(f"Accepted defects in {os.path.relpath(file)}: {count}"))
    except CannotCheck as error:
        give_up(error)
    except BrokenPipeError:  # As under `| head`, which click handles.
        raise
    except Exception:  # Python would exit with 1, which here means that the code has defects.
        give_up(CannotCheck(f"the checker failed; please report this:\n{traceback.format_exc()}"))
    if strict and result.skipped:
        click.echo(f"seawall: --strict fails the run; files skipped: {len(result.skipped)}", err=True)
        sys.exit(_FAILED)
    sys.exit(_FAILED if result.defects and not write_baseline else 0)


def _fix(result: Result, root: Path, preview: bool, console: Console) -> bool:
    """Returns whether a file was changed."""
    from seawall._check.fixes.files import fixed_bytes, write
    from seawall._check.reading.sources import Unreadable
    from seawall._check.reports.text import print_patches

    done = []
    for patch in result.patches:
        try:
            content = fixed_bytes(patch, root)
            if not preview:
                write(patch.file.path, content)
            done.append(patch)
        except Unreadable as error:
            warn([f"{shown(patch.file.path)} is left as it is: {error}"])
    print_patches(done, console)
    mended = sum(patch.defects for patch in done)
    console.print(f"{'Would fix' if preview else 'Fixed'} {mended} of {len(result.defects)} defects.")
    timeouts = [each.fixable for each in result.defects if each.rule == "timeout"]
    if timeouts and not any(timeouts):
        console.print("A timeout is added only where that is safe, and needs a number: --timeout, or your standards.")
    return bool(done) and not preview


def _console(stderr: bool = False) -> Console:
    return Console(highlight=False, stderr=stderr, width=None if sys.stdout.isatty() else 160)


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
    from seawall._check.reports.explanations import explanation
    from seawall._check.rules import RULES
    from seawall._check.stack import read_stack
    from seawall._check.standards import resolve_standards

    if name.lower() not in RULES:
        raise CannotCheck(f"there is no rule {name!r}; the rules are {', '.join(RULES)}")
    standards = resolve_standards(root)
    warn(standards.warnings)
    click.echo(explanation(RULES[name.lower()], standards, read_stack(root)))


def _print(result: Result, form: str, everything: bool) -> None:
    from seawall._check.reports import machine, text

    if form == "text":
        text.print_result(result, _console(), everything)
    else:
        click.echo({"json": machine.as_json, "sarif": machine.as_sarif, "github": machine.as_github}[form](result))
