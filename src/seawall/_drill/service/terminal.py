"""The drill in a terminal: what it will send, how it is going, and the report. Nothing is said by colour alone."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from seawall._drill.prose import say
from seawall._drill.service.addresses import address_name
from seawall._drill.service.findings import fails
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.report import DrillReport, failures_in_words, wait_in_words
from seawall._drill.service.scoring import GOOD, PROBE_TIMEOUT, DependencyProfile, RouteScore
from seawall._drill.service.settings import DrillSettings

_LABEL_WIDTH, _CELL_WIDTH = 22, 24


def print_intent(console: Console, settings: DrillSettings, routes: Sequence[PlannedRoute]) -> None:
    say(console, "The drill will start your service and send these real requests, so use data that you can spare:")
    for route in routes:
        console.print(Text(f"  {route.rate:>4g}/s  {route.name}  to {address_name(*route.address)}"))
    allowed = f", and {', '.join(settings.allow)}" if settings.allow else " only"
    say(console, f"The service may reach this machine{allowed}. Ctrl-C stops everything.", "dim")


class ProgressLine:
    """One live line on a terminal, and a line for each phase anywhere else."""

    def __init__(self, console: Console, live: Live | None) -> None:
        self._console, self._live, self._last = console, live, ""

    def doing(self, what: str, seconds_left: float | None) -> None:
        line = Text(what)
        if seconds_left is not None:
            minutes, seconds = divmod(math.ceil(max(1, seconds_left)), 60)
            line.append(f" (about {minutes}:{seconds:02} left)", "dim")
        if self._live is not None:
            self._live.update(line, refresh=True)
        elif what != self._last:
            self._console.print(line, soft_wrap=True)
        self._last = what

    def found(self, dependencies: Sequence[DependencyProfile], blocked: Sequence[str]) -> None:
        for each in dependencies:
            users = ", ".join(each.routes) or "no route in particular"
            say(self._console, f"Found {each.name} ({each.protocol}), used by {users}.")
        for name in blocked:
            say(self._console, f"Kept the service from {name}, which is not on this machine.", "yellow")


@contextlib.contextmanager
def watching(console: Console) -> Iterator[ProgressLine]:
    # It is drawn only when told, since a thread that draws would delay the sender.
    live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None
    with live or contextlib.nullcontext():
        yield ProgressLine(console, live)


def print_grids(console: Console, report: DrillReport) -> None:
    settings = report.settings
    per_table = max(1, (console.width - _LABEL_WIDTH) // (_CELL_WIDTH * len(settings.stacks)))
    for fault in settings.faults:
        console.print()
        say(console, f"{fault}: {settings.describe(fault)}", "bold")
        for first in range(0, len(report.dependencies), per_table):
            console.print(_grid(report, fault, report.dependencies[first : first + per_table]))
    say(console, f"Each cell has the share of good answers within {settings.within:g} s, and the worst wait.", "dim")
    if any(route.is_probe for route in report.routes):
        say(console, f"A probe has {PROBE_TIMEOUT:g} s to answer.", "dim")
    say(console, "* marks a route that uses the dependency, and ! marks a failure.", "dim")
    console.print()


def print_report(console: Console, report: DrillReport) -> None:
    print_grids(console, report)
    if findings := report.findings():
        say(console, "What to fix first", "bold")
    fix_before = ""
    for number, finding in enumerate(findings, 1):
        fix, fix_before = "" if finding.fix == fix_before else finding.fix, finding.fix
        label = ("Failure", "red") if finding.fails else ("Advice", "yellow")
        say(console, Text.assemble(f"{number}. ", label, f": {finding.problem} ", (fix, "dim")))
        console.print()
    for note in report.all_notes:
        say(console, f"Note: {note}", "yellow")
    say(console, report.verdict, "bold green" if report.met else "bold red")
    if report.next_step:
        say(console, report.next_step)


def _grid(report: DrillReport, fault: str, dependencies: Sequence[DependencyProfile]) -> Table:
    stacks = report.settings.stacks
    trials = [trial for dependency in dependencies for trial in report.trials_of(dependency, fault)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(overflow="fold", max_width=_LABEL_WIDTH + 8)
    for trial in trials:
        below = trial.stack if len(stacks) > 1 else trial.dependency.protocol
        table.add_column(Text.assemble(trial.dependency.name, "\n", (below, "not bold")), overflow="fold")
    for place, route in enumerate(report.routes):
        table.add_row(Text(route.name), *(_cell(trial.cells[place]) for trial in trials))
    totals = [report.totals(trial) for trial in trials]
    for label in totals[0]:
        table.add_row(Text(label, "dim"), *(_marked(*each[label]) for each in totals))
    return table


def _marked(words: str, is_failure: bool, style: str = "") -> Text:
    return Text(f"{words} !", "red") if is_failure else Text(words, style)


def _cell(cell: RouteScore) -> Text:
    failures = failures_in_words(cell)
    words = f"{cell.share(GOOD):.0%}{'*' if cell.uses_dependency else ''}, {wait_in_words(cell)}"
    headline = _marked(words, fails(cell), "yellow" if failures else "green")
    return Text("\n").join([headline, *(Text(f"  {each}", "dim") for each in failures)])
