"""`seawall top`: a live view of services, read from their metrics pages, so that it works while Prometheus is down."""

import contextlib
import time

import click
from rich.console import Console, RenderableType
from rich.live import Live

from seawall._cli._loading import CannotRun
from seawall._cli._top_view import screen
from seawall._metrics.recent import Fleet, Recent
from seawall._metrics.scrape import SCRAPE_TIMEOUT, ScrapeTarget
from seawall._util import validation
from seawall._util.extras import needs_extra


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--interval", default=1.0, show_default=True, help="Seconds between looks.")
@click.option("--window", default=10.0, show_default=True, help="Seconds that rates and shares cover.")
@click.option("--once", is_flag=True, help="Look twice, an interval apart, print the tables and exit.")
def command(urls: tuple[str, ...], interval: float, window: float, once: bool) -> None:
    """Watch dependencies and backlogs live, from the metrics pages of one service or several.

    Piped, it prints once. Ctrl-C ends it.
    """
    with needs_extra("prometheus"):
        import prometheus_client  # noqa: F401 - fails here, and not in a thread

    try:
        validation.seconds("--interval", interval)
        validation.seconds("--window", window)
        targets = ScrapeTarget.distinct(urls)
    except ValueError as error:
        raise CannotRun(str(error)) from None
    fleet, console = Fleet(targets, window), Console()

    def view(recent: Recent, covering: float, hint: str = "", height: int | None = None) -> RenderableType:
        sources = targets[0].name if len(targets) == 1 else f"{recent.answering} of {len(targets)} pages"
        heading = f"{time.strftime('%H:%M:%S')}  {sources}  last {covering:g} s{hint}"
        return screen(recent, heading, console.width, height)

    if once or not console.is_terminal or console.is_dumb_terminal:
        if (recent := fleet.refresh(2 * SCRAPE_TIMEOUT)).answering:
            time.sleep(interval)
            recent = fleet.refresh(2 * SCRAPE_TIMEOUT)
        if not recent.answering:
            raise CannotRun("; ".join(recent.troubles))
        console.print(view(recent, interval))
        return
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            next_look = time.monotonic() + interval
            recent = fleet.refresh(min(interval, 1.0))
            live.update(view(recent, max(window, interval), "  Ctrl-C quits", console.height), refresh=True)
            time.sleep(max(0.0, next_look - time.monotonic()))
