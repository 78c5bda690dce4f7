"""A dependency that is down cannot recover under full load, and its callers should not wait to learn that it is down.

closed --the trip rule--> open --the pause ends--> half_open --a good probe--> closed
                            ^------------a failed probe------'
"""

import itertools
from collections.abc import Callable
from typing import Literal

from seawall._policies.trips import Consecutive, FailureCount, FailureRate, Tally, Trip
from seawall._util import validation
from seawall._util.records import Frozen

State = Literal["closed", "open", "half_open"]

# The pause grows with the outage, so that recovery is noticed within a tenth of the outage's length.
_PAUSE_SHARE_OF_OUTAGE = 0.1
_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
# A timeout is noticed a little late. The next probe must not start in that moment.
_PROBE_LOST_AFTER = 0.1


class Breaker(Frozen):
    """When to stop calling (`trip`), for how long (`open_for`), and how many `probes` may then try at once."""

    trip: Trip
    open_for: float | Literal["auto"]
    probes: int

    def __init__(self, trip: Trip = "auto", open_for: validation.Duration | Literal["auto"] = "auto", probes: int = 1):
        if trip != "auto" and not isinstance(trip, Consecutive | FailureCount | FailureRate):
            raise ValueError(f'Breaker trip must be "auto", Consecutive, FailureCount or FailureRate, not {trip!r}')
        super().__init__(
            trip=trip,
            open_for="auto" if open_for == "auto" else validation.seconds("Breaker open_for", open_for),
            probes=validation.count("Breaker probes", probes),
        )


class Circuit:
    """One breaker's state.

    Each attempt carries a numbered ticket: `closed_ticket`, or a higher number for a probe. A change of state raises
    `closed_ticket` above them all, so a straggler's result changes nothing.
    """

    def __init__(self, settings: Breaker, on_change: Callable[[State, State], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._numbers = itertools.count(1)
        self.state: State = "closed"
        self.closed_ticket = next(self._numbers)
        self.tally = Tally(settings.trip)
        self._probes: dict[int, float] = {}  # ticket: when it counts as lost
        self._outage_began = 0.0
        self._probe_at = 0.0

    def refusal(self, now: float) -> float | None:
        """Seconds until an attempt is worth making, or None if one may start now."""
        if self.state == "closed":
            return None
        if now < self._probe_at:
            return self._probe_at - now
        running = [lost_at for lost_at in self._probes.values() if lost_at > now]
        return min(running) - now if len(running) >= self._settings.probes else None

    def start(self, now: float, ends_at: float) -> int:
        """The ticket for an attempt that was not refused. A probe that hangs past `ends_at` gives up its place."""
        if self.state == "closed":
            return self.closed_ticket
        if self.state == "open":
            self._move("half_open")
        self._probes = {ticket: lost_at for ticket, lost_at in self._probes.items() if lost_at > now}
        ticket = next(self._numbers)
        self._probes[ticket] = ends_at + _PROBE_LOST_AFTER
        return ticket

    def succeeded(self, ticket: int, now: float) -> None:
        if ticket == self.closed_ticket:
            self.tally.succeeded(now)
        elif ticket > self.closed_ticket:
            self.close()

    def failed(self, ticket: int, now: float, draw: float) -> None:
        if ticket == self.closed_ticket:
            if self.tally.failed(now):
                self._outage_began = now
                self._open(now, draw)
        elif ticket > self.closed_ticket:
            self._open(now, draw)

    def undecided(self, ticket: int) -> None:
        self._probes.pop(ticket, None)

    def close(self) -> None:
        self.tally = Tally(self._settings.trip)
        if self.state != "closed":
            self._move("closed")

    def _open(self, now: float, draw: float) -> None:
        pause = self._settings.open_for
        if pause == "auto":
            pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _PAUSE_SHARE_OF_OUTAGE * (now - self._outage_began)))
            pause *= 0.5 + 0.5 * draw
        self._probe_at = now + pause
        self._move("open")

    def _move(self, state: State) -> None:
        before, self.state = self.state, state
        self.closed_ticket = next(self._numbers)
        self._probes = {}
        self._on_change(before, state)
