"""Steady load on every route at once, for as long as a `with` block lasts."""

import asyncio
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from types import TracebackType

from seawall._drill import load
from seawall._drill.load import RequestSample
from seawall._drill.service.plan import PlannedRoute


class Traffic:
    """Leaving the block stops the sending, and waits for the answers. Times are seconds after the block began.

    No request is due after `last_due`, and those that have no answer by `until` are given up.
    """

    def __init__(self, routes: Sequence[PlannedRoute], *, until: float, last_due: float = math.inf) -> None:
        self._routes, self._until, self._last_due = routes, until, min(last_due, until)
        self._samples: dict[str, dict[float, RequestSample]] = {route.name: {} for route in routes}

    async def __aenter__(self) -> "Traffic":
        self.origin = time.monotonic()
        # The routes take turns within one beat, so that their requests do not all arrive together.
        gap = 1 / max(route.rate for route in self._routes) / len(self._routes)
        self._senders = [asyncio.create_task(self._send(each, gap * place)) for place, each in enumerate(self._routes)]
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._last_due = min(self._last_due, self.now)
        if error is None:
            await asyncio.gather(*self._senders)
            return
        for sender in self._senders:
            sender.cancel()
        await asyncio.wait(self._senders)

    @property
    def now(self) -> float:
        return time.monotonic() - self.origin

    def samples(self) -> dict[str, list[RequestSample]]:
        """Each route's requests so far. One that is still waiting has no status."""
        return {name: list(by_due.values()) for name, by_due in self._samples.items()}

    async def _send(self, route: PlannedRoute, first_due: float) -> None:
        by_due = self._samples[route.name]

        def schedule() -> Iterator[float]:
            for number in itertools.count():
                if (due := first_due + number / route.rate) >= self._last_due:
                    return
                by_due[due] = RequestSample(due, 0.0, math.inf, None)
                yield due

        await load.send_to(
            [route.target],
            schedule(),
            timeout=self._until,
            until=self._until,
            origin=self.origin,
            on_sample=lambda sample: by_due.update({sample.due: sample}),
        )
