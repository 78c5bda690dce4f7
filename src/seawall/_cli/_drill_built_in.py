"""`seawall drill` with no command: runs the built-in scenarios, and prints or writes their results."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console

from seawall._drill.scale import Scale
from seawall._drill.scenarios import SCENARIOS, trials
from seawall._util.extras import needs_extra

if TYPE_CHECKING:
    from seawall._drill.comparison import Comparison

_FIRST = "slow"


def drill_built_in(names: Sequence[str], scale: Scale, *, as_json: bool, html: Path | None, svg: Path | None) -> bool:
    """Return whether Seawall met every target."""
    with needs_extra("drill"):
        import seawall._drill.node  # noqa: F401 - what the servers need, so that a missing library is named here

    files = _files_to_write(html, svg)
    comparisons = _run(names or (_FIRST,), scale, None if as_json else Console(highlight=False), Console(stderr=True))
    met = not any(comparison.missed() for comparison in comparisons)
    if as_json:
        click.echo(json.dumps({"met": met, "trials": [each.as_json() for each in comparisons]}, allow_nan=False))
    for path, render in files:
        path.write_text(render(comparisons), encoding="utf-8")
        click.echo(f"Wrote {click.format_filename(path)}", err=True)
    if not names and not as_json:
        others = " ".join(name for name in SCENARIOS if name != _FIRST)
        click.echo(f"The other drills, with a page of charts:\n  seawall drill {others} --html drill.html")
        click.echo("Your own service:\n  seawall drill --get http://127.0.0.1:8000/ -- gunicorn app:app")
    return met


def _files_to_write(html: Path | None, svg: Path | None) -> list[tuple[Path, Callable[[Sequence["Comparison"]], str]]]:
    if not (html or svg):
        return []  # matplotlib is slow to import
    from seawall._drill.charts import standalone_svg
    from seawall._drill.page import page

    return [(path, render) for path, render in ((html, page), (svg, standalone_svg)) if path is not None]


def _run(names: Sequence[str], scale: Scale, results: Console | None, progress: Console) -> list["Comparison"]:
    from seawall._drill import terminal
    from seawall._drill.progress import watching
    from seawall._drill.runner import run_trial

    comparisons = []
    for trial in (trial for name in names for trial in trials(name, scale)):
        if results:
            terminal.print_heading(results, trial)
        with watching(progress, trial) as watcher:
            comparisons.append(run_trial(trial, watcher))
        if results:
            terminal.print_comparison(results, comparisons[-1])
    return comparisons
