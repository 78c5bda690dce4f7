"""`KeyTable`, the state of each key of one limiter, in bounded memory.

Clients choose their own keys, so anyone can flood the table. A flood must neither make it forget a client that is being
limited, nor keep new clients out. So the main part of the table never forgets a key that has used most of its limit.
When that part is full, new keys go to a small overflow part, which forgets its oldest key to make room. There, keys
that have been refused are kept apart, so that keys which are each used once cannot push them out.
"""

from collections import OrderedDict, deque
from typing import Any

from seawall._policies.rate_limit.algorithm import Algorithm
from seawall._policies.rate_limit.combined import share_used

# Adding a key checks a few old ones for removal, so the table never needs a sweep.
_CHECKS, _CHECKS_WHEN_CROWDED = 2, 8
_LIGHT_USE = 0.5


class KeyTable:
    """Forgets a key once its limit is whole again. When three quarters full, it also forgets lightly used keys."""

    def __init__(self, algorithm: Algorithm, most: int) -> None:
        self.states: dict[str, Any] = {}
        self.forgotten_early = 0
        self._algorithm, self._most = algorithm, most
        self._crowded_at = most * 3 // 4
        self._overflow_size = max(1, most // 8)
        self._main: deque[str] = deque()
        # The two halves of the overflow part, each with its oldest key first.
        self._overflow: OrderedDict[str, None] = OrderedDict()
        self._refused: OrderedDict[str, None] = OrderedDict()

    def add(self, key: str, state: Any, now: int) -> bool:
        """Add a new key. Returns False if it had to go to the overflow part."""
        self._forget_some(now)
        if len(self.states) >= self._most:
            del self.states[self._overflow.popitem(last=False)[0]]
        self.states[key] = state
        if len(self._main) >= self._most - self._overflow_size:
            self._overflow[key] = None
            return False
        self._main.append(key)
        # There is room again, so empty the overflow part a key at a time.
        if (waiting := self._refused or self._overflow) and len(self._main) < self._most - self._overflow_size:
            self._main.append(waiting.popitem(last=False)[0])
        return True

    def note_refusal(self, key: str) -> None:
        if key in self._refused:
            self._refused.move_to_end(key)
        elif key in self._overflow:
            self._refused[key] = self._overflow.pop(key)
            if len(self._refused) > self._overflow_size // 2:
                self._overflow[self._refused.popitem(last=False)[0]] = None

    def _forget_some(self, now: int) -> None:
        states, main = self.states, self._main
        for check in range(min(_CHECKS_WHEN_CROWDED, len(main))):
            crowded = len(states) >= self._crowded_at
            if check >= _CHECKS and not crowded:
                break
            used = share_used(self._algorithm, states[main[0]], now)
            if used > (_LIGHT_USE if crowded else 0):
                main.rotate(-1)
                continue
            del states[main.popleft()]
            if used:
                self.forgotten_early += 1
                if len(states) < self._crowded_at:
                    break
