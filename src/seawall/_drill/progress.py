"""What is happening now: a live line for each stack on a terminal, and a line for each phase anywhere else."""

import contextlib
from collections.abc import Iterator, Sequence

from seawall._drill.measures import StackRun
from seawall._drill.runner import Watcher
from seawall._drill.scenarios import Trial
from seawall._drill.terminal import colour
from seawall._util.extras import needs_extra

with needs_extra("drill"):
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn

# The last tenths of a second have not been reported by the servers yet.
_NOTES_LAG = 0.2


@contextlib.contextmanager
def watching(console: Console, trial: Trial) -> Iterator[Watcher]:
    columns = TextColumn("{task.description}"), BarColumn(16), TextColumn("{task.fields[news]}")
    # Drawn only when told, since a thread that draws would delay the sender.
    bars = Progress(*columns, console=console, auto_refresh=False, transient=True)
    tasks: dict[str, TaskID] = {
        stack: bars.add_task(f"[{colour(stack)}]{stack}", total=trial.end, news="[dim]waiting its turn")
        for stack in trial.stacks
    }
    said: set[str] = set()

    def draw(trial: Trial, runs: Sequence[StackRun], now: float | None) -> None:
        for run in runs:
            news = f"{_phase(trial, now):<10} {_last_second(trial, run, now)}"
            bars.update(tasks[run.stack], completed=max(0.0, now or 0.0), news=news)
        bars.refresh()

    def tell(trial: Trial, runs: Sequence[StackRun], now: float | None) -> None:
        line = f"{trial.name}, {' and '.join(run.stack for run in runs)}: {_phase(trial, now)}"
        if line not in said and _phase(trial, now) != "done":
            said.add(line)
            console.print(line, highlight=False)

    if console.is_interactive:
        with bars:
            yield draw
    else:
        yield tell


def _phase(trial: Trial, now: float | None) -> str:
    if now is None or now < 0:
        return "starting"
    if now >= trial.end:
        return "done"
    if now < trial.onset:
        return "healthy"
    return trial.trouble if now < trial.trouble_ends else "mended"


def _last_second(trial: Trial, run: StackRun, now: float | None) -> str:
    if now is None or not 0 <= now < trial.end:
        return ""
    # Samples are in the order of their answers, and no more than these can be a second old.
    latest = run.samples[-round(4 * trial.rate) :]
    good = sum(s.ok and s.latency <= trial.in_time and s.due + s.latency >= now - 1 for s in latest)
    if trial.is_overload:
        return f"answered in time {good:>3}/s"
    load = sum(0 <= now - _NOTES_LAG - moment < 1 for moment in run.arrivals)
    return f"successes {good:>3}/s   dependency's load {load:>3}/s"
