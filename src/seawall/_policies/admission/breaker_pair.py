"""The two breakers of a fault domain: one for all calls, and one for calls with short deadlines.

An attempt that its caller's deadline cut short is awkward. Counting it would let one impatient caller open the breaker
for everyone. Ignoring it would hide a hang from a service whose calls all have short deadlines. So it feeds a second
breaker, which holds back only callers that are about as impatient.
"""

from seawall._policies.admission.circuit import AutomaticCircuit, Circuit, ClassicCircuit
from seawall._policies.admission.history import History
from seawall._policies.admission.ticket import AttemptResult, Signal, Ticket
from seawall._policies.breaker import Breaker

ABOUT_AS_IMPATIENT = 1.25


class BreakerPair:
    def __init__(self, settings: Breaker, timeout: float, history: History) -> None:
        self.main: Circuit
        self.short: Circuit
        if settings._is_automatic:
            self.main, self.short = AutomaticCircuit(settings, history), AutomaticCircuit(settings, history)
        else:
            self.main, self.short = ClassicCircuit(settings), ClassicCircuit(settings)
        self._timeout, self._history, self._is_automatic = timeout, history, settings._is_automatic
        # The most time that any attempt which was cut short has had, since the last success.
        self.longest_cut_short = 0.0

    @property
    def are_closed(self) -> bool:
        return self.main.state == "closed" and self.short.state == "closed"

    @property
    def ignores_success(self) -> bool:
        return self.main.ignores_success and not self.longest_cut_short

    def holding(self, allowed: float) -> Circuit | None:
        """The breaker that stands in the way of an attempt with this much time, if any."""
        if self.main.state != "closed":
            return self.main
        is_impatient = allowed < self._timeout and allowed <= ABOUT_AS_IMPATIENT * self.longest_cut_short
        return self.short if self.short.state != "closed" and is_impatient else None

    def record(self, ticket: Ticket, result: AttemptResult) -> None:
        if not result.cut_short:
            self.main.record(ticket, result)
        elif not self._was_overtaken(result):
            self.longest_cut_short = max(self.longest_cut_short, result.allowed)
            self.short.record(ticket, result)
        if result.signal is Signal.SUCCESS and self.longest_cut_short:
            self.longest_cut_short = 0.0
            self.short.close(result.ended)
        self.forget(ticket, result.ended)

    def _was_overtaken(self, result: AttemptResult) -> bool:
        """Whether a quick call succeeded late in this one's wait. It then waited for its own reason, such as a lock."""
        history, half = self._history, result.seconds / 2
        is_overtaken = history.succeeded_at - history.latency > result.started + half
        return is_overtaken and self._is_automatic and self.short.state == "closed"

    def forget(self, ticket: Ticket, now: float) -> None:
        self.main.forget(ticket, now)
        self.short.forget(ticket, now)
