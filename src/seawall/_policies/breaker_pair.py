"""What to make of an attempt that the caller's deadline cut short.

Counting it would let one impatient caller open the breaker for all. Ignoring it would hide a hang from a service whose
calls all have short deadlines. So it feeds a second breaker, which refuses only callers that are about as impatient.
"""

from typing import NamedTuple

from seawall._policies.breaker import Breaker, Circuit, State

Tickets = tuple[int, int]

_NO_TICKET = 0
NO_TICKETS = (_NO_TICKET, _NO_TICKET)
_ABOUT_AS_IMPATIENT = 1.25
_STREAK_THAT_STOPS_RETRIES = 5


class Change(NamedTuple):
    before: State
    after: State
    short_deadlines: bool


class BreakerPair:
    """The breaker for all calls, and the one for calls with short deadlines.

    A healthy call only reads `closed_tickets`, which is None unless both are closed, and `ignores_success`.
    """

    def __init__(self, settings: Breaker, timeout: float) -> None:
        self.changes: list[Change] = []
        self.main = Circuit(settings, lambda before, after: self.changes.append(Change(before, after, False)))
        self.short = Circuit(settings, lambda before, after: self.changes.append(Change(before, after, True)))
        self._timeout = timeout
        self._longest_cut_short = 0.0
        self._summarise()

    @property
    def too_sick_to_retry(self) -> bool:
        return self.main.state != "closed" or self.main.tally.streak >= _STREAK_THAT_STOPS_RETRIES

    def refusal(self, now: float, allowed: float) -> float | None:
        """Seconds until an attempt that may last `allowed` is worth making, or None if it may start now."""
        wait = self.main.refusal(now)
        return self.short.refusal(now) if wait is None and self._is_impatient(allowed) else wait

    def start(self, now: float, allowed: float) -> Tickets:
        concerns_short = self.short.state == "closed" or self._is_impatient(allowed)
        ends_at = now + allowed
        return self.main.start(now, ends_at), self.short.start(now, ends_at) if concerns_short else _NO_TICKET

    def succeeded(self, tickets: Tickets, now: float) -> None:
        self.main.succeeded(tickets[0], now)
        if self._longest_cut_short:
            self._longest_cut_short = 0.0
            self.short.close()
        self._summarise()

    def failed(self, tickets: Tickets, now: float, draw: float) -> None:
        self.main.failed(tickets[0], now, draw)
        self.short.undecided(tickets[1])
        self._summarise()

    def cut_short(self, tickets: Tickets, now: float, draw: float, waited: float) -> None:
        self.main.undecided(tickets[0])
        self._longest_cut_short = max(self._longest_cut_short, waited)
        self.short.failed(tickets[1], now, draw)
        self._summarise()

    def undecided(self, tickets: Tickets) -> None:
        self.main.undecided(tickets[0])
        self.short.undecided(tickets[1])

    def _is_impatient(self, allowed: float) -> bool:
        return allowed < self._timeout and allowed <= _ABOUT_AS_IMPATIENT * self._longest_cut_short

    def _summarise(self) -> None:
        closed = self.main.state == "closed" and self.short.state == "closed"
        self.closed_tickets = (self.main.closed_ticket, self.short.closed_ticket) if closed else None
        self.ignores_success = closed and self.main.tally.ignores_success and not self._longest_cut_short
