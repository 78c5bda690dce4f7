"""The load shedder's state: which requests hold a slot, and which wait for one. It has no lock and no clock.

At twice its capacity an unprotected service does no useful work, since every request times out in some queue. The
shedder lets in as many requests as can finish in time, queues the rest, and refuses those that wait too long.
"""

import math
from dataclasses import dataclass
from typing import Literal

from seawall._policies.shedding.adaptive_limit import CEILING, AdaptiveLimit
from seawall._policies.shedding.queue import Priority, WaitingRoom
from seawall._policies.shedding.tenants import ANYONE
from seawall._util import validation

# Work this many timeouts old is stuck. It stops counting against an adaptive limit, or it could fill it for good.
_STUCK_TIMEOUTS = 4
# A request is fast if it takes under a hundredth of its timeout. Only a sample of those is measured, to save time.
_FAST_REQUESTS_A_TIMEOUT = 100
_FAST_REQUESTS_A_SAMPLE = 16
_TIMEOUTS_AVERAGED = 16
# A server's own backlog cannot be reordered. It grows until some requests have waited too long and are refused, so
# those that are allowed the shortest wait go first. Each pair is for the lightest tenant and for the heaviest.
_BACKLOG_FACTORS: dict[Priority, tuple[float, float]] = {
    "low": (0.5, 0.3),
    "normal": (1.0, 0.6),
    "high": (1.2, 1.04),
    "critical": (1.4, 1.24),
}


@dataclass(frozen=True, init=False)
class Shed:
    """How many requests may run at once (`limit`), and how many may wait for their turn (`queue`)."""

    limit: int | Literal["auto"]
    queue: int | Literal["auto"]

    def __init__(self, limit: int | Literal["auto"] = "auto", queue: int | Literal["auto"] | None = "auto") -> None:
        validation.set_fields(
            self,
            limit="auto" if limit == "auto" else validation.count("Shed limit", limit),
            queue="auto" if queue == "auto" else validation.count("Shed queue", 0 if queue is None else queue, least=0),
        )


class RequestTicket:
    """One request's claim on a slot. `timeout` is the seconds that it has in all, from when it `arrived`."""

    __slots__ = (
        "arrived",
        "began",
        "finished_before",
        "had_long_backlog",
        "paused_for",
        "priority",
        "tenant",
        "timeout",
        "upload_seconds",
    )
    finished_before: int

    def __init__(self, arrived: float, timeout: float, priority: Priority = "normal") -> None:
        self.arrived = arrived
        self.timeout = timeout
        self.priority = priority
        self.tenant = ANYONE
        # When it was given its slot. It is infinite until then.
        self.began = math.inf
        # The time that it has spent waiting for its own client.
        self.upload_seconds = 0.0
        # The time that it has spent, with its slot, waiting to be given a worker.
        self.paused_for = 0.0
        # It waited in the server's own queue for longer than overload allows.
        self.had_long_backlog = False

    @property
    def backlog_factor(self) -> float:
        """The larger this is, the longer the request may wait in a server's backlog."""
        lightest, heaviest = _BACKLOG_FACTORS[self.priority]
        return lightest - (lightest - heaviest) * self.tenant.share

    def is_late(self, now: float) -> bool:
        # A timer may go off a moment early.
        return now - self.arrived >= 0.99 * self.timeout


class Shedder:
    def __init__(self, settings: Shed) -> None:
        self.adaptive = AdaptiveLimit() if settings.limit == "auto" else None
        self.limit = CEILING if settings.limit == "auto" else settings.limit
        self.running: set[RequestTicket] = set()
        # Those that are admitted and take no slot: work that is stuck, and work that waits for its own client.
        self.stuck: set[RequestTicket] = set()
        self.uploading: set[RequestTicket] = set()
        self.waiting: WaitingRoom[RequestTicket] = WaitingRoom()
        # Until this time, only `serve` gives out slots. The pacer sets it while the event loop is the bottleneck.
        self.paced_until = -math.inf
        self._longest_queue = CEILING if settings.queue == "auto" else settings.queue
        self._finished = self._fast_requests_to_skip = 0
        self._timeout = 0.0
        self._next_sweep = -math.inf

    def start(self, ticket: RequestTicket, now: float) -> bool:
        """Take a slot, if one is free and nobody waits for it."""
        if len(self.running) >= self.limit or self.waiting.size or now < self.paced_until:
            return False
        ticket.began, ticket.finished_before = now, self._finished
        self.running.add(ticket)
        if self.waiting.debt:
            self.waiting.admitted(at_once=True)
        return True

    def join(self, ticket: RequestTicket, now: float) -> RequestTicket | None:
        """Queue. If the queue is full, returns who is refused for it: this ticket, or one that it displaces."""
        if self.adaptive is not None:
            self._sweep(now, ticket.timeout)
            self.adaptive.lapse(now, self._timeout)
            self.limit = self.adaptive.limit
            if len(self.running) >= self.limit:
                self.adaptive.held_back(now, refused=False)
        loser = None
        if self.waiting.size >= self._longest_queue:
            loser = self.waiting.displace_for(ticket.priority, ticket.tenant.id) or ticket
            self.refused(loser, now)
        if loser is not ticket:
            self.waiting.add(ticket, ticket.priority, ticket.tenant.id)
        return loser

    def longest_wait(self, ticket: RequestTicket, now: float) -> float:
        """How long after its arrival a request may still be waiting."""
        seconds = self.waiting.longest_wait(ticket.priority, ticket.timeout, now, is_light=ticket.tenant.is_light)
        if self.adaptive is None or not self.adaptive.is_on:
            return seconds
        # Leave the request enough of its timeout to do its work.
        return min(seconds, max(ticket.timeout / 20, (ticket.timeout - self.adaptive.aim(ticket.timeout)) * 2 / 3))

    def longest_backlog(self, ticket: RequestTicket) -> float:
        """How long a request may have waited in the server's own queue under overload. `backlog.py` may allow more."""
        spare = ticket.timeout - self.usual_latency
        return ticket.backlog_factor * max(ticket.timeout / 10, min(ticket.timeout / 2, 0.7 * spare))

    @property
    def usual_latency(self) -> float:
        """The mean over all routes, without a queue. It is 0 where it is not known."""
        return self.adaptive.base if self.adaptive else 0.0

    def has(self, ticket: RequestTicket) -> bool:
        """Whether the ticket holds a slot or waits for one."""
        return ticket in self.running or self.waiting.has(ticket, ticket.priority, ticket.tenant.id)

    def withdraw(self, ticket: RequestTicket) -> bool:
        """Leave the queue. False means that the ticket was given a slot first, or was displaced."""
        return self.waiting.remove(ticket, ticket.priority, ticket.tenant.id)

    def refused(self, ticket: RequestTicket, now: float) -> None:
        """A request has waited as long as it may."""
        self.waiting.refused(ticket.timeout, now)
        if self.adaptive is not None and len(self.running) >= self.limit:
            self.adaptive.held_back(now, refused=True)

    def suspend(self, ticket: RequestTicket) -> None:
        """Free the slot while the request waits for its body. Otherwise slow uploads could fill the limit."""
        if self.adaptive is not None and ticket in self.running and len(self.uploading) < CEILING:
            self.running.remove(ticket)
            self.uploading.add(ticket)

    def resume(self, ticket: RequestTicket) -> None:
        """Give the slot back after `suspend`. The request is half done, so it does not wait even if none is free."""
        if ticket in self.uploading:
            self.uploading.remove(ticket)
            self.running.add(ticket)

    def finish(self, ticket: RequestTicket, now: float, measured: bool = True) -> list[RequestTicket] | None:
        """Give a slot back, and return the waiters that now have one."""
        if ticket not in self.running:
            self.stuck.discard(ticket)
            self.uploading.discard(ticket)
        else:
            self.running.remove(ticket)
            if measured and (adaptive := self.adaptive) is not None:
                self._finished += 1
                if adaptive.is_on or (now - ticket.began) * _FAST_REQUESTS_A_TIMEOUT > ticket.timeout:
                    self._measure(adaptive, ticket, now, 1)
                elif self._fast_requests_to_skip:
                    self._fast_requests_to_skip -= 1
                else:
                    self._fast_requests_to_skip = _FAST_REQUESTS_A_SAMPLE - 1
                    self._measure(adaptive, ticket, now, _FAST_REQUESTS_A_SAMPLE)
        return self.serve(now) if self.waiting.size and now >= self.paced_until else None

    def serve(self, now: float, most: int = CEILING) -> list[RequestTicket]:
        """Give free slots to at most so many waiters."""
        served = []
        for _ in range(min(most, self.waiting.size, self.limit - len(self.running))):
            served.append(ticket := self.waiting.next(now))
            ticket.began, ticket.finished_before = now, self._finished
            self.running.add(ticket)
            self.waiting.admitted(at_once=False)
        return served

    def _measure(self, adaptive: AdaptiveLimit, ticket: RequestTicket, now: float, weight: int) -> None:
        if (
            ticket.upload_seconds * 10 > now - ticket.began
            and ticket.upload_seconds * _FAST_REQUESTS_A_TIMEOUT > ticket.timeout
        ):
            return  # a slow upload says nothing about the load
        late, meanwhile = ticket.is_late(now), self._finished - ticket.finished_before
        # Trusted callers bring timeouts of their own. Use the average, so that no single caller decides the limit.
        self._timeout += (ticket.timeout - self._timeout) / (_TIMEOUTS_AVERAGED if self._timeout else 1)
        if adaptive.is_on:
            adaptive.steer(now, ticket.began, self._timeout, late, len(self.running), meanwhile)
        else:
            adaptive.watch(now, ticket.began, self._timeout, late, len(self.running), meanwhile, weight)
        self.limit = adaptive.limit

    def _sweep(self, now: float, timeout: float) -> None:
        if now >= self._next_sweep and len(self.stuck) + len(self.running) < CEILING:
            self._next_sweep = now + timeout
            stuck = {each for each in self.running if now - each.began > _STUCK_TIMEOUTS * each.timeout}
            self.running -= stuck
            self.stuck |= stuck
