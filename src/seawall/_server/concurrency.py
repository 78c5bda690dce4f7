"""A shedder with a lock round it and a way to wait for it, for threads and tasks alike."""

import math
import threading

from seawall._policies.shedding.proxy_clock import ProxyClock
from seawall._policies.shedding.shedder import Shed, Shedder, Ticket
from seawall._server.events import SheddingChanged
from seawall._server.pacing import Pacer
from seawall._util import clock, events
from seawall._util.pauses import Latch


class ConcurrencyLimiter:
    def __init__(self, settings: Shed, server: str, route: str, timeout: float) -> None:
        self.settings = settings
        self._names = server, route
        self._timeout = timeout
        self.reset()

    def reset(self) -> None:
        # Re-entrant, because the garbage collector can end an abandoned request in the middle of other work.
        self.lock = threading.RLock()
        self.shedder = Shedder(self.settings)
        # Pacing needs room to queue a whole burst in.
        self.pacer = Pacer(self.serve, self._timeout) if self.settings == Shed() else None
        self._proxy_clock = ProxyClock()
        self._latches: dict[Ticket, Latch] = {}
        self._limiting = False

    def after_backlog(self, ticket: Ticket, measured: float, claimed: float | None, now: float) -> tuple[float, bool]:
        """For a wait in front of this process: how long it was, and whether the request is still worth doing."""
        with self.lock:
            longest = self.shedder.longest_backlog(ticket)
            if claimed is not None:
                measured = max(measured, self._proxy_clock.corrected(claimed, longest, ticket.timeout, now))
        return measured, measured <= longest

    def join(self, ticket: Ticket) -> tuple[Latch, float]:
        """Queue. Wait for the latch for at most the seconds given, and then call `stop_waiting` whatever happens."""
        latch, now, shedder = Latch(), clock.now(), self.shedder
        with self.lock:
            self._latches[ticket] = latch
            # A slot may have come free since `start` was tried.
            loser = ticket if shedder.start(ticket, now) else shedder.join(ticket, now)
            served = shedder.serve(now) if now >= shedder.paced_until else []
            latches = self._latches_of([*served, loser] if loser else served)
            seconds = shedder.longest_wait(ticket, now)
        _open(latches)
        if self._limiting:
            self.announce(None)
        return latch, seconds

    def stop_waiting(self, ticket: Ticket, *, overdue: bool) -> bool:
        """Whether the ticket has a slot. It is `overdue` if it waited for as long as the shedder allowed."""
        with self.lock:
            self._latches.pop(ticket, None)
            if self.shedder.withdraw(ticket) and overdue:
                self.shedder.refused(ticket, clock.now())
            return ticket.began != math.inf

    def announce(self, served: list[Ticket] | None) -> None:
        """After the shedder has served anyone or may have moved its limit: wake them, and tell of the change."""
        adaptive = self.shedder.adaptive
        with self.lock:
            latches = self._latches_of(served or [])
            limiting = adaptive is not None and adaptive.is_on
            changed, self._limiting = limiting != self._limiting, limiting
        _open(latches)
        if changed:
            events.emit(SheddingChanged(*self._names, self.limit))

    def serve(self, most: int) -> int:
        """Let in up to `most` waiters. Others are then held back for the next call, unless there were too few."""
        now = clock.now()
        with self.lock:
            latches = self._latches_of(self.shedder.serve(now, most))
            # The hold runs out by itself, in case the event loop that set it is closed.
            self.shedder.paced_until = now + self._timeout if len(latches) == most else -math.inf
        _open(latches)
        return len(latches)

    @property
    def limit(self) -> int | None:
        return self.shedder.limit if self._limiting or self.shedder.adaptive is None else None

    def _latches_of(self, tickets: list[Ticket]) -> list[Latch]:
        return [latch for ticket in tickets if (latch := self._latches.pop(ticket, None))]


def _open(latches: list[Latch]) -> None:
    for latch in latches:
        latch.open()
