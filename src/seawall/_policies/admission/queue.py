"""The tickets that wait at a fault domain, first in, first out, and how long each may stay.

A burst or a batch should wait its turn, however long the queue. Under lasting overload a long queue only makes every
call slow, so newcomers then wait briefly.
"""

import math
from collections import OrderedDict
from itertools import islice, takewhile

from seawall._policies.admission.ticket import Ticket

# How long a call with no deadline may wait for its turn.
LONGEST_WAIT = 300.0
# A waiting call keeps this share of its time for the attempt itself, up to the full timeout.
_SHARE_FOR_THE_ATTEMPT = 0.25
# For a moment after any ticket has waited in vain, newcomers wait only this share of their time.
_CROWDED_SECONDS, _SHARE_WHEN_CROWDED = 1.0, 0.1
# A queue that sets a record length in this many periods in a row is not a batch: calls keep coming too fast.
_RECORDS_THAT_SHOW_OVERLOAD = 3
_SHORTEST_PERIOD = 1.0
# That is forgotten once the queue has been empty for this long.
_EMPTY_SECONDS = 2.0
# A call's old turn is looked for only this far from the front, so that joining a long queue stays cheap.
_MOST_OLDER_CALLS = 100


def seconds_to_keep(timeout: float, whole: float, latency: float) -> float:
    """Of a call that has `whole` seconds in all, how many it must keep for its attempt and not spend on waiting."""
    return min(timeout, max(_SHARE_FOR_THE_ATTEMPT * whole, min(latency, whole / 2)))


class WaitQueue:
    def __init__(self, timeout: float) -> None:
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self._timeout = timeout
        self._crowded_until = self._used_at = self._period_ends = -math.inf
        self._longest = self._longest_before = self._records = 0
        self._keeps_growing = False

    @property
    def first(self) -> Ticket | None:
        return next(iter(self.tickets), None)

    def longest_wait(self, ticket: Ticket, now: float, latency: float, *, for_recovery: bool) -> float:
        if not self.tickets and now > self._used_at + _EMPTY_SECONDS:
            self._longest = self._longest_before = self._records = 0
            self._keeps_growing = False
        if ticket.deadline == math.inf and not self._keeps_growing:
            return LONGEST_WAIT
        ends_at = min(ticket.deadline, now + (ticket.seconds_left if self._keeps_growing else LONGEST_WAIT))
        seconds = ends_at - now - seconds_to_keep(self._timeout, ends_at - ticket.call_began, latency)
        return seconds * _SHARE_WHEN_CROWDED if now < self._crowded_until and not for_recovery else seconds

    def add(self, ticket: Ticket, now: float) -> None:
        last = next(reversed(self.tickets), None)
        self.tickets[ticket] = None
        if last is not None and not ticket.can_retry and ticket.call_began < last.call_began:
            self._restore_turn(ticket)
        self._longest = max(self._longest, len(self.tickets))
        if now >= self._period_ends:
            self._records = self._records + 1 if self._longest > self._longest_before else 0
            self._longest_before, self._period_ends = self._longest, now + max(self._timeout, _SHORTEST_PERIOD)
            first = next(iter(self.tickets))
            is_slow = first.queued_at is not None and now - first.queued_at > first.seconds_left
            self._keeps_growing |= is_slow and self._records >= _RECORDS_THAT_SHOW_OVERLOAD

    def remove(self, ticket: Ticket, now: float) -> None:
        self.tickets.pop(ticket, None)
        self._used_at = now

    def note_wait_in_vain(self, now: float) -> None:
        self._crowded_until = now + _CROWDED_SECONDS

    def _restore_turn(self, ticket: Ticket) -> None:
        """A call that has come back for its last attempt goes ahead of the calls that began after it."""
        front = islice(self.tickets, _MOST_OLDER_CALLS)
        older = list(takewhile(lambda each: each.call_began < ticket.call_began, front))
        if len(older) < _MOST_OLDER_CALLS:
            for each in reversed([*older, ticket]):
                self.tickets.move_to_end(each, last=False)
