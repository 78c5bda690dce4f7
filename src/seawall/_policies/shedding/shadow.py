"""What a shedder would have done with requests that in fact all start at once.

Each request has a shadow request that queues in its place. Once it has a slot, it keeps it for as long as the real one
ran. Nothing here wakes by itself, so what has happened to the shadow requests is worked out whenever somebody calls.
"""

import heapq
import itertools
from collections.abc import Callable
from typing import Literal

from seawall._policies.shedding.shedder import RequestTicket, Shedder

ShadowDecision = Literal["delay", "shed"]


class ShadowRequest(RequestTicket):
    __slots__ = ("measured", "tell", "work")

    def __init__(self, real: RequestTicket, tell: Callable[[ShadowDecision], None]) -> None:
        """`tell` is for whoever reads `ShadowShedder.decisions`."""
        super().__init__(real.arrived, real.timeout, real.priority)
        self.tell = tell
        # How long the real request ran, once it has ended.
        self.work: float | None = None
        self.measured = True


class ShadowShedder:
    def __init__(self, shedder: Shedder) -> None:
        # Those that found no free slot, and what became of them. The reader empties it.
        self.decisions: list[tuple[ShadowRequest, ShadowDecision]] = []
        self._shedder = shedder
        self._schedule: list[tuple[float, int, Callable[[ShadowRequest, float], None], ShadowRequest]] = []
        self._order = itertools.count()

    def arrive(self, shadow: ShadowRequest, now: float) -> None:
        self.catch_up(now)
        if self._shedder.start(shadow, now):
            return
        if isinstance(loser := self._shedder.join(shadow, now), ShadowRequest):
            self.decisions.append((loser, "shed"))
        if loser is not shadow:
            self._plan(max(now, shadow.arrived + self._shedder.longest_wait(shadow, now)), self._give_up, shadow)
        self._admit(self._shedder.serve(now))

    def finish(self, shadow: ShadowRequest, work: float, now: float) -> None:
        self.catch_up(now)
        shadow.work = work
        if shadow.began <= now:
            self._plan(shadow.began + work, self._leave, shadow)
            self.catch_up(now)

    def catch_up(self, now: float) -> None:
        while self._schedule and self._schedule[0][0] <= now + 1e-9:  # a sum of times may round up
            at, _, step, shadow = heapq.heappop(self._schedule)
            step(shadow, at)

    def _plan(self, at: float, step: Callable[[ShadowRequest, float], None], shadow: ShadowRequest) -> None:
        heapq.heappush(self._schedule, (at, next(self._order), step, shadow))

    def _give_up(self, shadow: ShadowRequest, now: float) -> None:
        if self._shedder.withdraw(shadow):
            self._shedder.refused(shadow, now)
            self.decisions.append((shadow, "shed"))

    def _leave(self, shadow: ShadowRequest, now: float) -> None:
        self._admit(self._shedder.finish(shadow, now, shadow.measured) or [])

    def _admit(self, served: list[RequestTicket]) -> None:
        for shadow in served:
            assert isinstance(shadow, ShadowRequest)
            self.decisions.append((shadow, "delay"))
            if shadow.work is not None:
                self._plan(shadow.began + shadow.work, self._leave, shadow)
