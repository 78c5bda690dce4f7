"""Lets the shedder see the queue of a busy event loop.

A handler that computes blocks its loop, and new requests then queue in the sockets, where nothing can see them. So at
intervals the pacer holds new requests back, and lets the loop run a few empty turns, in which it reads all that has
arrived into the shedder's queue. It then starts them in batches that are small enough to keep the loop responsive. On
a loop with time to spare this takes microseconds.
"""

import asyncio
import math
from collections.abc import Callable
from contextvars import Context

from seawall._util import clock

# A new connection takes five turns of asyncio's loop to reach the application.
_TURNS = 6
# uvloop accepts only one connection in each turn, so the empty turns go on until this many bring no new request.
_QUIET_TURNS = 3
_LEAST_TURNS = 3  # for a batch to wake and run
_LARGEST_BATCH = 256


class Pacer:
    """`serve(n)` lets out up to n waiters and says how many. It holds newcomers back from then on if it found all n."""

    def __init__(self, serve: Callable[[int], int], timeout: float) -> None:
        self._serve = serve
        # How long the loop may go without looking at its sockets.
        self._stride = min(0.1, max(0.005, timeout / 40))
        self._batch = 2
        self._round: _Round | None = None
        self.due = -math.inf

    def arrived(self) -> None:
        """Call on the event loop, when a request arrives at or after `due`."""
        loop = asyncio.get_running_loop()
        if self._round is not None and self._round.loop is loop:
            self._round.quiet_turns = 0
        else:
            self._serve(0)
            self._begin(loop, clock.now(), released=0)

    def _begin(self, loop: asyncio.AbstractEventLoop, now: float, released: int) -> None:
        self._round, self.due = _Round(loop, now, released), -math.inf
        # An empty context, so that the callbacks do not keep one request's variables alive.
        loop.call_soon(self._turn, self._round, context=Context())

    def _turn(self, this: "_Round") -> None:
        now = clock.now()
        this.turned(now)
        hurried = now - this.began > self._stride + this.longest_turn and this.turns >= _LEAST_TURNS
        if (this.turns < _TURNS or this.quiet_turns < _QUIET_TURNS) and not hurried:
            this.loop.call_soon(self._turn, this)
            return
        if this.released:
            # Leave out the time that every turn takes. It comes from other work, which no batch size changes.
            cost = max(this.longest_turn - this.shortest_turn, 1e-6)
            self._batch = max(1, min(int(this.released * self._stride / cost), 2 * this.released, _LARGEST_BATCH))
        batch = self._batch
        if self._serve(batch) == batch:
            self._begin(this.loop, now, batch)
        else:
            self._round, self.due = None, now + self._stride


class _Round:
    """The turns of the loop between two batches."""

    def __init__(self, loop: asyncio.AbstractEventLoop, now: float, released: int) -> None:
        self.loop = loop
        self.began = self._turn_began = now
        self.released = released
        self.turns = self.quiet_turns = 0
        self.longest_turn, self.shortest_turn = 0.0, math.inf

    def turned(self, now: float) -> None:
        seconds, self._turn_began = now - self._turn_began, now
        self.longest_turn, self.shortest_turn = max(self.longest_turn, seconds), min(self.shortest_turn, seconds)
        self.turns += 1
        self.quiet_turns += 1
