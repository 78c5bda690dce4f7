"""Tells a route that hangs from a service that is overloaded, which the load shedder cannot do from latency alone.

Under overload every route is slow. So a route is *hung* when its requests run out of time one after another, while
a request to another route that started later has been answered quickly.
"""

import math
from collections import OrderedDict
from typing import TypeVar

from seawall._policies.isolation.history import route_of

_Value = TypeVar("_Value")

_LATE_IN_A_ROW = 4
_MOST_ROUTES = 256
# Shares of the timeout.
_QUICK = 1 / 4
_REMEMBERED_FOR = 5


class HungRoutes:
    def __init__(self) -> None:
        # For each route: how many requests in a row were late, and when the last one ended.
        self._late: OrderedDict[str, tuple[int, float]] = OrderedDict()
        # For each hung route: until when it stays so.
        self._hung: OrderedDict[str, float] = OrderedDict()
        # The latest request to be answered quickly: when it began, its method and its path.
        self._quick = -math.inf, "", ""

    @property
    def are_any(self) -> bool:
        """A quick test. If it is false, no route is hung."""
        return bool(self._hung)

    def count(self, now: float) -> int:
        return sum(until > now for until in self._hung.values())

    def is_hung(self, method: str, path: str, now: float) -> bool:
        # The entries are in the order of their expiry.
        while self._hung and next(iter(self._hung.values())) <= now:
            self._hung.popitem(last=False)
        return bool(self._hung) and route_of(method, path) in self._hung

    def keep_hung(self, method: str, path: str, timeout: float, now: float) -> None:
        """The route still needs a limit of its own."""
        _put(self._hung, route_of(method, path), now + _REMEMBERED_FOR * timeout)

    def succeeded(self, method: str, path: str, began: float, timeout: float, now: float) -> None:
        if now - began < _QUICK * timeout:
            self._quick = began, method, path
        if self._late:
            self._late.pop(route_of(method, path), None)
            if self._late and now - next(iter(self._late.values()))[1] > _REMEMBERED_FOR * timeout:
                self._late.popitem(last=False)

    def was_late(self, method: str, path: str, began: float, timeout: float, now: float) -> bool:
        """Take in a request that ran out of time, and say whether its route is hung."""
        route = route_of(method, path)
        in_a_row = self._late.get(route, (0, now))[0] + 1
        _put(self._late, route, (in_a_row, now))
        quick_began, *quick_request = self._quick
        was_overtaken = quick_began > began and route_of(*quick_request) != route
        if route in self._hung or (in_a_row >= _LATE_IN_A_ROW and was_overtaken):
            self.keep_hung(method, path, timeout, now)
            return True
        return False


def _put(table: OrderedDict[str, _Value], route: str, value: _Value) -> None:
    table[route] = value
    table.move_to_end(route)
    if len(table) > _MOST_ROUTES:
        table.popitem(last=False)
