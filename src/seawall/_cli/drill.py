"""`seawall drill`: break real servers on loopback, and compare how they fare with Seawall and without it."""

import asyncio
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from seawall._cli._loading import CannotRun
from seawall._drill.scale import Scale
from seawall._drill.scenarios import SCENARIOS, trials
from seawall._util.extras import needs_extra

if TYPE_CHECKING:
    from seawall._drill.comparison import Comparison

_FIRST = "slow"
_MISSED = 1
_DEFAULT = Scale()
_LISTING = "\n".join(f"  {name:<9} {what}" for name, what in SCENARIOS.items())
_HELP = f"""Break real servers on loopback, and compare Seawall with a stack that lacks it.

\b
Each SCENARIO takes about 40 s. With none named, {_FIRST} runs.
{_LISTING}

The exit status is 0 if Seawall met every target, 1 if it missed one, and 2 if the drill could not run.
"""


class _Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"{value} is not a number.", param, ctx)
        return seconds


def _writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Find out now, not after minutes of drilling."""
    if path is not None and not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{click.format_filename(path.parent)!r} is not a folder that can be written to.")
    return path


_FILE = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)


@click.command("drill", help=_HELP, context_settings={"show_default": True})
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS), case_sensitive=False))
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--html", type=_FILE, callback=_writable, help="Also write one self-contained page with charts.")
@click.option("--svg", type=_FILE, callback=_writable, help="Also write the charts alone, as one picture.")
@click.option("--call-time", type=_Seconds(0.001, 1), default=_DEFAULT.call_time, help="How long a healthy call takes.")
@click.option("--callers", type=click.IntRange(1, 8), default=_DEFAULT.callers, help="Copies of each calling process.")
@click.option("--fault-for", type=_Seconds(0.5, 120), default=_DEFAULT.fault_for, help="How long the fault lasts.")
@click.option("--watch-for", type=_Seconds(1, 120), default=_DEFAULT.watch_for, help="How long to watch after it.")
def command(
    names: tuple[str, ...],
    as_json: bool,
    html: Path | None,
    svg: Path | None,
    call_time: float,
    callers: int,
    fault_for: float,
    watch_for: float,
) -> None:
    if sys.platform == "win32":
        raise click.UsageError("The drill needs Linux, macOS or WSL.")
    with needs_extra("drill"):
        import seawall._drill.node  # noqa: F401 - what the servers need, so that a missing library is named here
    from seawall._drill.cluster import DrillError

    files = _files_to_write(html, svg)
    console, errors = Console(highlight=False), Console(stderr=True)
    handler_before = signal.signal(signal.SIGTERM, _exit_in_order)
    try:
        scale = Scale(call_time, callers, fault_for, watch_for)
        comparisons = _run(names or (_FIRST,), scale, None if as_json else console, errors)
        met = not any(comparison.missed() for comparison in comparisons)
        if as_json:
            click.echo(json.dumps({"met": met, "trials": [each.as_json() for each in comparisons]}, allow_nan=False))
        for path, render in files:
            path.write_text(render(comparisons), encoding="utf-8")
            click.echo(f"Wrote {click.format_filename(path)}", err=True)
    except BrokenPipeError:
        raise  # click ends quietly
    except (DrillError, OSError) as error:
        raise CannotRun(str(error)) from error
    except KeyboardInterrupt:
        click.echo("Stopped.", err=True)
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, handler_before)
    if not names and not as_json:
        others = " ".join(name for name in SCENARIOS if name != _FIRST)
        click.echo(f"The other drills, with a page of charts:\n  seawall drill {others} --html drill.html")
    sys.exit(0 if met else _MISSED)


def _files_to_write(html: Path | None, svg: Path | None) -> list[tuple[Path, Callable[[Sequence["Comparison"]], str]]]:
    if not (html or svg):
        return []  # matplotlib is slow to import
    from seawall._drill.charts import sheet
    from seawall._drill.page import page

    return [(path, render) for path, render in ((html, page), (svg, sheet)) if path is not None]


def _exit_in_order(number: int, frame: object) -> None:
    """An orderly exit gives the terminal its cursor back. Raised inside a task, it would print a traceback."""
    try:
        asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + number)
    except RuntimeError:
        sys.exit(128 + number)


def _run(names: Sequence[str], scale: Scale, results: Console | None, progress: Console) -> list["Comparison"]:
    from seawall._drill import terminal
    from seawall._drill.progress import watching
    from seawall._drill.runner import run_trial

    comparisons = []
    for trial in (trial for name in dict.fromkeys(names) for trial in trials(name, scale)):
        if results:
            terminal.print_heading(results, trial)
        with watching(progress, trial) as watcher:
            comparisons.append(run_trial(trial, watcher))
        if results:
            terminal.print_comparison(results, comparisons[-1])
    return comparisons
