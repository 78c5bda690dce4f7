"""Whether a request that has waited in the server's own backlog is still worth doing. T stands for its timeout.

A backlog is first in, first out, so under overload it grows until requests are refused, and every request that runs
has waited as long as is allowed. That wait is therefore kept short (`Shedder.longest_backlog`).

But a burst, or connections that are spread unevenly over the workers, also makes a long backlog, which then drains by
itself. So until requests keep being lost, each one runs if it still has the time that its route takes. Only then
is the wait shortened, step by step.
"""

import math
from collections import OrderedDict

from seawall._policies.shedding.shedder import RequestTicket

# Shares of T. The margin is what a request must have left beyond its route's time. Quicker answers are not recorded.
_MARGIN = 1 / 20
_OVERLOAD_LASTS = 2
_SHORTENED_OVER = 2
# Each lost request adds to a debt, and each one that runs takes 1 from it. Four losses close together are overload.
_DEBT_OF_A_LOSS = 29
_DEBT_OF_OVERLOAD = 100
_MOST_DEBT = 300
_MOST_ROUTES = 256
# How far a route's time moves towards a quicker success. A slower one replaces it.
_DECAY = 0.1


def is_slow(seconds: float, timeout: float) -> bool:
    return seconds > _MARGIN * timeout


class Backlog:
    def __init__(self) -> None:
        self._route_seconds: OrderedDict[str, float] = OrderedDict()
        self._debt = 0
        self._debt_expires = self._overloaded_since = -math.inf

    def time_needed(self, ticket: RequestTicket, route: str, usual: float) -> float:
        """What a request must have left. `usual` stands in for the time of a route that has no record."""
        # The margin differs by priority and tenant, so that the first losses of an overload fall on the right requests.
        return self._route_seconds.get(route, usual) + _MARGIN * ticket.timeout / ticket.backlog_factor

    def longest_wait(self, ticket: RequestTicket, route: str, usual: float, under_overload: float, now: float) -> float:
        possible = ticket.timeout - self.time_needed(ticket, route, usual)
        if not self._is_overloaded(now):
            return possible
        # Done at once, this would refuse all the requests in between, whatever their priority.
        progress = min(1.0, (now - self._overloaded_since) / (_SHORTENED_OVER * ticket.timeout))
        return possible - progress * (possible - under_overload)

    def admitted(self) -> None:
        self._debt = max(0, self._debt - 1)

    def lost(self, timeout: float, now: float) -> None:
        """A request was refused for its wait, or ran out of time after it."""
        if not self._is_overloaded(now):
            self._overloaded_since = now
        debt = self._debt if now < self._debt_expires else 0
        self._debt = min(_MOST_DEBT, debt + _DEBT_OF_A_LOSS)
        self._debt_expires = now + _OVERLOAD_LASTS * timeout

    def succeeded(self, route: str, seconds: float) -> None:
        before = self._route_seconds.pop(route, 0.0)
        self._route_seconds[route] = max(seconds, before + _DECAY * (seconds - before))
        if len(self._route_seconds) > _MOST_ROUTES:
            self._route_seconds.popitem(last=False)

    def _is_overloaded(self, now: float) -> bool:
        return self._debt > _DEBT_OF_OVERLOAD and now < self._debt_expires
