"""A comparison as text, for 80 columns. Nothing is said by colour alone, so it reads the same in a pipe."""

import math
from collections.abc import Iterable, Iterator

from seawall._drill.comparison import TIMELINE_POINTS, Comparison
from seawall._drill.figures import Figure
from seawall._drill.prose import WIDTH, say
from seawall._drill.scenarios import SEAWALL, Trial
from seawall._drill.timeline import series_of
from seawall._util.extras import needs_extra

with needs_extra("drill"):
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_LABEL_WIDTH, _STACK_WIDTH = 8, 12
_BLOCKS, _PLAIN_BLOCKS = "·▁▂▃▄▅▆▇█", "_.:-=+*%#"


def colour(stack: str) -> str:
    return "deep_sky_blue3" if stack == SEAWALL else "dark_orange3"


def print_heading(console: Console, trial: Trial) -> None:
    say(console, f"{trial.name}: {trial.headline}", "bold")
    say(console, trial.setup, "dim")
    console.print()


def print_comparison(console: Console, comparison: Comparison) -> None:
    for line in _timeline(comparison, _PLAIN_BLOCKS if console.options.ascii_only else _BLOCKS):
        console.print(line, no_wrap=True, overflow="crop")
    console.print()
    console.print(_table(comparison), width=min(WIDTH, console.width))
    console.print()
    peer, _ = comparison.trial.stacks
    style = "bold red" if comparison.missed() else "bold green"
    say(console, Text.assemble((comparison.verdict(SEAWALL), style), f"; {comparison.verdict(peer)}."))
    for doubt in comparison.doubts:
        say(console, f"Note: {doubt}", "yellow")
    console.print()


def sparkline(values: Iterable[float | None], top: float, blocks: str = _BLOCKS) -> str:
    """Only a true zero gets the first block, so that a trickle can be told from nothing."""
    steps = len(blocks) - 1
    return "".join(
        " " if value is None else blocks[min(steps, max(value > 0, round(steps * value / top)))] for value in values
    )


def _timeline(comparison: Comparison, blocks: str) -> Iterator[Text]:
    trial, margin = comparison.trial, " " * (_LABEL_WIDTH + _STACK_WIDTH)
    first, last = (round(TIMELINE_POINTS * moment / trial.end) for moment in (trial.onset, trial.trouble_ends))
    inside = max(0, last - first - 2)
    name = f" {trial.trouble} " if inside >= len(trial.trouble) + 2 else ""
    yield Text.assemble(margin, " " * first, (f"|{name:-^{inside}}|", "red"))
    for series in series_of(comparison):
        labels = series.name, f"0-{round(series.top, 1 if series.top < 100 else None):g}{series.unit.strip()}"
        for label, style, (stack, points) in zip(labels, ("bold", "dim"), comparison.timelines.items(), strict=True):
            line = sparkline(map(series.value, points), series.top, blocks)
            yield Text.assemble(
                (f"{label:<{_LABEL_WIDTH}}", style), f"{stack:>{_STACK_WIDTH - 1}} ", (line, colour(stack))
            )
        if series.name != "Wait":
            yield Text()
    yield Text(margin + _axis(trial), "dim")


def _axis(trial: Trial) -> str:
    seconds = trial.end - trial.onset
    step, axis = max(1, math.ceil(seconds / 15)) * (5 if seconds > 8 else 1), ""
    for second in range(0, math.ceil(seconds), step):
        axis = axis.ljust(round(TIMELINE_POINTS * (trial.onset + second) / trial.end)) + f"{second} s"
    return axis


def _table(comparison: Comparison) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0))
    table.add_column()
    for stack in comparison.trial.stacks:
        table.add_column(Text(stack, colour(stack)), justify="right", min_width=8)
        table.add_column(min_width=6)
    table.add_column("Target")
    for figure in comparison.figures:
        cells = [cell for stack in comparison.trial.stacks for cell in (figure.shown(stack), _verdict(figure, stack))]
        table.add_row(figure.label, *cells, Text(figure.target_shown, "dim"))
    return table


def _verdict(figure: Figure, stack: str) -> Text:
    return {None: Text(), True: Text("met", "green"), False: Text("MISSED", "red")}[figure.met(stack)]
