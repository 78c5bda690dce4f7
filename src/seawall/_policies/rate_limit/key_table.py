"""Clients choose their own keys, so the table of keys must be bounded, and a flood must not wash out a limited key."""

from collections import deque
from typing import Any

from seawall._policies.rate_limit.algorithm import Algorithm
from seawall._policies.rate_limit.combined import share_used

# Each new key pays for a look at a few old ones, so there is never a sweep.
_LOOKS, _LOOKS_WHEN_CROWDED = 2, 8
_LIGHT_USE = 0.5


class KeyTable:
    """Forgets a key once its limit is whole again. When three quarters full, it also forgets lightly used keys."""

    def __init__(self, algorithm: Algorithm, most: int) -> None:
        self.states: dict[str, Any] = {}
        self.most = most
        self.forgotten_early = 0
        self._algorithm = algorithm
        self._crowd = most * 3 // 4
        self._round: deque[str] = deque()

    def add(self, key: str, state: Any, now: int) -> bool:
        """False if the table is full of keys that must not be forgotten."""
        states, waiting = self.states, self._round
        for look in range(min(_LOOKS_WHEN_CROWDED, len(waiting))):
            crowded = len(states) >= self._crowd
            if look >= _LOOKS and not crowded:
                break
            used = share_used(self._algorithm, states[waiting[0]], now)
            if used > (_LIGHT_USE if crowded else 0):
                waiting.rotate(-1)
                continue
            del states[waiting.popleft()]
            if used:
                self.forgotten_early += 1
                if len(states) < self._crowd:
                    break
        if len(states) >= self.most:
            return False
        states[key] = state
        waiting.append(key)
        return True
