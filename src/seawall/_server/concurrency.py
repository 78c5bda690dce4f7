"""A shedder with a lock round it and a way to wait for it, for threads and tasks alike.

An adaptive limiter has a second one beside it, to which it sends the requests of hung routes. Their timeouts then
lower only that limit, and the other routes are not refused for them. A fixed limit lets hung routes have half
its slots.
"""

import math
import threading

from seawall._policies.isolation.history import route_of
from seawall._policies.isolation.hung_routes import HungRoutes
from seawall._policies.shedding.backlog import Backlog, is_slow
from seawall._policies.shedding.proxy_clock import ProxyClock
from seawall._policies.shedding.shedder import RequestTicket, Shed, Shedder
from seawall._policies.shedding.tenants import Tenant, Tenants
from seawall._server.events import SheddingChanged
from seawall._server.pacing import Pacer
from seawall._util import clock, events
from seawall._util.pauses import Latch


class ConcurrencyLimiter:
    def __init__(
        self, settings: Shed, server: str, route: str, timeout: float, main: "ConcurrencyLimiter | None" = None
    ) -> None:
        """`main` is given to the limiter for hung routes: the one that it stands beside."""
        self.settings = settings
        self._names = server, route
        self._timeout = timeout
        self._main = main
        self.refusal_reason = "overloaded" if main is None else "isolated"
        self.for_hung_routes: ConcurrencyLimiter | None = None
        if main is None and settings.limit == "auto":
            self.for_hung_routes = type(self)(settings, server, route, timeout, self)
        self.reset()

    def reset(self) -> None:
        # Re-entrant, because the garbage collector can end an abandoned request in the middle of other work.
        self.lock = threading.RLock()
        self.shedder = Shedder(self.settings)
        # Pacing holds a whole burst in the queue, so it needs the default one, which has room for that.
        self.pacer = Pacer(self.serve, self._timeout) if self.settings == Shed() else None
        self.hung_routes = HungRoutes()
        # Under a fixed limit: the requests of hung routes that hold a slot or wait for one.
        self._of_hung_routes: set[RequestTicket] = set()
        self._tenants = Tenants()
        self._backlog, self._proxy_clock = Backlog(), ProxyClock()
        self._latches: dict[RequestTicket, Latch] = {}
        self._limiting = False

    def catch_up(self) -> None:
        """Called before its figures are read. Only the limiter of observe-only mode has anything to do."""

    def tenant(self, key: str) -> Tenant:
        with self.lock:
            return self._tenants.arrive(hash(key))

    def for_route(self, ticket: RequestTicket, method: str, path: str, now: float) -> "ConcurrencyLimiter | None":
        """The limiter in which a request takes its slot, or None if hung routes have all the slots that they may."""
        if not self.hung_routes.are_any:
            return self
        with self.lock:
            if not self.hung_routes.is_hung(method, path, now):
                return self
            if self.for_hung_routes is not None:
                return self.for_hung_routes
            self._of_hung_routes = {each for each in self._of_hung_routes if self.shedder.has(each)}
            if 2 * len(self._of_hung_routes) >= self.shedder.limit > 1:
                return None
            self._of_hung_routes.add(ticket)
        return self

    def note_ending(self, ticket: RequestTicket, method: str, path: str, status: int | None, now: float) -> bool:
        """Learn how long the route takes. True if it hangs, and so this limiter must not measure the request."""
        main, began, timeout = self._main or self, ticket.began + ticket.upload_seconds, self._timeout
        is_late = ticket.is_late(now) and now - began > timeout / 2
        with main.lock:
            if ticket.had_long_backlog and (status == 504 or ticket.is_late(now)):
                main._backlog.lost(timeout, now)
            if is_late:
                return main.hung_routes.was_late(method, path, began, timeout, now) and main is self
            if status is not None and status < 400:
                main.hung_routes.succeeded(method, path, began, timeout, now)
                # Quick work that has queued counts too. Otherwise one slow success would stand for good.
                if is_slow(now - ticket.arrived, timeout):
                    main._backlog.succeeded(route_of(method, path), now - began - ticket.paused_for)
            if main is not self and self.shedder.waiting.size:
                main.hung_routes.keep_hung(method, path, timeout, now)
        return False

    def finish(self, ticket: RequestTicket, now: float, measured: bool) -> None:
        """Give the slot back, and wake whoever gets it."""
        with self.lock:
            limit = self.shedder.limit
            served = self.shedder.finish(ticket, now, measured)
        if served or self.shedder.limit != limit:
            self._announce(served)

    def backlog_wait(self, ticket: RequestTicket, measured: float, claimed: float | None, now: float) -> float:
        """How long a request waited in front of this process. This also sets the ticket's `had_long_backlog`."""
        with self.lock:
            longest, waited = self.shedder.longest_backlog(ticket), measured
            if claimed is not None:
                waited = max(measured, self._proxy_clock.corrected(claimed, longest, ticket.timeout, now))
            ticket.had_long_backlog = waited > longest
            if not ticket.had_long_backlog:
                self._backlog.admitted()
        return waited

    def admits_after_long_backlog(
        self, ticket: RequestTicket, route: str, client_timeout: float | None, now: float
    ) -> bool:
        """`client_timeout` is how long the caller says that it will wait. It gets no other request refused."""
        backlog, usual, waited = self._backlog, self.shedder.usual_latency, now - ticket.arrived
        with self.lock:
            longest = backlog.longest_wait(ticket, route, usual, self.shedder.longest_backlog(ticket), now)
            if waited > longest or self._proxy_clock.is_testing(now):
                backlog.lost(self._timeout, now)
                return False
            if client_timeout is not None and waited + backlog.time_needed(ticket, route, usual) > client_timeout:
                return False
            backlog.admitted()
        return True

    def join(self, ticket: RequestTicket) -> tuple[Latch, float]:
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
            self._announce(None)
        return latch, seconds

    def stop_waiting(self, ticket: RequestTicket, *, overdue: bool) -> bool:
        """Whether the ticket has a slot. It is `overdue` if it waited for as long as the shedder allowed."""
        with self.lock:
            self._latches.pop(ticket, None)
            if self.shedder.withdraw(ticket) and overdue:
                self.shedder.refused(ticket, clock.now())
            return ticket.began != math.inf

    def _announce(self, served: list[RequestTicket] | None) -> None:
        """After the shedder has served anyone or may have moved its limit: wake them, and tell of the change."""
        adaptive = self.shedder.adaptive
        with self.lock:
            latches = self._latches_of(served or [])
            limiting = adaptive is not None and adaptive.is_on
            changed, self._limiting = limiting != self._limiting, limiting
        _open(latches)
        if changed:
            events.emit(SheddingChanged(*self._names, self.limit, self._main is not None))

    def serve(self, most: int) -> int:
        """Let in up to `most` waiters. Others are then held back for the next call, unless there were too few."""
        now = clock.now()
        with self.lock:
            latches = self._latches_of(self.shedder.serve(now, most))
            # The hold expires by itself, in case the event loop that would end it is closed first.
            self.shedder.paced_until = now + self._timeout if len(latches) == most else -math.inf
        _open(latches)
        return len(latches)

    @property
    def limit(self) -> int | None:
        return self.shedder.limit if self._limiting or self.shedder.adaptive is None else None

    def _latches_of(self, tickets: list[RequestTicket]) -> list[Latch]:
        return [latch for ticket in tickets if (latch := self._latches.pop(ticket, None))]


def _open(latches: list[Latch]) -> None:
    for latch in latches:
        latch.open()
