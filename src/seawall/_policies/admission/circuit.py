"""The state of one circuit breaker.

closed --the trip rule--> open --the pause ends--> half_open --a good probe--> closed
                            ^------------a failed probe------'

`AutomaticCircuit` is the default: it opens quickly, and calls wait for it to close again. `ClassicCircuit` is what an
explicit `trip=` or `open_for=` gives: it follows those settings, and refuses at once while it is open.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from seawall._policies.admission.history import History
from seawall._policies.admission.streak import Streak
from seawall._policies.admission.ticket import AttemptResult, Signal, Ticket
from seawall._policies.breaker import Breaker, State
from seawall._policies.trips import TripWindow

# The pause between probes grows with the outage, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# A timeout is noticed a little late. The next probe must not start in that moment.
_PROBE_LOST_AFTER = 0.1
# Of the calls that find an automatic breaker open, one in this many is an extra probe. Once the outage has
# lasted more seconds than that, it is one in as many calls as it has lasted seconds.
_EXTRA_PROBE_EVERY = 20
# A 5xx may concern one user only. Extra probes then begin close together, and each is this much further from the last.
_SPACING_STEP = 0.2
# One answer's Retry-After holds other calls back for no longer than this.
_LONGEST_RETRY_AFTER = 60.0
_EXTRA_WAIT_FOR_A_BATCH = 15.0
# If no call has come for this long after a probe was due, the outage may well be over.
_STALE_AFTER = 5.0
# However old the outage, calls may be held this long for a probe that is going to fail.
_WAIT_IN_VAIN = 0.25
_STREAK_THAT_STOPS_RETRIES = 5


class Circuit(ABC):
    _PAUSE_SHARE_OF_OUTAGE: ClassVar[float]

    def __init__(self, settings: Breaker) -> None:
        self._settings = settings
        self.state: State = "closed"
        self.closed_at = self.outage_began = -math.inf
        self._probes: dict[Ticket, float] = {}  # each with the time at which it counts as lost
        self._probe_at = self._probe_forgotten_at = -math.inf
        self.interrupted_a_queue = False

    @property
    @abstractmethod
    def ignores_success(self) -> bool:
        """Whether a success would change nothing."""

    @abstractmethod
    def record(self, ticket: Ticket, result: AttemptResult) -> None: ...

    @abstractmethod
    def stops_retries(self, now: float, backoff: float) -> bool:
        """Whether a retry that would start after this backoff is pointless."""

    @property
    def restart_began(self) -> float:
        """When the present run of failures began, if it looks like a restart."""
        return -math.inf

    def next_probe(self, now: float) -> float:
        """When the next probe may start, if those that are running do not end first."""
        running = [lost_at for lost_at in self._probes.values() if lost_at > now]
        return max(self._probe_at, min(running) if len(running) >= self._settings.probes else -math.inf)

    def takes_extra_probe(self, ticket: Ticket, now: float) -> bool:
        """Asked once for each new ticket that finds the breaker open."""
        return False

    def is_worth_waiting_for(self, ticket: Ticket, now: float) -> bool:
        in_time = self._probe_at <= min(ticket.waits_until, now + ticket.seconds_left)
        return now < self.gives_up_on(ticket) and in_time

    def gives_up_on(self, ticket: Ticket) -> float:
        """Until when the ticket may wait for the breaker to close."""
        return -math.inf

    def start_probe(self, ticket: Ticket, now: float) -> None:
        self.state = "half_open"
        self._probes = {other: lost_at for other, lost_at in self._probes.items() if lost_at > now}
        self._probes[ticket] = now + ticket.allowed + _PROBE_LOST_AFTER

    def is_probe(self, ticket: Ticket) -> bool:
        return ticket in self._probes

    def forget(self, ticket: Ticket, now: float) -> None:
        """The attempt decided nothing. If it was a probe, the next call may take its place."""
        if self._probes.pop(ticket, None) is not None:
            self._probe_forgotten_at = now

    def close(self, now: float) -> None:
        if self.state != "closed":
            self.state, self.closed_at, self._probes = "closed", now, {}

    def _open(self, result: AttemptResult) -> None:
        pause = self._settings.open_for
        if pause == "auto":
            pause = self._PAUSE_SHARE_OF_OUTAGE * (result.ended - self.outage_began)
            pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, pause)) * (0.5 + 0.5 * result.draw)
        self.state, self._probe_at, self._probes = "open", result.ended + pause, {}

    def _is_current(self, result: AttemptResult) -> bool:
        """An attempt that began before the breaker last closed belongs to the outage that is over."""
        return self.state == "closed" and result.started >= self.closed_at


class ClassicCircuit(Circuit):
    _PAUSE_SHARE_OF_OUTAGE = 1 / 10

    def __init__(self, settings: Breaker) -> None:
        super().__init__(settings)
        self._tally = TripWindow(settings.trip)

    @property
    def ignores_success(self) -> bool:
        return self.state == "closed" and self._tally.ignores_success

    def stops_retries(self, now: float, backoff: float) -> bool:
        return self.state != "closed" or self._tally.streak >= _STREAK_THAT_STOPS_RETRIES

    def record(self, ticket: Ticket, result: AttemptResult) -> None:
        if result.signal in (Signal.NONE, Signal.REJECTED, Signal.THROTTLED):
            self.forget(ticket, result.ended)
        elif result.signal is Signal.SUCCESS:
            if self.is_probe(ticket):
                self.close(result.ended)
            elif self._is_current(result):
                self._tally.succeeded(result.ended)
        elif self.is_probe(ticket):
            self._open(result)
        elif self._is_current(result) and self._tally.failed(result.ended):
            self.outage_began = result.ended
            self._open(result)

    def close(self, now: float) -> None:
        super().close(now)
        self._tally = TripWindow(self._settings.trip)


class AutomaticCircuit(Circuit):
    _PAUSE_SHARE_OF_OUTAGE = 1 / 15

    def __init__(self, settings: Breaker, history: History) -> None:
        super().__init__(settings)
        self._history = history
        self._streak = Streak(history)
        self._arrivals = 0
        self._probe_spacing: float = _EXTRA_PROBE_EVERY
        # When the next probe would be due, had the dependency not sent a Retry-After.
        self._early_probe_at = -math.inf
        # Until this time, calls wait for the breaker to close. After it they are refused.
        self._waits_until = -math.inf
        # Calls wait for the running probe until this time, however old the outage is.
        self._waits_for_probe_until = -math.inf
        # The longest time that any attempt has taken which opened the breaker in this outage.
        self._slowest_failure = 0.0

    @property
    def ignores_success(self) -> bool:
        return self.state == "closed" and not self._streak.length

    @property
    def restart_began(self) -> float:
        return self._streak.began if self._streak.length and self._streak.is_like_a_restart else -math.inf

    def stops_retries(self, now: float, backoff: float) -> bool:
        return self.state != "closed" and now >= self._waits_until and now + backoff < self.next_probe(now)

    def gives_up_on(self, ticket: Ticket) -> float:
        if not ticket.may_wait:
            return min(self._waits_until, self.restart_began + ticket.brief_wait)
        # A batch that the outage has interrupted has no user waiting, and much to lose. It waits longer.
        is_batch = self.interrupted_a_queue and ticket.call_began < self.outage_began and ticket.deadline == math.inf
        return max(self._waits_until + (_EXTRA_WAIT_FOR_A_BATCH if is_batch else 0), self._waits_for_probe_until)

    def start_probe(self, ticket: Ticket, now: float) -> None:
        if self._settings._longest_wait and all(lost_at <= now for lost_at in self._probes.values()):
            self._waits_for_probe_until = max(self._waits_for_probe_until, now + self._wait_for_probe(now))
        super().start_probe(ticket, now)

    def _wait_for_probe(self, now: float) -> float:
        """How long calls wait for a probe that starts now. In a hang, waiting out each one would hold every call."""
        overdue = now - max(self._probe_at, self._probe_forgotten_at, *self._probes.values())
        # If the last probe decided nothing, the breaker is still half open, and the dependency may have begun to hang.
        fails_quickly = self.state == "open" and self._slowest_failure <= _WAIT_IN_VAIN
        if fails_quickly or overdue > _STALE_AFTER:
            return self._settings._longest_wait + 2 * self._history.latency
        return min(self._settings._longest_wait, max(_WAIT_IN_VAIN, overdue))

    def takes_extra_probe(self, ticket: Ticket, now: float) -> bool:
        """Extra probes let a busy caller see recovery sooner, and test whether a Retry-After was meant for everyone.

        A call that cannot be retried is spent on one only if it would otherwise be refused.
        """
        if ticket.skips_waits and now < self.gives_up_on(ticket):
            return True
        if not ticket.can_retry and self.is_worth_waiting_for(ticket, now):
            return False
        self._arrivals += 1
        if self._arrivals < self._probe_spacing:
            return now >= self._early_probe_at and not self._probes
        self._arrivals, self._probe_spacing = 0, min(self._probe_spacing + _SPACING_STEP, _EXTRA_PROBE_EVERY)
        if (age := now - self.outage_began) > _EXTRA_PROBE_EVERY:
            self._probe_spacing = age
        return True

    def record(self, ticket: Ticket, result: AttemptResult) -> None:
        if result.signal is Signal.NONE:
            self.forget(ticket, result.ended)
        elif result.is_answer:
            if self.state == "closed":
                self._streak.succeeded(result)
            elif result.started >= self.outage_began:
                self.close(result.ended)
        elif self.is_probe(ticket):
            self._open(result)
        elif self._is_current(result) and self._streak.failed(result):
            self.outage_began = self._streak.began
            may_be_one_user = result.signal in (Signal.ERROR, Signal.UNAVAILABLE) and not result.retry_after
            self._probe_spacing = 2 if may_be_one_user else _EXTRA_PROBE_EVERY
            self._open(result)
            if wait := self._settings._longest_wait:
                # There must also be time for a probe to be answered, which matters when calls are slow.
                self._waits_until = self.outage_began + wait + _retry_after(result) + 2 * self._history.latency

    def close(self, now: float) -> None:
        super().close(now)
        self._streak.length = self._arrivals = 0
        self._slowest_failure = 0.0

    def _open(self, result: AttemptResult) -> None:
        super()._open(result)
        self._early_probe_at, self._waits_for_probe_until = self._probe_at, -math.inf
        self._probe_at += _retry_after(result)
        self._slowest_failure = max(self._slowest_failure, result.seconds)


def _retry_after(result: AttemptResult) -> float:
    return min(result.retry_after, _LONGEST_RETRY_AFTER)
