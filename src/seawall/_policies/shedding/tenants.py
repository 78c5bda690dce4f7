"""Whose requests make up the load, for a middleware that was given `key=`.

A key is cheap to invent, so a client could pose as thousands of light tenants and leave an honest one the heaviest.
All the requests that bring a key for the first time therefore count as those of one tenant.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

NEWCOMERS = 0
_MOST_TENANTS = 10_000
# A tenant's share is taken over about this many of the latest requests.
_REQUESTS_AVERAGED = 200


class Tenant(NamedTuple):
    """`share` is its part of the latest requests, from 0 to 1. A light tenant has under half the heaviest's."""

    id: int = NEWCOMERS
    share: float = 0.0
    is_light: bool = False


ANYONE = Tenant()


class Tenants:
    def __init__(self) -> None:
        self._requests = 0
        self._heaviest = NEWCOMERS
        # For each tenant: its share, and the number of the request at which that was worked out.
        self._shares: OrderedDict[int, tuple[float, int]] = OrderedDict()

    def arrive(self, key: int) -> Tenant:
        """Count a request. `key` is a hash, so that a long key takes no more room than a short one."""
        self._requests += 1
        if key not in self._shares:
            self._shares[key] = 0.0, self._requests
            key = NEWCOMERS
        share, heaviest = min(1.0, self._share_of(key) + 1 / _REQUESTS_AVERAGED), self._share_of(self._heaviest)
        if share >= heaviest:
            self._heaviest = key
        self._shares[key] = share, self._requests
        self._shares.move_to_end(key)
        while len(self._shares) > _MOST_TENANTS:
            self._shares.popitem(last=False)
        return Tenant(key, share, is_light=share < heaviest / 2)

    def _share_of(self, key: int) -> float:
        share, counted_at = self._shares.get(key, (0.0, self._requests))
        return share * math.exp((counted_at - self._requests) / _REQUESTS_AVERAGED)
