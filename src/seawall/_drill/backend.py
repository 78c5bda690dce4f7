"""The server at the far end of a built-in drill, which fails on cue. It does not use Seawall, and reads no header."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from seawall._drill.scenarios import FLAKY_SHARE, REDUCED_CAPACITY, SLOWDOWN

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_QUOTA_BURST = 10


async def answer(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


class SimulatedBackend:
    """An ASGI app that takes `capacity` requests a second off a queue, and answers each `call_time` later.

    Like most servers, it does not notice that a caller has gone, and serves that request all the same.
    """

    def __init__(self, capacity: float, call_time: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._capacity, self._call_time, self._clock = capacity, call_time, clock
        self._queue = asyncio.Lock()  # first in, first out
        self._free_at = -math.inf
        self._quota_full_at = -math.inf
        self._random = random.Random(0)
        self._fault, self._breaks_at, self._mends_at = "", math.inf, math.inf
        self.arrivals: list[float] = []

    def plan_fault(self, fault: str, breaks_at: float, mends_at: float) -> None:
        self._fault, self._breaks_at, self._mends_at = fault, breaks_at, mends_at

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.arrivals.append(arrived := self._clock())
        await answer(send, await self.serve(arrived))

    async def serve(self, arrived: float) -> int:
        fault = self._fault_at(arrived)
        if fault in ("outage", "blip") or (fault == "flaky" and self._random.random() < FLAKY_SHARE):
            return 503
        if fault == "quota" and not self._fits_quota(arrived):
            return 429
        async with self._queue:
            # Counted from when its turn was due, so that late wake-ups do not eat into the capacity.
            starts_at = max(arrived, self._free_at)
            if self._fault_at(starts_at) == "hang":
                starts_at = self._mends_at
            await asyncio.sleep(starts_at - self._clock())
            slowdown = SLOWDOWN if self._fault_at(starts_at) == "slow" else 1
            capacity = REDUCED_CAPACITY if self._fault_at(starts_at) == "brownout" else self._capacity
            self._free_at = starts_at + slowdown / capacity
        await asyncio.sleep(slowdown * self._call_time)
        return 200

    def _fits_quota(self, arrived: float) -> bool:
        """A token bucket, kept as the time at which it will be full again. A refused request takes no token."""
        full_at = max(arrived, self._quota_full_at) + 1 / REDUCED_CAPACITY
        if fits := round((full_at - arrived) * REDUCED_CAPACITY, 6) <= _QUOTA_BURST:
            self._quota_full_at = full_at
        return fits

    def _fault_at(self, moment: float) -> str | None:
        return self._fault if self._breaks_at <= moment < self._mends_at else None
